"""Who else reads an array that a scatter would overwrite."""

from collections.abc import Sequence

from fusetrace.ir.nodes import Call, Contract, Gather, Graph, Scatter, View

_SMALL_PART = 4
"""A read of at most this fraction (1/n) of an array is small beside a copy of all of it."""
_LEAST_BYTES_TO_SPARE = 1 << 22
"""A copy of less takes about as long as one more launch."""


def reads_to_save(graph: Graph, users: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """By scatter, the small reads of its target whose values are wanted after the update.

    Fused into their users, they would keep the old array alive, and all of it would have to be copied.
    """
    saved: dict[int, list[int]] = {}
    for scatter, node in enumerate(graph.nodes):
        if isinstance(node, Scatter) and node.nbytes >= _LEAST_BYTES_TO_SPARE:
            reads = [each for each in users[node.operands[0]] if is_small_read(graph, each, node.operands[0])]
            later = downstream(graph, users, scatter) if reads else set()
            saved[scatter] = [
                each
                for each in reads
                if each not in later and not later.isdisjoint(downstream(graph, users, each, fused=True) - {scatter})
            ]
    return saved


def is_small_read(graph: Graph, node_id: int, array: int) -> bool:
    node = graph[node_id]
    return (
        isinstance(node, View | Gather) and node.operands[0] == array and node.size * _SMALL_PART <= graph[array].size
    )


def downstream(graph: Graph, users: Sequence[Sequence[int]], root: int, *, fused: bool = False) -> set[int]:
    """The root and all that is computed from it. With `fused`, only as far as one kernel could go."""
    found, pending = {root}, [root]
    while pending:
        for user in users[pending.pop()]:
            if user not in found:
                found.add(user)
                pending += [] if fused and isinstance(graph[user], Call | Contract | Scatter) else [user]
    return found
