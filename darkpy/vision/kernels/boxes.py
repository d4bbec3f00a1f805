"""Box overlaps, shared by the losses, and non-maximum suppression."""

import math

from darkpy.jit.language import Floats2, Ints1, inline, kernel

Box = tuple[float, float, float, float]  # centre x and y, width, height


@inline
def box_at(boxes: Floats2, row: int) -> Box:
    return boxes[row, 0] + 0.0, boxes[row, 1] + 0.0, boxes[row, 2] + 0.0, boxes[row, 3] + 0.0


@inline
def spans(a: float, a_size: float, b: float, b_size: float) -> tuple[float, float]:
    """Of two intervals: their overlap, negative if they are apart, and the length around both."""
    low_a, high_a, low_b, high_b = a - a_size / 2, a + a_size / 2, b - b_size / 2, b + b_size / 2
    return min(high_a, high_b) - max(low_a, low_b), max(high_a, high_b) - min(low_a, low_b)


@inline
def areas(a: Box, b: Box) -> tuple[float, float, float]:
    """Intersection, union and enclosing box."""
    width, outer_width = spans(a[0], a[2], b[0], b[2])
    height, outer_height = spans(a[1], a[3], b[1], b[3])
    common = width * height if width > 0 and height > 0 else 0.0
    return common, a[2] * a[3] + b[2] * b[3] - common, outer_width * outer_height


@inline
def iou(a: Box, b: Box) -> float:
    common, union, _ = areas(a, b)
    return common / union if common > 0 else 0.0


@inline
def remoteness(a: Box, b: Box) -> float:
    """The squared distance between the centres over the enclosing box's squared diagonal."""
    width, height = spans(a[0], a[2], b[0], b[2])[1], spans(a[1], a[3], b[1], b[3])[1]
    x, y = a[0] - b[0], a[1] - b[1]
    return (x * x + y * y) / (width * width + height * height)


@inline
def _cell(position: float, side: int) -> int:
    return int(min(position * side, side - 1)) if position > 0 else 0


@kernel
def suppress(
    kept: Ints1,  # all ones on entry
    boxes: Floats2,  # in image fractions, by class and then by falling score
    classes: Ints1,
    links: Ints1,  # scratch, twice as long as the boxes
    threshold: float,
    exponent: float,  # of the remoteness that is taken off the IoU; 0 for plain IoU
) -> None:
    """Each kept box drops the later ones of its class that overlap it by more than `threshold`.

    Such a box's centre is within `reach` times the kept box's size, so a grid over the centres
    keeps the time near linear.
    """
    count = len(boxes)
    reach = (1 / max(threshold, 1e-6) - 1) / 2 + 1e-4
    first = 0
    while first < count:
        end = first
        while end < count and classes[end] == classes[first]:
            end += 1
        side = max(1, int(math.sqrt((end - first) / 4)))
        for cell in range(side * side):
            links[count + cell] = -1
        for i in range(first, end):  # each cell's list runs from its last box to its first
            cell = count + _cell(boxes[i, 1], side) * side + _cell(boxes[i, 0], side)
            links[i], links[cell] = links[cell], i
        for i in range(first, end):
            if not kept[i]:
                continue
            a = box_at(boxes, i)
            x, y, dx, dy = a[0], a[1], abs(a[2]) * reach, abs(a[3]) * reach
            for row in range(_cell(y - dy, side), _cell(y + dy, side) + 1):
                for column in range(_cell(x - dx, side), _cell(x + dx, side) + 1):
                    j = links[count + row * side + column]
                    while j > i:
                        if kept[j]:
                            b = box_at(boxes, j)
                            overlap = iou(a, b)
                            if overlap > threshold and exponent:
                                overlap -= math.pow(remoteness(a, b), exponent)
                            if overlap > threshold:
                                kept[j] = 0
                        j = links[j]
        first = end
