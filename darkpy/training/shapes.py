"""A generated data set: discs, squares and triangles, overlapping, on clutter."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from darkpy.errors import DataError
from darkpy.formats.files import reason
from darkpy.training.schedule import stream
from darkpy.vision.boxes import pairwise_iou, to_centres

NAMES = "disc", "square", "triangle"
SIDE = 192
MOST_COVERED = 0.35  # of an object's box, by any one other


def write_shapes(folder: Path, train: int = 2000, valid: int = 200, seed: int = 0) -> Path:
    """Fill a new or empty folder, and return its .data file."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise DataError(f"{folder} is not empty; choose another folder")
        for split, count in ("train", train), ("valid", valid):
            (folder / split).mkdir(parents=True)
            images = [f"{split}/{number:05}.jpg" for number in range(count)]
            for number, name in enumerate(images):
                picture, labels = draw_scene(stream(seed, split, number))
                picture.save(folder / name, quality=90)
                np.savetxt((folder / name).with_suffix(".txt"), labels, "%d %.5f %.5f %.5f %.5f")
            (folder / f"{split}.txt").write_text("".join(f"{name}\n" for name in images))
        (folder / "shapes.names").write_text("".join(f"{name}\n" for name in NAMES))
        data = folder / "shapes.data"
        data.write_text("classes = 3\ntrain = train.txt\nvalid = valid.txt\nnames = shapes.names\n")
    except OSError as problem:
        raise DataError(f"{folder}: cannot write here: {reason(problem)}") from None
    return data


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Returns the picture and its label rows."""
    blotches = rng.integers(30, 170, (5, 5, 3), np.uint8)
    picture = Image.fromarray(blotches).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.integers(8, 20)):
        start = rng.uniform(0, SIDE, 2)
        stroke = [*start, *(start + rng.uniform(-45, 45, 2))]
        pen.line(stroke, _colour(rng), int(rng.integers(1, 4)))
    boxes = _scatter(rng)
    classes = rng.integers(len(NAMES), size=len(boxes))
    for (left, top, right, bottom), class_id in zip(boxes.tolist(), classes, strict=True):
        corners, colour = (left, top, right - 1, bottom - 1), _colour(rng)
        if NAMES[class_id] == "triangle":
            pen.polygon(
                [(left, bottom - 1), corners[2:], ((left + right - 1) / 2, top)], colour, "black"
            )
        else:
            (pen.ellipse if NAMES[class_id] == "disc" else pen.rectangle)(corners, colour, "black")
    return picture, np.column_stack([classes, to_centres(boxes / SIDE)])


def _scatter(rng: np.random.Generator) -> np.ndarray:
    """The corners of one to five boxes, which may overlap but never hide each other."""
    boxes, wanted = np.zeros((0, 4), int), rng.integers(1, 6)
    while len(boxes) < wanted:
        side = rng.integers(SIDE // 6, SIDE * 2 // 5)
        corner = rng.integers(0, SIDE - side, 2)
        box = np.array([[*corner, *(corner + side)]])
        iou, areas = pairwise_iou(box, boxes)[0], (boxes[:, 2] - boxes[:, 0]) ** 2
        common = iou / (1 + iou) * (areas + side**2)
        if (common <= MOST_COVERED * np.minimum(areas, side**2)).all():
            boxes = np.concatenate([boxes, box])
    return boxes


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    hsv = rng.random(), rng.uniform(0.3, 1), rng.uniform(0.6, 1)
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(*hsv))
