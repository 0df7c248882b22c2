"""Rewrites a graph to compute one device's shards, given how XLA has chosen to split its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusetrace.ir.index import ZERO
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Pad,
    Reduce,
    Scan,
    Scatter,
    View,
    coordinates,
    plain_monoid,
)
from fusetrace.passes.sharding.locality import local_access, whole_along
from fusetrace.passes.sharding.movement import CrossesShards, ShardBuilder
from fusetrace.passes.sharding.splits import WHOLE, Splits, local_shape
from fusetrace.tracer.complex import values


@dataclass(frozen=True)
class LocalProgram:
    graph: Graph
    """Its inputs are the shards of XLA's values of the observed nodes, in their order."""
    borrowed: tuple[int, ...]
    """The nodes of the original graph whose values it takes from XLA, since they need other devices' shards."""


def localise(graph: Graph, observed: Mapping[int, Splits], constants: frozenset[int]) -> LocalProgram:
    """Each output is split as `observed` says, which must cover the graph's inputs and outputs.

    The nodes in `constants` depend on no input, so each of their users gets them split as it likes.
    """
    localiser = _Localiser(graph, observed, constants)
    for node_id in sorted(observed):
        localiser.define(node_id)
    outputs = [localiser.values[output] for output in graph.outputs]
    return LocalProgram(localiser.builder.graph(outputs), tuple(localiser.borrowed))


