"""Decides what one kernel loads, what it computes again, and what it stores."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fusetrace.ir.nodes import Concat, Gather, Map, Pad, Scatter
from fusetrace.ir.ops import OPS
from fusetrace.ir.program import Rejected
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.recomputation import ARRAY_INSTRUCTIONS, Wait, budget
from fusetrace.passes.segment.groups import Fusion, Group, Groups
from fusetrace.passes.segment.subgraphs import Subgraph, Subgraphs

_NEW_STORE_BYTES = 1 << 16
"""Added to the price of a new store, since it also makes one kernel wait for another."""
_LONG_ROW, _MANY_ROWS = 8, 1 << 18
"""With this many rows, each so long, a kernel has no issue slots to spare for work that a row's threads all repeat."""


class Fuser:
    def __init__(
        self, subgraphs: Subgraphs, groups: Groups, required: Collection[int], snapshots: Mapping[int, list[int]]
    ) -> None:
        self.subgraphs, self.groups, self._snapshots = subgraphs, groups, snapshots
        self.required = set(required)
        self.may_split = True
        self.writer: dict[int, Group] = {}
        """The group that makes each anchor, and each node that is in memory. Not every anchor is stored."""
        self._producer_of: dict[int, Group] = {}
        self._unstorable: set[int] = set()

    def register(self, group: Group) -> None:
        self.writer |= dict.fromkeys((*group.fusion.anchors, *group.fusion.subgraph.outputs), group)
        for node_id in group.fusion.subgraph.body:
            if (
                isinstance(self.subgraphs.nodes[node_id], Map | Gather | Pad | Concat)
                and self.producer_of(node_id) is None
            ):
                self._producer_of[node_id] = group

    def producer_of(self, node_id: int) -> Group | None:
        """A kernel that computes the node on its way, and so could store it."""
        group = self._producer_of.get(node_id)
        usable = group in self.groups.alive and node_id not in self._unstorable
        return group if group and usable and not group.is_final else None

    def producers(self, subgraph: Subgraph) -> dict[Group, None]:
        """What the kernel waits for: the writers of its inputs, and of the old values that its scatters overwrite."""
        saved = (each for node_id in subgraph.body for each in self._snapshots.get(node_id, ()))
        return dict.fromkeys(
            self.writer.get(node_id) or self._producer_of[node_id] for node_id in (*subgraph.inputs, *saved)
        )

    def fusion(self, anchors: frozenset[int], members: Collection[Group] = ()) -> Fusion | Rejected:
        """One kernel for these anchors, which takes the place of the members."""
        while True:
            subgraph = self._subgraph(anchors, members)
            new_stores = [node_id for node_id in subgraph.inputs if node_id not in self.writer]
            refused = [
                producer_of
                for producer_of, fusion in self._producers_storing(new_stores).items()
                if isinstance(fusion, Rejected)
            ]
            if not refused:
                break
            self._unstorable.update(node_id for node_id in new_stores if self._producer_of[node_id] in refused)
        if self.groups.leads_to(members, self.producers(subgraph)):
            return Rejected("a third kernel or an XLA call must run between them")
        scheduled = self.subgraphs.schedule(subgraph, may_split=self.may_split)
        if isinstance(scheduled, Rejected):
            return scheduled
        asked = sum(self.subgraphs.nodes[node_id].nbytes for node_id in new_stores) / self.subgraphs.target.bytes_per_us
        return Fusion(anchors, subgraph, scheduled, scheduled.microseconds + asked)

    def refined(self, fusion: Fusion) -> Fusion:
        """With the schedule that a full search finds. Fusions start with that of a quick one."""
        best = self.subgraphs.schedule(fusion.subgraph, may_split=self.may_split, quick=False)
        if isinstance(best, Rejected) or (gain := fusion.scheduled.microseconds - best.microseconds) <= 0:
            return fusion
        return replace(fusion, scheduled=best, microseconds=fusion.microseconds - gain)

    def commit(self, group: Group) -> None:
        """Have earlier kernels store what this one loads from them."""
        new_stores = [node_id for node_id in group.fusion.subgraph.inputs if node_id not in self.writer]
        for producer_of, grown in self._producers_storing(new_stores).items():
            assert isinstance(grown, Fusion)
            producer_of.work = grown
            self.register(producer_of)
        group.work = replace(group.fusion, microseconds=group.fusion.scheduled.microseconds)
        self.register(group)

    def with_outputs(self, fusion: Fusion, outputs: Collection[int]) -> Fusion | Rejected:
        subgraph = self.subgraphs.subgraph(list(outputs), frozenset(fusion.subgraph.inputs))
        scheduled = self.subgraphs.schedule(subgraph, may_split=self.may_split)
        if isinstance(scheduled, Rejected):
            return scheduled
        return Fusion(fusion.anchors | set(outputs), subgraph, scheduled, scheduled.microseconds)

    def drop_unread_outputs(self) -> None:
        read = set(self.required)
        for group in reversed(self.groups.kernels()):
            outputs = [output for output in group.fusion.subgraph.outputs if output in read]
            if not outputs:
                self.groups.remove(group)
                continue
            if len(outputs) < len(group.fusion.subgraph.outputs):
                smaller = self.with_outputs(group.fusion, outputs)
                if isinstance(smaller, Fusion):
                    group.work = replace(smaller, anchors=smaller.anchors.intersection(smaller.subgraph.body))
                    self.groups.set_producers(group, self.producers(smaller.subgraph))
            read.update(group.fusion.subgraph.inputs)
        # Forget the writers of the nodes that no kernel computes any more.
        for node_id, group in list(self.writer.items()):
            if group not in self.groups.alive or (isinstance(group.work, Fusion) and node_id not in group.work.anchors):
                del self.writer[node_id]

    def _producers_storing(self, nodes: Collection[int]) -> dict[Group, Fusion | Rejected]:
        """The kernels that compute these nodes, each with the fusion that it would be if it also stored them.

        All are worked out before any is changed, since changing one can change which kernel computes a node.
        """
        return {
            producer_of: self._storing(producer_of, nodes)
            for producer_of in dict.fromkeys(map(self._producer_of.__getitem__, nodes))
        }

    def _storing(self, producer_of: Group, nodes: Collection[int]) -> Fusion | Rejected:
        own = [node_id for node_id in nodes if self._producer_of[node_id] is producer_of]
        if not set(own) <= set(producer_of.fusion.subgraph.body):
            return Rejected("it no longer computes the value")
        grown = self.with_outputs(producer_of.fusion, {*producer_of.fusion.subgraph.outputs, *own})
        expected = sum(self.subgraphs.nodes[node_id].nbytes for node_id in own) / self.subgraphs.target.bytes_per_us
        if isinstance(grown, Fusion) and grown.microseconds > 1.1 * producer_of.fusion.microseconds + 2 * expected + 1:
            return Rejected("storing the value would spoil its schedule")
        return grown

    def is_in_memory(self, node_id: int) -> bool:
        group = self.writer.get(node_id)
        return group is not None and (not isinstance(group.work, Fusion) or node_id in group.work.subgraph.outputs)

    def _subgraph(self, anchors: frozenset[int], members: Collection[Group]) -> Subgraph:
        """Load the fewest bytes, counting twice those that an earlier kernel must first be asked to store."""
        nodes = self.subgraphs.nodes
        operands: dict[int, tuple[int, ...]] = {}
        prices: dict[int, int] = {}
        pending = sorted(anchors)
        affordable = budget(Wait.BETWEEN_KERNELS, self.subgraphs.target)
        # What an earlier kernel could store, with all that lies behind it; and the ops and the loads that this takes.
        avoidable: set[int] = set()
        ops = loads = ops_of_a_row = 0
        widest = max(nodes[each].size for anchor in anchors for each in (anchor, *self.subgraphs.reads(anchor)))
        for_a_row = budget(Wait.FOR_MANY_READS, self.subgraphs.target)
        for node_id in pending:
            node = nodes[node_id]
            if node_id in operands or node_id in prices:
                continue
            if node_id not in anchors and self.is_in_memory(node_id):
                prices[node_id] = node.nbytes
                loads += node_id in avoidable
                continue
            producer = None if node_id in self.writer else self.producer_of(node_id)
            if node_id not in anchors and producer is not None and producer not in members:
                prices[node_id] = 2 * node.nbytes + _NEW_STORE_BYTES
                avoidable.add(node_id)
                ops += 1
                cost = OPS[node.op].cost if isinstance(node, Map) else 0
                is_of_a_row = isinstance(node, Map) and _MANY_ROWS <= node.size <= widest // _LONG_ROW
                ops_of_a_row += cost * is_of_a_row
                # The budget is for a float32. A result of 16 bits or fewer gets half, as it is cheaper to store.
                is_dear = cost > affordable * min(max(node.dtype.bits, 16), 32) / 32
                is_long = max(ops, loads * ARRAY_INSTRUCTIONS) > affordable
                if is_dear or is_long or (is_of_a_row and ops_of_a_row > for_a_row):
                    continue
            operands[node_id] = node.operands
            pending += node.operands
            avoidable.update(node.operands if node_id in avoidable else ())
        loaded = frozenset(cheapest_cut(operands, prices, anchors) if ops else prices)
        whole = self.subgraphs.subgraph(list(anchors), loaded)
        return self.subgraphs.subgraph(self._escaping(anchors, whole, members), loaded)

    def _escaping(self, anchors: frozenset[int], subgraph: Subgraph, members: Collection[Group]) -> list[int]:
        """The anchors that something outside the kernel may need."""
        inside = set(subgraph.body)
        needed: set[int] = set()
        for node_id in reversed(subgraph.body):
            users = self.subgraphs.users[node_id]
            leaks = any(user not in inside or (user in needed and user not in anchors) for user in users)
            if leaks or node_id in self.required or isinstance(self.subgraphs.nodes[node_id], Scatter):
                needed.add(node_id)
        # An older kernel may load an anchor to compute its users again, although all of those are inside this one.
        for member in members:
            for consumer in member.consumers:
                if consumer not in members and isinstance(consumer.work, Fusion):
                    needed.update(consumer.work.subgraph.inputs)
        return list(anchors & needed)
