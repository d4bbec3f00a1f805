"""How an output gets from the device to the host: whole, or only its likeliest rows."""

import numpy as np
import torch
from torch import Tensor

from darkpy.backends.interface import Sieve
from darkpy.backends.torch.queues import Mirror, Queue
from darkpy.graph.ops import Shape

LIKELIEST = 256  # rows for each image


class Outlet:
    """Copies all of an output to `array`."""

    def __init__(self, queue: Queue, batch: int, shape: Shape, channels_last: bool) -> None:
        self._axes = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
        self._whole = Mirror(queue, [(batch, *shape)[axis] for axis in self._axes])
        self.array = self._whole.array

    def fill(self, output: Tensor) -> None:
        """The part that is recorded."""
        self._whole.tensor.copy_(output.permute(self._axes))

    def download(self) -> None:
        self._whole.download()


class SievedOutlet(Outlet):
    """Copies a fixed number of the likeliest rows, since a recorded pass cannot vary a size."""

    def __init__(self, queue: Queue, batch: int, shape: Shape, sieve: Sieve) -> None:
        super().__init__(queue, batch, shape, channels_last=True)
        self._queue, self._width, self._column = queue, sieve.width, sieve.column
        self._rows = Mirror(queue, (batch * LIKELIEST, sieve.width))
        self._places = Mirror(queue, (batch * LIKELIEST,), torch.int64)

    def fill(self, output: Tensor) -> None:
        super().fill(output)
        rows = self._whole.tensor.view(-1, self._width)
        places = rows[:, self._column].topk(len(self._places.array), sorted=False).indices
        self._places.tensor.copy_(places)
        self._rows.tensor.copy_(rows.index_select(0, places))

    def download(self) -> None:
        self._rows.download()
        self._places.download()

    def complete(self, floor: float) -> None:
        """Once the queue is done, makes `array` hold every row that is above `floor`."""
        if (self._rows.array[:, self._column] <= floor).any():
            rows = self.array.reshape(-1, self._width)
            rows[:, self._column] = -np.inf
            rows[self._places.array] = self._rows.array
        else:  # the rows that stayed behind may be above it too
            with self._queue.adding():
                super().download()
            self._queue.wait()


def outlet_for(
    queue: Queue, batch: int, shape: Shape, channels_last: bool, sieve: Sieve | None
) -> Outlet:
    if sieve and shape.size > LIKELIEST * sieve.width:
        return SievedOutlet(queue, batch, shape, sieve)
    return Outlet(queue, batch, shape, channels_last)
