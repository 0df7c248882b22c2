"""Recognises the views that XLA can fold into a matmul: reshapes, a transpose and a broadcast.

Such a view permutes the digits of a row-major position, written in some mixed radix, and ignores
some of them. The digits are read off the view's flat address, and then matched against the axes.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from operator import mul
from typing import Literal

from fusetrace.ir.index import Atom, Index, Quotient, Remainder, Var, flatten, unflatten, variable
from fusetrace.ir.nodes import Gather, Shape, View, axis_vars, coordinates


@dataclass(frozen=True)
class Step:
    primitive: Literal["reshape", "transpose", "broadcast_in_dim"]
    shape: Shape
    """The shape after this step."""
    axes: tuple[int, ...] = ()
    """A transpose's permutation, or the axes that a broadcast's operand lands on."""


@dataclass(frozen=True)
class _Digit:
    extent: int
    result_stride: int
    source_stride: int
    """0 for a digit that is broadcast."""


def as_steps(view: View, source_shape: Sequence[int]) -> tuple[Step, ...] | None:
    """The fewest steps that make the view from its source, or None if it is not of that kind or is empty."""
    return _steps(view.changed(operands=()), tuple(source_shape))


@functools.lru_cache(maxsize=1024)
def _steps(view: View, source_shape: Shape) -> tuple[Step, ...] | None:
    digits = _digits(view, source_shape) if view.size else None
    if digits is None:
        return None
    if all(digit.source_stride == digit.result_stride for digit in digits):
        return () if view.shape == source_shape else (Step("reshape", view.shape),)
    by_source = _split(digits, _spans(source_shape), in_source=True)
    refinements = [
        digits,
        by_source,
        *(_split(each, _spans(view.shape), in_source=False) for each in (digits, by_source)),
    ]
    return min((steps for each in refinements for steps in _routes(each, source_shape, view.shape)), key=len)


def as_rows(node: View | Gather, source_shape: Shape) -> Index | None:
    """The first row that the node reads, if it is some whole rows of its source, reshaped. It may use positions."""
    row = math.prod(source_shape[1:])
    start = flatten(node.index, source_shape) - flatten(coordinates(node.shape), node.shape)
    is_part = 0 < node.size < math.prod(source_shape) and node.size % row == 0
    if is_part and start.variables.isdisjoint(axis_vars(node.shape)) and start.residue(row) == 0:
        return start // row
    return None


def _digits(view: View, source_shape: Shape) -> list[_Digit] | None:
    """The digits of the result's position, most significant first."""
    own = dict(zip(axis_vars(view.shape), unflatten(variable("n", view.size), view.shape), strict=True))
    address = flatten(view.index, source_shape).substitute(own)
    used = []
    for atom, source_stride in address.terms:
        result_stride = _place_value(atom)
        if result_stride is None or source_stride < 0:
            return None
        used.append(_Digit(atom.high + 1, result_stride, source_stride))
    covered = 1
    for digit in sorted(used, key=lambda digit: digit.source_stride):
        if digit.source_stride != covered:
            return None
        covered *= digit.extent
    if address.constant or covered != math.prod(source_shape):
        return None
    digits, covered = [], 1
    for digit in [*sorted(used, key=lambda digit: digit.result_stride), _Digit(1, view.size, 0)]:
        if digit.result_stride % covered:
            return None
        digits += [_Digit(digit.result_stride // covered, covered, 0), digit]
        covered = digit.result_stride * digit.extent
    return [digit for digit in reversed(digits) if digit.extent > 1]


def _place_value(atom: Atom) -> int | None:
    """`k`, if the atom is `n // k` or `n // k % m`."""
    match atom:
        case Var():
            return 1
        case Quotient(Index(((Var(), 1),), 0), divisor):
            return divisor
        case Remainder(Index(((Var() | Quotient() as inner, 1),), 0), _):
            return _place_value(inner)
    return None


def _spans(shape: Shape) -> list[int]:
    """The number of elements that each axis spans with those inside it: [24, 12, 4] for (2, 3, 4)."""
    return list(accumulate(reversed(shape), mul))[::-1]


def _split(digits: Sequence[_Digit], strides: Sequence[int], *, in_source: bool) -> list[_Digit]:
    """The digits, cut wherever an axis of the source (or of the result) ends evenly inside one."""
    pieces = []
    for digit in digits:
        own, rest = digit.source_stride if in_source else digit.result_stride, digit.extent
        for stride in strides:
            if own and stride % own == 0 and 1 < (low := stride // own) < rest and rest % low == 0:
                pieces.append(_Digit(rest // low, digit.result_stride * low, digit.source_stride * low))
                rest = low
        pieces.append(_Digit(rest, digit.result_stride, digit.source_stride))
    return pieces


def _routes(digits: Sequence[_Digit], source: Shape, result: Shape) -> Iterator[tuple[Step, ...]]:
    """Ways to reshape, transpose, broadcast and reshape, that differ in where axes of extent 1 come and go."""
    kept = sorted((digit for digit in digits if digit.source_stride), key=lambda digit: -digit.source_stride)
    places = [digits.index(digit) for digit in kept]
    narrow, wide = tuple(digit.extent for digit in kept), tuple(digit.extent for digit in digits)
    befores = [shape for shape in (source, narrow, narrow + (1,) * result.count(1)) if _squeezed(shape) == narrow]
    afters = [shape for shape in (result, wide, wide + (1,) * source.count(1)) if _squeezed(shape) == wide]
    for before, after in product(befores, afters):
        if len(before) > len(after):
            continue
        targets = _targets(before, after, places)
        order = tuple(sorted(range(len(before)), key=targets.__getitem__))
        transposed = tuple(before[axis] for axis in order)
        candidates = (
            (before != source, Step("reshape", before)),
            (targets != sorted(targets), Step("transpose", transposed, order)),
            (transposed != after, Step("broadcast_in_dim", after, tuple(sorted(targets)))),
            (after != result, Step("reshape", result)),
        )
        yield tuple(step for needed, step in candidates if needed)


def _squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _targets(before: Shape, after: Shape, places: Sequence[int]) -> list[int]:
    """The axis of `after` for each of `before`. Those of extent 1 take free ones, in order if they can."""
    digit_axes = [axis for axis, extent in enumerate(after) if extent != 1]
    taken = [digit_axes[place] for place in places]
    free = [axis for axis in range(len(after)) if axis not in taken]
    targets: list[int] = []
    for extent in before:
        if extent != 1:
            targets.append(taken.pop(0))
            continue
        target = next((axis for axis in free if not targets or axis > targets[-1]), free[0])
        free.remove(target)
        targets.append(target)
    return targets
