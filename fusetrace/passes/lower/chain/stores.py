"""The stores that end a chain's tile, straight from the registers of its sums."""

from dataclasses import replace

from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import ZERO, Guard, Index, Var, of
from fusetrace.ir.kernel.ops import Chunk, ExchangeOp, InsertOp, KernelOp, MapOp, PackOp, StoreOp, unrolled
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.ir.section import Literal, MapValue, Store
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.lower.chain.layouts import ELEMENT, HALF, PAIR, Layouts, column_in
from fusetrace.passes.lower.chain.points import Point
from fusetrace.passes.lower.context import array


def stores(tile: Point, geometry: Geometry, layouts: Layouts) -> list[KernelOp]:
    section, parts = geometry.section, geometry.parts
    widths = {sink.depth: geometry.width(sink) for sink in parts.sinks} | {section.columns: geometry.columns}
    rows = tile.inside({section.rows: tile.at[section.rows] + layouts.row}, layouts.rows)
    ops: list[KernelOp] = []
    for _, store in section.of_kind(Store):
        if (axis := next((each for each in store.axes if each in widths), None)) is None:
            _store_of_a_row(rows, store, section.rows)
            continue
        for value_id in section.upstream(store.operands, tile.known.__contains__):
            if axis not in parts.varies[value_id] and not isinstance(section.values[value_id], Literal):
                rows.value(value_id)
        layout = layouts.sums(widths[axis])
        point = rows.inside({axis: tile.at.get(axis, ZERO) + column_in(layout)}, layout)
        point.known = {each: value for each, value in point.known.items() if value.layout.digits or each in tile.known}
        ops += _store_of_sums(point, store, (section.rows, axis))
    return [*rows.ops(), *ops]


def _store_of_a_row(rows: Point, store: Store, axis: Var) -> None:
    vectors = _inserted(rows, store, rows.layout, ZERO)
    guards = (*rows.exists([axis]), Guard(of(PAIR.var), 0, 1))
    rows.body += _storing(rows, store, vectors, rows.located(store.index), guards)


def _store_of_sums(point: Point, store: Store, axes: tuple[Var, Var]) -> list[KernelOp]:
    """Each instruction takes as many of a thread's elements as can be made neighbours."""
    (run, group, *_), threads = point.layout.in_thread, point.layout.at(Level.THREAD)
    axis, index = axes[1], point.located(store.index)

    def is_aligned(width: int) -> bool:
        return axis.extent % width == 0 and (store.index - of(axis)).residue(width) == 0

    moved: dict[Var, Index] = {ELEMENT.var: ZERO}
    if store.dtype.bits == 16 and group.var.extent == PAIR.var.extent and is_aligned(8):
        outer, inner, offset = [run, HALF], [group, ELEMENT], of(group.var) * 2 + of(ELEMENT.var)
        moved |= {group.var: of(PAIR.var), PAIR.var: ZERO}
    elif is_aligned(2):
        outer, inner, offset = [run, group, HALF], [ELEMENT], of(ELEMENT.var)
    else:
        outer, inner, offset, moved = [run, group, HALF, ELEMENT], [], ZERO, {}
    vectors = _inserted(point, store, Layout((*threads, *outer)), offset)
    start = point.inside({each: point.at[each].substitute(moved) for each in axes})
    storing = _storing(start, store, vectors, index.substitute(moved), start.exists(axes))
    return unrolled(outer, [*unrolled(inner, point.body), *storing])


def _inserted(point: Point, store: Store, layout: Layout, offset: Index) -> Value:
    """Vectors of the stored value. A final cast is left for the packing to round."""
    stored = point.section.values[store.operands[0]]
    if _is_rounded_by_packing(point, store):
        assert isinstance(stored, MapValue)
        wide, narrow = point.value(stored.operands[0]), point.new("narrow", store.dtype)
        value = point.add(MapOp(results=(narrow,), operands=(wide,), op="convert", is_rounded=False))
    else:
        value = point.value(store.operands[0])
    vector = Digit(Var("within", offset.high + 1), Level.VECTOR)
    vectors = point.new("vectors", store.dtype, Layout((*layout.digits, vector)))
    return point.add(InsertOp(results=(vectors,), operands=(value,), offsets=(offset,)))


def _is_rounded_by_packing(point: Point, store: Store) -> bool:
    stored = point.section.values[store.operands[0]]
    is_cast = (
        isinstance(stored, MapValue) and stored.op == "convert" and store.dtype.is_float and store.dtype.bits == 16
    )
    return is_cast and point.section.values[stored.operands[0]].dtype == F32


def _storing(point: Point, store: Store, vectors: Value, index: Index, guards: tuple[Guard, ...]) -> list[KernelOp]:
    width, pack = vectors.layout.digits[-1].var.extent, replace(vectors, name=point.names.fresh("bits"), is_packed=True)
    ops: list[KernelOp] = [PackOp(results=(pack,), operands=(vectors,), rounds=_is_rounded_by_packing(point, store))]
    if width > ELEMENT.var.extent:
        ops.append(ExchangeOp(results=(replace(pack, name=point.names.fresh("line")),), operands=(pack,), digit=PAIR))
    operands = array(store.buffer), ops[-1].result
    return [*ops, point.placed(StoreOp(operands=operands, index=index, guards=guards, chunks=(Chunk(0, width),)))]
