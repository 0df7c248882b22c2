"""Gathers and scatters that are really views, pads or selects."""

from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import I32
from fusetrace.ir.index import ZERO, Guard, Index, Var, constant, of
from fusetrace.ir.nodes import (
    Constant,
    Gather,
    Input,
    Iota,
    Node,
    Pad,
    Result,
    Scatter,
    View,
    axis_vars,
    coordinates,
    position_var,
)

_LEAST_BYTES_IN_PLACE = 1 << 18
"""Writing a smaller array afresh costs next to nothing, and fuses with more."""


def simplify_gather(builder: Builder, node: Gather) -> int | None:
    if builder[node.operands[0]].size == 0:
        return builder.add(Constant(shape=node.shape, dtype=node.dtype, bits=0))
    if isinstance(source := builder[node.operands[0]], Constant):
        return builder.add(replace(source, shape=node.shape))
    if not node.limits:
        return builder.view(node.operands[0], node.shape, node.index)
    return _with_known_positions(builder, node, leading=1)


def simplify_scatter(builder: Builder, node: Scatter) -> int | None:
    target, updates, valid = node.operands[:3]
    validity = builder[valid]
    if builder[updates].size == 0 or (isinstance(validity, Constant) and not validity.value):
        return target
    simpler = _with_known_positions(builder, node, leading=3)
    if simpler is None and not node.limits and not _may_pay_in_place(builder, node):
        simpler = as_pad(builder, node)
    if simpler is None and isinstance(builder[target], Constant):
        simpler = _as_select(builder, node)
    return simpler


def _may_pay_in_place(builder: Builder, node: Scatter) -> bool:
    """Whether it changes part of a large array that is in memory, or of a slice of one. A later pass then decides."""
    array = builder[node.operands[0]]
    while isinstance(array, View | Gather):
        array = builder[array.operands[0]]
    is_part = 2 * builder[node.operands[1]].size <= node.size
    return is_part and isinstance(array, Input | Result | Scatter) and node.nbytes >= _LEAST_BYTES_IN_PLACE


def _known(position: Node, limit: int) -> Index | None:
    if limit <= 1:
        return ZERO
    if isinstance(position, Constant):
        return constant(min(max(int(position.value), 0), limit - 1))
    if isinstance(position, Iota) and position.index.low >= 0 and position.index.high < limit:
        return position.index
    return None


def _with_known_positions(builder: Builder, node: Gather | Scatter, leading: int) -> int | None:
    """Move the positions that are known at compile time into the index."""
    values: dict[Var, Index] = {}
    positions: list[int] = []
    limits: list[int] = []
    for number, (position, limit) in enumerate(zip(node.operands[leading:], node.limits, strict=True)):
        value = _known(builder[position], limit)
        if value is None:
            value = of(position_var(len(positions), limit))
            positions.append(position)
            limits.append(limit)
        values[position_var(number, limit)] = value
    if len(limits) == len(node.limits):
        return None
    index = tuple(each.substitute(values) for each in node.index)
    return builder.add(
        replace(node, operands=(*node.operands[:leading], *positions), index=index, limits=tuple(limits))
    )


def _combined(builder: Builder, node: Scatter, old: int, updates: int) -> int:
    return updates if node.combiner is None else builder.inline(node.combiner, [old, updates])[0]


def as_pad(builder: Builder, node: Scatter) -> int | None:
    """A scatter into a fixed, evenly spaced window."""
    target, updates, valid = node.operands
    shape = builder[updates].shape
    inverse: dict[Var, Index] = {}
    guards: list[Guard] = []
    for here, index in zip(coordinates(node.shape), node.index, strict=True):
        offset = here - index.constant
        match index.terms:
            case ():
                guards.append(Guard(offset, 0, 1))
            case ((Var() as var, step),) if step > 0 and var not in inverse:
                inverse[var] = offset // step
                guards += [Guard(offset, 0, var.high * step + 1), Guard(offset % step, 0, 1)]
            case _:
                return None
    if not _covers(inverse, shape):
        return None
    old = builder.view(target, shape, node.index)
    new = builder.where(valid, _combined(builder, node, old, updates), old)
    at = tuple(inverse.get(var, ZERO) for var in axis_vars(shape))
    return builder.add(Pad(shape=node.shape, dtype=node.dtype, operands=(new, target), index=at, guards=tuple(guards)))


def _as_select(builder: Builder, node: Scatter) -> int | None:
    """A scatter in which each element of the target can be hit by only one update, known beforehand."""
    target, updates, valid, *positions = node.operands
    shape = builder[updates].shape
    numbers = {position_var(number, limit): number for number, limit in enumerate(node.limits)}
    inverse: dict[Var, Index] = {}
    matches: list[tuple[int, Index]] = []
    diagonals: list[tuple[Index, Index]] = []
    for here, index, extent in zip(coordinates(node.shape), node.index, node.shape, strict=True):
        match index:
            case Index(((Var() as var, 1),), 0) if var in numbers:
                matches.append((numbers[var], here))
            case Index(((Var() as var, 1),), 0) if var.extent == extent and var not in inverse:
                inverse[var] = here
            case Index(((Var() as var, 1),), 0) if var in inverse:
                diagonals.append((inverse[var], here))
            case _ if extent > 1:
                return None
    if not _covers(inverse, shape):
        return None

    def spread(operand: int) -> int:
        return builder.view(operand, node.shape, [inverse.get(var, ZERO) for var in axis_vars(shape)])

    # An invalid update gets a position that nothing matches, which leaves one comparison per element.
    hit = spread(valid) if not matches else builder.constant(True, node.shape, builder[valid].dtype)
    for number, here in matches:
        position = positions[number]
        clamped = builder.map("max", position, builder.full_like(position, 0))
        clamped = builder.map("min", clamped, builder.full_like(position, node.limits[number] - 1))
        wanted = spread(builder.where(valid, clamped, builder.full_like(position, -1)))
        hit = builder.map(
            "and", hit, builder.compare("eq", builder.iota(node.shape, here, builder[wanted].dtype), wanted)
        )
    for pair in diagonals:
        hit = builder.map("and", hit, builder.compare("eq", *(builder.iota(node.shape, each, I32) for each in pair)))
    return builder.where(hit, _combined(builder, node, target, spread(updates)), target)


def _covers(inverse: dict[Var, Index], shape: Sequence[int]) -> bool:
    return all(var in inverse for var in axis_vars(shape) if var.extent > 1)
