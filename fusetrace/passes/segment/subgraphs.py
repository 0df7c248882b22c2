"""Asks the later passes whether some nodes are one kernel, and how long it would take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.nodes import Fold, Graph, Input, Node, Reduce, Scatter, upstream
from fusetrace.ir.program import Rejected
from fusetrace.ir.target import Target
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.domain import find_domain
from fusetrace.passes.manager import blaming
from fusetrace.passes.schedule import Scheduled

Chooser = Callable[..., Scheduled | Rejected]

_MOST_BUFFERS = 128
"""In one section. NVRTC takes 0.4 s for a sum of 150 arrays, and over 30 s for one of 600."""


@dataclass(frozen=True)
class Cutout:
    """Some nodes of a graph, with what they read and what they write."""

    inputs: tuple[int, ...]
    body: tuple[int, ...]
    outputs: tuple[int, ...]


class Costing:
    """Holds the graph while it is segmented. Answers are remembered by structure, so repeated layers are free."""

    def __init__(self, graph: Graph, target: Target, choose: Chooser) -> None:
        self.target, self._choose = target, choose
        self.nodes: list[Node] = []
        self.users: list[list[int]] = []
        self.order: list[float] = []
        """Sorts the nodes so that operands come first, also after some have been inserted."""
        self._kinds: list[int] = []
        self._kind_numbers: dict[Node, int] = {}
        self._answers: dict[object, Scheduled | Rejected] = {}
        self._graphs: dict[object, Graph] = {}
        for node_id, node in enumerate(graph.nodes):
            self.append(node, node_id)

    def append(self, node: Node, order: float) -> int:
        self.nodes.append(replace(node, operands=()))
        self.users.append([])
        self.order.append(order)
        self._kinds.append(0)
        self.put(len(self.nodes) - 1, node)
        return len(self.nodes) - 1

    def put(self, node_id: int, node: Node) -> None:
        for operand in self.nodes[node_id].operands:
            self.users[operand].remove(node_id)
        for operand in node.operands:
            self.users[operand].append(node_id)
        self.nodes[node_id] = node
        self._kinds[node_id] = self._kind_numbers.setdefault(replace(node, operands=()), len(self._kind_numbers))

    def reads(self, node_id: int) -> tuple[int, ...]:
        """The operands whose values a kernel uses. A scatter's target is only written to."""
        node = self.nodes[node_id]
        return node.operands[1:] if isinstance(node, Scatter) else node.operands

    def cutout(self, outputs: Sequence[int], loaded: frozenset[int]) -> Cutout:
        body = set(upstream(self.nodes, outputs, loaded))
        ordered = tuple(sorted(body, key=self.order.__getitem__))
        inputs = dict.fromkeys(each for node_id in ordered for each in self.nodes[node_id].operands if each not in body)
        return Cutout(tuple(inputs), ordered, tuple(sorted(outputs, key=self.order.__getitem__)))

    def graph(self, cutout: Cutout) -> Graph:
        """The cutout on its own. Cutouts of the same structure and source lines get the same object."""
        key = self._structure(cutout), tuple(self.nodes[node_id].source for node_id in cutout.body)
        if key not in self._graphs:
            local = {node_id: number for number, node_id in enumerate((*cutout.inputs, *cutout.body))}
            nodes: list[Node] = [
                Input(shape=self.nodes[node_id].shape, dtype=self.nodes[node_id].dtype, position=local[node_id])
                for node_id in cutout.inputs
            ]
            for node in map(self.nodes.__getitem__, cutout.body):
                nodes.append(replace(node, operands=tuple(local[operand] for operand in node.operands)))
            self._graphs[key] = Graph(tuple(nodes), tuple(local[output] for output in cutout.outputs))
        return self._graphs[key]

    def schedule(self, cutout: Cutout, *, may_split: bool, quick: bool = True) -> Scheduled | Rejected:
        buffers = len(cutout.inputs) + (self._outputs_if_split(cutout) if may_split else len(cutout.outputs))
        most = min(self.target.buffers_per_launch, _MOST_BUFFERS)
        if buffers > most and not self._is_one_op(cutout):
            return Rejected(f"it would touch {buffers} arrays, and a kernel may have {most}")
        key = self._structure(cutout), may_split, quick
        if key not in self._answers:
            with blaming(self.nodes[node_id] for node_id in cutout.body):
                section = find_domain(self.graph(cutout))
                if isinstance(section, Rejected):
                    self._answers[key] = section
                else:
                    contiguity = analyse_contiguity(analyse_broadcast(section))
                    self._answers[key] = self._choose(contiguity, self.target, may_split=may_split, quick=quick)
        return self._answers[key]

    def _outputs_if_split(self, cutout: Cutout) -> int:
        """A reduction that is left in parts writes all of its reducer's tuple, however little of it is wanted."""
        outputs = [self.nodes[node_id] for node_id in cutout.outputs]
        widths = {node.family: len(node.reducer.identities) for node in outputs if isinstance(node, Reduce)}
        return sum(widths.values()) + sum(not isinstance(node, Reduce) for node in outputs)

    def _is_one_op(self, cutout: Cutout) -> bool:
        nodes = ((node_id, self.nodes[node_id]) for node_id in cutout.body)
        ops = {node.family if isinstance(node, Fold) else each for each, node in nodes if node.operands}
        return len(ops) <= 1

    def _structure(self, cutout: Cutout) -> object:
        local = {node_id: number for number, node_id in enumerate((*cutout.inputs, *cutout.body))}
        return (
            tuple((self.nodes[node_id].shape, self.nodes[node_id].dtype.name) for node_id in cutout.inputs),
            tuple((self._kinds[each], *map(local.__getitem__, self.nodes[each].operands)) for each in cutout.body),
            tuple(local[output] for output in cutout.outputs),
        )
