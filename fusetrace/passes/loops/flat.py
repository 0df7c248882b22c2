"""A graph and the bodies in it as one list of nodes, so that a body's node can name any node around it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.index import Index, of
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    ControlFlow,
    Gather,
    Graph,
    Input,
    Iota,
    Loop,
    Node,
    Pad,
    Reduce,
    Result,
    Scatter,
    Shape,
    View,
    axis_vars,
)
from fusetrace.ir.reducers import simple
from fusetrace.passes.simplify.rewriting import without_dead_nodes

Along = Mapping[int, int]
"""For each of an array's axes that an access runs along whole, the access's own axis."""


@dataclass(frozen=True, eq=False)
class Region:
    """The whole graph, a loop's body or one arm of a branch."""

    nodes: tuple[int, ...]
    outputs: tuple[int, ...]
    carries: tuple[int, ...]
    loop: int | None
    """The innermost loop that it is in."""


class Read(NamedTuple):
    source: int
    """It is no view: those are looked through."""
    along: Along
    path: Hashable
    """Reads with equal paths take the same elements."""


def parallel_axes(index: Sequence[Index], array: Shape, shape: Shape) -> dict[int, int]:
    """The `Along` of an access of this shape."""
    own = {of(var): axis for axis, var in enumerate(axis_vars(shape)) if var.extent > 1}
    return {axis: own[at] for axis, at in enumerate(index) if at in own and shape[own[at]] == array[axis]}


def same_axes(shape: Shape) -> dict[int, int]:
    return {axis: axis for axis, extent in enumerate(shape) if extent > 1}


def _without_votes(graph: Graph) -> Graph:
    """Without the `any` of each masked loop, which may have been merged with other work. `Flat` adds its own."""
    builder = Builder()
    ids: list[int] = []
    for node in graph.nodes:
        node = node.changed(operands=tuple(ids[each] for each in node.operands))
        if isinstance(node, Loop) and node.is_masked:
            always = Constant(shape=(), dtype=BOOL, bits=1)
            body = Graph((*node.body.nodes, always), (len(node.body.nodes), *node.body.outputs[1:]))
            node = node.changed(operands=(builder.add(always), *node.operands[1:]), bodies=(body,))
        if isinstance(node, ControlFlow):
            node = node.changed(bodies=tuple(map(_without_votes, node.bodies)))
        ids.append(builder.add(node))
    return without_dead_nodes(builder.graph([ids[each] for each in graph.outputs]))


class Flat:
    """A loop's operands are only its carries' first values here, and a branch's only its index."""

    def __init__(self, work: Graph) -> None:
        self._nodes: list[Node] = []
        self.bodies: dict[int, tuple[Region, ...]] = {}
        self.votes: dict[int, int] = {}
        """For each reduction that says whether a masked loop goes on, the carry that is its mask."""
        self.inputs = [self._append(node) for node in work.nodes if isinstance(node, Input)]
        self.top = self._region(_without_votes(work), self.inputs, (), None)
        self.graph = Graph(tuple(self._nodes), self.top.outputs)
        self.users = self.graph.users()
        self.regions = (self.top, *(body for bodies in self.bodies.values() for body in bodies))
        self.region_of = {each: region for region in self.regions for each in (*region.carries, *region.nodes)}
        self.results = {
            (node.operands[0], node.position): each for each, node in enumerate(self._nodes) if isinstance(node, Result)
        }
        self.reads = [tuple(self._reads(node)) for node in self._nodes]

    def __getitem__(self, node_id: int) -> Node:
        return self._nodes[node_id]

    def _append(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _region(self, graph: Graph, inputs: Sequence[int], carries: tuple[int, ...], loop: int | None) -> Region:
        ids, own = list(inputs), []
        for node in graph.nodes[len(ids) :]:
            node = node.changed(operands=tuple(ids[each] for each in node.operands))
            own += self._control(node, loop) if isinstance(node, ControlFlow) else [self._append(node)]
            ids.append(own[-1])
        return Region(tuple(own), tuple(ids[each] for each in graph.outputs), carries, loop)

    def _control(self, node: ControlFlow, outer_loop: int | None) -> list[int]:
        """The nodes that it adds to its own region, of which it is the last."""
        if not isinstance(node, Loop):
            branch = self._append(node.changed(operands=node.operands[:1]))
            self.bodies[branch] = tuple(self._region(each, node.operands[1:], (), outer_loop) for each in node.bodies)
            return [branch]
        count, firsts = node.carry_count, node.operands[: node.carry_count]
        entering = [self._vote(firsts[1], node)] if node.is_masked else []
        loop = self._append(node.changed(operands=(*entering, *firsts[len(entering) :])))
        carries = tuple(self._append(each.changed(is_carry=True)) for each in node.body.nodes[:count])
        body = self._region(node.body, (*carries, *node.operands[count:]), carries, loop)
        if node.is_masked:
            going_on = self._vote(body.outputs[1], node)
            self.votes |= dict.fromkeys((*entering, going_on), carries[1])
            body = Region((*body.nodes, going_on), (going_on, *body.outputs[1:]), carries, loop)
        self.bodies[loop] = (body,)
        return [*entering, loop]

    def _vote(self, mask: int, loop: Loop) -> int:
        axes, reducer = tuple(range(len(self[mask].shape))), simple("or", BOOL)
        return self._append(
            Reduce(shape=(), dtype=BOOL, operands=(mask,), reducer=reducer, axes=axes, source=loop.source)
        )

    # What a node reads

    def is_leaf(self, node_id: int) -> bool:
        """Whether any thread can have any of its elements at any time."""
        node = self[node_id]
        return isinstance(node, Constant | Iota) or (isinstance(node, Input) and not node.is_carry)

    def access_shape(self, node_id: int) -> Shape:
        """The points at which a node reads its operands."""
        return self._access_shape(self[node_id])

    def _access_shape(self, node: Node) -> Shape:
        if isinstance(node, Reduce | Scatter):
            return self[node.operands[isinstance(node, Scatter)]].shape
        return node.shape

    def read(self, operand: int, along: Along | None = None, path: Hashable = None) -> Read:
        """By default, of each element where it is."""
        along, path = same_axes(self[operand].shape) if along is None else along, (operand, path)
        while isinstance(view := self[operand], View):
            operand = view.operands[0]
            inner = parallel_axes(view.index, self[operand].shape, view.shape)
            along = {axis: along[own] for axis, own in inner.items() if own in along}
        return Read(operand, along, path)

    def _reads(self, node: Node) -> Iterator[Read]:
        """A scatter's target is not among them, nor are the operands of control flow."""
        plain = node.operands[isinstance(node, View | Gather | Pad | Scatter) :]
        if isinstance(node, View | Gather | Pad):
            array = node.operands[0]
            yield self.read(array, parallel_axes(node.index, self[array].shape, node.shape), node)
        if isinstance(node, Concat):
            along = {axis: axis for axis in same_axes(node.shape) if axis != node.axis}
            yield from (self.read(each, along, (node, number)) for number, each in enumerate(plain))
        elif not isinstance(node, ControlFlow | Result):
            yield from map(self.read, plain)

    def handovers(self, control: int) -> Iterator[tuple[int, int]]:
        """(value, name): a value that gets another name at the edge of a body, as a carry or as a result."""
        for body in self.bodies[control]:
            yield from zip(self[control].operands, body.carries, strict=False)
            yield from zip(body.outputs, body.carries, strict=False)
            lasts = enumerate(body.carries or body.outputs)
            yield from ((each, self.results[control, at]) for at, each in lasts if (control, at) in self.results)
