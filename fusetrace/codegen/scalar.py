"""Spells one scalar operation or constant in CUDA C.

A value lives widened in its dtype's register type: a narrow float as the float that equals it, and a narrow
integer sign-extended or zero-extended.
"""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from fusetrace.ir.dtypes import BF16, BOOL, F32, F64, DType
from fusetrace.ir.ops import OPS, Op


def expression(
    op: str,
    operands: Sequence[str],
    operand_dtypes: Sequence[DType],
    dtype: DType,
    attrs: tuple[int, ...] = (),
    *,
    rounded: bool = True,
) -> str:
    """A C expression of type `dtype.register`, free of undefined behaviour. The operands must be atoms.

    With `rounded=False`, a narrow float is left unrounded, for a caller that only encodes it.
    """
    row, source = OPS[op], operand_dtypes[-1]
    if not row.supports(source):
        raise ValueError(f"the op {op} does not take {source.name}")
    if op == "bitcast":
        return _bitcast(operands[0], source, dtype)
    if dtype == BF16 and row.bfloat16 and rounded:
        return row.bfloat16.format(*operands)
    if op == "convert":
        text, representable = _convert(operands[0], source, dtype)
    else:
        names = {"format": source, "register": source.register, "bits": source.bits, "f": "" if source == F64 else "f"}
        text = row.template(source).format(*operands, attrs=attrs, **names)
        representable = _is_exact(row, dtype)
    if representable or dtype == BOOL or dtype.bits >= 32 or (dtype.is_float and not rounded):
        return text
    return f"{dtype}::round({text})"


def keeps_its_register(source: DType, target: DType, *, rounded: bool) -> bool:
    """Whether a cast takes no instruction, as from bfloat16 to float32."""
    if source == target:
        return True
    is_left_unrounded = target.is_float and not rounded
    is_exact = target.bits >= 32 or is_left_unrounded or _holds_every_value(target, source)
    return source.register == target.register and is_exact


def literal(bits: int, dtype: DType) -> str:
    """The value with this bit pattern, as an atom of type `dtype.register`."""
    if dtype == BOOL:
        return "true" if bits else "false"
    text = _float_literal(bits, dtype) if dtype.is_float else _integer_literal(bits, dtype)
    return f"({text})" if text.startswith("-") else text


def prelude_files(ops: Collection[str], dtypes: Collection[DType]) -> tuple[str, ...]:
    """The files, in order, that define what these ops use. `dtypes` holds those of all operands and results."""
    files = ["formats.cuh"]
    if any(_is_small_float(dtype) for dtype in dtypes):
        files.append("small_formats.cuh")
    if ops:
        files.append("elementwise.cuh")
    if ops and any(dtype.is_integer for dtype in dtypes):
        files.append("integers.cuh")
    return (*files, *sorted({OPS[op].prelude for op in ops} - {""}))


def _is_small_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits <= 8


def _is_exact(row: Op, dtype: DType) -> bool:
    if _is_small_float(dtype):
        # Some of these lack -0, or a sign, or the integer above their largest value.
        return row.name in ("select", "max", "min", "clamp", "abs")
    return dtype.kind in row.exact


def _convert(operand: str, source: DType, target: DType) -> tuple[str, bool]:
    """The operand in the target's register type, and whether the target is sure to represent that value."""
    if source == target:
        return operand, True
    if target == BOOL:
        return f"{operand} != 0", True
    if source.is_float and target.is_integer:
        return f"saturating_cast<{target.register}, {target.bits}>({operand})", True
    if source == F64 and _is_small_float(target):
        # JAX rounds once here, but goes through float32 on the way to float16 and bfloat16.
        return f"narrow_to_odd({operand})", False
    text = operand if source.register == target.register else f"({target.register}){operand}"
    return text, _holds_every_value(target, source)


@cache
def _holds_every_value(target: DType, source: DType) -> bool:
    if target.is_integer:
        fits = source.kind == target.kind or source.kind == "uint"
        return source == BOOL or (fits and source.bits < target.bits)
    if source.bits > 8:
        return False
    values = np.arange(2 if source == BOOL else 2**source.bits, dtype=np.uint8).view(source.numpy)
    with np.errstate(all="ignore"):
        before = values.astype(np.float32)
        after = before.astype(target.numpy).astype(np.float32)
    same = (before == after) & (np.signbit(before) == np.signbit(after))
    return bool(np.all(same | (np.isnan(before) & np.isnan(after))))


def _bitcast(operand: str, source: DType, target: DType) -> str:
    if source.bits != target.bits:
        raise ValueError(f"cannot bitcast {source.name} to {target.name}: their widths differ")
    return operand if source == target else f"{target}::decode({source}::pattern({operand}))"


def _integer_literal(bits: int, dtype: DType) -> str:
    suffix = ("u" if dtype.kind == "uint" else "") + ("ll" if dtype.bits == 64 else "")
    value = bits % 2**dtype.bits
    if dtype.kind == "int" and value >= 2 ** (dtype.bits - 1):
        value -= 2**dtype.bits
    if dtype.bits >= 32 and value == -(2 ** (dtype.bits - 1)):
        return f"{value + 1}{suffix} - 1"  # C negates a positive literal, and this one would not fit.
    return f"{value}{suffix}"


def _float_literal(bits: int, dtype: DType) -> str:
    wide = F64 if dtype == F64 else F32
    with np.errstate(invalid="ignore"):
        value = dtype.from_bits(bits).astype(wide.numpy)
    if np.isnan(value):
        is_usual = dtype.bits >= 16 and bits == dtype.to_bits(np.nan)
        return f"{wide}::nan()" if is_usual else f"{dtype}::decode({bits:#x})"
    if np.isinf(value):
        return f"{'-' if value < 0 else ''}{wide}::infinity()"
    # These give the fewest digits that read back as the same value, whatever NumPy's print options are.
    if value == 0 or 1e-4 <= abs(value) < 1e9:
        digits = np.format_float_positional(value, trim="0")
    else:
        digits = np.format_float_scientific(value, trim="-")
    return digits if wide == F64 else f"{digits}f"
