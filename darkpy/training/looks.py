"""Describe small pictures by vectors, well enough to tell most shapes from their mirror images."""

import numpy as np
from PIL import Image

from darkpy.graph.ops import Array
from darkpy.vision.images import Pixels

BOX_SIDE, IMAGE_SIDE = 32, 64  # pixels that a box or a classifier's image is reduced to
BOX_MARGINS = 1.15, 2.5  # a box is seen alone, and with what is around it
PICTURES_AT_ONCE = 32  # so that their maps stay in the processor's cache
DIRECTIONS = 6  # of edges, over half a turn
CELLS = 16  # along each side of the maps that a picture is reduced to
LAYOUT_CELLS = 8
# (rows, columns) from one cell to another, in four directions and at three distances.
OFFSETS = [
    (reach * y, reach * x) for reach in (1, 2, 4) for y, x in ((0, 1), (1, 1), (1, 0), (1, -1))
]


def thumbnail(pixels: Pixels) -> Pixels:
    small = as_pillow(pixels).resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(small))


def cut_outs(pixels: Pixels, boxes: Array) -> list[list[Pixels]]:
    """For each box, a picture at each of `BOX_MARGINS`."""
    image = as_pillow(pixels)

    def cut(box: Array, margin: float) -> Pixels:
        centre, half = box[:2], box[2:4] * margin / 2
        corners = np.concatenate([centre - half, centre + half]).clip(0, 1) * (image.size * 2)
        small = image.resize((BOX_SIDE, BOX_SIDE), Image.Resampling.BILINEAR, tuple(corners))
        return np.atleast_3d(np.asarray(small))

    return [[cut(box, margin) for margin in BOX_MARGINS] for box in boxes]


def as_pillow(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def describe(pictures: Pixels) -> list[Array]:
    """[pictures, side, side, channels] as several descriptions, each [pictures, values].

    The first two say which edges, and which colours, lie beside which, anywhere in the picture.
    They suit an object that is not centred. The other two say where edges and colours are.
    """
    parts = np.array_split(pictures, range(PICTURES_AT_ONCE, len(pictures), PICTURES_AT_ONCE))
    return [np.concatenate(kind) for kind in zip(*map(_describe_few, parts), strict=True)]


def _describe_few(pictures: Pixels) -> list[Array]:
    planes = np.ascontiguousarray(pictures.transpose(0, 3, 1, 2), np.float32)
    maps = _edges(planes), _colours(planes)
    layouts = [_pooled(one, LAYOUT_CELLS) for one in maps]
    return [_normalised(one) for one in (*map(_neighbourhoods, maps), *layouts)]


def _edges(planes: Array) -> Array:
    """[pictures, DIRECTIONS, CELLS, CELLS]: the edges' strength, whichever side is brighter."""
    down, across = np.gradient(planes, axis=(2, 3))
    # The squared gradient, at twice its angle, is the same for an edge and for its negative.
    cosine, sine = (across * across - down * down).sum(1), 2 * (across * down).sum(1)
    length = np.sqrt(cosine * cosine + sine * sine)
    angles = np.linspace(0, 2 * np.pi, DIRECTIONS, endpoint=False, dtype=np.float32)
    strengths = (np.maximum(np.cos(a) * cosine + np.sin(a) * sine - length / 2, 0) for a in angles)
    return np.sqrt(np.stack([_pooled(strength, CELLS) for strength in strengths], axis=1))


def _colours(planes: Array) -> Array:
    """[pictures, 2 * channels, CELLS, CELLS]: how far each channel is above its mean, and below."""
    small = _pooled(planes, CELLS)
    small -= small.mean((2, 3), keepdims=True)
    return np.concatenate([small, -small], axis=1).clip(min=0)


def _pooled(maps: Array, cells: int) -> Array:
    """Sums over squares, as a product with a matrix, which NumPy does much faster."""
    side = maps.shape[-1]
    gather = np.repeat(np.eye(cells, dtype=np.float32), side // cells, axis=1)
    return gather @ maps @ gather.T


def _neighbourhoods(maps: Array) -> Array:
    """[pictures, offsets, channels, channels]: how much of one channel lies beside another."""
    count, channels = maps.shape[:2]
    maps = maps * maps  # so that the object counts for more than the clutter
    margin = np.abs(OFFSETS).max()
    padded = np.pad(maps, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
    products = []
    for y, x in OFFSETS:
        moved = padded[..., margin + y :, margin + x :][..., :CELLS, :CELLS]
        products.append(maps.reshape(count, channels, -1) @ moved.reshape(count, channels, -1).mT)
    return np.sqrt(np.stack(products, axis=1))


def _normalised(values: Array) -> Array:
    rows = values.reshape(len(values), -1)
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12), np.float32)
