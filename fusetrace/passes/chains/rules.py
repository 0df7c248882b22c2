"""The identities that let sums over the square run in one pass. Each holds in real arithmetic, for any operands."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fusetrace.ir.dtypes import BF16, BOOL, F16, F32, DType
from fusetrace.ir.index import Var, of
from fusetrace.ir.section import DotValue, MapValue, ReduceValue, Value
from fusetrace.passes.chains.factors import Factoriser, Factors
from fusetrace.passes.chains.values import Values, is_source

LOWEST = float(np.finfo(np.float32).min)
_WITNESSES = 32
_APPROXIMATIONS = {"exp": "fast_exp", "logistic": "fast_logistic", "div": "fast_div"}


def normalise(values: Values, roots: Sequence[int]) -> list[int]:
    """Every spelling of a mask becomes a `select`, and every division by something thin a product."""

    def rule(value: Value, operands: list[int]) -> int:
        if isinstance(value, MapValue) and value.dtype.is_float:
            for rewrite in (_as_select, _as_product):
                if (new := rewrite(values, value, operands)) is not None:
                    return new
        return values.like(value, values, operands)

    return values.rewritten(roots, rule)


def _as_select(values: Values, value: MapValue, operands: list[int]) -> int | None:
    """`f(select(c, 0, -1e9))` is `select(c, f(0), f(-1e9))`."""
    if value.op == "convert" and values[operands[0]].dtype == BOOL:
        return values.map("select", operands[0], *(values.literal(each, value.dtype) for each in (1, 0)))
    for place, operand in enumerate(operands if value.op in ("convert", "add", "sub", "mul", "neg") else ()):
        if values.op(operand) != "select" or None in (
            numbers := list(map(values.number, values[operand].operands[1:]))
        ):
            continue
        condition, *choices = values[operand].operands
        neutral = float(value.op == "mul")
        if numbers[1] == neutral:
            condition, choices = values.map("not", condition), choices[::-1]
        others = [*operands[:place], *operands[place + 1 :]]
        if neutral in numbers or 0 in numbers or None not in map(values.number, others):
            return values.map("select", condition, *(_with(values, value, operands, place, each) for each in choices))
    return None


def _with(values: Values, value: MapValue, operands: list[int], place: int, choice: int) -> int:
    if value.op == "mul" and values.number(choice) == 0:
        return choice
    return values.like(value, values, [*operands[:place], choice, *operands[place + 1 :]])


def _as_product(values: Values, value: MapValue, operands: list[int]) -> int | None:
    if value.op not in ("mul", "div") or value.dtype != F32 or not values.is_of_sources[operands[0]]:
        return None
    first, second = operands
    if value.op == "div" and not values.is_square(second):
        second = values.map("div", values.literal(1), second)
    elif value.op == "div":
        return None
    if values.op(first) == "mul" and None not in (values.number(second), values.number(values[first].operands[1])):
        both = values.map("mul", values[first].operands[1], second)
        if 2.0**-60 < abs(values.number(both) or 0) < 2.0**60:
            first, second = values[first].operands[0], both
    return values.map("mul", first, second)


def shift_by_running_maxima(values: Values, roots: Sequence[int]) -> list[int]:
    """`exp(x - c)` is `exp(x - max(x)) * exp(max(x) - c)`, where `c` is thin and is made from that maximum.

    A sum that is linear in the first factor need not wait for the maximum. It is rescaled as that grows.
    """
    maxima: dict[int, list[tuple[int, int, int, float]]] = {}

    def rule(value: Value, operands: list[int]) -> int:
        if isinstance(value, ReduceValue) and value.reducer.op == "max" and value.dtype == F32:
            unscaled, scale, fills = _without_scale(values, operands[0])
            highest = values.like(value, values, [unscaled])
            whole = values.map("mul", highest, values.literal(scale))
            for moved, fill in fills:
                whole = values.map("select", values.map("eq", highest, moved), fill, whole)
            maxima.setdefault(operands[0], []).append((whole, highest, unscaled, scale))
            return whole
        if isinstance(value, MapValue) and value.op == "exp" and (shifted := exponential(operands[0])) is not None:
            return shifted
        return values.like(value, values, operands)

    def exponential(exponent: int) -> int | None:
        steps: list[tuple[str, int]] = []
        while values.op(exponent) in ("add", "sub") and values.is_square(exponent):
            op, (inner, offset) = values.op(exponent), values[exponent].operands
            inner, offset = (offset, inner) if op == "add" and not values.is_square(inner) else (inner, offset)
            steps, exponent = [(op, offset), *steps], inner
            offsets = [each for _, each in steps]
            for whole, highest, unscaled, scale in maxima.get(exponent, ()):
                is_thin = all(values.varies[each].isdisjoint(axes_of(values[highest])) for each in offsets)
                if is_thin and highest in values.upstream(offsets):
                    # Unless the scale can overflow, it is 0 or NaN either way, and this takes less work.
                    if steps[0] == ("sub", whole) and scale <= 1:
                        whole, steps = values.map("sub", highest, highest), steps[1:]
                    for op, offset in steps:
                        whole = values.map(op, whole, offset)
                    # A row of nothing but -inf then sums to zero. The second factor gives what the program would.
                    shift = values.map("max", highest, values.literal(LOWEST))
                    power = values.map("shifted_exp2", unscaled, shift, values.literal(scale * math.log2(math.e)))
                    return values.map("mul", power, values.map("exp", whole))
        return None

    return values.rewritten(roots, rule)


def axes_of(fold: Value) -> tuple[Var, ...]:
    assert isinstance(fold, ReduceValue | DotValue)
    return fold.axes


def _is_sum(value: Value) -> bool:
    return isinstance(value, DotValue) or (isinstance(value, ReduceValue) and value.reducer.is_sum)


def _without_scale(values: Values, value_id: int) -> tuple[int, float, list[tuple[int, int]]]:
    """`(y, c, fills)` such that the value is `c * y`, with `c` positive. `fills` pairs y's constants with its own."""
    op, operands = values.op(value_id), values[value_id].operands
    number = values.number(operands[-1]) if op in ("mul", "select") else None
    if op == "mul" and number is not None and 2.0**-30 < number < 2.0**30:
        return operands[0], number, []
    if op == "select" and number is not None:
        inner, scale, fills = _without_scale(values, operands[1])
        fill = values.literal(np.clip(number / scale, LOWEST, -LOWEST) if math.isfinite(number) else number)
        if scale != 1:
            return values.map("select", operands[0], inner, fill), scale, [*fills, (fill, operands[2])]
    return value_id, 1.0, []


