"""Puts off a sum over the batch until after the loop, where the trips only add it to a carry.

The gradient of a parameter that all members share is such a sum. Each member then keeps a total of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import (
    Call,
    Concat,
    Graph,
    Input,
    Loop,
    Map,
    Node,
    Pad,
    Reduce,
    Scatter,
    Uninitialised,
    View,
    axis_vars,
    coordinates,
)
from fusetrace.ir.reducers import simple
from fusetrace.passes.simplify import Simplifier
from fusetrace.passes.simplify.rewriting import rewrite_calls, with_bodies, without_dead_nodes

_LEAST_MEMBERS = 16
_MOST_ELEMENTS = 1 << 24
"""Of all members' totals of one carry."""
_TERMS = {"add": (0, 1), "sub": (0, 1), "neg": (0,), "select": (1, 2), "fma": (2,), "mul": (), "product": (), "div": ()}
"""For each op that may be linear, the operands that it adds up."""
_FACTORS = {"mul": (0, 1), "product": (0, 1), "fma": (0, 1), "div": (0,)}
"""It is linear in any one of these too."""


def with_sums_deferred(graph: Graph) -> Graph:
    return rewrite_calls(with_bodies(graph, with_sums_deferred), _deferred)


def _deferred(builder: Builder, loop: Call) -> Sequence[int] | None:
    if not isinstance(loop, Loop):
        return None
    body = loop.body
    for members in sorted({each for node in body.nodes for each in _summed_extents(body, node)}, reverse=True):
        sums = {each for each, node in enumerate(body.nodes) if members in _summed_extents(body, node)}
        spread = _downstream(body, sums)
        is_linear = all(_may_be_spread(body[each], spread, members) for each in spread)
        if members >= _LEAST_MEMBERS and is_linear and _only_accumulates(body, spread):
            break
    else:
        return None
    firsts = [
        _in_first_member(builder, each, members) if at in spread else each for at, each in enumerate(loop.operands)
    ]
    results = builder.control_flow(replace(loop, operands=tuple(firsts), bodies=(_spread_body(body, spread, members),)))
    return [
        builder.reduce(simple("add", builder[each].dtype), [each], [0])[0] if at in spread else each
        for at, each in enumerate(results)
    ]


def _summed_extents(body: Graph, node: Node) -> list[int]:
    is_sum = isinstance(node, Reduce) and node.reducer.is_sum
    return [body[node.operands[0]].shape[axis] for axis in node.axes] if is_sum and isinstance(node, Reduce) else []


def _downstream(body: Graph, roots: set[int]) -> set[int]:
    """In this trip and in later ones."""
    users, found = body.users(), list(roots)
    for position, output in enumerate(body.outputs):
        users[output].append(position)
    for node_id in found:
        found += (each for each in dict.fromkeys(users[node_id]) if each not in found)
    return set(found)


def _may_be_spread(node: Node, spread: set[int], members: int) -> bool:
    """Whether the node of a sum is the sum of the node of each term."""
    places = {place for place, each in enumerate(node.operands) if each in spread}
    if node.dtype.bits < 32 or node.size * members > _MOST_ELEMENTS:
        return False
    if isinstance(node, Map):
        factors = places - set(_TERMS.get(node.op, ()))
        is_linear = len(factors) <= 1 and factors <= set(_FACTORS.get(node.op, ()))
        return is_linear and (node.op != "div" or node.dtype.is_float)
    if isinstance(node, Scatter):
        return places <= {0, 1} and node.combiner is None
    return isinstance(node, Input | View | Pad | Concat) or (isinstance(node, Reduce) and node.reducer.is_sum)


def _only_accumulates(body: Graph, spread: set[int]) -> bool:
    """Whether no trip scales a total or adds two. Members' totals could otherwise overflow where their sum cancels."""
    totals = _downstream(body, {each for each in spread if isinstance(body[each], Input)})
    for node in map(body.__getitem__, totals):
        places = [place for place, each in enumerate(node.operands) if each in totals]
        if isinstance(node, Reduce):
            return False
        if isinstance(node, Map) and node.op != "select" and (len(places) > 1 or places[0] not in _TERMS[node.op]):
            return False
    return True


def _for_each_member(builder: Builder, value: int, members: int) -> int:
    shape = builder[value].shape
    return builder.broadcast(value, (members, *shape), range(1, len(shape) + 1))


def _in_first_member(builder: Builder, value: int, members: int) -> int:
    """Terms whose sum is the value."""
    if isinstance(node := builder[value], Uninitialised):
        return builder.add(replace(node, shape=(members, *node.shape)))
    everywhere = _for_each_member(builder, value, members)
    number = builder.iota(builder[everywhere].shape, coordinates(builder[everywhere].shape)[0])
    is_first = builder.compare("eq", number, builder.full_like(number, 0))
    return builder.where(is_first, everywhere, builder.full_like(everywhere, 0))


def _spread_body(body: Graph, spread: set[int], members: int) -> Graph:
    """The nodes in `spread` get a leading axis, over which their old values are the sums."""
    builder, ids = Simplifier(), dict[int, int]()
    for node_id, node in enumerate(body.nodes):
        builder.source = node.source
        if isinstance(node, Input):
            ids[node_id] = builder.input(
                (members,) * (node_id in spread) + node.shape, node.dtype, is_carry=node.is_carry
            )
        elif node_id not in spread:
            ids[node_id] = builder.add(node.changed(operands=tuple(ids[each] for each in node.operands)))
        elif isinstance(node, Reduce) and node.operands[0] not in spread:
            shape = body[node.operands[0]].shape
            order = sorted(range(len(shape)), key=lambda axis: not (shape[axis] == members and axis in node.axes))
            axes = [order.index(axis) for axis in node.axes if axis != order[0]]
            (ids[node_id],) = builder.reduce(node.reducer, [builder.transpose(ids[node.operands[0]], order)], axes)
        else:
            ids[node_id] = _with_leading_axis(builder, node, ids, spread, members)
    outputs = (
        _in_first_member(builder, ids[each], members) if position in spread and each not in spread else ids[each]
        for position, each in enumerate(body.outputs)
    )
    return without_dead_nodes(builder.graph(list(outputs)))


def _with_leading_axis(builder: Builder, node: Node, ids: Mapping[int, int], spread: set[int], members: int) -> int:
    if isinstance(node, Map) and node.op == "fma" and spread.isdisjoint(node.operands[:2]):
        product = builder.map("mul", *(ids[each] for each in node.operands[:2]))
        return builder.map("add", _in_first_member(builder, product, members), ids[node.operands[2]])
    terms = _TERMS[node.op] if isinstance(node, Map) else range(2 if isinstance(node, Scatter) else len(node.operands))
    operands = tuple(
        ids[each]
        if each in spread
        else (_in_first_member if place in terms else _for_each_member)(builder, ids[each], members)
        for place, each in enumerate(node.operands)
    )
    own = builder[operands[1]].shape[1:] if isinstance(node, Scatter) else node.shape
    shape = (members, *node.shape)
    member, *others = coordinates((members, *own))
    moved = dict(zip(axis_vars(own), others, strict=True))
    node = replace(node, shape=shape, operands=operands)
    if isinstance(node, View | Pad | Scatter):
        node = replace(node, index=(member, *(each.substitute(moved) for each in node.index)))
    if isinstance(node, Pad):
        node = replace(node, guards=tuple(each.substitute(moved) for each in node.guards))
    elif isinstance(node, Concat):
        node = replace(node, axis=node.axis + 1)
    elif isinstance(node, Reduce):
        node = replace(node, axes=tuple(axis + 1 for axis in node.axes))
    return builder.add(node)
