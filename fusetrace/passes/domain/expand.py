"""Turn a segment's nodes into scalar values: one for each node and each place where it is wanted."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from fusetrace.ir.dtypes import BOOL, F32, I32, I64, DType
from fusetrace.ir.index import ZERO, Guard, Index, Var, flatten, of, open_guards
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    Contract,
    Fold,
    Gather,
    Graph,
    Input,
    Iota,
    Map,
    Pad,
    Partial,
    PartialContract,
    Reduce,
    Reducer,
    Scan,
    Scatter,
    Source,
    View,
    axis_vars,
    position_var,
)
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import (
    Buffer,
    Coordinate,
    DotValue,
    Indexed,
    Inside,
    Literal,
    Load,
    MapValue,
    Position,
    ReduceValue,
    ScanValue,
    ScatterStore,
    Section,
    Store,
    StoreParts,
    Value,
)
from fusetrace.ir.tensor_cores import operand_formats
from fusetrace.passes.domain.align import Alignment, Nest, loop_shape, written_part
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.domain.reads import (
    around,
    branches,
    composed,
    factor_coordinates,
    is_too_long_to_compose,
    unrolled_points,
)

_MOST_VALUES = 4000

_Request = tuple[int, Coordinates]
_Steps = Generator[_Request, int, Any]
"""Yields the (node, coordinates) that it needs and is sent their values, so that no chain is too long."""


class _DoesNotFit(Exception):
    """Ends the expansion, with the reason."""


def expand(body: Graph, alignment: Alignment) -> Section | Rejected:
    try:
        return _Expander(body, alignment).section()
    except _DoesNotFit as reason:
        return Rejected(str(reason))


def _index_type(largest: int) -> DType:
    return I32 if largest < 2**31 else I64


class _Expander:
    def __init__(self, body: Graph, alignment: Alignment) -> None:
        self.body = body
        self.alignment = alignment
        inputs = [node for node in body.nodes if isinstance(node, Input)]
        self.inputs = tuple(Buffer(f"in{number}", node.dtype, node.size) for number, node in enumerate(inputs))
        self.values: list[Value] = []
        self.ids: dict[Value, int] = {}
        self.known: dict[_Request, int] = {}
        self.positions: dict[Var, int] = {}
        self.source: Source | None = None

    def section(self) -> Section:
        buffers = []
        for number, (output, loop) in enumerate(zip(self.body.outputs, self.alignment.outputs, strict=True)):
            buffers.append(Buffer(f"out{number}", self.body[output].dtype, self.body[output].size))
            for point in unrolled_points(self.alignment.unrolled, loop.at):
                self._drive(output, self._store(output, buffers[-1], loop.at_point(point)))
        return Section(self.alignment.axes, self.inputs, tuple(buffers), tuple(self.values))

    def _drive(self, output: int, steps: _Steps) -> None:
        stack: list[tuple[_Request, _Steps]] = [((output, ()), steps)]
        answer: Any = None
        while stack:
            request, current = stack[-1]
            self.source = self.body[request[0]].source
            try:
                needed = current.send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
                if stack:
                    self.known[request] = answer
                continue
            answer = self.known.get(needed)
            if answer is None:
                stack.append((needed, self._value(*needed)))

    def _add(self, value: Value) -> int:
        if isinstance(value, Indexed) and self.positions:
            used = sorted(self.positions[var] for var in value.variables if var in self.positions)
            value = replace(value, operands=(*value.operands, *used))
        # Two updates of a scatter both count, even if they add the same value at the same place.
        value_id = len(self.values) if isinstance(value, ScatterStore) else self.ids.setdefault(value, len(self.values))
        if value_id == len(self.values):
            self.values.append(value)
            if value_id > _MOST_VALUES:
                raise _DoesNotFit(f"it would compute more than {_MOST_VALUES} values at each point")
        return value_id

    def _each(self, operands: Sequence[int], at: Coordinates) -> _Steps:
        values = []
        for operand in operands:
            values.append((yield operand, at))
        return tuple(values)

    def _value(self, node_id: int, at: Coordinates) -> _Steps:
        node = self.body[node_id]
        match node:
            case Input():
                guards = open_guards(Guard(index, 0, extent) for index, extent in zip(at, node.shape, strict=True))
                if any(guard.never for guard in guards):
                    return self._add(Literal(dtype=node.dtype, bits=0))
                address = flatten(at, node.shape)
                return self._add(
                    Load(dtype=node.dtype, buffer=self.inputs[node.position], index=address, guards=guards)
                )
            case Constant():
                return self._add(Literal(dtype=node.dtype, bits=node.bits))
            case Iota():
                index = node.index.substitute(dict(zip(axis_vars(node.shape), at, strict=True)))
                return self._add(Coordinate(dtype=node.dtype, index=index))
            case Map():
                operands = yield from self._each(node.operands, at)
                return self._add(
                    MapValue(dtype=node.dtype, operands=operands, op=node.op, attrs=node.attrs, source=node.source)
                )
            case View():
                if is_too_long_to_compose(node, at):
                    at = tuple(map(self._named, at, node.shape))
                return (yield node.operands[0], composed(node, node.shape, at))
            case Gather():
                positions = yield from self._positions(node.operands[1:], node.limits, at)
                return (yield node.operands[0], composed(node, node.shape, at, positions))
            case Pad() | Concat():
                *alternatives, (_, default, inside) = branches(self.body, node, at)
                value = yield default, inside
                for guards, operand, inside in reversed(alternatives):
                    value = self._where(guards, (yield operand, inside), value)
                return value
            case Scan():
                return (yield from self._prefix(node, at))
            case Fold():
                return (yield from self._total(node, self.alignment.reductions.get(node_id), at))
            case Contract():
                return (yield from self._dot(node, self.alignment.reductions.get(node_id), at))
        raise _DoesNotFit(f"a kernel cannot compute a {type(node).__name__}")

    def _positions(self, operands: Sequence[int], limits: Sequence[int], at: Coordinates) -> _Steps:
        return list(map(self._position, (yield from self._each(operands, at)), limits))

    def _position(self, value: int, limit: int) -> Index:
        position = self._add(Position(dtype=_index_type(limit), operands=(value,), limit=limit))
        self.positions[position_var(position, limit)] = position
        return of(position_var(position, limit))

    def _named(self, index: Index, extent: int) -> Index:
        if index.is_linear:
            return index
        dtype = _index_type(max(-index.low, index.high, extent))
        return self._position(self._add(Coordinate(dtype=dtype, index=index)), extent)

    def _where(self, guards: Sequence[Guard], inside: int, outside: int) -> int:
        if not open_guards(guards):
            return inside
        condition = self._add(Inside(dtype=BOOL, guards=open_guards(guards)))
        operands = (condition, inside, outside)
        return self._add(MapValue(dtype=self.values[inside].dtype, operands=operands, op="select", source=self.source))

    def _own_axes(self, at: Coordinates) -> tuple[Var, ...]:
        return tuple(var for var in self.alignment.axes if any(var in index.variables for index in at))

    def _require_apart(self, kept: Coordinates, axes: Sequence[Var]) -> None:
        used = frozenset().union(*(index.variables for index in kept))
        if not used.isdisjoint(self.positions):
            raise _DoesNotFit("a reduction or scan is read at positions that are only known at run time")
        if not used.isdisjoint(axes):
            raise _DoesNotFit("a reduction or scan is read along the very axes that it folds")

    def _total(self, node: Fold, loop: Nest | None, at: Coordinates) -> _Steps:
        if loop is None:
            raise _DoesNotFit("a reduction is read only through padding")
        axes = self._own_axes(loop.at)
        self._require_apart(at, axes)
        elements: tuple[int, ...] = ()
        for point in unrolled_points(self.alignment.unrolled, loop.at):
            term = loop.at_point(point)
            more = yield from self._each(node.operands, around(at, term.at, node.axes))
            if masks := [guard for guard in term.guards if guard.index.variables & set(axes) or guard.never]:
                identities = [self._add(Literal(dtype=each.dtype, bits=each.bits)) for each in node.reducer.identities]
                more = tuple(self._where(masks, *pair) for pair in zip(more, identities, strict=True))
            elements = self._combine(node.reducer, elements, more) if elements else more
        if not axes:
            return elements[node.result]
        return self._add(
            ReduceValue(
                dtype=node.dtype, operands=elements, reducer=node.reducer, axes=axes, result=node.result,
                source=node.source,
            )
        )  # fmt: skip

    def _dot(self, node: Contract, loop: Nest | None, at: Coordinates) -> _Steps:
        left, right = (self.body[operand].dtype for operand in node.operands)
        if not (formats := operand_formats(left, right, node.dtype, node.precision)):
            raise _DoesNotFit(f"tensor cores do not multiply {left.name} by {right.name} at this precision")
        if loop is None:
            raise _DoesNotFit("a product is read only through padding")
        axes = tuple(var for index in loop.at for var, _ in index.terms if isinstance(var, Var))
        is_whole = all(index.is_linear and index.low == 0 for index in loop.at) and set(axes) <= set(
            self.alignment.axes
        )
        if not axes or not is_whole or any(guard.index.variables & set(axes) for guard in loop.guards):
            raise _DoesNotFit("a product's summed axis would have to serve another loop")
        self._require_apart(at, axes)
        factors = []
        for operand, inside in factor_coordinates(node, at, loop.at):
            factors.append((yield operand, inside))
        dtype, part = F32 if node.dtype.is_float else I32, at[0] if isinstance(node, PartialContract) else ZERO
        total = self._add(
            DotValue(dtype=dtype, operands=tuple(factors), axes=axes, formats=formats, index=part, source=node.source)
        )
        if node.dtype == dtype:
            return total
        return self._add(MapValue(dtype=node.dtype, operands=(total,), op="convert", source=node.source))

    def _prefix(self, node: Scan, at: Coordinates) -> _Steps:
        (axis,) = node.axes
        axes = tuple(var for var, _ in at[axis].terms if isinstance(var, Var) and var not in self.positions)
        in_order = flatten([of(var) for var in axes], [var.extent for var in axes])
        if not axes or at[axis] != in_order:
            raise _DoesNotFit("a scan is not read in order from its start")
        self._require_apart(at[:axis] + at[axis + 1 :], axes)
        operands = yield from self._each(node.operands, at)
        return self._add(
            ScanValue(
                dtype=node.dtype, operands=operands, reducer=node.reducer, axes=axes, result=node.result,
                source=node.source,
            )
        )  # fmt: skip

    def _combine(self, reducer: Reducer, left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
        term = self.values[right[0]]
        if isinstance(term, MapValue) and term.op == "product" and term.dtype.is_float:
            return (self._add(replace(term, op="fma", operands=(*term.operands, left[0]))),)
        ids = [*left, *right]
        for node in reducer.body.nodes[len(ids) :]:
            if isinstance(node, Constant):
                ids.append(self._add(Literal(dtype=node.dtype, bits=node.bits)))
            elif isinstance(node, Map):
                operands = tuple(ids[operand] for operand in node.operands)
                ids.append(self._add(MapValue(dtype=node.dtype, operands=operands, op=node.op, attrs=node.attrs)))
        return tuple(ids[output] for output in reducer.body.outputs)

    def _store(self, output: int, buffer: Buffer, loop: Nest) -> _Steps:
        node = self.body[output]
        shape = loop_shape(self.body, node)
        common: dict[str, Any] = {
            "dtype": node.dtype, "buffer": buffer, "guards": loop.guards, "axes": self._own_axes(loop.at),
            "source": node.source,
        }  # fmt: skip
        if isinstance(node, Scatter):
            operands = yield from self._each(node.operands[1:3], loop.at)
            positions: list[Index] = yield from self._positions(node.operands[3:], node.limits, loop.at)
            address = flatten(composed(node, shape, loop.at, positions), node.shape)
            self._add(
                ScatterStore(operands=operands, index=address, combiner=node.combiner, unique=node.unique, **common)
            )
            return
        if isinstance(node, Concat) and (part := written_part(self.body, node)):
            at = [index + part[1] * (axis == node.axis) for axis, index in enumerate(loop.at)]
            self._add(Store(operands=((yield part[0], loop.at),), index=flatten(at, node.shape), **common))
            return
        value = yield output, loop.at
        common |= {"operands": (value,), "index": flatten(loop.at, shape)}
        is_total = isinstance(self.values[value], ReduceValue)
        if isinstance(node, Partial):
            if not is_total:
                raise _DoesNotFit("a partial reduction has nothing left to share out")
            self._add(StoreParts(parts=node.shape[0], **common))
        elif isinstance(node, Reduce) and is_total and self._own_axes(self.alignment.reductions[output].at):
            self._add(StoreParts(parts=None, **common))
        else:
            self._add(Store(**common))
