"""Window reductions and their derivatives. A window's elements become trailing axes, which are then reduced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, U8
from fusetrace.ir.index import ZERO, Guard, Index, ceil_div, flatten
from fusetrace.ir.nodes import Reducer, Shape, coordinates, plain_monoid
from fusetrace.ir.reducers import arg_extreme, make_reducer
from fusetrace.tracer.equation import Equation, Inexpressible, Rule
from fusetrace.tracer.reductions import (
    arg_fold,
    fold,
    fold_by,
    fold_from,
    monoid,
    position_along,
    widen,
)
from fusetrace.tracer.views import flip, guarded_view, undilate

_MANY_PASSES = 8


@dataclass(frozen=True)
class WindowAxis:
    """How the windows lie along one axis of the operand."""

    extent: int
    count: int
    """The number of windows."""
    size: int
    stride: int
    padding: int
    """The padding before the first element."""
    base_dilation: int
    window_dilation: int

    @property
    def is_prefix(self) -> bool:
        """Whether each window is long, starts at or before the first element, and ends no later than the last."""
        return self._is_long and self._last_start <= 0 and self._last_start + self.size <= self.extent

    @property
    def is_suffix(self) -> bool:
        return self._is_long and self.padding <= 0 and self.size - self.padding >= self.extent

    @property
    def _last_start(self) -> int:
        return (self.count - 1) * self.stride - self.padding

    @property
    def _is_long(self) -> bool:
        """Whether reading every window costs many times what one pass along the axis does."""
        return self.base_dilation == self.window_dilation == 1 and self.count * self.size > _MANY_PASSES * self.extent


@dataclass(frozen=True)
class Windows:
    """The windows of an operand as one array: an axis for each of the operand's, then those within a window."""

    axes: tuple[WindowAxis, ...]

    @classmethod
    def of(cls, eq: Equation, operand_shape: Shape, counts: Shape) -> Windows:
        ones = (1,) * len(counts)
        columns = (
            operand_shape,
            counts,
            eq.params["window_dimensions"],
            eq.params["window_strides"],
            [low for low, _ in eq.params["padding"]],
            eq.params.get("base_dilation", ones),
            eq.params.get("window_dilation", ones),
        )
        return cls(tuple(WindowAxis(*map(int, row)) for row in zip(*columns, strict=True)))

    @property
    def shape(self) -> Shape:
        return _extended([axis.count for axis in self.axes], [axis.size for axis in self.axes])[0]

    @property
    def inner_axes(self) -> range:
        return range(len(self.axes), len(self.shape))

    def read(self, b: Builder, operand: int, padding_value: Any) -> int:
        shape, outer, inner = _extended([axis.count for axis in self.axes], [axis.size for axis in self.axes])
        index, guards = [], []
        for axis, window, within in zip(self.axes, outer, inner, strict=True):
            position = window * axis.stride + within * axis.window_dilation - axis.padding
            element, conditions = undilate(position, axis.extent, axis.base_dilation)
            index.append(element)
            guards += conditions
        return guarded_view(b, operand, b.constant(padding_value, shape, b[operand].dtype), index, guards)

    def read_for(self, b: Builder, op: str, operand: int) -> int:
        """Widened, and padded with the identity of the monoid."""
        wide = widen(b, operand)
        return self.read(b, wide, monoid(op, b[wide].dtype).identities[0].value)

    def fold(self, b: Builder, op: str, operand: int) -> int:
        """Each window reduced by a monoid, and widened. Windows that all reach one end of an axis are its prefixes."""
        wide, axes = widen(b, operand), list(self.axes)
        for number, axis in enumerate(self.axes):
            if not (axis.is_prefix or axis.is_suffix) or not b[wide].size:
                continue
            flipped = [] if axis.is_prefix else [number]
            wide = flip(b, b.scan(monoid(op, b[wide].dtype), [flip(b, wide, flipped)], number)[0], flipped)
            # What is left is to pick each window's last element, or its first.
            axes[number] = replace(axis, size=1, padding=axis.padding - (axis.size - 1) * axis.is_prefix)
        rest = Windows(tuple(axes))
        return fold(b, op, rest.read_for(b, op, wide), rest.inner_axes)


def _extended(outer: Sequence[int], inner: Sequence[int]) -> tuple[Shape, Sequence[Index], Sequence[Index]]:
    """The shape `outer + inner` without the inner axes of extent 1, and the coordinates of each part."""
    shape = (*outer, *(extent for extent in inner if extent != 1))
    own = coordinates(shape)
    kept = iter(own[len(outer) :])
    return shape, own[: len(outer)], [ZERO if extent == 1 else next(kept) for extent in inner]


