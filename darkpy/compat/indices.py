"""Indices that suit scripts from before and after OpenCV 4.5.4.

Until then they came as a column, and scripts read each as `i[0]`. Now they come as a row.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class _Index(np.int32):
    def __getitem__(self, key: Any) -> Any:
        return np.int32(self) if key == 0 else super().__getitem__(key)


class _Indices(np.ndarray):
    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __iter__(self) -> Iterator[Any]:
        plain = np.asarray(self)
        return map(_Index, plain) if self.ndim == 1 and self.dtype == np.int32 else iter(plain)


def indices(numbers: ArrayLike) -> np.ndarray:
    return np.array(numbers, np.int32).ravel().view(_Indices)
