"""Label Studio's JSON, JSON-MIN and CSV. Positions are percentages of the image."""

import contextlib
import json
import urllib.parse
from collections import defaultdict
from pathlib import Path
from typing import Any

from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import NOT_AREAS, Reader
from darkpy.projects.readers.shapes import Corners, Shape, number, numbers
from darkpy.projects.readers.tables import Table
from darkpy.vision.images import SUFFIXES

LABEL_KEYS = "rectanglelabels", "polygonlabels", "ellipselabels", "labels"
FLAT_KEYS = {"annotator", "annotation_id"}  # of JSON-MIN and CSV
SEVERAL = "{} images were labelled more than once; took the ground truth, or else the latest"


class LabelStudio(Reader):
    key, title, suffixes = "label-studio", "Label Studio's export", (".json", ".csv", ".tsv")

    def recognises(self, document: Any) -> bool:
        if isinstance(document, Table):
            return bool(document.rows) and set(document.rows[0].cells) >= FLAT_KEYS
        tasks = document if isinstance(document, list) else [document]
        return any(
            isinstance(task, dict)
            and any(
                task.keys() >= keys
                for keys in ({"data", "annotations"}, {"task", "result"}, FLAT_KEYS)
            )
            for task in tasks[:100]
        )

    def read(self, path: Path, document: Any) -> None:
        if isinstance(document, Table):
            header, *rows = (row.cells for row in document.rows)
            document = [dict(zip(header, map(_cell, row), strict=False)) for row in rows]
        tasks = document if isinstance(document, list) else [document]
        # A flat export repeats a task for each person who labelled it.
        latest = {
            "".join(map(_image_path, task.values())) if "annotator" in task else at: task
            for at, task in enumerate(tasks)
        }
        self.account.remarks[SEVERAL] += len(tasks) - len(latest)
        for task in latest.values():
            with self.record(f"{path}: task {task.get('id')}"):
                self._read_task(path, task)

    def _read_task(self, path: Path, task: Any) -> None:
        if "result" in task and "task" in task:  # a storage bucket has a file for each annotation
            task = {"data": task["task"]["data"], "annotations": [task]}
        if "annotations" in task:
            done = [one for one in task["annotations"] if not one.get("was_cancelled")]
            if not done:
                return
            self.account.remarks[SEVERAL] += len(done) > 1
            chosen = max(
                reversed(done),
                key=lambda one: (bool(one.get("ground_truth")), one.get("updated_at") or ""),
            )
            data, regions = task["data"], _regions(chosen["result"])
        elif not task.get("annotation_id"):
            return
        else:
            data, regions = task, _flat_regions(task)
        image = self._image(path, data)
        found, tags, size = [], [], list[float]()
        for region in regions:
            if "rle" in region or "imageDataURL" in region:
                raise ValueError("darkpy cannot read a brush's mask; export it as COCO")
            if not region.keys() & {"x", "points", "vertices"}:
                tags += region.get("choices", [])
            elif not region.keys() & {"height", "radiusX", "points"}:
                self.account.boxes[NOT_AREAS] += 1
            else:
                size = [number(region.get(f"original_{s}") or 0) for s in ("width", "height")]
                size = size if all(size) else list(self.folder.geometry(image).size)
                found.append(Shape(_label(region), _corners(region, *size)))
        self.add(image, found, self.folder.split_named_by(path), size, fractions=True, tags=tags)

    def _image(self, path: Path, data: dict[str, Any]) -> Path:
        names = [name for value in data.values() if (name := _image_path(value))]
        if not names:
            raise ValueError("its data names no image")
        return self.find(_image_path(data.get("image")) or names[0], path)


def _cell(text: str) -> Any:
    with contextlib.suppress(ValueError):
        if text.startswith(("[", "{")):
            return json.loads(text)
    return text


def _image_path(value: Any) -> str:
    """From an upload's path, an address, or /data/local-files/?d=PATH. Else it is empty."""
    if not isinstance(value, str):
        return ""
    path = value.partition("?d=")[2] or value.partition("?")[0]
    path = urllib.parse.unquote(path)
    return path if path.lower().endswith(tuple(SUFFIXES)) else ""


def _regions(results: list[Any]) -> list[dict[str, Any]]:
    """A region's outline and its label may be two results with one id."""
    regions: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
    for position, result in enumerate(results):
        if "value" in result:  # a relation has none
            regions[result.get("id", position), _place(result["value"])] |= result | result["value"]
    return list(regions.values())


def _flat_regions(task: dict[str, Any]) -> list[dict[str, Any]]:
    """These have no ids, so one without a label is part of any labelled one in its place."""
    lists = (value for value in task.values() if isinstance(value, list))
    regions = [one for value in lists for one in value if isinstance(one, dict)]
    if choice := task.get("choice"):
        regions.append(choice if isinstance(choice, dict) else {"choices": [choice]})
    labelled = [region for region in regions if region.keys() & LABEL_KEYS]
    places = set(map(_place, labelled))
    return labelled + [region for region in regions if _place(region) not in places]


def _place(region: dict[str, Any]) -> str:
    return repr([region.get(key) for key in ("x", "y", "points")])


def _label(region: dict[str, Any]) -> Any:
    labels: list[Any] = next((region[key] for key in LABEL_KEYS if region.get(key)), [])
    if len(labels) != 1:
        raise ValueError(f"a region has {len(labels)} labels, and needs one")
    return labels[0]


def _corners(region: dict[str, Any], width: float, height: float) -> Corners:
    """In fractions. Shapes are turned in pixels, a rectangle about its first corner."""
    across, down = width / 100, height / 100
    degrees = number(region.get("rotation") or 0, "rotation")
    if "points" in region:
        box = shapes.extent((number(x) * across, number(y) * down) for x, y in region["points"])
    elif "radiusX" in region:
        x, y, radius_x, radius_y = numbers(region, "x y radiusX radiusY")
        box = shapes.ellipse(x * across, y * down, radius_x * across, radius_y * down, degrees)
    else:
        x, y, wide, high = numbers(region, "x y width height")
        box = shapes.from_corner(x * across, y * down, wide * across, high * down)
        box = shapes.turned(box, degrees, box[:2])
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
