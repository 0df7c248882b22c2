"""Cheaper forms of the scatters whose updates may collide."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32, I32
from fusetrace.ir.index import ZERO, Index, flatten, of, unflatten
from fusetrace.ir.nodes import Gather, Scatter, Shape, axis_vars, coordinates, plain_monoid, position_var
from fusetrace.ir.reducers import simple
from fusetrace.ir.target import KIB
from fusetrace.passes.simplify.shapes import only_axes, varying_axes

_WIDE_WINDOW = 16
"""In elements."""
_SPREAD_BYTES = 512 * KIB
"""Atomics on this much memory keep all of L2's slices busy, and seldom meet."""
_MOST_REPLICAS = 256
_UPDATES_PER_ELEMENT = 16
"""What each replica must still take, for filling and folding it to cost little."""
_UPDATES_TO_REORDER = 4
"""Likewise for a single copy, which only has another order of axes."""
_LEAST_UPDATES = 1 << 15


def _numbering_axes(builder: Builder, node: Scatter) -> list[int]:
    """The updates' axes that tell windows apart. The others run within a window."""
    return sorted(set().union(*(varying_axes(builder[each]) for each in node.operands[2:])))


def as_gather(builder: Builder, node: Scatter) -> int | None:
    """Setting whole rows of a new array: scatter only the rows' numbers, and let each row fetch the winner.

    The array is then written once, and fuses with its users.
    """
    target, updates, valid, *positions = node.operands
    shape, numbering = builder[updates].shape, _numbering_axes(builder, node)
    own = coordinates(shape)
    windows = {axis: own[axis] for axis in range(len(shape)) if axis not in numbering and shape[axis] > 1}
    inside = {axis: node.index.index(at) for axis, at in windows.items() if node.index.count(at) == 1}
    outer = [axis for axis in range(len(node.shape)) if axis not in inside.values()]
    window_vars = frozenset().union(*(at.variables for at in windows.values()))
    rows = [shape[axis] for axis in numbering]
    is_whole = len(inside) == len(windows) and all(shape[axis] == node.shape[inside[axis]] for axis in inside)
    is_wide = math.prod(shape[axis] for axis in windows) >= _WIDE_WINDOW
    if not (is_whole and is_wide and math.prod(rows) < 2**31):
        return None
    if any(node.index[axis].variables & window_vars for axis in outer):
        return None

    renamed = {axis_vars(shape)[axis]: at for axis, at in zip(numbering, coordinates(rows), strict=True)}
    nobody = builder.constant(-1, [node.shape[axis] for axis in outer], I32)
    numbers = builder.iota(rows, flatten(coordinates(rows), rows))
    operands = (nobody, numbers, *(only_axes(builder, each, numbering) for each in (valid, *positions)))
    index = tuple(node.index[axis].substitute(renamed) for axis in outer)
    table = builder.add(replace(node, shape=builder[nobody].shape, dtype=I32, operands=operands, index=index))
    winners = builder.broadcast(table, node.shape, outer)

    limit = math.prod(rows)
    at: dict[int, Index] = dict(zip(numbering, unflatten(of(position_var(0, limit)), rows), strict=True))
    at |= {axis: coordinates(node.shape)[there] for axis, there in inside.items()}
    fetched = Gather(
        shape=node.shape, dtype=node.dtype, operands=(updates, winners), limits=(limit,),
        index=tuple(at.get(axis, ZERO) for axis in range(len(shape))),
    )  # fmt: skip
    is_hit = builder.compare("ge", winners, builder.full_like(winners, 0))
    return builder.where(is_hit, builder.add(fetched), target)


def with_replicas(builder: Builder, node: Scatter) -> int | None:
    """Many updates of a small array, as in a histogram, take turns among copies of it, which are then folded.

    In the copies each window is contiguous, so that its updates share an atomic. A `vmap` leaves them far apart.
    """
    target, updates, *others = node.operands
    op, numbering = node.combiner and plain_monoid(node.combiner), _numbering_axes(builder, node)
    shape, count = builder[updates].shape, builder[updates].size
    if not op or not numbering or count < _LEAST_UPDATES or node.dtype.bits < 16:
        return None
    longest, order = max(numbering, key=shape.__getitem__), _windows_last(node, shape, numbering)
    most = min(
        _MOST_REPLICAS, _SPREAD_BYTES // node.nbytes, count // (_UPDATES_PER_ELEMENT * node.size), shape[longest]
    )
    if most < 4 and (order == sorted(order) or count < _UPDATES_TO_REORDER * node.size):
        return None
    replicas = 1 << max(most, 1).bit_length() - 1
    dtype = F32 if node.dtype.is_float and node.dtype.bits < 32 else node.dtype
    reducer = simple(op, dtype)
    empty = builder.add(replace(reducer.identities[0], shape=(replicas, *(node.shape[axis] for axis in order))))
    spread = replace(
        node, shape=builder[empty].shape, dtype=dtype, operands=(empty, builder.convert(updates, dtype), *others),
        index=(coordinates(shape)[longest] % replicas, *(node.index[axis] for axis in order)), combiner=reducer.body,
    )  # fmt: skip
    (folded,) = builder.reduce(reducer, [builder.add(spread)], [0])
    total = builder.transpose(folded, [order.index(axis) for axis in range(len(order))])
    return builder.convert(builder.map(op, builder.convert(target, dtype), total), node.dtype)


def _windows_last(node: Scatter, updates_shape: Shape, numbering: Sequence[int]) -> list[int]:
    """The target's axes, with those that run within a window last if the innermost is none of them."""
    own = axis_vars(updates_shape)
    within = {var for axis, var in enumerate(own) if axis not in numbering}
    windows = [axis for axis, index in enumerate(node.index) if index.variables and index.variables <= within]
    axes = list(range(len(node.shape)))
    if max((axis for axis in axes if node.shape[axis] > 1), default=None) in windows:
        return axes
    return sorted(axes, key=windows.__contains__)
