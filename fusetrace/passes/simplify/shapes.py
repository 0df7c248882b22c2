"""Rules about shapes: composed views, axes of extent 1, broadcasts and empty pieces."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import ZERO, flatten, open_guards
from fusetrace.ir.nodes import Concat, Constant, Fold, Iota, Map, Node, Pad, Scan, View, axis_vars, coordinates

MOST_PIECES = 256
"""Longer concatenations are built as a tree, so that no kernel needs too many buffers."""

_LARGEST_INDEX = 48
"""Views are not composed past this many terms: each reshape can multiply them."""
_DEEPEST_PAD = 32
"""Looking through more would take quadratic time on a long chain of updates."""


def varying_axes(node: Node) -> set[int]:
    """The axes along which the node is not a mere broadcast."""
    if isinstance(node, Constant):
        return set()
    if isinstance(node, View | Iota):
        used = [var for index in (node.index if isinstance(node, View) else (node.index,)) for var in index.variables]
        return {axis for axis, var in enumerate(axis_vars(node.shape)) if var in used}
    return {axis for axis, extent in enumerate(node.shape) if extent > 1}


def behind_reshape(nodes: Sequence[Node], node_id: int) -> int:
    """The node of which this one is a reshape, or else this one."""
    node = nodes[node_id]
    if not isinstance(node, View) or (source := nodes[node.operands[0]]).size != node.size:
        return node_id
    is_reshape = flatten(node.index, source.shape) == flatten(coordinates(node.shape), node.shape)
    return node.operands[0] if is_reshape else node_id


def only_axes(builder: Builder, operand: int, axes: Sequence[int]) -> int:
    """The operand at coordinate 0 of every axis but these."""
    full = builder[operand].shape
    shape = [full[axis] for axis in axes]
    kept = dict(zip(axes, coordinates(shape), strict=True))
    return builder.view(operand, shape, [kept.get(axis, ZERO) for axis in range(len(full))])


def narrow_map(builder: Builder, node: Map) -> int | None:
    """Compute only along the axes that vary, and broadcast afterwards."""
    varying: set[int] = set()
    for operand in node.operands:
        varying |= varying_axes(builder[operand])
        if len(varying) == len(node.shape):
            return None
    axes = sorted(varying)
    operands = tuple(only_axes(builder, operand, axes) for operand in node.operands)
    narrow = builder.add(replace(node, shape=builder[operands[0]].shape, operands=operands))
    return builder.broadcast(narrow, node.shape, axes)


def simplify_view(builder: Builder, node: View) -> int | None:
    source = builder[node.operands[0]]
    if node.shape == source.shape and node.index == coordinates(node.shape):
        return node.operands[0]
    at = dict(zip(axis_vars(source.shape), node.index, strict=True))
    match source:
        case Constant():
            return builder.add(replace(source, shape=node.shape))
        case Iota():
            return builder.add(replace(source, shape=node.shape, index=source.index.substitute(at)))
        case View():
            index = [inner.substitute(at) for inner in source.index]
            if sum(each.term_count for each in index) <= _LARGEST_INDEX:
                return builder.view(source.operands[0], node.shape, index)
        case Pad():
            return _view_of_pad(builder, node)
        case Concat():
            return _view_of_concat(builder, node)
    return None


def _view_of_concat(builder: Builder, node: View) -> int | None:
    """Look into the piece that the view lies wholly within, through any number of concatenations."""
    source, index = node.operands[0], list(node.index)
    while isinstance(concat := builder[source], Concat):
        along = index[concat.axis]
        for piece in concat.operands:
            if along.low >= 0 and along.high < builder[piece].shape[concat.axis]:
                break
            along -= builder[piece].shape[concat.axis]
        else:
            break
        source, index[concat.axis] = piece, along
    return None if source == node.operands[0] else builder.view(source, node.shape, index)


def _view_of_pad(builder: Builder, node: View) -> int | None:
    """Look through the pads that the view lies wholly outside of, and into one that it lies wholly within."""
    source = node.operands[0]
    at = dict(zip(axis_vars(builder[source].shape), node.index, strict=True))
    for depth in itertools.count():
        if not isinstance(pad := builder[source], Pad):
            break
        if depth == _DEEPEST_PAD:
            return None
        guards = [guard.substitute(at) for guard in pad.guards]
        if all(guard.always for guard in guards):
            return builder.view(pad.operands[0], node.shape, [index.substitute(at) for index in pad.index])
        if not any(guard.never for guard in guards):
            break
        source = pad.operands[1]
    return None if source == node.operands[0] else builder.view(source, node.shape, node.index)


def simplify_pad(builder: Builder, node: Pad) -> int | None:
    inside, outside = node.operands
    guards = open_guards(node.guards)
    if builder[inside].size == 0 or any(guard.never for guard in guards):
        return outside
    return None if guards else builder.view(inside, node.shape, node.index)


def simplify_concat(builder: Builder, node: Concat) -> int | None:
    pieces = [piece for piece in node.operands if builder[piece].size]
    if len(pieces) == 1:
        return pieces[0]
    if len(pieces) > MOST_PIECES:
        starts = range(0, len(pieces), MOST_PIECES)
        pieces = [builder.concat(pieces[start : start + MOST_PIECES], node.axis) for start in starts]
    return None if tuple(pieces) == node.operands else builder.concat(pieces, node.axis)


def simplify_fold(builder: Builder, node: Fold) -> int | None:
    operand = builder[node.operands[0]]
    if operand.size == 0:
        return builder.add(replace(node.reducer.identities[node.result], shape=node.shape))
    real = [axis for axis, extent in enumerate(operand.shape) if extent > 1]
    axes = [real.index(axis) for axis in node.axes if axis in real]
    if not axes:
        return builder.reshape(node.operands[node.result], node.shape)
    if len(real) == len(operand.shape):
        return None
    operands = [only_axes(builder, each, real) for each in node.operands]
    if isinstance(node, Scan):
        return builder.reshape(builder.scan(node.reducer, operands, axes[0])[node.result], node.shape)
    return builder.reshape(builder.reduce(node.reducer, operands, axes)[node.result], node.shape)
