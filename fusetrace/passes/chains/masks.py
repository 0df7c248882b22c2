"""Finds the masks that make a kernel's terms vanish, so that tiles in which they are false can be skipped."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.index import Index, Var, constant, of
from fusetrace.ir.section import Load, ReduceValue
from fusetrace.passes.chains.rules import axes_of
from fusetrace.passes.chains.values import Values

FAR_BELOW = -6e4
"""An exponent with such a fill in it is taken to lie far below any without. Float16's lowest value just counts."""
_LEAST_REUSE = 4
"""An added array is searched for fills only if each element serves so many of the square's."""
_SMALL_SQUARE = 1 << 22


class Masks(NamedTuple):
    conditions: tuple[int, ...]
    needed: int
    """A boolean. An element where it is false adds nothing to any sink."""


def find_masks(values: Values, folds: Sequence[int], axes: Sequence[Var]) -> Masks:
    """`axes` are those of the square."""
    terms = [values[each].operands[0] for each in folds]
    bounds = [_Bounds(values, *each) for each in _candidates(values, terms, axes).items()]
    decisive = [each for each in bounds if all(map(each.vanishes, folds))]
    needed = _all(values, [each.mask for each in decisive])
    for exponent, highest in dict.fromkeys(pair for each in decisive for pair in each.assumptions):
        # In a row that has only fills, they are all at the maximum, and each counts.
        candidates = _candidates(values, [exponent], axes).items()
        visible = _all(values, [mask for mask, added in candidates if _Bounds(values, mask, added).of(exponent)])
        needed = values.map("or", needed, values.map("not", _has_any(values, visible, axes_of(values[highest]))))
    return Masks(tuple(each.mask for each in decisive), needed)


def _all(values: Values, masks: Sequence[int]) -> int:
    return functools.reduce(functools.partial(values.map, "and"), masks, values.literal(True, BOOL))


def _candidates(values: Values, roots: Sequence[int], axes: Sequence[Var]) -> dict[int, int | None]:
    """Each mask, with the added array if it says where that has no fill."""
    found: dict[int, int | None] = {}
    for value_id in values.upstream(roots, lambda each: values.is_fold(each) or not values.is_of_sources[each]):
        op, operands = values.op(value_id), values[value_id].operands
        if op == "select" and values.is_of_sources[value_id]:
            found[operands[0]] = None
        for added in operands if op == "add" and values.is_of_sources[value_id] else ():
            stored = values[added].operands[0] if values.op(added) == "convert" else added
            reuse = math.prod(axis.extent for axis in axes if axis not in values.varies[added])
            if isinstance(values[stored], Load) and values[stored].dtype.is_float and reuse >= _LEAST_REUSE:
                found[values.map("not", values.map("le", added, values.literal(FAR_BELOW)))] = added
    return {
        mask: added
        for mask, added in found.items()
        if not values.is_of_sources[mask] and not any(map(values.is_fold, values.upstream([mask])))
    }


class _Bounds:
    """What is known of each value where one mask is false: that it is 0, or about some very low number, or nothing."""

    def __init__(self, values: Values, mask: int, added: int | None) -> None:
        self._values, self.mask = values, mask
        self._known: dict[int, float | None] = {} if added is None else {added: FAR_BELOW}
        self.assumptions: list[tuple[int, int]] = []
        """(x, max(x)): it takes that maximum to be far above the fill."""

    def vanishes(self, fold: int) -> bool:
        value = self._values[fold]
        bound = self.of(value.operands[0])
        if not isinstance(value, ReduceValue) or value.reducer.is_sum:
            return bound == 0
        self.assumptions.append((value.operands[0], fold))
        return value.reducer.op == "max" and bool(bound)

    def of(self, value_id: int) -> float | None:
        if value_id not in self._known:
            bound = self._bound(value_id) if self._values[value_id].dtype.is_float else None
            self._known[value_id] = bound if bound is not None and (bound == 0 or bound <= FAR_BELOW) else None
        return self._known[value_id]

    def _bound(self, value_id: int) -> float | None:
        values, op, operands = self._values, self._values.op(value_id), self._values[value_id].operands
        if not op:
            return values.number(value_id)
        if op == "select" and operands[0] == self.mask:
            return self.of(operands[2])
        bounds = [self.of(each) for each in operands[op == "select" :]]
        lows = [each for each in bounds if each]
        match op:
            case "select" | "add" | "sub" | "neg" if all(each == 0 for each in bounds):
                return 0
            case "select" if len(lows) == 2:
                return max(lows)
            case "add" if lows:
                return min(lows)
            case "mul" if 0 in bounds:
                return 0
            case "mul" if bounds[0] and (scale := values.number(operands[1]) or 0) > 0:
                return bounds[0] * scale
            case "convert" | "round_to_tf32":
                return bounds[0]
            case "fast_div" if bounds[0] == 0:
                return 0
            case "fast_exp" | "fast_logistic" if lows:
                return 0
            case "shifted_exp2" if bounds[0] and bounds[0] * (values.number(operands[2]) or 0) <= FAR_BELOW:
                self.assumptions.append((operands[0], values[operands[1]].operands[0]))
                return 0
        return None


def _has_any(values: Values, visible: int, axes: Sequence[Var]) -> int:
    """A boolean that is true only if the mask is true somewhere along these axes, and nearly always then."""
    walked, other = values.sides if values.sides[0] in axes else values.sides[::-1]
    if not values.is_square(visible):
        return values.extreme("or", visible, axes)
    places: list[Index] = [constant(0), constant(walked.extent - 1)]
    if other.extent <= walked.extent:
        places += [of(other), of(other) + (walked.extent - other.extent)]
    witnesses = (values.at(visible, walked, each) for each in places)
    witnessed = functools.reduce(functools.partial(values.map, "or"), witnesses)
    reads_a_square = any(
        isinstance(values[each], Load) and values.is_square(each) for each in values.upstream([visible])
    )
    if not values.number(witnessed) and (reads_a_square or walked.extent * other.extent <= _SMALL_SQUARE):
        return values.extreme("or", visible, axes)
    return witnessed
