"""The graph while it is segmented. It cuts out subgraphs, and asks the planner what each would be as a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusetrace.ir.nodes import Fold, Graph, Input, Node, Reduce, Scatter, upstream
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import Scheduled
from fusetrace.passes.manager import blaming
from fusetrace.passes.planner import Planner
from fusetrace.passes.segment.limits import MOST_BUFFERS


@dataclass(frozen=True)
class Subgraph:
    """Some nodes of a graph, with what they read and what they write."""

    inputs: tuple[int, ...]
    body: tuple[int, ...]
    outputs: tuple[int, ...]


class Subgraphs:
    """Subgraphs are told apart by their structure, so a repeated layer is not even cut out again."""

    def __init__(self, graph: Graph, planner: Planner) -> None:
        self.planner, self.target = planner, planner.target
        self.nodes: list[Node] = []
        self.users: list[list[int]] = []
        self.order: list[float] = []
        """Sorts the nodes so that operands come first, also after some have been inserted."""
        self._kinds: list[int] = []
        self._kind_numbers: dict[Node, int] = {}
        self._answers: dict[object, Scheduled | Rejected] = {}
        self._least_times: dict[object, float] = {}
        self._graphs: dict[object, Graph] = {}
        for node_id, node in enumerate(graph.nodes):
            self.append(node, node_id)

    def append(self, node: Node, order: float) -> int:
        self.nodes.append(node.changed(operands=()))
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
        self._kinds[node_id] = self._kind_numbers.setdefault(node.changed(operands=()), len(self._kind_numbers))

    def reads(self, node_id: int) -> tuple[int, ...]:
        """The operands whose values a kernel uses. A scatter's target is only written to."""
        node = self.nodes[node_id]
        return node.operands[1:] if isinstance(node, Scatter) else node.operands

    def subgraph(self, outputs: Sequence[int], loaded: frozenset[int]) -> Subgraph:
        body = set(upstream(self.nodes, outputs, loaded))
        ordered = tuple(sorted(sorted(body), key=self.order.__getitem__))
        inputs = dict.fromkeys(each for node_id in ordered for each in self.nodes[node_id].operands if each not in body)
        return Subgraph(tuple(inputs), ordered, tuple(sorted(outputs, key=self.order.__getitem__)))

    def graph(self, subgraph: Subgraph) -> Graph:
        """The subgraph as a graph of its own."""
        key = self._structure(subgraph), tuple(self.nodes[node_id].source for node_id in subgraph.body)
        if key not in self._graphs:
            local = {node_id: number for number, node_id in enumerate((*subgraph.inputs, *subgraph.body))}
            nodes: list[Node] = [
                Input(shape=self.nodes[node_id].shape, dtype=self.nodes[node_id].dtype, position=local[node_id])
                for node_id in subgraph.inputs
            ]
            for node in map(self.nodes.__getitem__, subgraph.body):
                nodes.append(node.changed(operands=tuple(local[operand] for operand in node.operands)))
            self._graphs[key] = Graph(tuple(nodes), tuple(local[output] for output in subgraph.outputs))
        return self._graphs[key]

    def schedule(self, subgraph: Subgraph, *, may_split: bool, quick: bool = True) -> Scheduled | Rejected:
        buffers = len(subgraph.inputs) + (self._outputs_if_split(subgraph) if may_split else len(subgraph.outputs))
        most = min(self.target.buffers_per_launch, MOST_BUFFERS)
        if buffers > most and not self._is_one_op(subgraph):
            return Rejected(f"it would touch {buffers} arrays, and a kernel may have {most}")
        key = self._structure(subgraph), may_split, quick
        if key not in self._answers:
            with blaming(self.nodes[node_id] for node_id in subgraph.body):
                self._answers[key] = self.planner.plan(self.graph(subgraph), may_split=may_split, quick=quick)
        return self._answers[key]

    def least_time(self, subgraph: Subgraph) -> float:
        """What none of its schedules beats. This needs no search."""
        if (key := self._structure(subgraph)) not in self._least_times:
            with blaming(self.nodes[node_id] for node_id in subgraph.body):
                self._least_times[key] = self.planner.least_time(self.graph(subgraph))
        return self._least_times[key]

    def _outputs_if_split(self, subgraph: Subgraph) -> int:
        """A reduction that is left in parts writes all of its reducer's tuple, however little of it is wanted."""
        outputs = [self.nodes[node_id] for node_id in subgraph.outputs]
        widths = {node.family: len(node.reducer.identities) for node in outputs if isinstance(node, Reduce)}
        return sum(widths.values()) + sum(not isinstance(node, Reduce) for node in outputs)

    def _is_one_op(self, subgraph: Subgraph) -> bool:
        nodes = ((node_id, self.nodes[node_id]) for node_id in subgraph.body)
        ops = {node.family if isinstance(node, Fold) else each for each, node in nodes if node.operands}
        return len(ops) <= 1

    def _structure(self, subgraph: Subgraph) -> object:
        local = {node_id: number for number, node_id in enumerate((*subgraph.inputs, *subgraph.body))}
        return (
            tuple((self.nodes[node_id].shape, self.nodes[node_id].dtype.name) for node_id in subgraph.inputs),
            tuple((self._kinds[each], *map(local.__getitem__, self.nodes[each].operands)) for each in subgraph.body),
            tuple(local[output] for output in subgraph.outputs),
        )
