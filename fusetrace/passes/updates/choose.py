"""Choose how each scatter is done.

Afterwards a small update of a stored array is one scatter into that array's own buffer, however it was spelt. An
update at constant indices stays a scatter only where that spares a pass over the array.
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Call, Contract, Graph, Input, Node, Result, Scatter
from fusetrace.ir.target import Target
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.indexing import as_pad
from fusetrace.passes.simplify.shapes import behind_reshape
from fusetrace.passes.updates.collisions import as_gather, with_replicas
from fusetrace.passes.updates.readers import downstream, is_small_read
from fusetrace.passes.updates.spellings import fold_masks, fold_nested_updates, fold_reshapes


def choose_updates(graph: Graph, target: Target) -> Graph:
    for step in (fold_reshapes, fold_nested_updates, fold_masks, _choose_forms):
        if any(isinstance(node, Scatter) for node in graph.nodes):
            graph = step(graph)
    return graph


def _choose_forms(graph: Graph) -> Graph:
    in_place = _worth_doing_in_place(graph)

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        other = None
        if isinstance(node, Scatter) and not node.limits:
            other = None if old_id in in_place and _is_stored(builder, node.operands[0]) else as_pad(builder, node)
        elif isinstance(node, Scatter) and not node.unique:
            if node.combiner is not None:
                other = with_replicas(builder, node)
            elif not _is_stored(builder, node.operands[0]):
                other = as_gather(builder, node)
        return builder.add(node) if other is None else other

    return rewrite(graph, rule)


def _is_stored(builder: Builder, node_id: int) -> bool:
    return isinstance(builder[behind_reshape(builder.nodes, node_id)], Input | Result | Scatter)


def _worth_doing_in_place(graph: Graph) -> set[int]:
    """The scatters whose results must be in memory anyway, and whose targets are not needed whole afterwards."""
    users, found = graph.users(), set()

    def must_be_stored(node_id: int) -> bool:
        return node_id in graph.outputs or any(
            isinstance(graph[user], Call | Contract)
            or (isinstance(graph[user], Scatter) and (user in found or bool(graph[user].operands[3:])))
            or (behind_reshape(graph.nodes, user) == node_id and must_be_stored(user))
            for user in users[node_id]
        )

    for node_id, node in reversed(list(enumerate(graph.nodes))):
        if not isinstance(node, Scatter) or node.limits or not must_be_stored(node_id):
            continue
        array = node.operands[0]
        whole_reads = [user for user in users[array] if user != node_id and not is_small_read(graph, user, array)]
        later = downstream(graph, users, node_id) if whole_reads else set()
        fused_with = (downstream(graph, users, user, fused=True) - {node_id} for user in whole_reads)
        is_rival = any(isinstance(graph[user], Scatter) and graph[user].operands[0] == array for user in whole_reads)
        if array not in graph.outputs and not is_rival and all(map(later.isdisjoint, fused_with)):
            found.add(node_id)
    return found
