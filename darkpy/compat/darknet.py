"""The names in Darknet's darknet.py, AlexeyAB's and pjreddie's. Boxes are centres and sizes."""

# ruff: noqa: F401  (scripts take what is imported here from this module)

import ctypes as ct
import os
import random
import sys
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_void_p, cast, pointer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darkpy import backends
from darkpy.compat.darknet_image import (
    IMAGE,
    AnyPath,
    array_to_image,
    copy_image_from_bytes,
    letterbox_image,
    load_image,
    make_image,
    rgbgr_image,
)
from darkpy.compat.slots import BOX, DETECTION, Boxes, boxes_of
from darkpy.decoding import Maps
from darkpy.errors import DarkpyError, DataError, ImageError
from darkpy.formats.addresses import public_name
from darkpy.formats.data import DataFile
from darkpy.graph.ops import Array
from darkpy.model import Model, load
from darkpy.vision import drawing, resize
from darkpy.vision.boxes import to_corners
from darkpy.vision.detections import Detections
from darkpy.vision.images import Pixels, read_image

Found = list[tuple[Any, Any, tuple[float, ...]]]  # (name, confidence, box)

FloatPtr, IntPtr, DETECTIONPtr, DETNUMPAIRPtr = POINTER(c_float), POINTER(c_int), Boxes, list
hasGPU = False
lib = sys.modules[__name__]  # for scripts that call lib.network_width and the like

# What `performDetect` keeps.
netMain: Network | None = None
metaMain: METADATA | None = None
altNames: list[str] | None = None  # stands in for any METADATA's names
_main_files = ["./cfg/yolov4.cfg", "yolov4.weights", "./cfg/coco.data"]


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


# What `load` is given unless the caller's keywords say otherwise. `set_gpu` changes it.
_engine: dict[str, Any] = {"device": "auto"}


def load_net_custom(
    cfg: AnyPath, weights: AnyPath, clear: int = 0, batch: int = 1, **engine: Any
) -> Network:
    """`engine` may hold `device`, `precision` and `threads`, as for `darkpy.load`."""
    weights_path = os.fsdecode(weights) if weights else None
    return Network(load(os.fsdecode(cfg), weights_path, **(_engine | engine)))


load_net = load_net_custom


def load_meta(data: AnyPath) -> METADATA:
    found = DataFile(Path(os.fsdecode(data))).names()
    if not found:
        raise DataError(f"{os.fsdecode(data)}: add a line `names = FILE`")
    return METADATA(len(found[1]), [name.encode() for name in found[1]])


def load_network(
    config_file: AnyPath, data_file: AnyPath, weights: AnyPath, batch_size: int = 1, **engine: Any
) -> tuple[Network, list[str], dict[str, tuple[int, ...]]]:
    names = DataFile(Path(os.fsdecode(data_file)))
    model = load(os.fsdecode(config_file), os.fsdecode(weights), names, **(_engine | engine))
    return Network(model), list(model.names), class_colors(model.names)


def network_width(net: Network) -> int:
    return net.model.size[0]


def network_height(net: Network) -> int:
    return net.model.size[1]


def reset_rnn(net: Network) -> None:
    net.model.reset()


def set_gpu(index: int) -> None:
    """For the networks that are loaded from now on. A negative number means the CPU."""
    asked_by = f"set_gpu({index})"
    _engine["device"] = "cpu" if index < 0 else backends.card_or_cpu(f"cuda:{index}", asked_by)


def init_cpu() -> None:
    """Darknet looks up the processor's features here. darkpy does when it loads a network."""


def free_image(*_: object) -> None:
    """Python frees memory once nothing refers to it."""


free_network_ptr = free_detections = free_batch_detections = free_ptrs = free_image


def _predict(net: Network, x: Array) -> Array:
    with net.model.run(x) as lent:
        net.maps = [maps.copy() for maps in lent]
    return net.maps[0].outputs[-1].transpose(2, 0, 1).ravel()


