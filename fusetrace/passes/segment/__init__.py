"""Cut a graph into kernels.

An *anchor* is a node that exactly one kernel computes: a fold, a scatter, or something that must be in
memory. Anchors are placed in program order. Each starts as a kernel of its own, which computes again or
loads whatever it needs (`drafting`), and then merges with its neighbours while that saves time (`merging`).
Last, each reduction that is to cross blocks is split into a partial node and a combine node, and the
combines merge like any other kernel.
"""

from collections import defaultdict
from dataclasses import replace

from fusetrace.ir.nodes import Call, Fold, Graph, Map, Partial, Reduce, Scatter, View, carry_pairs
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment
from fusetrace.ir.section import StoreParts, Total
from fusetrace.ir.target import MIB, Target
from fusetrace.passes.schedule import choose_schedule
from fusetrace.ir.schedule import open_totals, part_count
from fusetrace.passes.segment.subgraphs import Chooser, Costing
from fusetrace.passes.segment.fusing import Drafter
from fusetrace.passes.segment.fills import with_own_fills
from fusetrace.passes.segment.library import contractions_as_calls
from fusetrace.passes.segment.merging import Merger
from fusetrace.passes.segment.pieces import piecewise
from fusetrace.passes.segment.promote import fresh_nodes, most_repeated, too_deep
from fusetrace.passes.segment.roles import assign_roles
from fusetrace.passes.segment.groups import Draft, Unit, Units
from fusetrace.passes.simplify import without_dead_nodes

_MOST_FRESH_NODES = 600
_SMALL_BYTES = 8 * MIB
"""Kernels that read less run as late as they can, where they are likelier to share a launch."""


def segment(graph: Graph, target: Target, choose: Chooser = choose_schedule) -> Program[Graph]:
    """Afterwards every segment has a domain and a schedule, and the steps are in an order in which they can run.

    The cuts follow the estimates of `choose`, which is called as `choose_schedule` is.
    """
    segmenter = _Segmenter(without_dead_nodes(with_own_fills(contractions_as_calls(graph))), target, choose)
    segmenter.place_all()
    segmenter.drop_unread_outputs()
    segmenter.split_reductions()
    segmenter.drop_unread_outputs()
    segmenter.order_readers_first()
    return segmenter.program()


