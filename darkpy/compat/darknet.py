"""The names in Darknet's darknet.py, AlexeyAB's and pjreddie's. Boxes are centres and sizes."""

import ctypes as ct
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, pointer  # noqa: F401  (scripts use these)
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy.compat.slots import BOX, Boxes, boxes_of
from darkpy.decoding import Maps
from darkpy.errors import DarkpyError, DataError, ImageError
from darkpy.formats.data import DataFile
from darkpy.graph.ops import Array
from darkpy.model import Model, load
from darkpy.vision import drawing, resize
from darkpy.vision.detections import Detections
from darkpy.vision.images import Pixels, read_image, require_size

AnyPath = str | bytes | os.PathLike[str]
Found = list[tuple[Any, Any, tuple[float, ...]]]  # (name, confidence, box)

altNames: list[str] | None = None  # the older module's stand-in for a METADATA's names


class IMAGE(ct.Structure):
    """Planes of floats from 0 to 1."""

    _fields_ = ("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float))

    def planes(self, images: int = 1) -> Array:
        if not self.data or min(self.w, self.h, self.c) < 1:
            raise ImageError("the IMAGE is empty; make one with make_image or load_image")
        return np.ctypeslib.as_array(self.data, (images * self.c, self.h, self.w))

    def pixels(self) -> Pixels:
        rounded = np.rint(self.planes() * 255).clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(rounded.transpose(1, 2, 0))


class METADATA(NamedTuple):
    classes: int
    names: list[bytes]


class DETNUMPAIR(NamedTuple):
    num: int
    dets: Boxes


class Network:
    """As in Darknet, it keeps its last prediction."""

    def __init__(self, model: Model) -> None:
        self.model, self.maps = model, list[Maps]()


def load_net_custom(cfg: AnyPath, weights: AnyPath, clear: int = 0, batch: int = 1) -> Network:
    return Network(load(os.fsdecode(cfg), os.fsdecode(weights) if weights else None))


load_net = load_net_custom


def load_meta(data: AnyPath) -> METADATA:
    found = DataFile(Path(os.fsdecode(data))).names()
    if not found:
        raise DataError(f"{os.fsdecode(data)}: add a line `names = FILE`")
    return METADATA(len(found[1]), [name.encode() for name in found[1]])


def load_network(
    config_file: AnyPath, data_file: AnyPath, weights: AnyPath, batch_size: int = 1
) -> tuple[Network, list[str], dict[str, tuple[int, ...]]]:
    names = DataFile(Path(os.fsdecode(data_file)))
    model = load(os.fsdecode(config_file), os.fsdecode(weights), names)
    return Network(model), list(model.names), class_colors(model.names)


def network_width(net: Network) -> int:
    return net.model.size[0]


def network_height(net: Network) -> int:
    return net.model.size[1]


def reset_rnn(net: Network) -> None:
    net.model.reset()


def set_gpu(index: int) -> None:
    """As in a Darknet built without CUDA, there is nothing to choose."""


def free_image(*_: object) -> None:
    """Python frees memory once nothing refers to it."""


free_network_ptr = free_detections = free_batch_detections = free_ptrs = free_image


def make_image(w: int, h: int, c: int) -> IMAGE:
    require_size(max(w, 0), max(h, 0), "the image")
    return IMAGE(w, h, c, (c_float * (w * h * c))())  # the structure keeps its array alive


def copy_image_from_bytes(image: IMAGE, data: Any) -> None:
    """`data` is interleaved bytes, or their address as a c_char_p."""
    size = image.w * image.h * image.c
    pixels = np.frombuffer(ct.string_at(data, size) if type(data) is c_char_p else data, np.uint8)
    if len(pixels) != size:
        raise ImageError(
            f"a {image.w}x{image.h}x{image.c} image takes {size} bytes, not {len(pixels)}"
        )
    resize.stretch(image.planes(), pixels.reshape(image.h, image.w, image.c))


def load_image(path: AnyPath, w: int = 0, h: int = 0) -> IMAGE:
    pixels = read_image(os.fsdecode(path))
    w, h = (w, h) if w and h else (pixels.shape[1], pixels.shape[0])
    image = make_image(w, h, 3)
    resize.stretch(image.planes(), pixels)
    return image


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    boxed = make_image(w, h, image.c)
    resize.letterbox(boxed.planes(), image.pixels())
    return boxed


def rgbgr_image(image: IMAGE) -> None:
    image.planes()[:] = image.planes()[::-1]


def _predict(net: Network, x: Array) -> Array:
    with net.model.run(x) as lent:
        net.maps = [maps.copy() for maps in lent]
    return net.maps[0].outputs[-1].transpose(2, 0, 1).ravel()


def _fitted(net: Network, image: IMAGE, fit: Any) -> Array:
    shape = net.model.network.graph.input.shape
    if (image.c, image.h, image.w) == shape:
        return image.planes()[None]
    return net.model.fitted(net.model.read(image.pixels()), fit)[0]


def predict_image(net: Network, image: IMAGE) -> Array:
    """The last layer's output; for a detector, the input of its last head."""
    return _predict(net, _fitted(net, image, resize.stretch))


def predict_image_letterbox(net: Network, image: IMAGE) -> Array:
    return _predict(net, _fitted(net, image, resize.letterbox))


def get_network_boxes(
    net: Network, w: int, h: int, thresh: float, hier: float, map: None = None, relative: int = 0,
    num: Any = None, letter: int = 0, image: int = 0,
) -> Boxes:  # fmt: skip
    """Of the last prediction. Their number is also stored through the pointer `num`."""
    if not net.maps or map:
        raise DarkpyError("get_network_boxes follows predict_image, and takes None for its map")
    boxes = boxes_of(net.maps[image], thresh, hier)
    if letter:
        frame = resize.letterbox_frame((w, h), net.model.size)
        boxes.places = frame.inverse().outward(boxes.places)
    boxes.places *= np.array([1, 1] if relative else [w, h], np.float32)[[0, 1, 0, 1]]
    if num is not None:
        ct.cast(num, POINTER(c_int))[0] = len(boxes)
    return boxes


def network_predict_batch(
    net: Network, images: IMAGE, batch_size: int, w: int, h: int, thresh: float, hier: float,
    map: None = None, relative: int = 0, letter: int = 0,
) -> list[DETNUMPAIR]:  # fmt: skip
    if (images.c, images.h, images.w) != (shape := net.model.network.graph.input.shape):
        raise ImageError(f"the images of a batch must have the network's size, {shape}")
    _predict(net, images.planes(batch_size).reshape(batch_size, *shape))
    found = (
        get_network_boxes(net, w, h, thresh, hier, map, relative, None, letter, image)
        for image in range(batch_size)
    )
    return [DETNUMPAIR(len(boxes), boxes) for boxes in found]


def do_nms_sort(boxes: Boxes, total: int, classes: int, thresh: float) -> None:
    boxes.suppress_by_class(thresh)


def do_nms_obj(boxes: Boxes, total: int, classes: int, thresh: float) -> None:
    boxes.suppress_by_objectness(thresh)


def remove_negatives(boxes: Boxes, class_names: Sequence[Any], num: int) -> Found:
    rows, classes = np.nonzero(boxes.scores[:num, : len(class_names)])
    return [
        (class_names[number], float(boxes.scores[row, number]), BOX(*boxes.places[row].tolist()))
        for row, number in zip(rows.tolist(), classes.tolist(), strict=True)
    ]


def decode_detection(detections: Found) -> Found:
    return [(str(name), str(round(score * 100, 2)), box) for name, score, box in detections]


def _found(
    net: Network, names: Sequence[Any], image: IMAGE, thresh: float, hier: float, nms: float,
    letter: bool,
) -> Found:  # fmt: skip
    """Weakest first."""
    (predict_image_letterbox if letter else predict_image)(net, image)
    boxes = get_network_boxes(net, image.w, image.h, thresh, hier, letter=letter)
    boxes.suppress_by_class(nms)
    return sorted(remove_negatives(boxes, names, len(boxes)), key=lambda found: found[1])


def detect_image(
    network: Network, class_names: Sequence[str] | METADATA, image: IMAGE, thresh: float = 0.5,
    hier_thresh: float = 0.5, nms: float = 0.45, debug: bool = False,
) -> Found:  # fmt: skip
    """Given names: weakest first, and each confidence is a percentage in a string.

    Given `load_meta`'s result, as before July 2020: best first, with fractions, and names in bytes
    unless `altNames` is set.
    """
    if isinstance(class_names, METADATA):
        names = altNames or class_names.names
        return _found(network, names, image, thresh, hier_thresh, nms, letter=False)[::-1]
    found = _found(network, class_names, image, thresh, hier_thresh, nms, letter=False)
    return decode_detection(found)


def detect(
    net: Network, meta: METADATA, image: AnyPath, thresh: float = 0.5, hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> Found:  # fmt: skip
    """pjreddie's: letterboxed, and best first."""
    return _found(net, meta.names, load_image(image), thresh, hier_thresh, nms, True)[::-1]


def classify(net: Network, meta: METADATA, image: IMAGE) -> list[tuple[bytes, float]]:
    """pjreddie's: letterboxed, and best first."""
    pairs = zip(meta.names, predict_image_letterbox(net, image).tolist(), strict=False)
    return sorted(pairs, key=lambda pair: -pair[1])


def bbox2points(bbox: Sequence[float]) -> tuple[int, int, int, int]:
    x, y, w, h = bbox
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def class_colors(names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {name: drawing.class_colour(number) for number, name in enumerate(names)}


def print_detections(detections: Found, coordinates: bool = False) -> None:
    """Darknet calls the centre left_x and top_y here."""
    print("\nObjects:")
    place = "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})"
    for name, confidence, box in detections:
        print(f"{name}: {confidence}%" + place.format(*box) * bool(coordinates))


def draw_boxes(detections: Found, image: Pixels, colors: dict[str, tuple[int, ...]]) -> Pixels:
    """Draws on `image` itself, and returns it."""
    size, names = (image.shape[1], image.shape[0]), [name for name, _, _ in detections]
    boxes = np.array([box for *_, box in detections], np.float32).reshape(-1, 4)
    boxes /= size * 2
    labels = [f"{name} [{float(confidence):.2f}]" for name, confidence, _ in detections]
    found = Detections(boxes, boxes[:, 0], np.arange(len(boxes)), size, labels)
    colours = [tuple(map(int, colors[name])) for name in names]
    picture = drawing.draw(read_image(image), found, None, False, colours.__getitem__)
    if image.ndim == 3 and image.shape[2] > 1:
        image[..., :3] = np.asarray(picture)
    else:
        image[:] = np.asarray(picture.convert("L")).reshape(image.shape)
    return image