class _Localiser:
    """Methods that take `may_gather` use an all-gather only if it is set, which is where XLA would use one too."""

    def __init__(self, graph: Graph, observed: Mapping[int, Splits], constants: frozenset[int]) -> None:
        self.graph, self.observed, self.constants = graph, observed, constants
        self.builder = ShardBuilder()
        self.from_xla = {
            node_id: self.builder.input(local_shape(graph[node_id].shape, splits), graph[node_id].dtype)
            for node_id, splits in observed.items()
        }
        self.values: dict[int, int] = {}
        self.borrowed: list[int] = []
        self._computed: dict[tuple[int, Splits, bool], int] = {}
        self._part_of: dict[int, tuple[int, int]] = {}
        """For each part of an observed complex node, that node and which part it is. Later nodes read the parts."""

    def define(self, node_id: int) -> None:
        """Gives an observed node its value."""
        self.values[node_id] = self.from_xla[node_id]
        if not isinstance(self.graph[node_id], Input):
            try:
                self.values[node_id] = self._compute(node_id, self.observed[node_id], may_gather=True)
            except CrossesShards:
                self.borrowed.append(node_id)
        if node_id not in self.constants and not any(self.observed[node_id][-1:]):
            for number, part in enumerate(values.joined_parts(self.graph, node_id) or ()):
                if part not in self.constants:
                    self._part_of.setdefault(part, (node_id, number))

    def _shard(self, node_id: int, splits: Splits, may_gather: bool = False) -> int:
        """The local node that holds this device's shard of a node, split this way."""
        if node_id in self.observed and node_id not in self.constants:
            shape = self.graph[node_id].shape
            return self.builder.resplit(self.values[node_id], shape, self.observed[node_id], splits, may_gather)
        if node_id in self._part_of:
            pairs, number = self._part_of[node_id]
            return values.split(self.builder, self._shard(pairs, (*splits, WHOLE), may_gather))[number]
        key = (node_id, splits, may_gather)
        if key not in self._computed:
            self._computed[key] = self._compute(*key)
        return self._computed[key]

    def _compute(self, node_id: int, splits: Splits, may_gather: bool) -> int:
        node = self.graph[node_id]
        self.builder.source = node.source
        made = splits
        match node:
            case Constant() | Map():
                value = self._copy(
                    node, splits, [self._shard(operand, splits, may_gather) for operand in node.operands]
                )
            case Concat() | Scan():
                axis = node.axis if isinstance(node, Concat) else node.axes[0]
                made = (*splits[:axis], WHOLE, *splits[axis + 1 :])
                value = self._copy(node, made, [self._shard(operand, made) for operand in node.operands])
            case View() | Gather() | Pad():
                value, made = self._read(node, splits, may_gather)
            case Reduce():
                value, made = self._reduce(node, splits)
            case Scatter():
                value, made = self._scatter(node, splits)
            case _:  # An iota or a constant array, whole. The passes compute only the part that is then read.
                made = (WHOLE,) * len(splits)
                value = self._copy(node, made, [self.builder.add(self.graph[call]) for call in node.operands])
        return self.builder.resplit(value, node.shape, made, splits, may_gather)

    def _copy(self, node: Any, splits: Splits, operands: Sequence[int], **fields: Any) -> int:
        return self.builder.add(
            replace(node, shape=local_shape(node.shape, splits), operands=tuple(operands), **fields)
        )

    def _read(self, node: View | Gather | Pad, splits: Splits, may_gather: bool) -> tuple[int, Splits]:
        array, *others = node.operands
        guarded = frozenset().union(*(guard.index.variables for guard in getattr(node, "guards", ())))
        access = local_access(node.index, node.shape, whole_along(guarded, node.shape, splits), self.graph[array].shape)
        reads_all = isinstance(node, View) and node.size >= self.graph[array].size and access.splits == splits
        operands = [self._shard(array, access.operand_splits, may_gather and reads_all)]
        operands += [self._shard(other, access.splits) for other in others]
        return self._copy(node, access.splits, operands, index=access.index), access.splits

    def _reduce(self, node: Reduce, splits: Splits) -> tuple[int, Splits]:
        shape, wanted = self.graph[node.operands[0]].shape, iter(splits)
        source = self._splits_upstream(node.operands[0])
        source = source or tuple(WHOLE if axis in node.axes else next(wanted) for axis in range(len(shape)))
        kept = tuple(split for axis, split in enumerate(source) if axis not in node.axes)
        across = [source[axis] for axis in node.axes]
        if not all(source[axis].divides(shape[axis]) for axis in node.axes):
            raise CrossesShards
        value = self._copy(node, kept, [self._shard(operand, source) for operand in node.operands])
        return (self.builder.all_reduce(value, node.reducer.name, across, kept) if any(across) else value), kept

    def _scatter(self, node: Scatter, splits: Splits) -> tuple[int, Splits]:
        target, *per_update = node.operands
        shape = self.graph[per_update[0]].shape
        source = self._splits_upstream(per_update[0])
        if not source or not any(source):
            split_along = dict(zip(node.index, splits, strict=True))
            source = tuple(split_along.get(own, WHOLE) if own != ZERO else WHOLE for own in coordinates(shape))
        # Padding among the updates must not be written.
        source = tuple(split if split.divides(extent) else WHOLE for split, extent in zip(source, shape, strict=True))
        access = local_access(node.index, shape, source, node.shape)
        made = access.operand_splits
        operands = [self._shard(operand, access.splits) for operand in per_update]
        base = self._shard(target, made)
        # Updates that differ only along an axis that the index does not use can land on the same element.
        across = whole_along(frozenset().union(*(part.variables for part in node.index)), shape, access.splits)
        if not any(across):
            return self._copy(node, made, [base, *operands], index=access.index), made
        if node.combiner is None or plain_monoid(node.combiner) != "add":
            raise CrossesShards
        share = self._copy(node, made, [self.builder.full_like(base, 0), *operands], index=access.index)
        return self.builder.map("add", base, self.builder.all_reduce(share, "add", across, made)), made

    def _splits_upstream(self, node_id: int) -> Splits | None:
        """How the data that reaches a node element by element is split already, if that is known."""
        node = self.graph[node_id]
        if node_id in self.constants:
            return None
        if node_id in self.observed:
            return self.observed[node_id]
        if node_id in self._part_of:
            return self.observed[self._part_of[node_id][0]][:-1]
        if isinstance(node, View) and node.index[:-1] == coordinates(node.shape) and node.operands[0] in self.observed:
            return self.observed[node.operands[0]][:-1]  # One part of complex numbers that are in memory.
        upstream = map(self._splits_upstream, node.operands if isinstance(node, Map) else ())
        return next(filter(None, upstream), None)
