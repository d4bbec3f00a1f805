"""The kinds of product that the micro-kernel can sum: float32, and block fixed point.

A word is 32 bits: one float32, two 16-bit integers or four 8-bit ones. In fixed point, a run of
neighbouring channels is a block. It is stored as its integers' words and then one float32 scale,
so that value = integer * scale. Arrays of blocks are typed as float32, whatever the words hold.
"""

from typing import NamedTuple

from darkpy.jit import target

LARGEST_BLOCK = 256  # channels

# By Cauchy-Schwarz a dot product is at most the product of its operands' Euclidean lengths. These
# two multiply to less than 2**31, even after rounding has added sqrt(LARGEST_BLOCK) / 2 to each.
INPUT_LENGTH = 32700
WEIGHT_LENGTH = 65400


class Arithmetic(NamedTuple):
    name: str
    per_word: int  # values in a word
    input_peak: int = 0  # the largest integers, in magnitude
    weight_peak: int = 0
    input_offset: int = 0  # added to every input, where the instruction takes them unsigned

    @property
    def fixed(self) -> bool:
        return self.per_word > 1

    @property
    def weight_extras(self) -> int:
        """A block of weights ends with its scale. It starts with what any offset adds to a sum."""
        return 2 if self.input_offset else 1


FLOAT32 = Arithmetic("float32", per_word=1)


def named(name: str) -> Arithmetic:
    """As this processor does it."""
    if name == "float32":
        return FLOAT32
    if name == "int16":
        return Arithmetic(name, per_word=2, input_peak=32700, weight_peak=32700)
    machine = target.current()
    return Arithmetic(
        name,
        per_word=4,
        input_peak=127,
        # AVX2 adds pairs of products in 16 bits, and saturates in silence past 2 * 255 * 64.
        weight_peak=64 if machine.dot_products == "pairs" else 127,
        input_offset=128 if machine.x86 else 0,
    )