def move_factors_out(values: Values, roots: Sequence[int]) -> list[int]:
    """`sum(c * x)` is `c * sum(x)`, for a `c` that is the same along the sum."""
    factoriser = Factoriser(values)

    def rule(value: Value, operands: list[int]) -> int:
        if not (
            _is_sum(value) and value.dtype == F32 and operands and values.is_of_sources[operands[0]] and axes_of(value)
        ):
            return values.like(value, values, operands)
        factors = factoriser.absorbing(factoriser.of(operands[0]))
        invariant = (each for each in factors.thin.elements() if values.varies[each].isdisjoint(axes_of(value)))
        outside = Factors(factors.constant, thin=Counter(invariant))
        is_float16 = isinstance(value, DotValue) and value.formats[0] == F16
        if is_float16 and (not _exponentials(values, factors) or _has_small_total(values, factoriser, outside.thin)):
            outside = Factors()  # They may be what keeps the terms within float16's range.
        if is_float16 and abs(outside.constant) > 1:
            # The constant's power of two stays inside, or more terms would be subnormal. Its mantissa moves out, since
            # float16 would round it the same way in every row's largest weight.
            outside = replace(outside, constant=2 * math.frexp(outside.constant)[0])
        total = values.like(value, values, [factoriser.built(factors.without(outside)), *operands[1:]])
        scaled = values.map("mul", total, factoriser.built(outside))
        if not (factors.masks and outside.thin):
            return scaled
        # Where every term is masked, the factor may be infinite.
        has_a_term = values.map("ne", total, values.literal(0))
        if _may_hide_a_nan(values, factors):
            has_a_term = values.map("or", has_a_term, _is_seen_unmasked(values, factors.masks, axes_of(value)))
        return values.map("select", has_a_term, scaled, values.literal(0))

    return values.rewritten(roots, rule)


