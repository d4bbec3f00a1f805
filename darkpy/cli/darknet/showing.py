"""What `detector test` and `detector demo` print and write for each picture."""

import contextlib
import itertools
import json
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from darkpy.cli.common import tidy_on_termination
from darkpy.cli.darknet import serving
from darkpy.cli.darknet.flags import for_each_image, say
from darkpy.errors import DarkpyError
from darkpy.formats.files import reason, replacing
from darkpy.formats.inputs import is_input, note_input, require_not_input
from darkpy.formats.labels import find_label, save_labels
from darkpy.model import Model
from darkpy.searching import Search
from darkpy.vision import drawing
from darkpy.vision.detections import Detections
from darkpy.vision.images import read_image
from darkpy.vision.outputs import numbered
from darkpy.vision.results import Results

LAYER_TYPES = {"region": 27, "yolo": 28, "gaussian_yolo": 29}  # Darknet's numbers
PLACE = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})"
OBJECT = (
    '  {{"class_id":{}, "name":{}, "relative_coordinates":{{"center_x":{:f}, "center_y":{:f}, '
    '"width":{:f}, "height":{:f}}}, "confidence":{:f}}}'
)
STDIN = 0  # its descriptor

log = logging.getLogger("darkpy")


def shown(found: Detections) -> Detections:
    return found[np.array([not name.startswith("dont_show") for name in found.names], bool)]


def by_box(found: Detections, from_left: bool = True) -> Iterator[Detections]:
    """Each box's best class is first, and the others follow by number."""
    order = sorted(range(len(found)), key=found.xyxy.tolist().__getitem__ if from_left else None)
    for _, group in itertools.groupby(order, lambda row: found.relative[row].tobytes()):
        best, *others = sorted(group, key=lambda row: -found.confidence[row])
        yield found[[best, *sorted(others, key=found.class_id.__getitem__)]]


def place(box: Detections, clipped: bool = False) -> str:
    left, top, right, bottom = box.xyxy[0].tolist()
    corner = (int(max(left, 0)), int(max(top, 0))) if clipped else (left, top)
    return PLACE.format(*corner, right - left, bottom - top)


def json_entry(number: int, filename: str | None, found: Detections) -> str:
    """Laid out as Darknet does, for the scripts that read it by the line."""
    rows = zip(found.class_id, found.names, found.relative, found.confidence, strict=True)
    objects = ", \n".join(OBJECT.format(i, json.dumps(n), *box, s) for i, n, box, s in rows)
    name = f' "filename":{json.dumps(filename)}, \n' if filename else ""
    return f'{{\n "frame_id":{number}, \n{name} "objects": [ \n{objects}\n ] \n}}'


def write_json(path: str, entries: list[str]) -> None:
    with replacing(Path(path)) as file:
        file.write(("[\n" + ", \n".join(entries) + "\n]").encode())


def replace_labels(image: Path, found: Detections) -> None:
    """Darknet overwrites. The first labels that would be lost are kept as a .bak file."""
    if label := find_label(image):
        require_not_input(label)
    if label and not (kept := Path(f"{label}.bak")).exists():
        try:
            shutil.copyfile(label, kept)
        except OSError as problem:
            raise DarkpyError(f"{kept}: cannot be written: {reason(problem)}") from None
    save_labels(image, found.to_labels(clipped=False), overwrite=True, decimals=4)


