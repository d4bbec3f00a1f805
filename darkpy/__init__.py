"""Darknet in Python: run and train Darknet models from their own files."""

import importlib
from typing import TYPE_CHECKING, Any

from darkpy.errors import DarkpyError

if TYPE_CHECKING:
    from darkpy.export.model import export_onnx
    from darkpy.export.pytorch import to_torch
    from darkpy.model import Model, Prediction, load
    from darkpy.projects.create import init
    from darkpy.projects.grow import add
    from darkpy.training.evaluation import evaluate
    from darkpy.training.text import generate
    from darkpy.training.trainer import train
    from darkpy.vision.detections import Detections
    from darkpy.watching import watch

__version__ = "0.2.0"
__all__ = [
    "DarkpyError",
    "Detections",
    "Model",
    "Prediction",
    "add",
    "evaluate",
    "export_onnx",
    "generate",
    "init",
    "load",
    "to_torch",
    "train",
    "watch",
]

# Imported on first use, so that detecting does not wait for the training code to load.
_HOMES = {
    "Detections": "vision.detections",
    "Model": "model",
    "Prediction": "model",
    "add": "projects.grow",
    "evaluate": "training.evaluation",
    "export_onnx": "export.model",
    "generate": "training.text",
    "init": "projects.create",
    "load": "model",
    "to_torch": "export.pytorch",
    "train": "training.trainer",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'darkpy' has no attribute {name!r}")
    return getattr(importlib.import_module(f"darkpy.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
