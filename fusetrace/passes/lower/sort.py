"""Writes a `SortKernel` as kernel IR.

A stage only ever puts the lesser word first. In the runs that are to descend, the words are complemented meanwhile.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from fusetrace.ir.dtypes import I32
from fusetrace.ir.index import ZERO, Guard, Index, Var, ceil_div, of, unflatten, weighted_sum
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.routine import Grid, Routine
from fusetrace.ir.kernel.values import Digit, Layout, Level, Space, Value, flat_layout
from fusetrace.ir.nodes import Input, Result, View
from fusetrace.ir.whole_kernels import Sort, SortKernel
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.domain.reads import composed
from fusetrace.passes.lower.elements import Elements
from fusetrace.passes.lower.emitter import Emitter
from fusetrace.passes.lower.homes import parameter
from fusetrace.passes.sorts.network import Run, column_bits, padded_bit, runs_in_threads, tile_elements

_REGISTERS_BESIDE_WORDS = 32


def lower_sort(kernel: SortKernel) -> Routine:
    return _Lowering(kernel).routine()


def _weighted_bits(number: Index, bits: Sequence[int], weights: Mapping[int, int]) -> Index:
    """The sum of the weights of the set bits, where the number's own bits stand for these, from the lowest."""
    parts, start = [], 0
    while start < len(bits):
        weight, stop = weights.get(bits[start], 0), start + 1
        while stop < len(bits) and weights.get(bits[stop], 0) == weight << stop - start:
            stop += 1
        parts.append((number // (1 << start) % (1 << stop - start), weight))
        start = stop
    return weighted_sum(parts)


class _Lowering:
    def __init__(self, kernel: SortKernel) -> None:
        self._kernel, self._work = kernel, kernel.work
        (self._sort,) = (node for node in kernel.work.nodes if isinstance(node, Sort))
        self._words = kernel.work[self._sort.operands[0]]
        self._columns, self._word_bytes = column_bits(self._words.shape[-1]), self._words.dtype.bits // 8
        self._rows = math.prod(self._words.shape[:-1])
        # A block's number has the column's other bits, and above them the tile of rows.
        self._block_bits = [each for each in range(self._columns) if each not in kernel.tile_bits]
        self._rows_in_tile = 1 << sum(each >= self._columns for each in kernel.tile_bits)
        blocks = ceil_div(self._rows, self._rows_in_tile) << len(self._block_bits)
        self._block = Digit(Var("own_block", blocks), Level.BLOCK)
        self._grid = Grid(blocks, 1 << len(kernel.tile_bits) - kernel.register_bits, 1, (self._block,))
        self._own = Digit(Var("own", 1 << kernel.register_bits), Level.REGISTER)
        self._emitter = Emitter(Layout((self._grid.thread, self._own)))
        self._elements = Elements(kernel.work, self._emitter)
        size = tile_elements(len(kernel.tile_bits), self._word_bytes)
        self._tile = Value("tile", self._words.dtype, flat_layout(size), Space.SHARED, is_phased=True)

    def routine(self) -> Routine:
        kernel, work = self._kernel, self._work
        inputs = [parameter(f"in{node.position}", node) for node in work.nodes if isinstance(node, Input)]
        outputs = [parameter(f"out{number}", work[each]) for number, each in enumerate(work.outputs)]
        self._elements.homes |= dict(enumerate(inputs)) | {
            operand: outputs[result] for result, operand in kernel.aliases
        }
        runs = runs_in_threads(Run(kernel.stages, kernel.tile_bits), kernel.register_bits, self._word_bytes)

        with self._each_element():
            at, _ = self._coordinates(runs[0])
            exists = [Guard(at[-1], 0, self._words.shape[-1])]
            greatest = self._emitter.constant(2**self._words.dtype.bits - 1, self._words.dtype)
            words = self._emitter.where(exists, self._elements.value(self._sort.operands[0], at), greatest)
        level = None
        for before, run in zip([None, *runs], runs, strict=False):
            words = self._exchanged(words, before, run) if before else words
            for stage in run.stages:
                words, level = self._turned(words, run, level, stage.level), stage.level
                ordered, distance = self._emitter.fresh(words.dtype, "ordered"), 1 << run.bits.index(stage.bit)
                self._emitter.add(ops.OrderOp(results=(ordered,), operands=(words,), distance=distance))
                words = ordered
        words = self._turned(words, runs[-1], level, None)
        with self._each_element():
            at, has_a_row = self._coordinates(runs[-1])
            self._emitter.known |= {
                (each, at): words for each, node in enumerate(work.nodes) if isinstance(node, Result)
            }
            for output, home in zip(work.outputs, outputs, strict=True):
                node = work[output]
                place = composed(node, node.shape, at) if isinstance(node, View) else at  # A reversal undoes itself.
                home.write(self._emitter, place, self._elements.value(output, place), [has_a_row])

        loaded = {op.operands[0] for op in ops.walk(self._emitter.body) if isinstance(op, ops.LoadOp)}
        return Routine(
            grid=self._grid,
            inputs=tuple((position, home.array) for position, home in enumerate(inputs) if home.array in loaded),
            outputs=tuple(home.array for home in outputs),
            index_type=I32,
            body=tuple(self._emitter.body),
            summary=(f"{len(kernel.stages)} stages of a bitonic sort, on {self._own.var.extent} words in each thread",),
            registers=_REGISTERS_BESIDE_WORDS + self._own.var.extent * self._word_bytes // 4,
            bytes_read=sum(home.array.nbytes for home in inputs),
            bytes_written=sum(home.array.nbytes for home in outputs),
            kind="sort",
        )

    @contextlib.contextmanager
    def _each_element(self) -> Iterator[None]:
        with self._emitter.scope() as body:
            yield
        self._emitter.add(ops.UnrolledOp(digit=self._own, body=tuple(body)))

    def _weighted(self, run: Run, weights: Mapping[int, int]) -> Index:
        """The sum of the weights of the bits that are set in an element's place."""
        thread_bits = [each for each in self._kernel.tile_bits if each not in run.bits]
        numbers = (self._own.var, run.bits), (self._grid.thread.var, thread_bits), (self._block.var, self._block_bits)
        return sum((_weighted_bits(of(var), bits, weights) for var, bits in numbers), ZERO)

    def _coordinates(self, run: Run) -> tuple[Coordinates, Guard]:
        """Those of an element, and whether its row exists."""
        column = self._weighted(run, {each: 1 << each for each in range(self._columns)})
        row = self._weighted(
            run, {each: 1 << each - self._columns for each in self._kernel.tile_bits if each >= self._columns}
        )
        row += of(self._block.var) // (1 << len(self._block_bits)) * self._rows_in_tile
        return (*unflatten(row, self._words.shape[:-1]), column), Guard(row, 0, self._rows)

    def _turned(self, words: Value, run: Run, old: int | None, new: int | None) -> Value:
        """Complements the words whose runs descend at just one of the two levels. The last level's all ascend."""
        levels = [each for each in (old, new) if each is not None and each < self._columns and old != new]
        if not levels:
            return words
        emitter = self._emitter
        with self._each_element():
            for level in levels:
                mask = emitter.map("convert", emitter.iota(self._weighted(run, {level: -1})), dtype=words.dtype)
                words = emitter.map("xor", words, mask)
        return words

    def _exchanged(self, words: Value, before: Run, after: Run) -> Value:
        """A thread stores where it last loaded, so only the loads wait for the other threads."""
        emitter, bits = self._emitter, self._kernel.tile_bits
        weights = {bit: padded_bit(position, self._word_bytes) for position, bit in enumerate(bits)}
        emitter.add(ops.PhaseOp(uses=(ops.Use(self._tile, True, before.bits),), scope=ops.Scope.BLOCK))
        with self._each_element():
            emitter.store(self._tile, self._weighted(before, weights), words)
        emitter.add(ops.PhaseOp(uses=(ops.Use(self._tile, False, after.bits),), scope=ops.Scope.BLOCK))
        with self._each_element():
            return emitter.load(self._tile, self._weighted(after, weights))