def window_reduction(op: str) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        windows = Windows.of(eq, b[eq.operands[0]].shape, eq.shape)
        return b.convert(windows.fold(b, op, eq.operands[0]), eq.dtype)

    return rule


def general_window_reduction(b: Builder, eq: Equation) -> Sequence[int]:
    if eq.params["consts"]:
        raise Inexpressible("its combining function closes over arrays")
    count = len(eq.operands) // 2
    operands, inits = eq.operands[:count], eq.operands[count:]
    windows = Windows.of(eq, b[operands[0]].shape, eq.shape)
    body = eq.importer.scalar_graph(eq.params["jaxpr"], [b[operand].dtype for operand in operands] * 2)
    if op := plain_monoid(body):
        return [b.convert(fold_from(b, op, inits[0], windows.fold(b, op, operands[0]), ()), eq.dtype)]
    present = windows.read(b, b.constant(True, b[operands[0]].shape, BOOL), False)
    return fold_by(b, body, inits, [windows.read(b, operand, 0) for operand in operands], present, windows.inner_axes)


def _extreme(eq: Equation) -> str:
    return {"ge": "max", "le": "min"}[eq.params["select_prim"].name]


def select_and_gather_add(b: Builder, eq: Equation) -> int:
    """From each window, the tangent that lies where the operand has its extreme."""
    tangents, operand = eq.operands
    windows = Windows.of(eq, b[operand].shape, eq.shape)
    values, payloads = windows.read_for(b, _extreme(eq), operand), windows.read(b, widen(b, tangents), 0)
    if not windows.inner_axes:
        return b.convert(payloads, eq.dtype)
    positions = position_along(b, values, windows.inner_axes)
    reducer = _with_payload(arg_extreme(f"arg{_extreme(eq)}", b[values].dtype, b[positions].dtype))
    return b.convert(b.reduce(reducer, [values, positions, payloads], windows.inner_axes)[2], eq.dtype)


def _with_payload(arg: Reducer) -> Reducer:
    """Carries the winner's third value, of the same dtype as the first, through an argmax or an argmin."""

    def combine(b: Builder, left: list[int], right: list[int]) -> list[int]:
        value, position = b.inline(arg.body, [*left[:2], *right[:2]])
        return [value, position, b.where(b.compare("eq", position, left[1]), left[2], right[2])]

    worst, first = arg.identities
    # The identity has no payload, so it must lose a tie with any element.
    identities = [(worst.value, worst.dtype), (np.iinfo(first.dtype.numpy).max, first.dtype), (0, worst.dtype)]
    return make_reducer(f"at_{arg.name}", identities, combine)


def select_and_scatter_add(b: Builder, eq: Equation) -> int:
    """Each element sums the source values of the windows that cover it and chose it, so nothing is scattered."""
    source, operand = eq.operands
    windows = Windows.of(eq, eq.shape, b[source].shape)
    sizes = [axis.size for axis in windows.axes]
    shape, own, steps_back = _extended(eq.shape, [ceil_div(axis.size, axis.stride) for axis in windows.axes])
    covering, within, guards = [], [], []
    for axis, at, back in zip(windows.axes, own, steps_back, strict=True):
        covering.append((at + axis.padding) // axis.stride - back)
        within.append((at + axis.padding) % axis.stride + back * axis.stride)
        guards += [Guard(covering[-1], 0, axis.count), Guard(within[-1], 0, axis.size)]

    def from_covering(values: int) -> int:
        return guarded_view(b, values, b.constant(0, shape, b[values].dtype), covering, guards)

    shares = from_covering(source)
    if windows.inner_axes and b[source].size:
        choices = arg_fold(b, f"arg{_extreme(eq)}", windows.read_for(b, _extreme(eq), operand), windows.inner_axes)
        position_dtype = b[choices].dtype
        if math.prod(sizes) <= 2**U8.bits:
            choices = b.convert(choices, U8)  # They are likely to be stored between two kernels.
        here = b.iota(shape, flatten(within, sizes), position_dtype)
        chosen = b.compare("eq", b.convert(from_covering(choices), position_dtype), here)
        shares = b.where(chosen, shares, b.full_like(shares, 0))
    return fold(b, "add", shares, range(len(eq.shape), len(shape)))


RULES: dict[str, Rule] = {
    "reduce_window": general_window_reduction,
    "reduce_window_sum": window_reduction("add"),
    "reduce_window_max": window_reduction("max"),
    "reduce_window_min": window_reduction("min"),
    "select_and_gather_add": select_and_gather_add,
    "select_and_scatter_add": select_and_scatter_add,
}
