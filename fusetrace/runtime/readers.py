"""Tells XLA that a buffer's readers have finished before a kernel updates it in place.

XLA orders work only by the values that pass between it. Where a reader might run after the update, it first copies the
whole buffer. So the update is made to wait for one result of each reader that it does not wait for already.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import lax

from fusetrace.ir.nodes import Call, Gather, Node, Result, View


class Readers:
    """Follows the steps of one plan as they are staged. A set of steps is an integer, with a bit for each."""

    def __init__(self) -> None:
        self._results: list[list[int]] = []
        """By step."""
        self._behind: dict[int, int] = defaultdict(int)
        """By node, the steps that it waits for."""
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._source: dict[int, int] = {}
        """XLA reads a view where it is used, so that is a read of its source."""
        self._became: dict[int, int] = {}

    def record(self, inputs: Sequence[int], outputs: Sequence[int], updated: Mapping[int, int]) -> None:
        """`updated` gives the output that takes each overwritten input's buffer."""
        behind = self._waited_for(inputs) | 1 << len(self._results)
        self._behind |= dict.fromkeys(outputs, behind)
        for node_id in inputs:
            self._readers[self._source.get(node_id, node_id)].append(len(self._results))
        self._results.append(list(outputs))
        self._became |= updated

    def record_evaluation(self, node_id: int, node: Node) -> None:
        if isinstance(node, Call):
            self.record(node.operands, [node_id], {})
            self._results[-1] = []
            return
        self._behind[node_id] = self._waited_for(node.operands)
        if isinstance(node, Result):
            self._results[self._behind[node_id].bit_length() - 1] += [node_id] * (node.dtype.kind != "foreign")
        elif isinstance(node, View | Gather):
            self._source[node_id] = self._source.get(node.operands[0], node.operands[0])

    def wait_before_updating(
        self, targets: Collection[int], inputs: Sequence[int], values: Mapping[int, Any]
    ) -> dict[int, Any]:
        """New values for some nodes, such that a launch with these inputs waits for its targets' readers."""
        behind, awaited = self._waited_for(inputs), []
        for step in sorted((step for target in targets for step in self._readers[target]), reverse=True):
            if not behind >> step & 1 and self._results[step]:
                node_id = self._results[step][0]
                while node_id in self._became:
                    node_id = self._became[node_id]
                awaited.append(node_id)
                behind |= self._behind[node_id]
        if not awaited:
            return {}
        tied = list(dict.fromkeys([*targets, *awaited]))
        self._behind |= dict.fromkeys(tied, behind)
        return dict(zip(tied, lax.optimization_barrier([values[node_id] for node_id in tied]), strict=True))

    def _waited_for(self, node_ids: Sequence[int]) -> int:
        behind = 0
        for node_id in node_ids:
            behind |= self._behind[node_id]
        return behind
