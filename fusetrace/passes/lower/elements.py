"""Computes one element of a node, from the arrays that have a home."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any

from fusetrace.ir.index import Guard, Index
from fusetrace.ir.kernel.values import Value
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    Gather,
    Graph,
    Iota,
    Map,
    Pad,
    Reduce,
    Scatter,
    View,
    axis_vars,
)
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.domain.reads import branches, composed, is_too_long_to_compose
from fusetrace.passes.loops.flat import parallel_axes
from fusetrace.passes.lower.emitter import Emitter, Unfusable
from fusetrace.passes.lower.homes import Home, InMemory, points

_Steps = Generator[tuple[int, Coordinates], Value, Any]
"""Yields the (node, coordinates) that it needs and is sent their values, so that no chain is too long."""


class Elements:
    def __init__(self, graph: Graph, emitter: Emitter) -> None:
        self.graph, self.emitter = graph, emitter
        self.homes: dict[int, Home] = {}
        self.unfolded: dict[int, Mapping[int, Index]] = {}
        """For a reduction of which each worker makes only its own share: the coordinates that it stays at."""
        self.on_read: Callable[[int, Coordinates], Hashable] = lambda node_id, at: None
        """Is told of each read of an array that the kernel writes, and gives the owner of that `Use`."""

    def value(self, node_id: int, at: Coordinates) -> Value:
        known = self.emitter.known
        stack: list[tuple[tuple[int, Coordinates], _Steps]] = []
        needed = node_id, at
        while True:
            answer: Any = known.get(needed)
            if answer is None:
                stack.append((needed, self._steps(*needed)))
            while stack:
                request, steps = stack[-1]
                self.emitter.stem, self.emitter.source = f"v{request[0]}", self.graph[request[0]].source
                try:
                    needed = steps.send(answer)
                    break
                except StopIteration as finished:
                    answer = known[stack.pop()[0]] = finished.value
            else:
                value: Value = answer
                return value

    def values(self, node_ids: Sequence[int], at: Coordinates) -> tuple[Value, ...]:
        return tuple(self.value(each, at) for each in node_ids)

    def _each(self, operands: Sequence[int], at: Coordinates) -> _Steps:
        values = []
        for operand in operands:
            values.append((yield operand, at))
        return tuple(values)

    def _steps(self, node_id: int, at: Coordinates) -> _Steps:
        node, emitter = self.graph[node_id], self.emitter
        if home := self.homes.get(node_id):
            if isinstance(home, InMemory) and home.array.is_phased:
                return home.read(emitter, at, self.on_read(node_id, at))
            return home.read(emitter, at)
        match node:
            case Constant():
                return emitter.constant(node.bits, node.dtype)
            case Iota():
                return emitter.iota(
                    node.index.substitute(dict(zip(axis_vars(node.shape), at, strict=True))), node.dtype
                )
            case Map():
                operands = yield from self._each(node.operands, at)
                return emitter.map(node.op, *operands, dtype=node.dtype, attrs=node.attrs)
            case View():
                if is_too_long_to_compose(node, at):
                    at = tuple(map(self._named, at, node.shape))
                return (yield node.operands[0], composed(node, node.shape, at))
            case Gather():
                starts = yield from self._each(node.operands[1:], at)
                positions = list(map(emitter.position, starts, node.limits))
                return (yield node.operands[0], composed(node, node.shape, at, positions))
            case Pad() | Concat():
                *alternatives, (_, default, inside) = branches(self.graph, node, at)
                value = yield default, inside
                for guards, operand, inside in reversed(alternatives):
                    value = emitter.where(guards, (yield operand, inside), value)
                return value
            case Reduce():
                return (yield from self._folded(node, at, self.unfolded.get(node_id, {})))
            case Scatter():
                return (yield from self._updated(node, at))
        raise Unfusable(f"a thread cannot compute a {type(node).__name__}")

    def _named(self, index: Index, extent: int) -> Index:
        return index if index.is_linear else self.emitter.position(self.emitter.iota(index), extent)

    def _folded(self, node: Reduce, at: Coordinates, unfolded: Mapping[int, Index]) -> _Steps:
        shape = self.graph[node.operands[0]].shape
        kept = dict(zip((axis for axis in range(len(shape)) if axis not in node.axes), at, strict=True))
        terms = []
        for point in points(shape, {**kept, **unfolded}):
            terms.append((yield from self._each(node.operands, point)))
        return self.emitter.fold(node.reducer, terms)[node.result]

    def _updated(self, node: Scatter, at: Coordinates) -> _Steps:
        """Each update that might hit the element is tried in turn."""
        emitter, shape = self.emitter, self.graph[node.operands[1]].shape
        given = {own: at[axis] for axis, own in parallel_axes(node.index, node.shape, shape).items()}
        value = yield node.operands[0], at
        for point in points(shape, given):
            starts = yield from self._each(node.operands[3:], point)
            place = composed(node, shape, point, list(map(emitter.position, starts, node.limits)))
            hits = [Guard(here - there, 0, 1) for here, there in zip(at, place, strict=True)]
            if not any(guard.never for guard in hits):
                update, is_valid = yield from self._each(node.operands[1:3], point)
                new = emitter.apply(node.combiner, (value, update))[0] if node.combiner else update
                value = emitter.map("select", emitter.map("and", is_valid, emitter.mask(hits)), new, value)
        return value
