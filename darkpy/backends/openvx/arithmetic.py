"""Fixed-point numbers. An integer `n` at position `p` stands for `n / 2**p`.

The integers are held in float64, so that NumPy's matrix product can sum them. That is exact below
2**53, which a sum of 2**22 products of 16-bit numbers and a 48-bit bias cannot reach.
"""

import math
from typing import NamedTuple

import numpy as np

from darkpy.graph.reference import Doubles

LONGEST_SUM = 1 << 22  # products
LOWEST_POSITION, HIGHEST_POSITION = -16, 24
ROUNDINGS = {"nearest": np.rint, "zero": np.trunc}  # `rint` takes ties to the even neighbour
OVERFLOWS = "saturate", "wrap"


class Format(NamedTuple):
    """A two's complement integer of so many bits, at a position."""

    bits: int
    position: int

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        half_range = 2.0 ** (self.bits - 1 - self.position)
        return -half_range, half_range - 2.0**-self.position

    def rounded(self, values: Doubles, rounding: str) -> Doubles:
        whole = ROUNDINGS[rounding](np.ldexp(values, self.position))
        return np.asarray(np.ldexp(whole, -self.position))

    def holds(self, values: Doubles) -> bool:
        low, high = self.limits
        return bool(low <= values.min(initial=0) and values.max(initial=0) <= high)

    def confined(self, values: Doubles, overflow: str) -> Doubles:
        """`values`, which are rounded already, within the limits."""
        low, high = self.limits
        saturated = np.clip(values, low, high)
        if overflow == "saturate":
            return saturated
        finite = np.where(np.isfinite(values), values, saturated)
        return (finite % (-2 * low) - low) % (-2 * low) + low

    def loaded(self, values: np.ndarray) -> Doubles:
        """As a host converts weights and images: to the nearest value that there is."""
        return self.confined(self.rounded(values.astype(np.float64), "nearest"), "saturate")


def fitting_position(peak: float, bits: int) -> int:
    """The highest position at which sizes up to `peak` fit.

    It stops at `bits + 3`, so that two such positions leave an accumulator room for its bias.
    """
    greatest = 2 ** (bits - 1) - 1
    position = math.floor(math.log2(greatest / peak)) if peak else math.inf
    return int(max(LOWEST_POSITION, min(position, bits + 3)))
