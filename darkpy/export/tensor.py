"""A value in an ONNX graph that acts enough like an array for NumPy code to be traced."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin

from darkpy.layers.heads.base import sigmoid, softmax

UFUNCS = {
    "add": "Add",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "greater": "Greater",
    "invert": "Not",
    "less": "Less",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "power": "Pow",
    "sqrt": "Sqrt",
    "subtract": "Sub",
}
END = 2**31 - 1  # of a slice


class Tape:
    """The nodes and constants so far. A loop's body has its own, with its parent's `numbers`."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.numbers, self.scope = numbers or itertools.count(), "net"

    def constant(self, values: Any) -> str:
        """Numbers become float32, and lists of them int64. Arrays keep to their kind."""
        array = np.asarray(values, np.int64 if isinstance(values, list) else None)
        floating = array.dtype.kind == "f" or type(values) is int
        name = f"{self.scope}/constant{next(self.numbers)}"
        array = array.astype(np.float32, copy=False) if floating else array
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def calls(self, operator: str, outputs: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        stem = f"{self.scope}/{operator}{next(self.numbers)}"
        names = [f"{stem}.{number}" for number in range(outputs)]
        given = [
            x.name if isinstance(x, Tensor) else "" if x is None else self.constant(x)
            for x in inputs
        ]
        self.nodes.append(onnx.helper.make_node(operator, given, names, stem, **attributes))
        return [Tensor(self, name) for name in names]

    def name(self, tensor: Tensor, name: str) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [tensor.name], [name], name))


class Tensor(NDArrayOperatorsMixin):
    """It knows its `shape`, with -1 for the batch, only if that was given or set by `reshape`."""

    def __init__(self, tape: Tape, name: str, shape: tuple[int, ...] = ()) -> None:
        self.tape, self.name, self.shape = tape, name, shape

    def call(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        return self.tape.calls(operator, 1, self, *others, **attributes)[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        assert method == "__call__" and not options
        if ufunc is np.square:
            return self * self
        return self.tape.calls(UFUNCS[ufunc.__name__], 1, *inputs)[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.where:
            return self.tape.calls("Where", 1, *arguments)[0]
        assert function is np.concatenate
        return self.tape.calls("Concat", 1, *arguments[0], **options)[0]

    def __getitem__(self, key: Any) -> Tensor:
        """Slices of the first axes, or after an ellipsis of the last."""
        last = key[0] is ...
        parts = key[last:]
        starts, ends = [p.start or 0 for p in parts], [p.stop or END for p in parts]
        axes = [axis - last * len(parts) for axis in range(len(parts))]
        return self.call("Slice", starts, ends, axes, [p.step or 1 for p in parts])

    def reshape(self, *shape: int) -> Tensor:
        return Tensor(self.tape, self.call("Reshape", list(shape)).name, shape)

    def transpose(self, *order: int) -> Tensor:
        shape = tuple(self.shape[axis] for axis in order) if self.shape else ()
        return Tensor(self.tape, self.call("Transpose", perm=order).name, shape)

    def take(self, indices: Any, axis: int = 0) -> Tensor:
        return self.call("Gather", indices, axis=axis)

    def clip(self, low: float, high: float) -> Tensor:
        return self.call("Clip", low, high)

    def max(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.call("ReduceMax", [axis], keepdims=keepdims)

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.call("ReduceSum", [axis], keepdims=keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.call("ReduceMean", [axis], keepdims=keepdims)


sigmoid.register(Tensor, lambda x: x.call("Sigmoid"))
softmax.register(Tensor, lambda x: x.call("Softmax", axis=-1))