def _may_hide_a_nan(values: Values, factors: Factors) -> bool:
    """A softmax of nothing but -inf is NaN. Its terms are zeros here, though a later mask may let them through."""
    behind = values.upstream(_exponentials(values, factors))
    is_later = factors.masks.isdisjoint(behind) and not any(values.is_of_sources[each] for each in factors.masks)
    return is_later and -math.inf in map(values.number, behind)


def _is_seen_unmasked(values: Values, masks: Iterable[int], axes: Sequence[Var]) -> int:
    """Whether all the masks hold at one of the first few places along these axes. Dropout's bits are dear."""
    holds = functools.reduce(functools.partial(values.map, "and"), sorted(masks))
    firsts = [Var(f"first_{axis}", min(axis.extent, _WITNESSES)) for axis in axes]
    for axis, first in zip(axes, firsts, strict=True):
        holds = values.at(holds, axis, of(first))
    return values.extreme("or", holds, firsts)


def _exponentials(values: Values, factors: Factors) -> list[int]:
    return [each for each in factors.square.elements() if values.op(each) == "shifted_exp2"]


def _has_small_total(values: Values, factoriser: Factoriser, roots: Iterable[int]) -> bool:
    """Whether these need a total of weights that may all be far below 1, where float16 has too few bits.

    The largest of a softmax's exponentials is 1, unless a mask or a factor that its maximum did not see removes it.
    """
    for total in (values[each] for each in values.upstream(roots) if values.is_sink(each)):
        if isinstance(total, ReduceValue) and total.reducer.is_sum:
            factors = factoriser.of(total.operands[0])
            exponentials = _exponentials(values, factors)
            others = [*(factors.square - Counter(exponentials)), *factors.thin]
            is_of_weights = exponentials and not any(values.is_of_sources[each] for each in others)
            if is_of_weights and (others or not factors.masks.issubset(values.upstream(exponentials))):
                return True
    return False


def swap_sums(values: Values, roots: Sequence[int]) -> list[int]:
    """`sum_j w[j] * (sum_d a[d] * b[j, d])` is `sum_d a[d] * (sum_j w[j] * b[j, d])`.

    The new inner sum is usually one that the program has anyway, and the outer one is thin.
    """
    factoriser = Factoriser(values)
    sums = [each for each in values.upstream(roots) if _is_sum_over_the_square(values, values[each])]
    kept = {values[each] for each in sums if any(_must_cancel_in(values, factoriser, each, later) for later in sums)}

    def rule(value: Value, operands: list[int]) -> int:
        if isinstance(value, ReduceValue) and _is_sum_over_the_square(values, value) and value not in kept:
            factors = factoriser.of(operands[0])
            for source in (each for each in factors.square if is_source(values[each])):
                weight = factoriser.built(factors.without(Factors(square=Counter([source]))))
                if _exponentials(values, factors) and (total := swapped(value, source, weight)) is not None:
                    return total
        return values.like(value, values, operands)

    def swapped(total: ReduceValue, source: int, weight: int) -> int | None:
        dot, walked = values[source], set(total.axes).intersection(values.sides)
        assert isinstance(dot, DotValue)
        outer, inner = sorted(dot.operands, key=lambda each: not values.varies[each].isdisjoint(total.axes))
        if len(walked) != 1 or not values.varies[outer].isdisjoint(total.axes) or source in values.upstream([weight]):
            return None
        if dot.formats[0] == F16 and _has_small_total(values, factoriser, roots):
            return None
        product = values.add(replace(dot, operands=(weight, inner), axes=total.axes, source=total.source))
        # The source's terms were rounded like this, and in a sharp row the two results must cancel.
        factor = _rounded(values, values.convert(outer, F32), dot.formats[0])
        result = values.reduce("add", values.map("mul", factor, product), dot.axes)
        if factoriser.of(weight).square.total() > 1 or factoriser.of(weight).thin:
            return result
        # The new product rounds the weights. Positive ones are scaled back to their own total, so that the error does
        # not grow with what all of `b` has in common. That error would have one sign all along a row.
        whole, rounded = (
            values.reduce("add", each, total.axes) for each in (weight, _rounded(values, weight, dot.formats[0]))
        )
        has_any = values.map("ne", rounded, values.literal(0))
        return values.map("select", has_any, values.map("mul", result, values.map("div", whole, rounded)), result)

    return values.rewritten(roots, rule)


