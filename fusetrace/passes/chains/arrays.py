"""Turns a region's thin values back into nodes of the graph, and gives kernels loads of those."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32, DType
from fusetrace.ir.index import Guard, Index, Var, flatten, of, round_up, unflatten
from fusetrace.ir.nodes import Constant, Gather, Pad, coordinates, position_var
from fusetrace.ir.section import Buffer, Coordinate, Literal, Load, MapValue, Position, ReduceValue
from fusetrace.ir.tensor_cores import interleaved
from fusetrace.passes.chains.lifting import Lifted
from fusetrace.passes.chains.parts import can_fetch


class Array(NamedTuple):
    node: int
    axes: tuple[Var, ...]


class Arrays:
    def __init__(self, builder: Builder, lifted: Lifted) -> None:
        self._builder, self._values, self.leaves = builder, lifted.values, lifted.leaves
        self._order = [*(axis for axis in lifted.axes if axis not in lifted.values.sides), *lifted.values.sides]
        self.known: dict[int, Array] = {}
        self.copied: set[int] = set()
        """The nodes that exist only because an operand could not be fetched where it lies."""

    def in_order(self, axes: frozenset[Var]) -> tuple[Var, ...]:
        """The square's own come first, with its sides last among them."""
        return tuple(
            sorted(axes, key=lambda axis: (self._order.index(axis) if axis in self._order else len(self._order), axis))
        )

    def array(self, value_id: int) -> Array:
        if value_id not in self.known:
            axes = self.in_order(self._values.varies[value_id])
            self.known[value_id] = Array(self._node(value_id, axes), axes)
        return self.known[value_id]

    def over(self, value_id: int, axes: Sequence[Var]) -> int:
        """A node that has exactly these axes."""
        shape = [axis.extent for axis in axes]
        return self.viewed(value_id, shape, dict(zip(axes, coordinates(shape), strict=True)))

    def viewed(self, value_id: int, shape: Sequence[int], at: Mapping[Var, Index]) -> int:
        node, axes = self.array(value_id)
        return self._builder.view(node, shape, [at[axis] for axis in axes])

    def _node(self, value_id: int, axes: tuple[Var, ...]) -> int:
        builder, value, shape = self._builder, self._values[value_id], tuple(axis.extent for axis in axes)
        at = dict(zip(axes, coordinates(shape), strict=True))
        if isinstance(value, ReduceValue):
            terms = self.over(value.operands[0], (*axes, *value.axes))
            builder.source = value.source
            return builder.reduce(value.reducer, [terms], range(len(axes), len(axes) + len(value.axes)))[0]
        operands = [self.over(each, axes) for each in value.operands]
        builder.source = value.source
        match value:
            case Literal():
                return builder.add(Constant(shape=(), dtype=value.dtype, bits=value.bits))
            case Coordinate():
                return builder.iota(shape, value.index.substitute(at), value.dtype)
            case MapValue():
                return builder.map(value.op, *operands, dtype=value.dtype, attrs=value.attrs)
            case Position():
                low, high = (builder.full_like(operands[0], each) for each in (0, value.limit - 1))
                return builder.convert(builder.map("clamp", low, operands[0], high), value.dtype)
        assert isinstance(value, Load), "a kernel has made every value of the square that is needed"
        limits = [each.limit for each in map(self._values.__getitem__, value.operands) if isinstance(each, Position)]
        for number, (position, limit) in enumerate(zip(value.operands, limits, strict=True)):
            at[position_var(position, limit)] = of(position_var(number, limit))
        stored = self.leaves[value.buffer]
        index = unflatten(value.index.substitute(at), builder[stored].shape)
        if not operands:
            return builder.view(stored, shape, index)
        return builder.add(
            Gather(shape=shape, dtype=value.dtype, operands=(stored, *operands), index=index, limits=tuple(limits))
        )

    # Loads

    def load(self, node: int, index: Sequence[Index]) -> int:
        array = self._builder[node]
        buffer = Buffer(f"%{node}", array.dtype, array.size)
        self.leaves[buffer] = node
        return self._values.add(Load(dtype=array.dtype, buffer=buffer, index=flatten(index, array.shape)))

    def loaded(self, value_id: int) -> int:
        node, axes = self.array(value_id)
        return self.load(node, [of(axis) for axis in axes])

    def operand(self, value_id: int, dtype: DType, lines: Var, depth: Var, *, sums_lines: bool) -> int:
        """A load of the value that tensor cores can take: the value itself if it is one, or else that of a copy."""
        value, is_interleaved = self._values[value_id], sums_lines and dtype == F32
        orders = [(depth, lines)] if dtype == F32 else [(depth, lines), (lines, depth)]
        is_usable = isinstance(value, Load) and any(can_fetch(value.index, dtype.bits, *order) for order in orders)
        if is_usable and value.dtype == dtype and not is_interleaved:
            return value_id
        inner, outer = (lines, depth) if is_interleaved else (depth, lines)
        axes = (*self.in_order(self._values.varies[value_id] - {lines, depth}), outer, inner)
        whole = self.over(self._values.convert(value_id, dtype), axes)
        shape = (
            *(axis.extent for axis in axes[:-1]),
            round_up(inner.extent, 8 if is_interleaved else VECTOR_BITS // dtype.bits),
        )
        *others, place = coordinates(shape)
        term = place // 8 * 8 + place % 4 * 2 + place % 8 // 4 if is_interleaved else place
        operands = whole, self._builder.constant(0, shape, dtype)
        guards = (Guard(term, 0, inner.extent),)
        copy = self._builder.add(Pad(shape=shape, dtype=dtype, operands=operands, index=(*others, term), guards=guards))
        self.copied.add(copy)
        return self.load(copy, [*map(of, axes[:-1]), interleaved(of(inner)) if is_interleaved else of(inner)])