class Picture:
    """The one file in which each image's drawing takes the place of the last.

    Paths on stdin come one at a time, so the file may turn out to be an input after it has been
    drawn over. What it held is then put back, and the drawings move to another name.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._drawn = path, False
        self._original: bytes | None = None

    def spare(self, image: str) -> None:
        """Call this before reading `image`."""
        if self._drawn and self._original is not None and is_input(self.path, image):
            with replacing(self.path) as file:
                file.write(self._original)
            self._original = None

    def save(self, drawn: Image.Image) -> None:
        if is_input(self.path):
            wanted, self._original = self.path, None
            self.path = next(path for path in numbered(wanted) if not path.exists())
            log.warning("%s is one of the files being read; drawing in %s", wanted, self.path)
        elif not self._drawn:
            with contextlib.suppress(OSError):
                self._original = self.path.read_bytes()
        self._drawn = True
        drawing.save(drawn, self.path)


def test(
    model: Model, search: Search, image: str | None, out: str | None = None,
    ext_output: bool = False, labels: bool = False, first_version: bool = False,
) -> None:  # fmt: skip
    """`out` names a JSON file if it ends in .json, and else the picture."""
    as_json, entries = bool(out and out.lower().endswith(".json")), list[str]()
    picture = Picture(Path("predictions.jpg" if as_json or not out else f"{out}.jpg"))
    heads = [
        f" Detection layer: {index} - type = {LAYER_TYPES[layer.kind]} "
        for index, layer in enumerate(model.network.layers)
        if layer.kind in LAYER_TYPES
    ]

    def work(path: str) -> None:
        picture.spare(path)
        pixels, began = model.read(path), time.perf_counter()
        found = model.detect_one(pixels, search, model.threads, best_first=False)
        seconds = time.perf_counter() - began
        took = f"{seconds:f} seconds" if first_version else f"{1e3 * seconds:f} milli-seconds"
        lines, visible = [*heads, f"{path}: Predicted in {took}."], shown(found)
        for box in by_box(visible, from_left=not first_version):
            ending = place(box) * ext_output
            lines += [f"{d.name}: {d.confidence:.0%}{ending}" for d in box][: first_version or None]
        coloured = pixels if pixels.shape[2] == 3 else read_image(path)
        picture.save(visible.draw(coloured))  # before a script that reads the lines looks
        if as_json:
            entries.append(json_entry(len(entries) + 1, path, visible))
        if labels:
            replace_labels(Path(path), found[np.argsort(-found.confidence)])
        say("\n".join(lines))

    note_input(image or STDIN)
    if out and as_json:
        write_json(out, [])  # shows at once whether it can be written
    try:
        with tidy_on_termination():
            for_each_image(image, work)
    finally:
        if out and as_json:
            write_json(out, entries)


def demo(
    model: Model, search: Search, source: str, out_filename: str | None, prefix: str | None,
    json_file_output: str | None, ext_output: bool, time_limit_sec: float, host: str,
    mjpeg_port: int | None, json_port: int | None, show: bool,
) -> None:  # fmt: skip
    from darkpy.watching import Watch

    began = before = time.perf_counter()
    entries: list[str] = []
    note_input(source)
    if json_file_output:
        require_not_input(json_file_output)
    with tidy_on_termination(), Results(model.names) as results:
        serving.open_ports(results, host, mjpeg_port, json_port, show)
        if json_file_output:
            results.callback(lambda: write_json(json_file_output, entries) if entries else None)
        sightings = Watch(model, source, search, results, out=out_filename).sightings()
        for number, _, found in results.enter_context(contextlib.closing(sightings)):
            visible, lines = shown(found), ["Objects:\n"]
            for box in by_box(visible):
                names = ", ".join(f"{d.name}: {d.confidence:.0%} " for d in box)
                lines.append(names + place(box, clipped=True) * ext_output)
            now = time.perf_counter()
            rates = f"\nFPS:{1 / (now - before):.1f} \t AVG_FPS:{number / (now - began):.1f}"
            say("\n".join([*lines, rates]))
            before = now
            if prefix:
                drawing.save(visible.draw(), Path(f"{prefix}_{number:08d}.jpg"))
            if json_file_output:
                entries.append(json_entry(number, None, visible))
            if results.viewer and json_port is not None:
                results.viewer.results.publish(json_entry(number, None, visible).encode)
            if 0 < time_limit_sec < now - began:
                break
    say("input video stream closed. ")
