"""A region's scalar values, over named axes. The rules are identities of these, whatever the arrays' layouts were."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusetrace.ir.dtypes import BOOL, F32, I32, I64, DType
from fusetrace.ir.index import Index, Var, of
from fusetrace.ir.nodes import Source, position_var
from fusetrace.ir.ops import OPS
from fusetrace.ir.reducers import simple
from fusetrace.ir.section import Coordinate, DotValue, Indexed, Literal, MapValue, Position, ReduceValue, Value
from fusetrace.passes.simplify.algebra import folded

NO_ROWS = Var("no_rows", 1)
_MIRRORED = {"lt": "gt", "le": "ge"}


def depth_axis(extent: int) -> Var:
    """An axis that the square lacks. Those of one extent are never in one loop, so they share a name."""
    return Var(f"d{extent}", extent)


def is_source(value: Value) -> bool:
    return isinstance(value, DotValue) and value.axes == (depth_axis(value.axes[0].extent),)


class Values:
    """Each method adds a value, in its simplest form and unless an equal one is there, and returns its id."""

    def __init__(self) -> None:
        self.items: list[Value] = []
        self.varies: list[frozenset[Var]] = []
        self.is_of_sources: list[bool] = []
        """It is made from the sources' results, element by element."""
        self.sides: tuple[Var, Var] = NO_ROWS, NO_ROWS
        """The two axes along which the square is tiled."""
        self.source: Source | None = None
        self._ids: dict[Value, int] = {}

    def __getitem__(self, value_id: int) -> Value:
        return self.items[value_id]

    def add(self, value: Value) -> int:
        value_id = self._ids.setdefault(value, len(self.items))
        if value_id == len(self.items):
            varies = frozenset().union(*map(self.varies.__getitem__, value.operands))
            if isinstance(value, Indexed):
                varies |= value.variables - self._position_vars(value.operands).keys()
            is_fold = isinstance(value, ReduceValue | DotValue)
            self.items.append(replace(value, source=value.source or self.source))
            self.varies.append(varies - set(value.axes) if isinstance(value, ReduceValue | DotValue) else varies)
            inherits = not is_fold and any(self.is_of_sources[each] for each in value.operands)
            self.is_of_sources.append(inherits or is_source(value))
        return value_id

    def _position_vars(self, operands: Iterable[int]) -> dict[Var, int]:
        return {position_var(each, own.limit): each for each in operands if isinstance(own := self[each], Position)}

    # What is known of a value

    def is_square(self, value_id: int) -> bool:
        """Otherwise it is *thin*, and small enough to be kept in memory."""
        return self.is_of_sources[value_id] or self.varies[value_id].issuperset(self.sides)

    def is_fold(self, value_id: int) -> bool:
        return isinstance(self[value_id], ReduceValue | DotValue) and not is_source(self[value_id])

    def is_sink(self, value_id: int) -> bool:
        return self.is_fold(value_id) and any(map(self.is_of_sources.__getitem__, self[value_id].operands))

    def op(self, value_id: int) -> str:
        value = self[value_id]
        return value.op if isinstance(value, MapValue) else ""

    def number(self, value_id: int) -> float | None:
        value = self[value_id]
        return float(value.dtype.from_bits(value.bits)) if isinstance(value, Literal) else None

    def upstream(self, roots: Iterable[int], stop: Callable[[int], bool] = lambda _: False) -> list[int]:
        """The roots and all that they are computed from, in order, but nothing behind a value where `stop` holds."""
        found: set[int] = set()
        pending = list(roots)
        while pending:
            if (value_id := pending.pop()) not in found:
                found.add(value_id)
                pending += () if stop(value_id) else self[value_id].operands
        return sorted(found)

    # New values

    def literal(self, number: Any, dtype: DType = F32) -> int:
        return self.add(Literal(dtype=dtype, bits=dtype.to_bits(number)))

    def coordinate(self, index: Index) -> int:
        dtype = I32 if max(-index.low, index.high) < 2**31 else I64
        return self.add(Coordinate(dtype=dtype, index=index)) if index.terms else self.literal(index.constant, dtype)

    def position(self, operand: int, limit: int) -> Index:
        """The operand, clamped to `[0, limit)`, as a variable. A value that uses it must be made by `indexed`."""
        dtype = I32 if limit < 2**31 else I64
        return of(position_var(self.add(Position(dtype=dtype, operands=(operand,), limit=limit)), limit))

    def indexed(self, value: Indexed) -> int:
        """Its operands are the positions that its index uses."""
        positions = self._position_vars(range(len(self.items)))
        operands = sorted(positions[var] for var in value.index.variables if var in positions)
        return self.add(replace(value, operands=tuple(operands)))

    def reduce(self, op: str, operand: int, axes: Sequence[Var]) -> int:
        dtype = self[operand].dtype
        return self.add(
            ReduceValue(dtype=dtype, operands=(operand,), reducer=simple(op, dtype), axes=tuple(axes), result=0)
        )

    def extreme(self, op: str, operand: int, axes: Iterable[Var]) -> int:
        """The max, min, or or and, over those of the axes that matter."""
        varying = [axis for axis in axes if axis in self.varies[operand]]
        return self.reduce(op, operand, varying) if varying else operand

    def convert(self, operand: int, dtype: DType) -> int:
        return operand if self[operand].dtype == dtype else self.map("convert", operand, dtype=dtype)

    def map(self, op: str, *operands: int, dtype: DType | None = None, attrs: tuple[int, ...] = ()) -> int:
        dtype = dtype or OPS[op].result or self[operands[-1]].dtype
        if OPS[op].commutative:
            operands = tuple(sorted(operands, key=lambda each: (isinstance(self[each], Literal), each)))
        literals = [each for each in map(self.__getitem__, operands) if isinstance(each, Literal)]
        if len(literals) == len(operands):
            number = folded(op, [each.dtype.from_bits(each.bits) for each in literals], literals[0].dtype, dtype)
            if number is not None:
                return self.literal(number, dtype)
        simpler = self._simpler(op, operands, dtype)
        return self.add(MapValue(dtype=dtype, operands=operands, op=op, attrs=attrs)) if simpler is None else simpler

    def _simpler(self, op: str, operands: Sequence[int], dtype: DType) -> int | None:
        first, last, number = operands[0], operands[-1], self.number(operands[-1])
        if op == "select":
            return self._simpler_select(*operands)
        if (op in ("add", "sub") and number == 0) or (op in ("mul", "div") and number == 1):
            return first
        if op in ("and", "or") and dtype == BOOL and number is not None:
            return first if number == (op == "and") else last
        if op == "not" and self.op(first) == "not":
            return self[first].operands[0]
        if op in ("add", "sub", "lt", "le", "gt", "ge", "eq"):
            left, right = self._index(first), self._index(last)
            return None if left is None or right is None else self._of_indices(op, left, right)
        return None

    def _simpler_select(self, condition: int, if_true: int, if_false: int) -> int | None:
        if (known := self.number(condition)) is not None or if_true == if_false:
            return if_true if known else if_false
        # The true side is the one that passes data, so that a mask is true where an element counts.
        if isinstance(self[if_true], Literal) and not isinstance(self[if_false], Literal):
            return self.map("select", self.map("not", condition), if_false, if_true)
        return None

    def _index(self, value_id: int) -> Index | None:
        value = self[value_id]
        if value.dtype != I32 or not isinstance(value, Coordinate | Literal):
            return None
        return value.index if isinstance(value, Coordinate) else Index((), int(value.dtype.from_bits(value.bits)))

    def _of_indices(self, op: str, left: Index, right: Index) -> int | None:
        if op in ("add", "sub"):
            index = left + right if op == "add" else left - right
            return self.coordinate(index) if max(-index.low, index.high) < 2**31 else None
        gap = right - left if op in _MIRRORED else left - right
        if op == "eq":
            return None if gap.terms else self.literal(gap.constant == 0, BOOL)
        least = int(_MIRRORED.get(op, op) == "gt")
        return self.literal(gap.low >= least, BOOL) if gap.low >= least or gap.high < least else None

    # Changed copies

    def like(self, value: Value, old_operands: "Values", operands: Sequence[int], at: Mapping[Var, Index] = {}) -> int:
        """The value with these operands, and with `at` substituted in its index. `old_operands` holds its own."""
        self.source = value.source
        if isinstance(value, MapValue):
            return self.map(value.op, *operands, dtype=value.dtype, attrs=value.attrs)
        if isinstance(value, Indexed) and not isinstance(value, DotValue):
            new_ids = dict(zip(value.operands, operands, strict=True))
            renamed = {
                var: of(position_var(new_ids[old], var.extent))
                for var, old in old_operands._position_vars(value.operands).items()
            }
            index = value.index.substitute({**at, **renamed})
            return (
                self.coordinate(index) if isinstance(value, Coordinate) else self.indexed(replace(value, index=index))
            )
        return self.add(replace(value, operands=tuple(operands)))

    def rewritten(self, roots: Sequence[int], rule: Callable[[Value, list[int]], int]) -> list[int]:
        """`rule` is given each value behind the roots, with its new operands, and builds what replaces it."""
        new_ids: dict[int, int] = {}
        for value_id in self.upstream(roots):
            self.source = self[value_id].source
            new_ids[value_id] = rule(self[value_id], [new_ids[each] for each in self[value_id].operands])
        return [new_ids[root] for root in roots]

    def at(self, value_id: int, axis: Var, index: Index) -> int:
        """The value at this coordinate. Past the end of the axis, coordinates go on and loads stay at the end."""

        def rule(value: Value, operands: list[int]) -> int:
            inside = index
            if not isinstance(value, Coordinate) and (index.low < 0 or index.high >= axis.extent):
                inside = self.position(self.coordinate(index), axis.extent)
            return self.like(value, self, operands, {axis: inside})

        def moved(each: int) -> int:
            if axis not in self.varies[each]:
                return each
            if each not in done:
                done[each] = rule(self[each], list(map(moved, self[each].operands)))
            return done[each]

        done: dict[int, int] = {}
        return moved(value_id)
