"""What is known of a routine's integers: their bounds, and which are fields of loaded words, as packed weights are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes

from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Index, constant, of
from fusetrace.ir.kernel.ops import ConstantOp, ExtractOp, IotaOp, KernelOp, MapOp, walk
from fusetrace.ir.kernel.values import Digit, Value

_SHIFTS = ("shift_right_arithmetic", "shift_right_logical")
_HALF_BITS = 16


@dataclass(frozen=True)
class Field:
    """The value `offset` plus `width` bits of a loaded element, from bit `shift` on."""

    element: ExtractOp
    shift: Index
    width: int
    """0 where the bits above it are not known to be zero."""
    is_signed: bool = False
    offset: int = 0


class Integers:
    def __init__(self, body: Sequence[KernelOp]) -> None:
        self.bounds: dict[Value, tuple[int, int]] = {}
        """The least and the greatest of each."""
        self._indices: dict[Value, Index] = {}
        self._fields: dict[Value, Field] = {}
        for op in walk(body):
            for value in op.results:
                if isinstance(value.element, DType) and value.element.is_integer:
                    self._learn(op, value)

    def field(self, value: Value, digit: Digit) -> Field | None:
        """If its neighbours along the digit are the same field of neighbouring elements, within a half of each."""
        found = self._fields.get(value)
        if found is None or not 0 < found.width <= 7 + found.is_signed or digit.var in found.shift.variables:
            return None
        place, unit = (
            found.element.index,
            math.gcd(_HALF_BITS, found.shift.constant, *(factor for _, factor in found.shift.terms)),
        )
        is_in_order = place.stride(digit.var) == 1 and (place - of(digit.var)).residue(2) == 0
        return found if is_in_order and found.width <= unit else None

    def _learn(self, op: KernelOp, value: Value) -> None:
        limits, found = (
            ml_dtypes.iinfo(value.dtype.numpy),
            _result_bounds(op, [self.bounds.get(each) for each in op.operands]),
        )
        has_not_wrapped = found is not None and limits.min <= found[0] and found[1] <= limits.max
        self.bounds[value] = found if found and has_not_wrapped else (int(limits.min), int(limits.max))
        if (
            isinstance(op, ExtractOp)
            and op.operands[0].is_packed
            and not value.is_packed
            and value.dtype.bits in (8, 16, 32)
        ):
            self._fields[value] = Field(op, constant(0), value.dtype.bits, value.dtype.kind == "int")
        elif isinstance(op, IotaOp) and not op.positions:
            self._indices[value] = op.index
        elif found and has_not_wrapped and found[0] == found[1]:
            self._indices[value] = constant(found[0])
        elif isinstance(op, MapOp) and has_not_wrapped and op.op == "convert" and op.operands[0] in self._indices:
            self._indices[value] = self._indices[op.operands[0]]
        elif isinstance(op, MapOp) and (field := self._field_of(op, has_not_wrapped)):
            self._fields[value] = field

    def _field_of(self, op: MapOp, has_not_wrapped: bool) -> Field | None:
        operands = sorted(op.operands, key=self._indices.__contains__) if op.op in ("and", "add") else op.operands
        field, other = self._fields.get(operands[0]), self._indices.get(operands[-1])
        if field is None or op.op == "convert":
            return field if has_not_wrapped else None
        if other is None:
            return None
        bits, number = field.element.result.dtype.bits, None if other.terms else other.constant
        if op.op in ("add", "sub") and number is not None and has_not_wrapped:
            return replace(field, offset=field.offset + (number if op.op == "add" else -number))
        if field.offset:
            return None
        if op.op in _SHIFTS and field.width == bits and other.low >= 0 and other.high < bits:
            is_clean = number is not None and not field.is_signed and op.op == "shift_right_logical"
            return Field(field.element, other, bits - other.constant if is_clean else 0)
        if op.op == "and" and number is not None and number > 0 and number & (number + 1) == 0:
            width = min(number.bit_length(), field.width or bits)
            return Field(field.element, field.shift, width) if field.shift.high + number.bit_length() <= bits else None
        return None


def _result_bounds(op: KernelOp, operands: Sequence[tuple[int, int] | None]) -> tuple[int, int] | None:
    if isinstance(op, ConstantOp):
        return (int(op.result.dtype.from_bits(op.bits)),) * 2
    if isinstance(op, IotaOp) and not op.positions:
        return op.index.low, op.index.high
    match op.op if isinstance(op, MapOp) else "", operands:
        case "convert", [only]:
            return only
        case "add", [(low, high), (other_low, other_high)]:
            return low + other_low, high + other_high
        case "sub", [(low, high), (other_low, other_high)]:
            return low - other_high, high - other_low
        case "select", [_, (low, high), (other_low, other_high)]:
            return min(low, other_low), max(high, other_high)
        case "and", [(low, high), (other_low, other_high)] if max(low, other_low) >= 0:
            return 0, min(most for least, most in ((low, high), (other_low, other_high)) if least >= 0)
        case "shift_right_arithmetic" | "shift_right_logical" as name, [(low, high), (shift, same)] if (
            0 <= shift == same
        ):
            is_logical = name == "shift_right_logical"
            if shift < op.result.dtype.bits and (low >= 0 if is_logical else op.result.dtype.kind == "int"):
                return low >> shift, high >> shift
    return None
