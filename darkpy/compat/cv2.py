"""`from darkpy.compat import cv2` gives the user's own OpenCV, with darkpy's `dnn` in it."""

from typing import Any

from darkpy.compat import dnn
from darkpy.errors import needing

with needing("darkpy.compat.cv2", "pip install opencv-python"):
    import cv2 as _opencv

__version__ = _opencv.__version__
dnn_Net, dnn_Model = dnn.Net, dnn.Model
dnn_ClassificationModel, dnn_DetectionModel = dnn.ClassificationModel, dnn.DetectionModel


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [name for name in dir(_opencv) if not name.startswith("_")]
    if name.startswith("__"):  # such as __path__, which would make this pass for a package
        raise AttributeError(name)
    return getattr(_opencv, name)
