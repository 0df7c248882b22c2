"""What tensor cores can multiply, and how their operands lie in memory."""

from dataclasses import dataclass
from typing import Any

from fusetrace.ir.dtypes import BF16, F16, F32, FP8, I4, I8, U4, U8, DType
from fusetrace.ir.index import Index

ROW_BYTES = 128
"""Of a row of an operand's tile. It spans all the banks of shared memory."""
INSTRUCTION_BYTES = 32
"""What one instruction takes of each row and column, along the summed axis."""
SWIZZLE_ROWS = 8
"""Within each run of this many rows, the 16-byte chunks of every row are in another order."""
WARPGROUP = 128
"""The threads that issue a `wgmma` together."""
WARPGROUP_ROWS = 64
MOST_DIMENSIONS, LONGEST_BOX = 5, 256
"""Of a tensor map."""

HARDWARE_FP8 = FP8[:2]
"""float8_e4m3fn and float8_e5m2."""
_LEVELS = ("DEFAULT", "HIGH", "HIGHEST")
"""The names of `lax.Precision`. The IR loads without JAX."""
_BY_ALGORITHM = {"TF32_TF32_F32": F32, "BF16_BF16_F32": BF16, "F16_F16_F32": F16}

Formats = tuple[DType, DType]
"""The types in which tensor cores take two operands. Here float32 stands for tf32, which has 10 bits of mantissa."""


def operand_formats(left: DType, right: DType, result: DType, precision: Any) -> Formats | None:
    """The narrowest that are as precise as the program asks. None if tensor cores have none."""
    if result.is_integer:
        for wide, narrow in ((I8, I4), (U8, U4)):
            if {left, right} <= {wide, narrow} and result.bits <= 32:
                return wide, wide
        return None
    if not result.is_float or 64 in (left.bits, right.bits, result.bits):
        return None
    levels = _names(precision)
    if levels and levels[0] not in _LEVELS:
        named = _BY_ALGORITHM.get(levels[0])
        return (named, named) if named else None
    # Sums of fp8 products keep only about 14 bits. As bfloat16, the same values keep all of float32's.
    if left in HARDWARE_FP8 and right in HARDWARE_FP8 and "HIGHEST" not in levels:
        return left, right
    if all(each == BF16 or each.bits <= 8 for each in (left, right)):
        return BF16, BF16
    if all(each in (F16, I8, U8, I4, U4, *HARDWARE_FP8) for each in (left, right)):
        return F16, F16
    return (F32, F32) if left.is_float and right.is_float and "HIGHEST" not in levels else None


def is_default(precision: Any) -> bool:
    return set(_names(precision)) <= {_LEVELS[0]}


def _names(precision: Any) -> list[str]:
    levels = precision if type(precision) is tuple else [precision]
    return [getattr(each, "name", "") for each in levels if each is not None]


def interleaved(term: Index) -> Index:
    """Where a term of a tf32 operand must lie, if the other operand is a product's sums in registers.

    A thread has two neighbouring columns of those, and the instruction takes them for terms that are 4 apart.
    """
    return term // 8 * 8 + term % 2 * 4 + term % 8 // 2


@dataclass(frozen=True)
class OperandTile:
    """One side's operand for one step of the sum, in shared memory. It is cut into *slabs*, with rows of 128 bytes."""

    dtype: DType
    lines: int
    """The product's rows, or its columns."""
    depth: int
    """The terms of the sum."""
    is_transposed: bool
    """The lines are the contiguous axis. Tensor cores allow that for 16-bit types only."""

    @property
    def row_length(self) -> int:
        return 8 * ROW_BYTES // self.dtype.bits

    @property
    def flipped(self) -> "OperandTile":
        """The same bytes, for a sum that runs along its lines."""
        return OperandTile(self.dtype, self.depth, self.lines, not self.is_transposed)

    def address(self, line: Index, term: Index) -> Index:
        """In elements, before the swizzle."""
        along, across, rows = (line, term, self.depth) if self.is_transposed else (term, line, self.lines)
        return (along // self.row_length * rows + across) * self.row_length + along % self.row_length


@dataclass(frozen=True)
class TensorMap:
    """Tells Hopper's copy engine (TMA) how an array is laid out. The engine fetches a *box* of it at a time.

    The dimensions run from the contiguous one outward. A box spans only the first two, and is zero outside the array.
    """

    buffer: int
    """The array's position among the kernel's buffers."""
    dtype: DType
    """Elements of float32 are rounded to tf32 on the way."""
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """Like the offset, they count elements."""
    box: tuple[int, int]
