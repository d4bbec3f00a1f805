"""LLVM instructions on float32 vectors: what the intrinsics are built from."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from darkpy.jit.language import TARGET

LANES = TARGET.lanes
FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
MASK = ir.VectorType(ir.IntType(1), LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
FUSABLE = ("contract",)  # a multiply and an add may become one instruction; NaN keeps its meaning

Value = Any  # an llvmlite value


def call(builder: Any, name: str, result: Any, arguments: Sequence[Value]) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def constant(value: float) -> Value:
    return VECTOR([float(value)] * LANES)


def splat(builder: Any, scalar: Value) -> Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, INT_VECTOR(None))


def multiply_add(builder: Any, a: Value, b: Value, c: Value) -> Value:
    # Not llvm.fma, which is 20 times slower on a processor without the instruction.
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, [a, b, c])


def maximum(builder: Any, a: Value, b: Value) -> Value:
    """Gives `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def load(builder: Any, address: Value) -> Value:
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4)


def store(builder: Any, address: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(address, VECTOR.as_pointer()), align=4)


def store_all(builder: Any, pairs: Sequence[tuple[Value, Value]], count: Value) -> None:
    """Store at most the first `count` lanes of each (vector, address)."""
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), True) as (whole, part):
        with whole:
            for value, address in pairs:
                store(builder, address, value)
        with part:
            limit = splat(builder, builder.trunc(count, INT32))
            mask = builder.icmp_signed("<", INT_VECTOR(list(range(LANES))), limit)
            for value, address in pairs:
                arguments = [value, builder.bitcast(address, VECTOR.as_pointer()), INT32(4), mask]
                call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)


def prefetch(builder: Any, address: Value, level: int = 2) -> None:
    """Start fetching a line into that level of the cache. Any address is safe."""
    address = builder.inttoptr(address, cgutils.voidptr_t)
    call(
        builder, "llvm.prefetch.p0", ir.VoidType(), [address, INT32(0), INT32(4 - level), INT32(1)]
    )


class Array:
    """A Numba array argument of an intrinsic."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Value) -> None:
        self.context, self.builder = context, builder
        array = context.make_array(kind)(context, builder, value)
        self.data = array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def address(self, *index: Value, check: bool = True) -> Value:
        """Unlike NumPy's, a negative index does not wrap around."""
        builder = self.builder
        address = builder.bitcast(self.data, cgutils.voidptr_t)
        for position, size, stride in zip(index, self.shape, self.strides, strict=True):
            if check and TARGET.checked:
                with builder.if_then(builder.icmp_unsigned(">=", position, size), likely=False):
                    self.context.call_conv.return_user_exc(builder, IndexError)
            address = builder.gep(address, [builder.mul(position, stride)])
        return builder.bitcast(address, self.data.type)

    def item(self, *index: Value) -> Value:
        return self.builder.load(self.address(*index))

    def load(self, *index: Value) -> Value:
        return load(self.builder, self.address(*index))

    def store(self, value: Value, *index: Value) -> None:
        """Store the lanes that fall inside the last axis."""
        count = self.builder.sub(self.shape[-1], index[-1])
        store_all(self.builder, [(value, self.address(*index))], count)
