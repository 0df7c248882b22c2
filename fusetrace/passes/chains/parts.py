"""A chain's section, taken apart: its products, its reductions, and how each load reaches the threads."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import Index, Var, of, round_up
from fusetrace.ir.section import DotValue, Load, MapValue, ReduceValue
from fusetrace.ir.tensor_cores import interleaved
from fusetrace.passes.broadcast import analyse_broadcast

RingName = Literal["resident", "early", "late", "both", "elements"]
"""A tile stays for a block's whole walk, or is read in each step: by sources, by sinks, by both, or by threads."""


class Fetched(NamedTuple):
    """A load that is copied to shared memory, a tile at a time."""

    load: int
    inner: Var
    """The tile's contiguous axis."""
    outer: Var
    address: Index
    """The load's index, as if interleaved terms were in their own order."""
    ring: RingName

    def stored_length(self, load: Load) -> int:
        """Along the contiguous axis. Interleaved terms are stored in whole runs of 8."""
        return round_up(self.inner.extent, 8 if self.address != load.index else 1)


class Product(NamedTuple):
    value: int
    left: int
    """A load that ignores the columns or, for a sink, a value of the square."""
    right: int
    depth: Var
    """The axis that a source sums over, or that a sink's results have."""


def can_fetch(index: Index, bits: int, inner: Var, outer: Var) -> bool:
    """Whether a tile's rows are whole, aligned vectors, at even distances."""
    vector, rest = VECTOR_BITS // bits, index - of(inner)
    if index.stride(inner) != 1 or inner.extent % vector or not (outer.extent == 1 or index.stride(outer)):
        return False
    return rest.constant % vector == 0 and all(factor > 0 and factor % vector == 0 for _, factor in rest.terms)


class Parts:
    def __init__(self, section: ChainSection) -> None:
        self.section, self.varies = section, analyse_broadcast(section).varies
        self.sources: list[Product] = []
        self.sinks: list[Product] = []
        for value_id, dot in section.of_kind(DotValue):
            left, right = dot.operands
            if section.columns in dot.axes:
                (depth,) = set(self.varies[right]) - set(self.varies[left]) - set(section.square_axes)
                self.sinks.append(Product(value_id, left, right, depth))
            else:
                left, right = (right, left) if section.columns in self.varies[left] else (left, right)
                self.sources.append(Product(value_id, left, right, dot.axes[0]))
        self.reductions = [value_id for value_id, _ in section.of_kind(ReduceValue)]
        self.folds = [*self.reductions, *(each.value for each in self.sinks)]
        self.terms = [section.values[each].operands[0] for each in self.folds]
        """What each of those sums."""
        self.each_step = section.upstream(self.terms, lambda each: each in self.folds)
        self.running = [each for each in self.reductions if each in section.upstream(self.terms)]
        self.exponentials = [each for each in self.each_step if self._is_shifted_by_a_running_maximum(each)]
        self.rescaled = {
            fold: each
            for fold, term in zip(self.folds, self.terms, strict=True)
            for each in section.upstream([term])
            if each in self.exponentials
        }
        """The totals that shrink as a maximum grows, each with the exponential in its terms."""
        selects = (value for _, value in section.of_kind(MapValue) if value.op == "select")
        self.selects_by_masks = any(value.operands[0] in section.masks for value in selects)
        """Otherwise its masks only look for fills in a bias, which seldom has any."""
        loads = [(each, load) for each, load in section.of_kind(Load) if each in self.each_step]
        self.of_the_square = [each for each, _ in loads if {section.rows, section.columns} <= set(self.varies[each])]
        """Loads such as a bias's."""
        self.fetched = {each.load: each for each in self._fetched()}
        self.staged = [
            value_id
            for value_id, load in loads
            if self.is_of_columns_only(value_id) and value_id not in self.fetched and 8 <= load.dtype.bits <= 32
        ]
        """The loads that the producer's threads copy to shared memory."""

    def is_of_columns_only(self, value_id: int) -> bool:
        return self.section.columns in self.varies[value_id] and self.section.rows not in self.varies[value_id]

    def changes_with_steps(self, value_id: int) -> bool:
        return not set(self.section.summed).isdisjoint(self.varies[value_id])

    def _is_shifted_by_a_running_maximum(self, value_id: int) -> bool:
        value = self.section.values[value_id]
        is_exponential = isinstance(value, MapValue) and value.op == "shifted_exp2"
        return is_exponential and not set(self.running).isdisjoint(self.section.upstream(value.operands[1:2]))

    def _fetched(self) -> Iterator[Fetched]:
        rows, columns = self.section.rows, self.section.columns
        early, late = ({each.right for each in products} for products in (self.sources, self.sinks))
        for source in self.sources:
            yield self._operand(source.left, rows, source.depth, "early")
            yield self._operand(source.right, columns, source.depth, "both" if source.right in late else "early")
        for sink in self.sinks:
            if sink.right not in early:
                yield self._operand(sink.right, columns, sink.depth, "late")
        for value_id, load in self.section.of_kind(Load):
            for inner, outer in ((columns, rows), (rows, columns)) if value_id in self.of_the_square else ():
                if 8 <= load.dtype.bits <= 32 and can_fetch(load.index, load.dtype.bits, inner, outer):
                    yield Fetched(value_id, inner, outer, load.index, self._ring(value_id, "elements"))

    def _operand(self, value_id: int, lines: Var, depth: Var, ring: RingName) -> Fetched:
        load = self.section.values[value_id]
        assert isinstance(load, Load), "the operands of a chain's products are in memory"
        index = load.index
        if ring == "late" and load.dtype == F32:
            index += of(lines) - interleaved(of(lines))
        inner, outer = (depth, lines) if index.stride(depth) == 1 else (lines, depth)
        return Fetched(value_id, inner, outer, index, self._ring(value_id, ring))

    def _ring(self, value_id: int, if_it_changes: RingName) -> RingName:
        return if_it_changes if self.changes_with_steps(value_id) else "resident"