class _Segmenter:
    def __init__(self, graph: Graph, target: Target, choose: Chooser) -> None:
        self.graph = graph
        self.roles = assign_roles(graph)
        self.costing = Costing(graph, target, choose)
        self.units = Units()
        self.drafter = Drafter(self.costing, self.units, self.roles.required, self.roles.snapshots)
        self._snapshots = set().union(*self.roles.snapshots.values())
        self.merger = Merger(self.drafter)
        self.epoch = 0

    def place_all(self) -> None:
        families: dict[object, list[int]] = defaultdict(list)
        for node_id, node in enumerate(self.graph.nodes):
            if isinstance(node, Fold):
                families[node.family].append(node_id)
        evaluations: dict[int, Unit] = {}
        last_effect: list[Unit] = []
        finishers: list[tuple[int, int]] = []
        for node_id, node in enumerate(self.graph.nodes):
            if node_id in self.roles.evaluated:
                producers = [evaluations.get(operand) or self.drafter.writer[operand] for operand in node.operands]
                is_effectful = isinstance(node, Call) and node.effectful
                unit = self.units.add(self.roles.evaluated[node_id], self.epoch, producers + last_effect * is_effectful)
                evaluations[node_id] = unit
                if node_id in self.roles.in_memory:
                    self.drafter.writer[node_id] = unit
                last_effect = [unit] if is_effectful else last_effect
                self.epoch += isinstance(node, Call) and node.role != "free"
            elif isinstance(node, Fold):
                self._place(families[node.family])
            elif node_id in self.roles.required and self._only_finishes_a_reduction(node_id):
                finishers.append((node_id, self.epoch))
            elif isinstance(node, Scatter) or node_id in self.roles.required:
                self._place([node_id])
        self.merger.finish()
        for node_id, epoch in finishers:
            self.epoch = epoch
            self._place([node_id])
        self.merger.finish()

    def _only_finishes_a_reduction(self, node_id: int) -> bool:
        """Such a result is placed last: once merged, it would stop the reduction from crossing blocks.

        So is a scalar result such as a loss, lest it tie what its gradient needs to what it waits for itself.
        """
        node = self.graph[node_id]
        if node.size == 1 and isinstance(node, Map):
            return not self.costing.users[node_id]
        while (
            isinstance(node, Map | View) and len(node.operands) == 1 and self.graph[node.operands[0]].size == node.size
        ):
            node = self.graph[node.operands[0]]
        return isinstance(node, Reduce) and not self.costing.users[node_id]

    def _place(self, anchors: list[int]) -> None:
        stack = [anchors]
        while stack:
            anchors = stack[-1]
            if anchors[0] in self.drafter.writer:
                stack.pop()
                continue
            outcome = self._draft_alone(anchors)
            if isinstance(outcome, Draft):
                unit = self.units.add(outcome, self.epoch, self.drafter.producers(outcome.cutout))
                unit.pieces = piecewise(self.costing, outcome)
                node = self.graph[anchors[0]]
                is_atomic = isinstance(node, Scatter) and not node.unique
                unit.is_final = bool(unit.pieces) or is_atomic or anchors[0] in self._snapshots
                self.drafter.register(unit)
                self.merger.grow(unit)
            else:
                stack += [[node_id] for node_id in reversed(outcome)]

    def _draft_alone(self, anchors: list[int]) -> Draft | list[int]:
        """A kernel for the anchors, or else the nodes to place before them."""
        writer = self.drafter.writer
        if unsaved := [each for each in self.roles.snapshots.get(anchors[0], ()) if each not in writer]:
            return unsaved
        fresh = fresh_nodes(self.costing, anchors, lambda each: each in writer or self.drafter.home(each) is not None)
        if first := too_deep(self.costing, fresh, _MOST_FRESH_NODES) or most_repeated(self.costing, anchors, fresh):
            return first
        draft = self.drafter.draft(frozenset(anchors))
        if isinstance(draft, Draft):
            return self._reading_own_target(draft) or draft
        unstored = fresh_nodes(self.costing, anchors, writer.__contains__)
        first = too_deep(self.costing, unstored, len(unstored) // 2) or too_deep(self.costing, unstored, 0)
        if not first:
            raise RuntimeError(f"a lone {type(self.graph[anchors[0]]).__name__} has no kernel: {draft.reason}")
        return first

    def _reading_own_target(self, draft: Draft) -> list[int]:
        """The operands of a scatter that are computed from the buffer which it overwrites."""
        scatter = self.graph[draft.cutout.outputs[0]]
        if not isinstance(scatter, Scatter):
            return []
        tainted = {scatter.operands[0]}
        for node_id in draft.cutout.body[:-1]:
            if not tainted.isdisjoint(self.graph[node_id].operands):
                tainted.add(node_id)
        return sorted(tainted.intersection(scatter.operands[1:]))

    def _kernels(self) -> list[Unit]:
        return [unit for unit in self.units.in_order(lambda unit: unit.serial) if isinstance(unit.work, Draft)]

    def drop_unread_outputs(self) -> None:
        read = set(self.roles.required)
        for unit in reversed(self._kernels()):
            outputs = [output for output in unit.draft.cutout.outputs if output in read]
            if not outputs:
                self.units.remove(unit)
                continue
            if len(outputs) < len(unit.draft.cutout.outputs):
                smaller = self.drafter.with_outputs(unit.draft, outputs)
                if isinstance(smaller, Draft):
                    unit.work = replace(smaller, anchors=smaller.anchors.intersection(smaller.cutout.body))
                    self.units.set_producers(unit, self.drafter.producers(smaller.cutout))
            read.update(unit.draft.cutout.inputs)
        # What no kernel computes any more has no writer.
        for node_id, unit in list(self.drafter.writer.items()):
            if unit not in self.units.alive or (isinstance(unit.work, Draft) and node_id not in unit.work.anchors):
                del self.drafter.writer[node_id]

    def split_reductions(self) -> None:
        self.drafter.may_split = False
        combines = [combine for unit in self._kernels() for combine in self._split(unit)]
        for combine in combines:
            if combine in self.units.alive:
                self.merger.grow(combine, may_postpone=False)

    def _split(self, unit: Unit) -> list[Unit]:
        """Make the unit write partial results, and add a kernel that combines each family of them."""
        if open_totals(unit.draft.scheduled.section):
            unit.work = self.drafter.refined(unit.draft)
        section, schedule = unit.draft.scheduled.section, unit.draft.scheduled.schedule
        outputs = dict(zip(section.outputs, unit.draft.cutout.outputs, strict=True))
        families: dict[object, tuple[int, dict[int, None]]] = {}
        for _, store in section.of_kind(StoreParts):
            total, node = section.values[store.operands[0]], self.costing.nodes[outputs[store.buffer]]
            if isinstance(total, Total) and isinstance(node, Reduce) and part_count(schedule, total) > 1:
                families.setdefault(node.family, (part_count(schedule, total), {}))[1][outputs[store.buffer]] = None
        if not families:
            return []
        kept = [output for output in outputs.values() if all(output not in nodes for _, nodes in families.values())]
        partials = [partial for parts, nodes in families.values() for partial in self._partials(list(nodes), parts)]
        partial_draft = self.drafter.with_outputs(replace(unit.draft, anchors=frozenset(kept)), kept + partials)
        assert isinstance(partial_draft, Draft), "a section that could be split can write its parts"
        unit.work, unit.is_final = partial_draft, True
        unit.boundaries += ("its reductions cross blocks, so a later kernel combines their partial results",)
        self.drafter.register(unit)

        consumers, combines = list(unit.consumers), []
        for _, nodes in families.values():
            draft = self.drafter.draft(frozenset(nodes))
            assert isinstance(draft, Draft), "a lone reduction always has a kernel"
            combines.append(self.units.add(draft, unit.epoch, [unit]))
            self.drafter.register(combines[-1])
        for consumer in consumers:
            work = consumer.work
            inputs = work.cutout.inputs if isinstance(work, Draft) else self.graph[work.node].operands
            for combine in combines:
                if not combine.draft.anchors.isdisjoint(inputs):
                    self.units.connect(combine, consumer)
        return combines

    def _partials(self, siblings: list[int], parts: int) -> list[int]:
        """Insert a partial node for each element of the reducer's tuple, and make the siblings reduce those."""
        node = self.graph[siblings[0]]
        assert isinstance(node, Reduce)
        partials = [
            self.costing.append(
                Partial(
                    shape=(parts, *node.shape), dtype=identity.dtype, operands=node.operands, reducer=node.reducer,
                    axes=node.axes, result=result, source=node.source,
                ),
                min(siblings) - 1 / (2 + result),
            )
            for result, identity in enumerate(node.reducer.identities)
        ]  # fmt: skip
        for sibling in siblings:
            combine = self.graph[sibling]
            assert isinstance(combine, Reduce)
            self.costing.put(sibling, replace(combine, operands=tuple(partials), axes=(0,)))
        return partials

    def order_readers_first(self) -> None:
        """What may take an array's buffer waits for the array's other readers, unless one of those waits for it."""
        readers: dict[int, list[Unit]] = defaultdict(list)
        for unit in self.units.alive:
            work = unit.work
            for node_id in work.cutout.inputs if isinstance(work, Draft) else self.graph[work.node].operands:
                readers[node_id].append(unit)
        pairs = [(each, node.operands[0]) for each, node in enumerate(self.graph.nodes) if isinstance(node, Scatter)]
        for output, old in (*pairs, *carry_pairs(self.graph)):
            writer = self.drafter.writer.get(output)
            for reader in readers[old] if writer and isinstance(writer.work, Draft) else ():
                if writer and reader is not writer and not self.units.leads_to([writer], [reader]):
                    self.units.connect(reader, writer)

    def program(self) -> Program[Graph]:
        costing, copies = self.costing, self._copy_stored_evaluations()
        new_ids = {old: new for new, old in enumerate(sorted(range(len(costing.nodes)), key=costing.order.__getitem__))}

        def renamed(node_ids: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new_ids[node_id] for node_id in node_ids)

        evaluated = {copies.get(node_id, node_id) for node_id in self.roles.evaluated}

        def operands(node_id: int) -> tuple[int, ...]:
            own = costing.nodes[node_id].operands
            return tuple(copies.get(each, each) for each in own) if node_id in evaluated else own

        nodes = (replace(costing.nodes[old], operands=renamed(operands(old))) for old in new_ids)
        steps: list[Bundle[Graph] | Evaluate] = []
        for unit in self.units.in_order(self._priorities().__getitem__):
            if isinstance(unit.work, Evaluate):
                steps.append(replace(unit.work, node=new_ids[copies.get(unit.work.node, unit.work.node)]))
                continue
            cutout = unit.work.cutout
            segments = unit.pieces or [Segment(cutout.inputs, cutout.outputs, costing.graph(cutout), unit.boundaries)]
            renumbered = (
                replace(each, inputs=renamed(each.inputs), outputs=renamed(each.outputs)) for each in segments
            )
            steps.append(Bundle(tuple(renumbered)))
        return Program(Graph(tuple(nodes), renamed(self.graph.outputs)), tuple(steps))

    def _copy_stored_evaluations(self) -> dict[int, int]:
        """A view or cast that XLA folds into a call may be stored by a kernel too. XLA then gets a node of its own."""
        stored = (output for unit in self._kernels() for output in unit.draft.cutout.outputs)
        return {
            node_id: self.costing.append(self.graph[node_id], node_id)
            for node_id in stored
            if node_id in self.roles.evaluated
        }

    def _priorities(self) -> dict[Unit, float]:
        priorities: dict[Unit, float] = {}
        for unit in reversed(self.units.in_order(lambda unit: unit.serial)):
            if isinstance(unit.work, Evaluate):
                priorities[unit] = unit.work.node
                continue
            needed_at = min((priorities[consumer] for consumer in unit.consumers), default=len(self.graph.nodes))
            is_small = sum(self.costing.nodes[each].nbytes for each in unit.work.cutout.inputs) < _SMALL_BYTES
            written_at = self.costing.order[unit.work.cutout.outputs[-1]]
            priorities[unit] = (needed_at if is_small else min(needed_at, written_at)) - 1e-3
        return priorities
