"""Unsigned integers that are in the same order as some values, and the way back from them."""

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, U8, U16, U32, U64, DType
from fusetrace.ir.nodes import coordinates

_UNSIGNED = {8: U8, 16: U16, 32: U32, 64: U64}


def with_number(b: Builder, op: str, operand: int, number: int) -> int:
    """The op of the operand and a constant."""
    constant = b.full_like(operand, number)
    return b.compare(op, operand, constant) if op in ("lt", "ge", "eq") else b.map(op, operand, constant)


def places(b: Builder, like: int, dtype: DType) -> int:
    """Each element's coordinate along the last axis."""
    return b.iota(b[like].shape, coordinates(b[like].shape)[-1], dtype)


def sortable_type(dtype: DType) -> DType:
    """One that holds all its values, and whose bit patterns are laid out in the usual way."""
    if dtype.is_float:
        return dtype if dtype in (F16, BF16, F64) else F32
    return {"int": I32, "uint": U32}[dtype.kind] if dtype.bits < 8 else U8 if dtype == BOOL else dtype


def key_of(b: Builder, x: int) -> int:
    """As wide as a sortable `x`. Floats are in their total order: from a NaN with its sign bit set to one without."""
    dtype = b[x].dtype
    bits, sign = b.map("bitcast", x, dtype=_UNSIGNED[dtype.bits]), 1 << dtype.bits - 1
    if dtype.is_float:
        return b.where(with_number(b, "ge", bits, sign), b.map("not", bits), with_number(b, "xor", bits, sign))
    return with_number(b, "xor", bits, sign) if dtype.kind == "int" else bits


def value_of(b: Builder, key: int, dtype: DType) -> int:
    """The inverse of `key_of`."""
    sign = 1 << dtype.bits - 1
    if dtype.is_float:
        key = b.where(with_number(b, "ge", key, sign), with_number(b, "xor", key, sign), b.map("not", key))
    return b.map("bitcast", with_number(b, "xor", key, sign) if dtype.kind == "int" else key, dtype=dtype)


def key_with_ties(b: Builder, x: int) -> int:
    """As `lax.sort` compares: the two zeros are equal, and all NaNs are equal and last."""
    key = key_of(b, x)
    if not b[x].dtype.is_float:
        return key
    bits = b[key].dtype.bits
    key = b.where(with_number(b, "eq", x, 0), b.full_like(key, 1 << bits - 1), key)
    return b.where(b.compare("ne", x, x), b.full_like(key, (1 << bits) - 1), key)


# A float has as many bit patterns for NaNs as two full mantissas have. Half of those codes are moved to the middle of
# the order, for the zeros. Each zero and each NaN then gets one from its place and its sign, so ties keep their order
# with no index beside the key. Only a NaN's payload is lost.


def _layout(dtype: DType) -> tuple[int, int]:
    """The bit patterns of infinity and of the sign."""
    return dtype.to_bits(float("inf")), 1 << dtype.bits - 1


def unique_code(b: Builder, x: int) -> int:
    """For float32s or float64s, in rows of up to 2**21."""
    (infinity, sign), word = _layout(b[x].dtype), _UNSIGNED[b[x].dtype.bits]
    bits = b.map("bitcast", x, dtype=word)
    size, is_negative = with_number(b, "and", bits, sign - 1), with_number(b, "ge", bits, sign)
    tie = b.map("add", with_number(b, "mul", places(b, x, word), 2), b.convert(is_negative, word))
    code = b.where(is_negative, b.map("sub", b.full_like(size, infinity), size), with_number(b, "add", size, sign - 1))
    code = b.where(with_number(b, "eq", size, 0), with_number(b, "add", tie, infinity), code)
    return b.where(with_number(b, "ge", size, infinity + 1), with_number(b, "add", tie, infinity + sign), code)


def decoded(b: Builder, code: int) -> int:
    """The inverse of `unique_code`."""
    dtype = F64 if b[code].dtype == U64 else F32
    infinity, sign = _layout(dtype)
    tie_sign = with_number(b, "shift_left", code, dtype.bits - 1)
    nan = with_number(b, "or", tie_sign, dtype.to_bits(float("nan")))
    below = b.where(
        with_number(b, "lt", code, infinity), b.map("sub", b.full_like(code, sign + infinity), code), tie_sign
    )
    above = b.where(with_number(b, "lt", code, infinity + sign), with_number(b, "sub", code, sign - 1), nan)
    return b.map("bitcast", b.where(with_number(b, "lt", code, sign), below, above), dtype=dtype)


def halves(b: Builder, key: int) -> list[int]:
    """Keys of at most 32 bits that order alike, the most significant first."""
    if b[key].dtype != U64:
        return [key]
    return [b.convert(with_number(b, "shift_right_logical", key, 32), U32), b.convert(key, U32)]
