"""COCO's JSON, as COCO, LVIS, CVAT, Label Studio, LabelMe and Roboflow write it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import Reader
from darkpy.projects.readers.shapes import Corners, Shape, number

# COCO's other tasks, which label the images of instances_*.json again.
OTHER_TASKS = "captions_", "image_info_", "labels_", "panoptic_", "person_keypoints_", "stuff_"
BACKGROUNDS = "_background_", "__background__", "background"


class Coco(Reader):
    key, title, suffixes = "coco", "COCO JSON", (".json",)

    def recognises(self, document: Any) -> bool:
        keys = {"images", "annotations", "categories"}
        return isinstance(document, dict) and keys <= document.keys()

    def read(self, path: Path, document: Any) -> None:
        names = self._categories(document)
        objects: defaultdict[str, list[Any]] = defaultdict(list)
        for entry in document["annotations"]:
            objects[_id(entry["image_id"])] += entry.get("segments_info", [entry])
        ids = [_id(entry["id"]) for entry in document["images"]]
        if len(set(ids)) < len(ids):
            raise ValueError("two images have the same id, so their boxes cannot be told apart")
        for key, entry in zip(ids, document["images"], strict=True):
            own = objects.pop(key, [])
            with self.record(f"{path}: image {key}"):
                image = self.find(entry.get("file_name") or entry["coco_url"], path)
                size = [number(entry.get(side) or 0, side) for side in ("width", "height")]
                found = [_shape(thing, names) for thing in own]
                self.add(image, found, self.folder.split_named_by(path), size)
        self.faults += [f"{path}: boxes for image {key}, which is not listed" for key in objects]

    def _categories(self, document: Any) -> dict[str, Any]:
        """Their names by id. The classes take the order of the ids."""
        categories = sorted(document["categories"], key=lambda category: _order(category["id"]))
        names = {_id(category["id"]): category["name"] for category in categories}
        if len({(_id(c["id"]), c["name"]) for c in categories}) > len(names):
            raise ValueError("two categories have the same id")
        used = {_id(entry.get("category_id")) for entry in document["annotations"]}
        # Roboflow lists the classes' parent as a category, and LabelMe the background.
        unreal = {*BACKGROUNDS}
        unreal |= {
            c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]
        }
        self.declare(name for key, name in names.items() if key in used or name not in unreal)
        return names


def repeats_instances(path: Path) -> bool:
    return path.name.startswith(OTHER_TASKS) and any(path.parent.glob("instances_*.json"))


def _id(value: Any) -> str:
    """Exports mix 7, 7.0 and "7"."""
    return str(value).removesuffix(".0")


def _order(value: Any) -> tuple[int, str]:
    return len(_id(value)), _id(value)


def _shape(thing: Any, names: dict[str, Any]) -> Shape:
    if (category := _id(thing["category_id"])) not in names:
        raise ValueError(f"category {category} is not listed")
    # CVAT, which adds these attributes, sets iscrowd on every object that was drawn as a mask.
    attributes = thing.get("attributes")
    from_cvat = isinstance(attributes, dict) and "occluded" in attributes
    crowd = shapes.is_true(thing.get("iscrowd")) and not from_cvat
    degrees = number(attributes.get("rotation", 0), "rotation") if from_cvat else 0
    ignored = crowd or shapes.is_true(thing.get("ignore"))
    return Shape(names[category], shapes.turned(_corners(thing), degrees), ignored)


def _corners(thing: Any) -> Corners:
    box = [number(value, "bbox") for value in thing.get("bbox") or []]
    if len(box) not in (0, 4):
        raise ValueError(f"a bbox has {len(box)} numbers, not 4")
    if any(box):
        return shapes.from_corner(*box)
    outline, keypoints = thing.get("segmentation"), thing.get("keypoints") or []
    if outline and isinstance(outline, list):
        polygons = outline if isinstance(outline[0], list) else [outline]
        return shapes.extent(point for polygon in polygons for point in shapes.paired(polygon))
    if seen := [keypoints[at : at + 2] for at in range(0, len(keypoints), 3) if keypoints[at + 2]]:
        return shapes.extent(seen)
    if not box:
        raise ValueError("an object has no bbox, polygon or keypoints")
    return 0, 0, 0, 0
