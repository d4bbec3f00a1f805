"""What `detector test` and `detector demo` print and write for each picture."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from darkpy.cli.darknet.flags import for_each_image, say
from darkpy.errors import DarkpyError
from darkpy.formats.files import reason, replacing
from darkpy.formats.labels import find_label, save_labels
from darkpy.model import Model, Search
from darkpy.vision import drawing
from darkpy.vision.detections import Detections

LAYER_TYPES = {"region": 27, "yolo": 28, "gaussian_yolo": 29}  # Darknet's numbers
PLACE = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})"
OBJECT = (
    '  {{"class_id":{}, "name":{}, "relative_coordinates":{{"center_x":{:f}, "center_y":{:f}, '
    '"width":{:f}, "height":{:f}}}, "confidence":{:f}}}'
)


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
    label = find_label(image)
    if label and not (kept := Path(f"{label}.bak")).exists():
        try:
            shutil.copyfile(label, kept)
        except OSError as problem:
            raise DarkpyError(f"{kept}: cannot be written: {reason(problem)}") from None
    save_labels(image, found.to_labels(clipped=False), overwrite=True, decimals=4)


def test(
    model: Model, search: Search, image: str | None, out: str | None = None,
    ext_output: bool = False, labels: bool = False, first_version: bool = False,
) -> None:  # fmt: skip
    """`out` names a JSON file if it ends in .json, and else the picture."""
    as_json, entries = bool(out and out.lower().endswith(".json")), list[str]()
    picture = Path("predictions.jpg" if as_json or not out else f"{out}.jpg")
    heads = [
        f" Detection layer: {index} - type = {LAYER_TYPES[layer.kind]} "
        for index, layer in enumerate(model.network.layers)
        if layer.kind in LAYER_TYPES
    ]

    def work(path: str) -> None:
        pixels, began = model.read(path), time.perf_counter()
        found = model.detect_one(pixels, search, model.threads, best_first=False)
        seconds = time.perf_counter() - began
        took = f"{seconds:f} seconds" if first_version else f"{1e3 * seconds:f} milli-seconds"
        lines, visible = [*heads, f"{path}: Predicted in {took}."], shown(found)
        for box in by_box(visible, from_left=not first_version):
            ending = place(box) * ext_output
            lines += [f"{d.name}: {d.confidence:.0%}{ending}" for d in box][: first_version or None]
        drawing.save(visible.draw(pixels), picture)  # before a script that reads the lines looks
        if as_json:
            entries.append(json_entry(len(entries) + 1, path, visible))
        if labels:
            replace_labels(Path(path), found[np.argsort(-found.confidence)])
        say("\n".join(lines))

    if out and as_json:
        write_json(out, [])  # shows at once whether it can be written
    try:
        for_each_image(image, work)
    finally:
        if out and as_json:
            write_json(out, entries)


def demo(
    model: Model, search: Search, source: str, out_filename: str | None, prefix: str | None,
    json_file_output: str | None, ext_output: bool, time_limit_sec: float,
) -> None:  # fmt: skip
    from darkpy.watching import watch

    began = before = time.perf_counter()
    entries: list[str] = []
    try:
        for number, _, found in watch(model, source, out_filename, search=search):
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
            if 0 < time_limit_sec < now - began:
                break
    finally:
        if json_file_output and entries:
            write_json(json_file_output, entries)
    say("input video stream closed. ")
