"""Cut a graph into kernels.

An *anchor* is a node that exactly one kernel computes: a fold, a scatter, or something that must be in
memory. Anchors are placed in program order. Each starts as a kernel of its own, which computes again or
loads whatever it needs (`fusing`), and then merges with its neighbours while that saves time (`merging`).
Then matrix products take in their neighbours, where that beats XLA's (`products`).
Last, each reduction that is to cross blocks is split into a partial node and a combine node, and the
combines merge like any other kernel (`splitting`).
"""

from collections import defaultdict
from dataclasses import replace

from fusetrace.ir.nodes import Call, Fold, Graph, Map, Reduce, Scatter, View
from fusetrace.ir.program import Program
from fusetrace.ir.target import Target
from fusetrace.passes.planner import Planner
from fusetrace.passes.segment.fills import with_own_fills
from fusetrace.passes.segment.fusing import Fuser
from fusetrace.passes.segment.groups import Fusion, Group, Groups
from fusetrace.passes.segment.library import contractions_as_calls
from fusetrace.passes.segment.merging import Merger
from fusetrace.passes.segment.neighbourhood import Neighbourhood
from fusetrace.passes.segment.ordering import ordered_program
from fusetrace.passes.segment.pieces import piecewise
from fusetrace.passes.segment.products import ProductChooser, Referee
from fusetrace.passes.segment.promote import fresh_nodes, most_repeated, too_deep
from fusetrace.passes.segment.roles import assign_roles
from fusetrace.passes.segment.splitting import split_reductions
from fusetrace.passes.segment.subgraphs import Subgraphs
from fusetrace.passes.simplify.rewriting import without_dead_nodes

_MOST_FRESH_NODES = 600


def segment(
    graph: Graph, target: Target, planner: Planner | None = None, referee: Referee | None = None
) -> Program[Graph]:
    """Afterwards every segment has a domain and a schedule, and the steps are in an order in which they can run."""
    planner = planner or Planner(target)
    segmenter = _Segmenter(without_dead_nodes(with_own_fills(contractions_as_calls(graph))), planner)
    segmenter.place_all()
    fuser = segmenter.fuser
    fuser.drop_unread_outputs()
    chooser = ProductChooser(Neighbourhood(segmenter.graph, segmenter.roles, fuser, segmenter.evaluations), referee)
    chooser.choose_all()
    for combine in chooser.combines:
        if combine in fuser.groups.alive:
            segmenter.merger.grow(combine, may_postpone=False)
    split_reductions(fuser, segmenter.merger)
    fuser.drop_unread_outputs()
    program = ordered_program(segmenter.graph, segmenter.roles, fuser)
    return replace(program, answers=planner.answers_about(each.work for each in program.segments()))


class _Segmenter:
    def __init__(self, graph: Graph, planner: Planner) -> None:
        self.graph = graph
        self.roles = assign_roles(graph)
        self.subgraphs = Subgraphs(graph, planner)
        self.groups = Groups()
        self.fuser = Fuser(self.subgraphs, self.groups, self.roles.required, self.roles.snapshots)
        self._snapshots = set().union(*self.roles.snapshots.values())
        self.merger = Merger(self.fuser)
        self.epoch = 0
        self.evaluations: dict[int, Group] = {}

    def place_all(self) -> None:
        families: dict[object, list[int]] = defaultdict(list)
        for node_id, node in enumerate(self.graph.nodes):
            if isinstance(node, Fold):
                families[node.family].append(node_id)
        evaluations = self.evaluations
        last_effect: list[Group] = []
        finishers: list[tuple[int, int]] = []
        for node_id, node in enumerate(self.graph.nodes):
            if node_id in self.roles.evaluated:
                producers = [evaluations.get(operand) or self.fuser.writer[operand] for operand in node.operands]
                is_effectful = isinstance(node, Call) and node.effectful
                group = self.groups.add(
                    self.roles.evaluated[node_id], self.epoch, producers + last_effect * is_effectful
                )
                evaluations[node_id] = group
                if node_id in self.roles.in_memory:
                    self.fuser.writer[node_id] = group
                last_effect = [group] if is_effectful else last_effect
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
        """Whether it is a result that only casts or reshapes a reduction, or a scalar such as a loss.

        These are placed last. Merged early, the first would keep its reduction from crossing blocks. The second would
        make the kernels that it joins wait for all of its inputs, and the backward pass with them.
        """
        node = self.graph[node_id]
        if node.size == 1 and isinstance(node, Map):
            return not self.subgraphs.users[node_id]
        while (
            isinstance(node, Map | View) and len(node.operands) == 1 and self.graph[node.operands[0]].size == node.size
        ):
            node = self.graph[node.operands[0]]
        return isinstance(node, Reduce) and not self.subgraphs.users[node_id]

    def _place(self, anchors: list[int]) -> None:
        stack = [anchors]
        while stack:
            anchors = stack[-1]
            if anchors[0] in self.fuser.writer:
                stack.pop()
                continue
            outcome = self._fusion_alone(anchors)
            if isinstance(outcome, Fusion):
                group = self.groups.add(outcome, self.epoch, self.fuser.producers(outcome.subgraph))
                group.pieces = piecewise(self.subgraphs, outcome)
                node = self.graph[anchors[0]]
                is_atomic = isinstance(node, Scatter) and not node.unique
                group.is_final = bool(group.pieces) or is_atomic or anchors[0] in self._snapshots
                self.fuser.register(group)
                self.merger.grow(group)
            else:
                stack += [[node_id] for node_id in reversed(outcome)]

    def _fusion_alone(self, anchors: list[int]) -> Fusion | list[int]:
        """A kernel for the anchors, or else the nodes to place before them."""
        writer = self.fuser.writer
        if unsaved := [each for each in self.roles.snapshots.get(anchors[0], ()) if each not in writer]:
            return unsaved
        fresh = fresh_nodes(
            self.subgraphs, anchors, lambda each: each in writer or self.fuser.producer_of(each) is not None
        )
        if first := too_deep(self.subgraphs, fresh, _MOST_FRESH_NODES) or most_repeated(self.subgraphs, anchors, fresh):
            return first
        fusion = self.fuser.fusion(frozenset(anchors))
        if isinstance(fusion, Fusion):
            return self._reading_own_target(fusion) or fusion
        unstored = fresh_nodes(self.subgraphs, anchors, writer.__contains__)
        first = too_deep(self.subgraphs, unstored, len(unstored) // 2) or too_deep(self.subgraphs, unstored, 0)
        if not first:
            raise RuntimeError(f"a lone {type(self.graph[anchors[0]]).__name__} has no kernel: {fusion.reason}")
        return first

    def _reading_own_target(self, fusion: Fusion) -> list[int]:
        """The operands of a scatter that are computed from the buffer which it overwrites."""
        scatter = self.graph[fusion.subgraph.outputs[0]]
        if not isinstance(scatter, Scatter):
            return []
        tainted = {scatter.operands[0]}
        for node_id in fusion.subgraph.body[:-1]:
            if not tainted.isdisjoint(self.graph[node_id].operands):
                tainted.add(node_id)
        return sorted(tainted.intersection(scatter.operands[1:]))
