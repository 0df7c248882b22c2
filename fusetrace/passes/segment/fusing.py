"""Decides what one kernel loads, what it computes again, and what it stores."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fusetrace.ir.nodes import Concat, Gather, Map, Pad, Scatter
from fusetrace.ir.ops import OPS
from fusetrace.ir.program import Rejected
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.segment.subgraphs import Costing, Cutout
from fusetrace.passes.segment.groups import Draft, Unit, Units

_MOST_RECOMPUTED = 64
_NEVER_RECOMPUTED_COST = 60
_NEW_STORE_BYTES = 1 << 16
"""Added to the price of a new store, since it also makes one kernel wait for another."""


class Drafter:
    def __init__(
        self, costing: Costing, units: Units, required: Collection[int], snapshots: Mapping[int, list[int]]
    ) -> None:
        self.costing, self.units, self._snapshots = costing, units, snapshots
        self.required = set(required)
        self.may_split = True
        self.writer: dict[int, Unit] = {}
        """Of each node that is in memory, or that is an anchor. Not every anchor is stored."""
        self._home: dict[int, Unit] = {}
        self._unstorable: set[int] = set()

    def register(self, unit: Unit) -> None:
        self.writer |= dict.fromkeys((*unit.draft.anchors, *unit.draft.cutout.outputs), unit)
        for node_id in unit.draft.cutout.body:
            if isinstance(self.costing.nodes[node_id], Map | Gather | Pad | Concat) and self.home(node_id) is None:
                self._home[node_id] = unit

    def home(self, node_id: int) -> Unit | None:
        """A kernel that computes the node on its way, and so could store it."""
        unit = self._home.get(node_id)
        usable = unit in self.units.alive and node_id not in self._unstorable
        return unit if unit and usable and not unit.is_final else None

    def producers(self, cutout: Cutout) -> dict[Unit, None]:
        """What the kernel waits for: the writers of its inputs, and of the old values that its scatters overwrite."""
        saved = (each for node_id in cutout.body for each in self._snapshots.get(node_id, ()))
        return dict.fromkeys(self.writer.get(node_id) or self._home[node_id] for node_id in (*cutout.inputs, *saved))

    def draft(self, anchors: frozenset[int], members: Collection[Unit] = ()) -> Draft | Rejected:
        """One kernel for these anchors, which takes the place of the members."""
        while True:
            cutout = self._cutout(anchors, members)
            new_stores = [node_id for node_id in cutout.inputs if node_id not in self.writer]
            refused = [home for home, draft in self._grown_homes(new_stores).items() if isinstance(draft, Rejected)]
            if not refused:
                break
            self._unstorable.update(node_id for node_id in new_stores if self._home[node_id] in refused)
        if self.units.leads_to(members, self.producers(cutout)):
            return Rejected("a third kernel or an XLA call must run between them")
        scheduled = self.costing.schedule(cutout, may_split=self.may_split)
        if isinstance(scheduled, Rejected):
            return scheduled
        asked = sum(self.costing.nodes[node_id].nbytes for node_id in new_stores) / self.costing.target.bytes_per_us
        return Draft(anchors, cutout, scheduled, scheduled.microseconds + asked)

    def refined(self, draft: Draft) -> Draft:
        """With the schedule that a full search finds. Drafts start with that of a quick one."""
        best = self.costing.schedule(draft.cutout, may_split=self.may_split, quick=False)
        if isinstance(best, Rejected) or (gain := draft.scheduled.microseconds - best.microseconds) <= 0:
            return draft
        return replace(draft, scheduled=best, microseconds=draft.microseconds - gain)

    def commit(self, unit: Unit) -> None:
        """Have earlier kernels store what this one loads from them."""
        new_stores = [node_id for node_id in unit.draft.cutout.inputs if node_id not in self.writer]
        for home, grown in self._grown_homes(new_stores).items():
            assert isinstance(grown, Draft)
            home.work = grown
            self.register(home)
        unit.work = replace(unit.draft, microseconds=unit.draft.scheduled.microseconds)
        self.register(unit)

    def with_outputs(self, draft: Draft, outputs: Collection[int]) -> Draft | Rejected:
        cutout = self.costing.cutout(list(outputs), frozenset(draft.cutout.inputs))
        scheduled = self.costing.schedule(cutout, may_split=self.may_split)
        if isinstance(scheduled, Rejected):
            return scheduled
        return Draft(draft.anchors | set(outputs), cutout, scheduled, scheduled.microseconds)

    def _grown_homes(self, nodes: Collection[int]) -> dict[Unit, Draft | Rejected]:
        """Their homes, each as it would be if it stored them. All at once, as registering one can move a home."""
        return {home: self._storing(home, nodes) for home in dict.fromkeys(map(self._home.__getitem__, nodes))}

    def _storing(self, home: Unit, nodes: Collection[int]) -> Draft | Rejected:
        own = [node_id for node_id in nodes if self._home[node_id] is home]
        if not set(own) <= set(home.draft.cutout.body):
            return Rejected("it no longer computes the value")
        grown = self.with_outputs(home.draft, {*home.draft.cutout.outputs, *own})
        expected = sum(self.costing.nodes[node_id].nbytes for node_id in own) / self.costing.target.bytes_per_us
        if isinstance(grown, Draft) and grown.microseconds > 1.1 * home.draft.microseconds + 2 * expected + 1:
            return Rejected("storing the value would spoil its schedule")
        return grown

    def _is_in_memory(self, node_id: int) -> bool:
        unit = self.writer.get(node_id)
        return unit is not None and (not isinstance(unit.work, Draft) or node_id in unit.work.cutout.outputs)

    def _cutout(self, anchors: frozenset[int], members: Collection[Unit]) -> Cutout:
        """Load the fewest bytes, counting twice those that an earlier kernel must first be asked to store."""
        nodes = self.costing.nodes
        operands: dict[int, tuple[int, ...]] = {}
        prices: dict[int, int] = {}
        pending = sorted(anchors)
        offered = 0
        for node_id in pending:
            node = nodes[node_id]
            if node_id in operands or node_id in prices:
                continue
            if node_id not in anchors and self._is_in_memory(node_id):
                prices[node_id] = node.nbytes
                continue
            home = None if node_id in self.writer else self.home(node_id)
            if node_id not in anchors and home is not None and home not in members:
                prices[node_id] = 2 * node.nbytes + _NEW_STORE_BYTES
                offered += 1
                if offered > _MOST_RECOMPUTED or (
                    isinstance(node, Map) and OPS[node.op].cost >= _NEVER_RECOMPUTED_COST
                ):
                    continue
            operands[node_id] = node.operands
            pending += node.operands
        loaded = frozenset(cheapest_cut(operands, prices, anchors) if offered else prices)
        whole = self.costing.cutout(list(anchors), loaded)
        return self.costing.cutout(self._escaping(anchors, whole, members), loaded)

    def _escaping(self, anchors: frozenset[int], cutout: Cutout, members: Collection[Unit]) -> list[int]:
        """The anchors that something outside the kernel may need."""
        inside = set(cutout.body)
        needed: set[int] = set()
        for node_id in reversed(cutout.body):
            users = self.costing.users[node_id]
            leaks = any(user not in inside or (user in needed and user not in anchors) for user in users)
            if leaks or node_id in self.required or isinstance(self.costing.nodes[node_id], Scatter):
                needed.add(node_id)
        # A kernel that is older than an anchor may compute it again, from another anchor that seems to have no use.
        for member in members:
            for consumer in member.consumers:
                if consumer not in members and isinstance(consumer.work, Draft):
                    needed.update(consumer.work.cutout.inputs)
        return list(anchors & needed)
