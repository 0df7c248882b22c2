"""Works on the pieces of a concatenation separately, where it adds a few columns to a square, as attention sinks do."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Concat, Graph, Map, Node, Reduce, View, coordinates
from fusetrace.passes.chains.regions import MONOIDS, SHORTEST_SIDE, Finder, roots
from fusetrace.passes.simplify import rewrite


class _Join(NamedTuple):
    axis: int
    widths: tuple[int, ...]


def without_added_columns(graph: Graph) -> Graph:
    """`f(concat(a, b))` becomes `concat(f(a), f(b))`. A slice or a reduction of that then needs no concatenation."""
    joins = _joins(graph)
    if not joins:
        return graph
    known: dict[tuple[int, int, int, int], int] = {}

    def piece(builder: Builder, node_id: int, axis: int, start: int, stop: int) -> int:
        node, key = builder[node_id], (node_id, axis, start, stop)
        shape = (*node.shape[:axis], stop - start, *node.shape[axis + 1 :])
        if key in known:
            return known[key]
        if isinstance(node, Map):
            operands = tuple(piece(builder, each, axis, start, stop) for each in node.operands)
            known[key] = builder.add(replace(node, shape=shape, operands=operands))
        else:
            index = [each + start * (number == axis) for number, each in enumerate(coordinates(shape))]
            known[key] = builder.view(node_id, shape, index)
        return known[key]

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        join = next((joins[each] for each in graph[old_id].operands if each in joins), None)
        if join is None or not (isinstance(node, Map) or _reduces_along(node, join.axis)):
            return builder.add(node)
        parts = []
        for start, stop in itertools.pairwise(itertools.accumulate(join.widths, initial=0)):
            operands = tuple(piece(builder, each, join.axis, start, stop) for each in node.operands)
            shape = builder[operands[0]].shape if isinstance(node, Map) else node.shape
            parts.append(builder.add(replace(node, shape=shape, operands=operands)))
        if isinstance(node, Reduce):
            return functools.reduce(functools.partial(builder.map, str(node.reducer.op)), parts)
        return builder.concat(parts, join.axis)

    return rewrite(graph, rule)


def _reduces_along(node: Node, axis: int) -> bool:
    return isinstance(node, Reduce) and node.reducer.op in MONOIDS and axis in node.axes


def _joins(graph: Graph) -> dict[int, _Join]:
    """Such concatenations, and the maps and views that follow them."""
    joins: dict[int, _Join] = {}
    squares = set(roots(Finder(graph))) if any(isinstance(node, Concat) for node in graph.nodes) else set()
    for node_id, node in enumerate(graph.nodes if squares else ()):
        read = [graph[each] for each in node.operands if each in squares]
        if isinstance(node, Map | View) and any(each.size == node.size for each in read):
            squares.add(node_id)
        elif isinstance(node, Concat) and read and node.shape[node.axis] - read[0].shape[node.axis] < SHORTEST_SIDE:
            joins[node_id] = _Join(node.axis, tuple(graph[each].shape[node.axis] for each in node.operands))
        elif isinstance(node, Map) and (earlier := [joins[each] for each in node.operands if each in joins]):
            joins[node_id] = earlier[0]
        elif isinstance(node, View) and (join := joins.get(node.operands[0])):
            for axis, own in enumerate(coordinates(node.shape)):
                if own == node.index[join.axis] and node.shape[axis] == sum(join.widths):
                    joins[node_id] = join._replace(axis=axis)
    return joins
