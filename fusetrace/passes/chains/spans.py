"""Which tiles of columns each tile of rows must walk. These are thin values, which ordinary kernels compute first."""

from fusetrace.ir.chain import Span
from fusetrace.ir.dtypes import BOOL, I32
from fusetrace.ir.index import Index, Var, of
from fusetrace.ir.section import Coordinate
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.chains.masks import Masks
from fusetrace.passes.chains.values import Values

_Interval = tuple[int, int]
"""The ids of a lower and an upper bound of a value within each tile."""


def row_tile_of(geometry: Geometry) -> Var:
    return Var("row_tile", geometry.row_tiles)


def find_span(values: Values, masks: Masks, geometry: Geometry) -> Span:
    """Tiles between two that are needed are walked too."""
    count, intervals = geometry.column_tiles, _Intervals(values, geometry)
    axes, tile = (*geometry.outer_axes, intervals.column_tile), values.coordinate(of(intervals.column_tile))
    whole = geometry.section.columns.extent // geometry.columns

    def number(value: int) -> int:
        return values.literal(value, I32)

    def first_where(condition: int, otherwise: int) -> int:
        return values.extreme("min", values.map("select", condition, tile, number(otherwise)), axes)

    first, length, plain_first, plain_stop = number(0), number(count), number(0), number(whole)
    if masks.conditions:
        may_count, is_plain = intervals.of(masks.needed)[1], values.literal(True, BOOL)
        for mask in masks.conditions:
            is_plain = values.map("and", is_plain, values.extreme("and", intervals.of(mask)[0], geometry.outer_axes))
        stop = values.extreme(
            "max", values.map("select", may_count, values.map("add", tile, number(1)), number(0)), axes
        )
        length = values.map("max", values.map("sub", stop, first_where(may_count, count)), number(geometry.split))
        first = values.map("min", first_where(may_count, count), values.map("sub", number(count), length))
        plain_first = first_where(is_plain, count)
        is_past = values.map("and", values.map("gt", tile, plain_first), values.map("not", is_plain))
        plain_stop = values.map("min", first_where(is_past, count), number(whole))
    if geometry.split > 1:
        part = of(Var("part", geometry.split))
        start, stop = (
            values.map("div", values.map("mul", length, values.coordinate(each)), number(geometry.split))
            for each in (part, part + 1)
        )
        first, length = values.map("add", first, start), values.map("sub", stop, start)
    return Span(first, length, plain_first, plain_stop)


class _Intervals:
    """Interval arithmetic, so that a mask of coordinates or of vectors need not be evaluated all over the square."""

    def __init__(self, values: Values, geometry: Geometry) -> None:
        self._values, self.column_tile = values, Var("column_tile", geometry.column_tiles)
        self._tiles = {
            geometry.section.rows: (row_tile_of(geometry), geometry.rows),
            geometry.section.columns: (self.column_tile, geometry.columns),
        }
        self._known: dict[int, _Interval] = {}

    def of(self, value_id: int) -> _Interval:
        if value_id not in self._known:
            self._known[value_id] = self._by_arithmetic(value_id) or self._by_search(value_id)
        return self._known[value_id]

    def _by_search(self, value_id: int) -> _Interval:
        values, within = self._values, []
        for axis, (tile, length) in self._tiles.items():
            within.append(Var(f"within_{tile}", min(length, axis.extent)))
            value_id = values.at(value_id, axis, of(tile) * length + of(within[-1]))
        least, most = ("and", "or") if values[value_id].dtype == BOOL else ("min", "max")
        return values.extreme(least, value_id, within), values.extreme(most, value_id, within)

    def _corner(self, index: Index, *, is_highest: bool) -> int:
        at = {
            axis: of(tile) * length + (min(length, axis.extent) - 1) * (((index.stride(axis) or 0) > 0) == is_highest)
            for axis, (tile, length) in self._tiles.items()
        }
        return self._values.coordinate(index.substitute(at))

    def _by_arithmetic(self, value_id: int) -> _Interval | None:
        values, value, op = self._values, self._values[value_id], self._values.op(value_id)
        if isinstance(value, Coordinate) and all(value.index.stride(axis) is not None for axis in self._tiles):
            return self._corner(value.index, is_highest=False), self._corner(value.index, is_highest=True)
        if not op or not values.is_square(value_id) or values[value.operands[0]].dtype.is_float:
            return None
        is_boolean = values[value.operands[0]].dtype == BOOL
        if op not in (("and", "or", "not") if is_boolean else ("lt", "le", "gt", "ge", "eq", "ne", "abs")):
            return None
        (low, high), (other_low, other_high) = self.of(value.operands[0]), self.of(value.operands[-1])
        match op:
            case "and" | "or":
                return values.map(op, low, other_low), values.map(op, high, other_high)
            case "not":
                return values.map(op, high), values.map(op, low)
            case "lt" | "le":
                return values.map(op, high, other_low), values.map(op, low, other_high)
            case "gt" | "ge":
                return values.map(op, low, other_high), values.map(op, high, other_low)
            case "abs":
                return values.map("max", low, values.map("neg", high)), values.map("max", high, values.map("neg", low))
        must = values.map("and", values.map("le", high, other_low), values.map("ge", low, other_high))
        may = values.map("and", values.map("le", low, other_high), values.map("ge", high, other_low))
        return (must, may) if op == "eq" else (values.map("not", may), values.map("not", must))
