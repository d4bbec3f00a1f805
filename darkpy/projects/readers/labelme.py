"""LabelMe's JSON, one file for each image, as AnyLabeling also writes it."""

import base64
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image

from darkpy.projects.folder import image_stem, path_parts
from darkpy.projects.readers import shapes
from darkpy.projects.readers.base import NOT_AREAS, Reader
from darkpy.projects.readers.shapes import Point, Shape, number
from darkpy.vision.images import FORMATS

LINES = "point", "points", "line", "linestrip"
NOT_OBJECTS = "__ignore__", "_background_"


class LabelMe(Reader):
    key, title, suffixes = "labelme", "LabelMe JSON", (".json",)

    def recognises(self, document: Any) -> bool:
        return isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys()

    def read(self, path: Path, document: Any) -> None:
        image, found = self._image(path, document), []
        # The polygons of an object that something hides in part share a group and a label.
        groups: defaultdict[tuple[Any, Any], list[Point]] = defaultdict(list)
        for shape in document["shapes"]:
            kind, name = shape.get("shape_type") or "polygon", shape["label"]
            if kind in LINES:
                self.account.boxes[NOT_AREAS] += 1
            elif name in NOT_OBJECTS:
                self.account.boxes[f"they are labelled {name}"] += 1
            elif kind == "polygon" and shape.get("group_id") is not None:
                groups[name, shape["group_id"]] += shape["points"]
            elif kind == "circle":
                (x, y), rim = (list(map(number, point)) for point in shape["points"])
                radius = math.dist((x, y), rim)
                found.append(Shape(name, shapes.ellipse(x, y, radius, radius)))
            else:
                difficult = shapes.is_true(shape.get("difficult"))
                found.append(Shape(name, shapes.extent(shape["points"]), difficult))
        found += [Shape(name, shapes.extent(points)) for (name, _), points in groups.items()]
        self.account.remarks["Joined grouped polygons into {} objects"] += len(groups)
        size = [number(document.get(side) or 0, side) for side in ("imageWidth", "imageHeight")]
        flags = (document.get("flags") or {}).items()
        tags = [name for name, chosen in flags if chosen and name not in NOT_OBJECTS]
        self.add(image, found, self.folder.split_of(path), size, tags=tags)

    def _image(self, path: Path, document: Any) -> Path:
        """The image's own file, or else the copy that LabelMe keeps inside the JSON."""
        name = path_parts(document["imagePath"] or "")[-1]
        if any(map(self.folder.has_image, (path.stem, name))) or not document.get("imageData"):
            return self.find_beside(path, name)
        content = base64.b64decode(document["imageData"])
        try:
            suffix = Image.open(io.BytesIO(content), formats=FORMATS).format or ""
        except Exception:  # Pillow's decoders raise many kinds on damaged files
            raise ValueError(f"no image {name!r}, and imageData does not hold one") from None
        image = self.scratch / str(len(self.files)) / f"{image_stem(path.stem)}.{suffix.lower()}"
        image.parent.mkdir(parents=True)
        image.write_bytes(content)
        return image
