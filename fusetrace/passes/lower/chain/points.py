"""Evaluates a section's values at one point of some loops."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusetrace.ir.dtypes import BOOL, I32, DType
from fusetrace.ir.index import ZERO, Guard, Index, Var, of, open_guards
from fusetrace.ir.kernel.ops import (
    AccumulateOp,
    Chunk,
    ConstantOp,
    ExtractOp,
    IndexedOp,
    IotaOp,
    KernelOp,
    LoadOp,
    MapOp,
    MaskOp,
    PositionOp,
    unrolled,
)
from fusetrace.ir.kernel.routine import Names
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.ir.nodes import Reducer, Source, position_var
from fusetrace.ir.section import Coordinate, Literal, Load, MapValue, Position, Section
from fusetrace.passes.lower.context import array


@dataclass
class Point:
    """It collects the ops that compute what it is asked for. `ops()` gives them, in loops over the layout."""

    section: Section
    names: Names
    at: dict[Var, Index] = field(default_factory=dict)
    """Where it is along each axis. That may be past the end."""
    known: dict[int, Value] = field(default_factory=dict)
    positions: dict[Var, Value] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    copies: Mapping[int, tuple[Value, Index]] = field(default_factory=dict)
    """The loads that are read from shared memory, each with its array and its address there."""
    assumed: Sequence[int] = ()
    """Masks that are true here."""
    body: list[KernelOp] = field(default_factory=list)

    def inside(self, at: Mapping[Var, Index] | None = None, layout: Layout | None = None) -> "Point":
        """A point that knows what this one does, and has no ops yet."""
        return replace(
            self, at=self.at | dict(at or {}), known=dict(self.known), positions=dict(self.positions),
            layout=layout or self.layout, body=[],
        )  # fmt: skip

    def ops(self) -> list[KernelOp]:
        return unrolled(self.layout.in_thread, self.body) if self.body else []

    def new(self, stem: str, element: DType | Reducer, layout: Layout | None = None) -> Value:
        return Value(self.names.fresh(stem), element, layout or self.layout)

    def add(self, op: KernelOp) -> Value:
        self.body.append(self.placed(op) if isinstance(op, IndexedOp) else op)
        return op.result

    def placed(self, op: IndexedOp, also: Iterable[Index] = ()) -> IndexedOp:
        """The op, told which values its variables stand for."""
        used = op.index.variables.union(*(each.variables for each in (*also, *(guard.index for guard in op.guards))))
        return replace(op, positions=tuple(pair for pair in self.positions.items() if pair[0] in used))

    # Values of its own making

    def constant(self, number: float, dtype: DType = I32) -> Value:
        return self.add(ConstantOp(results=(self.new("constant", dtype, Layout()),), bits=dtype.to_bits(number)))

    def identity(self, reducer: Reducer) -> Value:
        return self.add(ConstantOp(results=(self.new("identity", reducer, Layout()),)))

    def map(self, op: str, *operands: Value, stem: str = "", dtype: DType | None = None) -> Value:
        return self.add(MapOp(results=(self.new(stem or op, dtype or operands[-1].dtype),), operands=operands, op=op))

    def iota(self, index: Index, stem: str = "index") -> Value:
        return self.add(IotaOp(results=(self.new(stem, I32),), index=index))

    def holds(self, guards: Iterable[Guard]) -> Value:
        return self.add(MaskOp(results=(self.new("inside", BOOL),), guards=tuple(guards)))

    def variable(self, value: Value, extent: int) -> Index:
        """Lets indices use a value that is known to be below this extent."""
        self.positions[Var(value.name, extent)] = value
        return of(Var(value.name, extent))

    def folded(self, state: Value, element: Value, over: Sequence[Digit] = (), source: Source | None = None) -> Value:
        result = self.new("total", state.element, self.layout.without(over))
        return self.add(AccumulateOp(results=(result,), operands=(state, element), over=tuple(over), source=source))

    def scalar_of(self, state: Value) -> Value:
        result = self.new(f"{state.name}_value", state.reducer.identities[0].dtype, state.layout)
        return self.add(ExtractOp(results=(result,), operands=(state,)))

    def exists(self, axes: Iterable[Var]) -> tuple[Guard, ...]:
        return open_guards(Guard(index, 0, axis.extent) for axis, index in self.at.items() if axis in axes)

    # The section's values

    def located(self, index: Index) -> Index:
        return index.substitute(self.at)

    def value(self, value_id: int) -> Value:
        if value_id not in self.known:
            self.known[value_id] = self._computed(value_id)
        return self.known[value_id]

    def _computed(self, value_id: int) -> Value:
        value = self.section.values[value_id]
        if value_id in self.assumed:
            return self.constant(True, BOOL)
        if isinstance(value, MapValue) and value.op == "select" and value.operands[0] in self.assumed:
            return self.value(value.operands[1])
        if isinstance(value, Load):
            return self._loaded(value_id)
        operands = tuple(map(self.value, value.operands))
        results = (self.new(f"v{value_id}", value.dtype, Layout() if isinstance(value, Literal) else None),)
        match value:
            case Literal():
                return self.add(ConstantOp(results=results, bits=value.bits))
            case MapValue():
                return self.add(
                    MapOp(results=results, operands=operands, op=value.op, attrs=value.attrs, source=value.source)
                )
            case Coordinate():
                return self.add(IotaOp(results=results, index=self.located(value.index)))
            case Position():
                self.positions[position_var(value_id, value.limit)] = results[0]
                return self.add(PositionOp(results=results, operands=operands, limit=value.limit))
        raise TypeError(f"v{value_id} cannot be computed at a point of a chain")

    def _loaded(self, value_id: int) -> Value:
        offset = ZERO
        if value_id in self.copies:
            memory, address = self.copies[value_id]
            element = self.layout.digits[-1].var
            if address.stride(element) == 1:
                offset = of(element)
            pack = self._packed(memory, address - offset, (), offset.high + 1)
        else:
            pack = self.load(value_id)
        return self.add(ExtractOp(results=(self.new(f"v{value_id}", pack.dtype),), operands=(pack,), index=offset))

    def load(self, value_id: int) -> Value:
        """From global memory, and still packed. Past the end of an axis it is zero."""
        load = self.section.values[value_id]
        assert isinstance(load, Load)
        for position in load.operands:
            self.value(position)
        return self._packed(array(load.buffer), self.located(load.index), self.exists(load.variables), 1)

    def _packed(self, memory: Value, index: Index, guards: tuple[Guard, ...], width: int) -> Value:
        layout = Layout((*self.layout.digits, Digit(Var("within", width), Level.VECTOR)))
        pack = replace(self.new(f"{memory.name}_data", memory.dtype, layout), is_packed=True)
        return self.add(
            LoadOp(
                results=(pack,), operands=(memory,), index=index, guards=guards, chunks=(Chunk(0, width),), size=ZERO
            )
        )
