"""A [yolo] head's options, which reach its kernel as an array of floats."""

from typing import NamedTuple

BOX_LOSSES = "mse", "iou", "giou", "diou", "ciou"
MSE, IOU, GIOU, DIOU, CIOU = range(5)


class YoloOptions(NamedTuple):
    pjreddie: float  # ignoring needs no likely class, and box deltas overwrite
    new_coords: float
    activated: float  # the input has been through the sigmoid already
    scale_x_y: float
    ignore_thresh: float
    truth_thresh: float
    iou_thresh: float
    iou_thresh_kind: float
    iou_loss: float
    iou_normalizer: float
    obj_normalizer: float
    cls_normalizer: float
    max_delta: float
    objectness_smooth: float
    label_smooth_eps: float
    focal_loss: float
    gaussian: float  # each slot ends with the four coordinates' raw uncertainties
    uc_normalizer: float
    corner: float  # the point that is predicted: -1 left top, 0 centre, 1 right bottom