def _is_sum_over_the_square(values: Values, value: Value) -> bool:
    return isinstance(value, ReduceValue) and value.reducer.is_sum and values.is_of_sources[value.operands[0]]


def _must_cancel_in(values: Values, factoriser: Factoriser, mean: int, later: int) -> bool:
    """Whether the later sum is `sum(w * (x - mean))`, along the same axes.

    That is about zero. A swapped mean has other roundings than these terms, and its error would be all that is left.
    """
    if not set(axes_of(values[mean])) <= set(axes_of(values[later])):
        return False
    factors = factoriser.of(values[later].operands[0])
    others = list((factors.square - Counter(_exponentials(values, factors))).elements())
    return len(others) == 1 and mean in values.upstream(others)


def _rounded(values: Values, operand: int, dtype: DType) -> int:
    """As tensor cores take it in this format, and a float32 again."""
    return values.map("round_to_tf32", operand) if dtype == F32 else values.convert(values.convert(operand, dtype), F32)


def choose_instructions(values: Values, roots: Sequence[int]) -> list[int]:
    """Cheaper functions for the square, whose error is far below that of the products around them."""
    exponents = [
        values[each].operands[0] for each in values.upstream(roots) if values.op(each) in ("exp", "shifted_exp2")
    ]
    in_exponents = {values[each] for each in values.upstream(exponents, values.is_fold)}

    def rule(value: Value, operands: list[int]) -> int:
        if isinstance(value, MapValue) and value.dtype == F32 and any(values.is_of_sources[each] for each in operands):
            if value.op == "tanh" and value in in_exponents:  # There only its absolute error matters.
                doubled = _as_product(values, replace(value, op="mul"), [operands[0], values.literal(2)])
                assert doubled is not None
                return values.map("fma", values.map("fast_logistic", doubled), values.literal(2), values.literal(-1))
            value = replace(value, op=_APPROXIMATIONS.get(value.op, value.op))
        return values.like(value, values, operands)

    return values.rewritten(roots, rule)


def running_maximum(values: Values, fold: int) -> int | None:
    """The maximum over the same axes that this sum need not wait for."""
    value = values[fold]
    if not (value.dtype == F32 and _is_sum(value)):
        return None
    term = value.operands[0]
    while values.op(term) in ("convert", "round_to_tf32") and values[term].dtype in (F32, BF16, F16):
        term = values[term].operands[0]
    factors = Factoriser(values).of(term)
    if len(exponentials := _exponentials(values, factors)) != 1:
        return None
    highest = values[values[exponentials[0]].operands[1]].operands[0]
    others = (*(factors.square - Counter(exponentials)), *factors.thin, *factors.masks)
    return highest if axes_of(values[highest]) == axes_of(value) and highest not in values.upstream(others) else None


def sum_rows_first(values: Values, roots: Sequence[int]) -> list[int]:
    """A reduction along both sides of the square is one along the second, and then one of those results."""

    def rule(value: Value, operands: list[int]) -> int:
        if not (
            isinstance(value, ReduceValue)
            and set(values.sides) <= set(value.axes)
            and values.is_of_sources[operands[0]]
        ):
            return values.like(value, values, operands)
        rows = values.like(replace(value, axes=values.sides[1:]), values, operands)
        return values.like(
            replace(value, axes=tuple(each for each in value.axes if each != values.sides[1])), values, [rows]
        )

    return values.rewritten(roots, rule)
