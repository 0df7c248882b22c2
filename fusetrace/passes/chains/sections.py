"""Cuts one kernel's section out of a region's values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusetrace.ir.chain import ChainSection, Span
from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import Index, Var
from fusetrace.ir.section import Buffer, Coordinate, DotValue, Literal, Load, MapValue, Position, Store
from fusetrace.passes.chains.arrays import Arrays
from fusetrace.passes.chains.coordinates import in_digits
from fusetrace.passes.chains.values import Values, is_source


class Cutter:
    """The kernel computes the square and all that is made from its own sinks. It loads what else is thin."""

    def __init__(self, values: Values, arrays: Arrays, folds: Sequence[int], rows: Var, columns: Var) -> None:
        self._values, self._arrays, self._folds, self._rows, self._columns = values, arrays, folds, rows, columns
        self._own = Values()
        self._ids: dict[int, int] = {}
        self._buffers: dict[int, Buffer] = {}

    @property
    def operands(self) -> tuple[int, ...]:
        """The node of each input."""
        return tuple(self._buffers)

    def section(
        self, like: ChainSection, stored: Mapping[int, tuple[Var, ...]], masks: Sequence[int], span: Span | None,
        at: Mapping[Var, Index],
    ) -> ChainSection:  # fmt: skip
        """`stored` gives each result's axes in memory. `at` gives the span's own axes in terms of the section's."""
        results = [self._copy(each, {}) for each in stored]
        own_masks = tuple(self._copy(each, {}) for each in masks)
        own_span = span and Span(*(self._copy(each, at) for each in span))
        values, outputs = list(self._own.items), []
        for number, (result, axes) in enumerate(zip(results, stored.values(), strict=True)):
            index, value = in_digits(axes), values[result]
            outputs.append(Buffer(f"out{number}", value.dtype, index.high + 1))
            values.append(
                Store(
                    dtype=value.dtype,
                    operands=(result,),
                    buffer=outputs[-1],
                    index=index,
                    axes=axes,
                    source=value.source,
                )
            )
        used = frozenset().union(*self._own.varies, *stored.values(), like.square_axes)
        return replace(
            like, axes=self._arrays.in_order(used), inputs=tuple(self._buffers.values()), outputs=tuple(outputs),
            values=tuple(values), span=own_span, masks=own_masks,
        )  # fmt: skip

    def _copy(self, value_id: int, at: Mapping[Var, Index]) -> int:
        if value_id not in self._ids:
            self._ids[value_id] = self._copied(
                value_id if self._is_computed(value_id) else self._arrays.loaded(value_id), at
            )
        return self._ids[value_id]

    def _is_computed(self, value_id: int) -> bool:
        values = self._values
        if values.is_fold(value_id):
            return value_id in self._folds
        behind = values.upstream([value_id], values.is_fold)
        is_plain = isinstance(values[value_id], Load | Position) or (
            values.op(value_id) == "convert" and len(behind) == 2
        )
        is_free = all(isinstance(values[each], Literal | Coordinate | MapValue) for each in behind)
        return values.is_square(value_id) or is_plain or is_free or any(each in self._folds for each in behind)

    def _copied(self, value_id: int, at: Mapping[Var, Index]) -> int:
        values, own, value = self._values, self._own, self._values[value_id]
        operands = [
            self._copy(each, at) for each in (self._factors(value) if isinstance(value, DotValue) else value.operands)
        ]
        if isinstance(value, Load):
            node = self._arrays.leaves[value.buffer]
            buffer = self._buffers.setdefault(node, replace(value.buffer, name=f"in{len(self._buffers)}"))
            value = replace(value, buffer=buffer)
        if values.op(value_id) == "add" and value.dtype == F32 and values.is_of_sources[value_id]:
            # Every kernel of the region fuses the same products, so each gives a value the same bits.
            for place, each in enumerate(value.operands):
                if values.op(each) == "mul" and values.is_of_sources[each]:
                    own.source = value.source
                    return own.map("fma", *own[operands[place]].operands, operands[1 - place])
        return own.like(value, values, operands, at)

    def _factors(self, dot: DotValue) -> list[int]:
        values, operand, dtype = self._values, self._arrays.operand, dot.formats[0]
        if is_source(dot):
            lines = [self._columns if self._columns in values.varies[each] else self._rows for each in dot.operands]
            return [
                operand(each, dtype, own, dot.axes[0], sums_lines=False)
                for each, own in zip(dot.operands, lines, strict=True)
            ]
        return [dot.operands[0], operand(dot.operands[1], dtype, self._columns, width_of(values, dot), sums_lines=True)]


def width_of(values: Values, sink: DotValue) -> Var:
    """The axis that a product's results have, and the square lacks."""
    return next(axis for axis in values.varies[sink.operands[1]] if axis.name == f"d{axis.extent}")
