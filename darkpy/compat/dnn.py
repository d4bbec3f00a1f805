"""The part of OpenCV 4's cv2.dnn that ran Darknet models.

Any other name, such as `blobFromImage`, is OpenCV's own, which is imported only then.
"""

import importlib
from typing import Any

from darkpy.compat.dnn_models import ClassificationModel as ClassificationModel
from darkpy.compat.dnn_models import DetectionModel as DetectionModel
from darkpy.compat.dnn_models import Model as Model
from darkpy.compat.dnn_net import DNN_TARGET_CPU as DNN_TARGET_CPU
from darkpy.compat.dnn_net import DNN_TARGET_CUDA as DNN_TARGET_CUDA
from darkpy.compat.dnn_net import DNN_TARGET_CUDA_FP16 as DNN_TARGET_CUDA_FP16
from darkpy.compat.dnn_net import Net as Net
from darkpy.compat.dnn_net import readNet as readNet
from darkpy.compat.dnn_net import readNetFromDarknet as readNetFromDarknet
from darkpy.compat.indices import indices

DNN_BACKEND_DEFAULT, DNN_BACKEND_HALIDE, DNN_BACKEND_INFERENCE_ENGINE = 0, 1, 2
DNN_BACKEND_OPENCV, DNN_BACKEND_VKCOM, DNN_BACKEND_CUDA = 3, 4, 5
DNN_BACKEND_WEBNN, DNN_BACKEND_TIMVX, DNN_BACKEND_CANN = 6, 7, 8
DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16, DNN_TARGET_MYRIAD, DNN_TARGET_VULKAN = 1, 2, 3, 4
DNN_TARGET_FPGA, DNN_TARGET_HDDL = 5, 8
DNN_TARGET_NPU, DNN_TARGET_CPU_FP16 = 9, 10


def NMSBoxes(*arguments: Any, **keywords: Any) -> Any:
    """OpenCV's, with indices that suit older scripts too."""
    kept = __getattr__("NMSBoxes")(*arguments, **keywords)
    return indices(kept) if len(kept) else kept


def __getattr__(name: str) -> Any:
    try:
        if not name.startswith("__"):
            return getattr(importlib.import_module("cv2").dnn, name)
    except ImportError:
        raise AttributeError(f"dnn.{name} is OpenCV's own: pip install opencv-python") from None
    raise AttributeError(name)
