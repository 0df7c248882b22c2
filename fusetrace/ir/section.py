"""A section: scalar values over one set of axes, which one range of a kernel's blocks computes.

As in a graph, a value's id is its position and its operands are earlier values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fusetrace.ir.caching import HashedOnce, computed_once
from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Guard, Index, Var, open_guards
from fusetrace.ir.nodes import Graph, Reducer, Source
from fusetrace.ir.tensor_cores import Formats


@dataclass(frozen=True)
class Buffer:
    """A flat array in global memory, or a block's tile in shared memory."""

    name: str
    dtype: DType
    size: int
    is_tile: bool = False


@dataclass(frozen=True, kw_only=True)
class Value:
    dtype: DType
    operands: tuple[int, ...] = ()
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Literal(Value):
    bits: int


@dataclass(frozen=True, kw_only=True)
class MapValue(Value):
    op: str
    attrs: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Position(Value):
    """Its operand, clamped to `[0, limit)`. Indices refer to it as `position_var(its id, limit)`."""

    limit: int


@dataclass(frozen=True, kw_only=True)
class Indexed(Value):
    """A value that depends on where it is. Its last operands are the `Position`s that it refers to."""

    index: Index = field(default_factory=Index)
    guards: tuple[Guard, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        return self.index.variables.union(*(guard.index.variables for guard in self.guards))


@dataclass(frozen=True, kw_only=True)
class Coordinate(Indexed):
    """The value of `index`."""


@dataclass(frozen=True, kw_only=True)
class Inside(Indexed):
    """Whether all guards hold."""


@dataclass(frozen=True, kw_only=True)
class Access(Indexed):
    """Touches `buffer[index]`, which is in bounds wherever the guards hold."""

    buffer: Buffer


@dataclass(frozen=True, kw_only=True)
class Load(Access):
    """Where a guard fails, the value is unspecified and nothing depends on it."""


@dataclass(frozen=True, kw_only=True)
class Store(Access):
    """Writes `operands[0]` once for each point of `axes` at which the guards hold."""

    axes: tuple[Var, ...]


@dataclass(frozen=True, kw_only=True)
class StoreParts(Store):
    """Stores a reduction as it is, so the schedule may leave it unfinished.

    The buffer holds `parts` results, one after another. With `parts=None` their number is still open.
    """

    parts: int | None


@dataclass(frozen=True, kw_only=True)
class ScatterStore(Store):
    """A scatter into a buffer that already holds the target. `operands[1]` says whether to."""

    combiner: Graph | None
    unique: bool


@dataclass(frozen=True, kw_only=True)
class FoldValue(Value):
    """Element `result` of a reducer's tuple. Siblings differ only in `result` and `dtype`."""

    reducer: Reducer
    axes: tuple[Var, ...]
    result: int

    @property
    def family(self) -> tuple[Reducer, tuple[Var, ...], tuple[int, ...], type]:
        """The same for siblings."""
        return self.reducer, self.axes, self.operands, type(self)


@dataclass(frozen=True, kw_only=True)
class ReduceValue(FoldValue):
    """The operands, reduced over `axes`."""


@dataclass(frozen=True, kw_only=True)
class ScanValue(FoldValue):
    """The operands, scanned over `axes` in row-major order."""


@dataclass(frozen=True, kw_only=True)
class DotValue(Indexed):
    """The sum over `axes` of the products of its two operands, on tensor cores. Its dtype is float32 or int32.

    If the sum is left in parts, `index` says which part this is.
    """

    axes: tuple[Var, ...]
    formats: Formats


ValueT = TypeVar("ValueT", bound=Value)


@dataclass(frozen=True, eq=False)
class Section(HashedOnce):
    """`axes` run from the outermost to the innermost of the largest access."""

    axes: tuple[Var, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    values: tuple[Value, ...]

    def of_kind(self, kind: type[ValueT]) -> Sequence[tuple[int, ValueT]]:
        if kind not in self._by_kind:
            self._by_kind[kind] = tuple(pair for pair in enumerate(self.values) if isinstance(pair[1], kind))
        return self._by_kind[kind]

    @computed_once
    def _by_kind(self) -> dict[type[Value], Sequence[tuple[int, Any]]]:
        return {}

    @computed_once
    def sources(self) -> tuple[Source | None, ...]:
        return tuple(value.source for value in self.values)

    @computed_once
    def terminal_reductions(self) -> Mapping[int, int | None]:
        """Those whose results the section only stores, each with its number of parts if that is settled."""
        parts = {store.operands[0]: store.parts for _, store in self.of_kind(StoreParts)}
        used = {operand for value in self.values if not isinstance(value, StoreParts) for operand in value.operands}
        reductions = self.of_kind(ReduceValue)
        persistent = {reduction.family for value_id, reduction in reductions if value_id in used}
        return {value_id: parts[value_id] for value_id, reduction in reductions if reduction.family not in persistent}

    @computed_once
    def persistent_axes(self) -> frozenset[Var]:
        """The axes of the folds whose results the section itself uses. They must stay within one cluster."""
        folds = (fold for value_id, fold in self.of_kind(FoldValue) if value_id not in self.terminal_reductions)
        return frozenset(axis for fold in folds for axis in fold.axes)

    def fold_depths(self, counts: Callable[[int], bool] | None = None) -> list[int]:
        """For each value, the longest chain of folds that must end before it can start. Only some may count."""
        return self._fold_depths(counts) if counts else list(self._depths_of_all_folds)

    @computed_once
    def _depths_of_all_folds(self) -> list[int]:
        return self._fold_depths(lambda _: True)

    def _fold_depths(self, counts: Callable[[int], bool]) -> list[int]:
        is_counted = [isinstance(value, FoldValue) and counts(value_id) for value_id, value in enumerate(self.values)]
        depths: list[int] = []
        for value in self.values:
            depths.append(max([depths[each] + is_counted[each] for each in value.operands], default=0))
        return depths

    def upstream(self, roots: Iterable[int], stop: Callable[[int], bool] = lambda _: False) -> list[int]:
        """The roots and all that they are computed from, in order. Values where `stop` holds are left out."""
        found: set[int] = set()
        pending = list(roots)
        while pending:
            value_id = pending.pop()
            if value_id not in found and not stop(value_id):
                found.add(value_id)
                pending.extend(self.values[value_id].operands)
        return sorted(found)

    def __str__(self) -> str:
        axes = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes)
        lines = (f"  {format_value(value_id, value)}" for value_id, value in enumerate(self.values))
        return "\n".join([f"for {axes or 'one point'}:", *lines])


IndexedT = TypeVar("IndexedT", bound=Indexed)


def substituted(value: IndexedT, values: dict[Var, Index]) -> IndexedT:
    guards = open_guards(guard.substitute(values) for guard in value.guards)
    return replace(value, index=value.index.substitute(values), guards=guards)


def format_value(value_id: int, value: Value) -> str:
    operands = ", ".join(f"v{operand}" for operand in value.operands)
    guards = " and ".join(map(str, value.guards)) if isinstance(value, Indexed) else ""
    condition = f" if {guards}" if guards else ""
    match value:
        case Store():
            assign = "<-" if isinstance(value, ScatterStore) else "="
            return f"{value.buffer.name}[{value.index}] {assign} v{value.operands[0]}{condition}"
        case Load():
            text = f"{value.buffer.name}[{value.index}]{condition}"
        case Literal():
            text = str(value.dtype.from_bits(value.bits))
        case MapValue():
            text = f"{value.op}({operands})"
        case Position():
            text = f"p{value_id} = clamp({operands}, 0, {value.limit - 1})"
        case FoldValue():
            verb = "reduce" if isinstance(value, ReduceValue) else "scan"
            text = f"{verb} {value.reducer.name}({operands})[{value.result}] over {', '.join(map(str, value.axes))}"
        case DotValue():
            part = f", part {value.index}" * bool(value.index.terms)
            text = f"dot {value.formats[0]}({operands}) over {', '.join(map(str, value.axes))}{part}"
        case Coordinate():
            text = str(value.index)
        case _:
            text = guards
    return f"v{value_id}: {value.dtype} = {text}"
