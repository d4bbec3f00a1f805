"""Repeat steps that were planned for one time step over all of them."""

from typing import Any

import numpy as np

from darkpy.backends.cpu.program import Call, Step
from darkpy.backends.cpu.views import Buffer, View


def repeated(body: list[Step], times: range, strides: dict[Buffer, int]) -> list[Step]:
    """Views of the buffers in `strides` move on by that much with each time step."""
    shared = []
    for step in body:
        rows = int(step.starts[-1])

        def over_time(value: Any, rows: int = rows) -> Any:
            if isinstance(value, View):
                offset = over_time(value.offset)
                if value.buffer in strides:
                    offset = offset + np.repeat(np.array(times) * strides[value.buffer], rows)
                return value._replace(offset=offset, shape=tuple(map(over_time, value.shape)))
            if isinstance(value, np.ndarray):
                return np.tile(np.broadcast_to(value, rows), len(times))
            return value

        calls = [
            Call(call.kernel, tuple(map(over_time, call.arguments)), over_time(call.when))
            for call in step.calls
        ]
        shared.append(step._replace(calls=calls))
    return [
        step._replace(starts=step.starts + turn * step.starts[-1])
        for turn in range(len(times))
        for step in shared
    ]