def predict(net: Network, data: Any) -> Array:
    """`data` is planes of floats at the network's size: an array, or a pointer to them."""
    shape = net.model.network.graph.input.shape
    if isinstance(data, FloatPtr):
        return _predict(net, IMAGE(*shape[::-1], data).planes()[None])
    if (x := np.array(data, np.float32)).size != np.prod(shape):
        raise ImageError(f"the network takes {np.prod(shape)} floats, not {x.size}")
    return _predict(net, x.reshape(1, *shape))


network_predict = predict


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


def make_network_boxes(net: Network, thresh: float = 0.5, num: Any = None) -> Boxes:
    """As many as `get_network_boxes` would give, all zero."""
    boxes = get_network_boxes(net, 0, 0, thresh, 0.5, num=num)
    boxes.objectness[:] = boxes.scores[:] = 0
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


def remove_negatives_faster(boxes: Boxes, class_names: Sequence[Any], num: int) -> Found:
    """Each box with its best class alone."""
    left = (boxes[row] for row in np.flatnonzero(boxes.scores[:num].any(1)).tolist())
    return [(class_names[box.best_class_idx], float(box.prob.max()), box.bbox) for box in left]


def non_max_suppression_fast(detections: Sequence[Any], overlap_thresh: float) -> list[Any]:
    """The box that reaches lowest drops those that it covers by more than `overlap_thresh`.

    Each detection ends with its box. Scores and classes play no part, and both end pixels count.
    """
    corners = to_corners(np.array([found[-1] for found in detections], float).reshape(-1, 4))
    low, high = corners[:, :2], corners[:, 2:] + 1
    waiting, kept = np.argsort(high[:, 1], kind="stable")[::-1], []
    while len(waiting):
        first, rest = waiting[0], waiting[1:]
        kept.append(detections[first])
        shared = np.minimum(high[first], high[rest]) - np.maximum(low[first], low[rest])
        waiting = rest[shared.clip(0).prod(1) / (high - low)[rest].prod(1) <= overlap_thresh]
    return kept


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
    nms: float = 0.45, debug: bool = False,
) -> Found:  # fmt: skip
    """pjreddie's: letterboxed, and best first."""
    names = altNames or meta.names
    return _found(net, names, load_image(image), thresh, hier_thresh, nms, letter=True)[::-1]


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


class InvalidPath(DarkpyError, ValueError):
    """`performDetect`'s callers expect a ValueError."""


def performDetect(
    imagePath: AnyPath = "data/dog.jpg", thresh: float = 0.25, configPath: AnyPath | None = None,
    weightPath: AnyPath | None = None, metaPath: AnyPath | None = None, showImage: bool = True,
    makeImageOnly: bool = False, initOnly: bool = False,
) -> Found | dict[str, Any] | None:  # fmt: skip
    """Keeps its model in `netMain`, `metaMain` and `altNames` until it is given other files."""
    global netMain, metaMain, altNames, _main_files
    given = configPath, weightPath, metaPath
    files = [os.fsdecode(new or old) for new, old in zip(given, _main_files, strict=True)]
    loading = netMain is None or metaMain is None or files != _main_files
    for path in files * loading + [os.fsdecode(imagePath)] * (not initOnly):
        if not os.path.exists(path):
            raise InvalidPath(f"{public_name(path)}: no such file; check the path")
    if loading:
        netMain, altNames, _ = load_network(files[0], files[2], files[1])
        metaMain, _main_files = load_meta(files[2]), files
    if initOnly:
        print("Initialized detector")
        return None
    assert netMain and metaMain
    image = load_image(imagePath)
    detections = detect_image(netMain, metaMain, image, thresh)
    if not showImage:
        return detections
    captions = [f"{name}: {round(100 * score):.1f}%" for name, score, _ in detections]
    print(f"*** {len(detections)} Results ***", *captions, sep="\n")
    colours = class_colors([name for name, *_ in detections])
    drawn = draw_boxes(detections, image.pixels(), colours)
    if not makeImageOnly:
        Image.fromarray(drawn).show()
    return {"detections": detections, "image": drawn, "caption": "\n<br/>".join(captions)}


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    return (ctype * len(values))(*values)


def sample(probs: Sequence[float]) -> int:
    return random.choices(range(len(probs)), probs)[0]
