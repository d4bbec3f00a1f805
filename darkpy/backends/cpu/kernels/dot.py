"""Multiply two vectors of words and add each word's products to its sum, on any processor."""

from typing import Any

from llvmlite import ir

from darkpy.backends.cpu.kernels.arithmetic import Arithmetic
from darkpy.jit import emit
from darkpy.jit.emit import INT32, INT_VECTOR, LANES
from darkpy.jit.language import TARGET

BITS = 32 * LANES
SHORTS, BYTES = (ir.VectorType(ir.IntType(size), BITS // size) for size in (16, 8))


def spare_registers(arithmetic: Arithmetic) -> int:
    """Those that `add_products` needs besides its operands."""
    if not arithmetic.fixed or TARGET.dot_products == "vnni":
        return 0
    if TARGET.dot_products == "sdot" and arithmetic.per_word == 4:
        return 0
    return arithmetic.per_word // 2  # a product, and for bytes a vector of ones


def add_products(
    builder: Any, arithmetic: Arithmetic, sums: emit.Value, inputs: emit.Value, weights: emit.Value
) -> emit.Value:
    """The operands are typed as float32 vectors. In fixed point, `sums` is an int32 vector."""
    if not arithmetic.fixed:
        return emit.multiply_add(builder, inputs, weights, sums)
    in_bytes = arithmetic.per_word == 4
    a, b = (builder.bitcast(words, BYTES if in_bytes else SHORTS) for words in (inputs, weights))
    if TARGET.dot_products == "vnni":
        name = "vpdpbusd" if in_bytes else "vpdpwssd"
        return emit.call(builder, f"llvm.x86.avx512.{name}.{BITS}", INT_VECTOR, [sums, a, b])
    if TARGET.dot_products == "sdot" and in_bytes:
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_VECTOR, [sums, a, b])
    if TARGET.dot_products == "pairs":
        return builder.add(sums, _sum_pairs(builder, a, b))
    return builder.add(sums, _portable(builder, a, b, arithmetic))


def _sum_pairs(builder: Any, a: emit.Value, b: emit.Value) -> emit.Value:
    """x86 without VNNI, whose multiplications add only neighbouring pairs."""
    of_bytes, of_shorts = {
        256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[BITS]
    if a.type == BYTES:
        a = emit.call(builder, f"llvm.x86.{of_bytes}", SHORTS, [a, b])
        b = SHORTS([1] * SHORTS.count)
    return emit.call(builder, f"llvm.x86.{of_shorts}", INT_VECTOR, [a, b])


def _portable(builder: Any, a: emit.Value, b: emit.Value, arithmetic: Arithmetic) -> emit.Value:
    per_word = arithmetic.per_word
    wide = ir.VectorType(INT32, LANES * per_word)
    widen_input = builder.zext if arithmetic.input_offset else builder.sext
    products = builder.mul(widen_input(a, wide), builder.sext(b, wide))
    total = INT_VECTOR(None)
    for place in range(per_word):
        lanes = INT_VECTOR(list(range(place, wide.count, per_word)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total
