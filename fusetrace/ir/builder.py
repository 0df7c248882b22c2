"""Builds graphs node by node, sharing equal nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusetrace.ir.dtypes import BOOL, I32, I64, DType
from fusetrace.ir.index import ZERO, Index, flatten, of, unflatten
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    ControlFlow,
    Gather,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    Reducer,
    Result,
    Scan,
    Scatter,
    Source,
    View,
    coordinates,
    position_var,
)


class Builder:
    """Each method adds a node, unless an equal one is there already, and returns its id."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.source: Source | None = None
        """Given to the nodes that are added without one."""
        self._ids: dict[Node, int] = {}

    def __getitem__(self, node_id: int) -> Node:
        return self.nodes[node_id]

    def graph(self, outputs: Sequence[int]) -> Graph:
        return Graph(tuple(self.nodes), tuple(outputs))

    def add(self, node: Node) -> int:
        node_id = self._ids.setdefault(node, len(self.nodes))
        if node_id == len(self.nodes):
            keeps_source = node.source is not None or self.source is None
            self.nodes.append(node if keeps_source else node.changed(source=self.source))
        return node_id

    def input(self, shape: Sequence[int], dtype: DType, *, is_carry: bool = False) -> int:
        """The next input. Add all of them before any other node."""
        return self.add(Input(shape=tuple(shape), dtype=dtype, position=len(self.nodes), is_carry=is_carry))

    def constant(self, value: Any, shape: Sequence[int], dtype: DType) -> int:
        return self.add(Constant(shape=tuple(shape), dtype=dtype, bits=dtype.to_bits(value)))

    def full_like(self, like: int, value: Any) -> int:
        return self.constant(value, self[like].shape, self[like].dtype)

    def iota(self, shape: Sequence[int], index: Index, dtype: DType = I32) -> int:
        exact = I32 if max(-index.low, index.high) < 2**31 else I64
        return self.convert(self.add(Iota(shape=tuple(shape), dtype=exact, index=index)), dtype)

    def map(self, op: str, *operands: int, dtype: DType | None = None, attrs: tuple[int, ...] = ()) -> int:
        """The dtype defaults to the last operand's."""
        last = self[operands[-1]]
        return self.add(Map(shape=last.shape, dtype=dtype or last.dtype, operands=operands, op=op, attrs=attrs))

    def compare(self, op: str, left: int, right: int) -> int:
        return self.map(op, left, right, dtype=BOOL)

    def where(self, condition: int, if_true: int, if_false: int) -> int:
        return self.map("select", condition, if_true, if_false)

    def convert(self, operand: int, dtype: DType) -> int:
        return operand if self[operand].dtype == dtype else self.map("convert", operand, dtype=dtype)

    def view(self, operand: int, shape: Sequence[int], index: Sequence[Index]) -> int:
        shape, index = tuple(shape), tuple(index)
        if shape == self[operand].shape and index == coordinates(shape):
            return operand
        return self.add(View(shape=shape, dtype=self[operand].dtype, operands=(operand,), index=index))

    def reshape(self, operand: int, shape: Sequence[int]) -> int:
        return self.view(operand, shape, unflatten(flatten(coordinates(shape), shape), self[operand].shape))

    def transpose(self, operand: int, permutation: Sequence[int]) -> int:
        shape = [self[operand].shape[axis] for axis in permutation]
        by_axis = dict(zip(permutation, coordinates(shape), strict=True))
        return self.view(operand, shape, [by_axis[axis] for axis in range(len(shape))])

    def broadcast(self, operand: int, shape: Sequence[int], axes: Sequence[int]) -> int:
        """Axis `k` of the operand becomes axis `axes[k]`, and is repeated if its extent is 1."""
        own = coordinates(shape)
        pairs = zip(axes, self[operand].shape, strict=True)
        return self.view(operand, shape, [ZERO if extent == 1 else own[axis] for axis, extent in pairs])

    def concat(self, operands: Sequence[int], axis: int) -> int:
        first = self[operands[0]]
        shape = list(first.shape)
        shape[axis] = sum(self[operand].shape[axis] for operand in operands)
        return self.add(Concat(shape=tuple(shape), dtype=first.dtype, operands=tuple(operands), axis=axis))

    def rows(self, operand: int, start: int, count: int) -> int:
        """`count` elements along the first axis, from the one that the scalar `start` gives at run time."""
        shape = (count, *self[operand].shape[1:])
        index, limits = _rows_index(shape, self[operand].shape[0])
        operands = (operand, self.broadcast(start, shape, ()))
        return self.add(Gather(shape=shape, dtype=self[operand].dtype, operands=operands, index=index, limits=limits))

    def with_rows(self, target: int, start: int, rows: int) -> int:
        """The target, with `rows` written over those that the method of that name would read."""
        array, shape = self[target], self[rows].shape
        index, limits = _rows_index(shape, array.shape[0])
        operands = (target, rows, self.constant(True, shape, BOOL), self.broadcast(start, shape, ()))
        return self.add(
            Scatter(
                shape=array.shape, dtype=array.dtype, operands=operands, index=index, limits=limits, combiner=None,
                unique=True,
            )
        )  # fmt: skip

    def result(self, call: int, position: int, like: Node) -> int:
        return self.add(Result(shape=like.shape, dtype=like.dtype, operands=(call,), position=position))

    def control_flow(self, node: ControlFlow) -> list[int]:
        """Adds a loop or a branch, and gives all its results."""
        call, body = self.add(node), node.bodies[0]
        return [self.result(call, position, body[output]) for position, output in enumerate(body.outputs)]

    def reduce(self, reducer: Reducer, operands: Sequence[int], axes: Sequence[int]) -> list[int]:
        """One node for each operand."""
        shape = tuple(extent for axis, extent in enumerate(self[operands[0]].shape) if axis not in axes)
        return self._fold(Reduce, reducer, operands, tuple(sorted(axes)), shape)

    def scan(self, reducer: Reducer, operands: Sequence[int], axis: int) -> list[int]:
        return self._fold(Scan, reducer, operands, (axis,), self[operands[0]].shape)

    def _fold(
        self,
        kind: type[Reduce | Scan],
        reducer: Reducer,
        operands: Sequence[int],
        axes: tuple[int, ...],
        shape: tuple[int, ...],
    ) -> list[int]:
        first = kind(shape=shape, dtype=self[operands[0]].dtype, operands=tuple(operands), reducer=reducer, axes=axes)
        return [
            self.add(replace(first, dtype=self[operand].dtype, result=result))
            for result, operand in enumerate(operands)
        ]

    def inline(self, body: Graph, arguments: Sequence[int]) -> list[int]:
        """Apply a graph of scalars to arrays of one shape, element by element."""
        shape = self[arguments[0]].shape
        ids = list(arguments)
        for node in body.nodes[len(ids) :]:
            operands = tuple(ids[operand] for operand in node.operands)
            ids.append(self.add(replace(node, shape=shape, operands=operands)))
        return [ids[output] for output in body.outputs]

    def splice(self, body: Graph, arguments: Sequence[int]) -> list[int]:
        """Add the nodes of a graph with these arguments for its inputs, and give the ids of its outputs."""
        ids = list(arguments)
        for node in body.nodes[len(ids) :]:
            ids.append(self.add(node.changed(operands=tuple(ids[operand] for operand in node.operands))))
        return [ids[output] for output in body.outputs]


def _rows_index(shape: Sequence[int], length: int) -> tuple[tuple[Index, ...], tuple[int]]:
    """The index and the limits of an access to some of an array's `length` rows."""
    first, *rest = coordinates(shape)
    limit = length - shape[0] + 1
    return (first + of(position_var(0, limit)), *rest), (limit,)
