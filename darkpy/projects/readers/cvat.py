"""CVAT's own XML, for images and for the frames of a video."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from darkpy.projects.folder import path_parts
from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import NOT_AREAS, Reader
from darkpy.projects.readers.shapes import Corners, Point, Shape, number, numbers
from darkpy.projects.splits import named_splits

CUBOID_KEYS = "xtl1 ytl1 xbl1 ybl1 xtr1 ytr1 xbr1 ybr1 xtl2 ytl2 xbl2 ybl2 xtr2 ytr2 xbr2 ybr2"


class Cvat(Reader):
    key, title, suffixes = "cvat", "CVAT XML", (".xml",)

    def recognises(self, document: Any) -> bool:
        parts = document.find("image"), document.find("track")
        return document.tag == "annotations" and any(part is not None for part in parts)

    def read(self, path: Path, document: Any) -> None:
        for element in document.findall("image"):
            name, subset = element.get("name", ""), element.get("subset", "")
            with self.record(f"{path}: {name}"):
                parts = [(child.get("label"), child) for child in element]
                size = [number(element.get(side) or 0, side) for side in ("width", "height")]
                self._add_frame(path, name, subset, parts, size)
        if document.find("track") is not None:
            self._read_tracks(path, document)

    def _read_tracks(self, path: Path, document: Any) -> None:
        """CVAT writes a track's shape for every frame, so nothing is left to interpolate."""
        frames: defaultdict[tuple[str, int], list[tuple[str, Any]]] = defaultdict(list)
        for track in document.findall("track"):
            for element in track:
                if element.tag != "attribute":
                    key = track.get("subset", ""), int(element.get("frame"))
                    frames[key].append((track.get("label"), element))
        if len({subset for subset, _ in frames}) == 1:  # then its other frames show nothing
            subset, _ = min(frames)
            for image in self.folder.images:
                match = re.fullmatch(r"frame_([0-9]{6})", image.stem)
                if match and image.is_relative_to(path.parent):
                    frames.setdefault((subset, int(match[1])), [])
        stated = (document.findtext(f".//original_size/{side}") for side in ("width", "height"))
        size = [number(side or 0, "original_size") for side in stated]
        for (subset, frame), parts in sorted(frames.items()):
            with self.record(f"{path}: frame {frame}"):
                self._add_frame(path, f"frame_{frame:06}", subset, parts, size)

    def _add_frame(
        self, path: Path, name: str, subset: str, parts: list[tuple[str, Any]], size: list[float]
    ) -> None:
        split = named_splits([subset]).get(subset) or self.folder.split_named_by(path)
        image = self.find("/".join((subset, *path_parts(name))), path, split)
        found, tags = [], []
        for label, element in parts:
            if element.tag == "tag":
                tags.append(label)
            elif element.get("outside") == "1":  # marks where a track has left the picture
                continue
            elif corners := _corners(element):
                found.append(Shape(label, corners))
            else:
                self.account.boxes[NOT_AREAS] += 1
        self.add(image, found, split, size, tags=tags)


def _corners(element: Any) -> Corners | None:
    """None for points and lines."""
    values, degrees = element.attrib, number(element.get("rotation", 0), "rotation")
    match element.tag:
        case "box":
            left, top, right, bottom = numbers(values, "xtl ytl xbr ybr")
            return shapes.turned((left, top, right, bottom), degrees)
        case "polygon":
            return shapes.extent(_points(element))
        case "ellipse":
            x, y, radius_x, radius_y = numbers(values, "cx cy rx ry")
            return shapes.ellipse(x, y, radius_x, radius_y, degrees)
        case "mask":
            return shapes.from_corner(*numbers(values, "left top width height"))
        case "cuboid":
            return shapes.extent(shapes.paired(numbers(values, CUBOID_KEYS)))
        case "skeleton":
            joints = [joint for joint in element.findall("points") if joint.get("outside") != "1"]
            return shapes.extent(p for joint in joints for p in _points(joint)) if joints else None
        case "points" | "polyline":
            return None
    raise ValueError(f"<{element.tag}> is not a shape that darkpy knows")


def _points(element: Any) -> list[Point]:
    return [point.split(",") for point in element.attrib["points"].split(";")]
