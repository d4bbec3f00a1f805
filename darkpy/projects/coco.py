"""COCO's JSON."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from darkpy.formats.files import reason
from darkpy.projects.sources import Folder, Sample, Source, one_line

LARGEST_FILE = 1 << 30


def read(folder: Folder) -> Source | None:
    documents = {}
    for path in folder.files(".json"):
        if path.name.startswith(("captions_", "person_keypoints_")):  # these repeat the images
            continue
        try:
            if path.stat().st_size > LARGEST_FILE:
                raise ValueError("larger than 1 GiB")
            document = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as problem:
            folder.faults.append(f"{path}: not readable as JSON: {reason(problem)}")
            continue
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= set(document):
            documents[path] = document
    if not documents:
        return None
    names: dict[str, int] = {}
    samples = []
    for path, document in documents.items():
        try:
            samples += _read_document(folder, path, document, names)
        except (KeyError, TypeError, ValueError, AttributeError) as problem:
            folder.faults.append(f"{path}: not in COCO's form; missing or wrong: {problem}")
    return Source("COCO JSON", list(names), samples)


def _read_document(
    folder: Folder, path: Path, document: Any, names: dict[str, int]
) -> list[Sample]:
    """Classes are numbered by name, in the order of their ids."""
    if any(c["name"] is None or not one_line(c["name"]) for c in document["categories"]):
        raise ValueError("a category's name")
    used = {entry["category_id"] for entry in document["annotations"]}
    parents = {category.get("supercategory") for category in document["categories"]}
    classes = {
        category["id"]: names.setdefault(one_line(category["name"]), len(names))
        for category in sorted(document["categories"], key=lambda category: category["id"])
        if category["id"] in used or category["name"] not in parents  # Roboflow lists their parent
    }
    rows = defaultdict(list)
    for entry in document["annotations"]:
        left, top, width, height = map(float, entry["bbox"])
        box = [left, top, left + width, top + height]
        rows[entry["image_id"]].append(
            [*box, classes[entry["category_id"]], entry.get("iscrowd", 0)]
        )
    samples = []
    for entry in document["images"]:
        own = rows.pop(entry["id"], [])
        if not (image := folder.find_image(entry["file_name"], path)):
            folder.faults.append(f"{path}: no such image: {entry['file_name']!r}")
            continue
        split = folder.split_of(path, by_name=True) or folder.split_of(image)
        size = float(entry.get("width") or 0), float(entry.get("height") or 0)
        if sample := folder.pixel_sample(image, split, own, size, str(path)):
            samples.append(sample)
    folder.faults += [f"{path}: boxes for image_id {key!r}, which is not listed" for key in rows]
    return samples
