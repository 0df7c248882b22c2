"""Simplify a graph without changing any value.

Afterwards there is no dead or repeated node, no empty computation and no view of a view, and maps and
folds have no axis of extent 1, nor one along which all their operands are broadcast.
"""

from collections.abc import Callable, Mapping, Sequence

from fusetrace.ir.nodes import Call, ControlFlow, Graph, Input, Node, Result
from fusetrace.ir.target import Target
from fusetrace.passes.simplify.simplifier import Simplifier

Rule = Callable[[Simplifier, int, Node], int]
"""Given a node's old id and the node with its new operands, builds what replaces it."""


def simplify(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, lambda builder, _, node: builder.add(node))


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuild a graph in order, simplifying whatever the rule builds."""
    builder = Simplifier()
    new_ids: list[int] = []
    for node_id, node in enumerate(graph.nodes):
        builder.source = node.source
        new_ids.append(rule(builder, node_id, _renumbered(node, new_ids.__getitem__)))
    return without_dead_nodes(builder.graph([new_ids[output] for output in graph.outputs]))


def rewrite_calls(graph: Graph, rule: Callable[[Simplifier, Call], Sequence[int] | None]) -> Graph:
    """Like `rewrite`. For a call with its new operands, the rule builds what replaces its results, or gives None."""
    results: dict[int, Sequence[int]] = {}

    def on_node(builder: Simplifier, old_id: int, node: Node) -> int:
        if isinstance(node, Result) and graph[old_id].operands[0] in results:
            return results[graph[old_id].operands[0]][node.position]
        if isinstance(node, Call) and (built := rule(builder, node)) is not None:
            results[old_id] = built
            return -1  # Only its results read it, and they are looked up.
        return builder.add(node)

    return rewrite(graph, on_node)


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change` applied to each body of its own loops and branches."""
    nodes = (
        node.changed(bodies=tuple(map(change, node.bodies))) if isinstance(node, ControlFlow) else node
        for node in graph.nodes
    )
    return Graph(tuple(nodes), graph.outputs)


def with_replacements(graph: Graph, replacements: Mapping[int, int]) -> Graph:
    """The graph with the users of some nodes reading others instead. A replacement moves up to its first user."""
    builder = Simplifier()
    new_ids: dict[int, int] = {}
    for root in range(len(graph.nodes)):
        pending = [replacements.get(root, root)]
        while pending:
            node = graph[pending[-1]]
            operands = [replacements.get(each, each) for each in node.operands]
            if missing := [each for each in operands if each not in new_ids]:
                pending += missing
            elif (node_id := pending.pop()) not in new_ids:
                new_ids[node_id] = builder.add(node.changed(operands=tuple(new_ids[each] for each in operands)))
    return without_dead_nodes(builder.graph([new_ids[replacements.get(each, each)] for each in graph.outputs]))


def without_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs)
    for node_id in reversed(range(len(graph.nodes))):
        node = graph[node_id]
        if node_id in live or isinstance(node, Input) or (isinstance(node, Call) and node.effectful):
            live.update((node_id, *node.operands))
    new_ids = {old: new for new, old in enumerate(sorted(live))}
    nodes = tuple(_renumbered(graph[old], new_ids.__getitem__) for old in new_ids)
    return Graph(nodes, tuple(new_ids[output] for output in graph.outputs))


def _renumbered(node: Node, new_id: Callable[[int], int]) -> Node:
    operands = tuple(map(new_id, node.operands))
    return node if operands == node.operands else node.changed(operands=operands)
