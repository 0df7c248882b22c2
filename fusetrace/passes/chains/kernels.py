"""Groups a region's sinks into kernels. Each computes the square again, so nothing square is stored."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.chain import Chain, ChainSection
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.index import Var, of
from fusetrace.ir.nodes import Node, Result
from fusetrace.ir.section import DotValue, Load, MapValue, ReduceValue
from fusetrace.ir.target import Target
from fusetrace.passes.chains.arrays import Array, Arrays
from fusetrace.passes.chains.cost import Preference, best_geometry
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.chains.lifting import Lifted
from fusetrace.passes.chains.masks import Masks, find_masks
from fusetrace.passes.chains.regions import obstacle_at
from fusetrace.passes.chains.rules import LOWEST, axes_of, running_maximum
from fusetrace.passes.chains.sections import Cutter, width_of
from fusetrace.passes.chains.spans import find_span, row_tile_of

_Stored = dict[int, tuple[Var, ...]]
"""A kernel's results, each with its axes in memory."""


class Kernels:
    def __init__(
        self, builder: Builder, lifted: Lifted, depths: Sequence[int], root: Node, target: Target, prefers: Preference
    ) -> None:
        """`depths` has, for each node of the graph, the longest series of sinks behind it."""
        self._builder, self._lifted, self._values = builder, lifted, lifted.values
        self._depths, self._root, self._target, self._prefers = depths, root, target, prefers
        self._arrays = Arrays(builder, lifted)
        folds = list(filter(self._values.is_fold, self._values.upstream(each.value for each in lifted.exports)))
        self._sinks = list(filter(self._values.is_sink, folds))
        if any(isinstance(self._values[each], DotValue) and each not in self._sinks for each in folds):
            raise obstacle_at(root, "turns out to have no effect on the next product")
        self._running = {each: running_maximum(self._values, each) for each in self._sinks}
        self._level = functools.cache(self._find_level)
        self.microseconds = 0.0

    def add_all(self, notes: tuple[str, ...]) -> dict[int, int]:
        """Adds the kernels to the graph, and returns the node that replaces each export."""
        groups: dict[tuple[int, tuple[Var, ...]], list[int]] = {}
        for sink in self._sinks:
            groups.setdefault((self._level(sink), axes_of(self._values[sink])), []).append(sink)
        for _, sinks in sorted(groups.items()):
            if not self._add(sinks, notes):
                later = [each for each in sinks if isinstance(self._values[each], DotValue)][1:]
                apart = [[each for each in sinks if each not in later], *([each] for each in later)]
                if not (later and all(self._add(each, notes) for each in apart)):
                    raise obstacle_at(self._root, "has operands too wide for a block's registers and shared memory")
        costs, copies = self._target.costs, map(self._builder.__getitem__, self._arrays.copied)
        self.microseconds += sum(
            2 * each.nbytes / self._target.bytes_per_us + costs.matmul.combine_us for each in copies
        )
        return {
            each.node: self._arrays.viewed(each.value, self._builder[each.node].shape, each.axes)
            for each in self._lifted.exports
        }

    def _find_level(self, value_id: int) -> int:
        """How many kernels must run, one after another, before the value is known."""
        value = self._values[value_id]
        if not self._values.is_sink(value_id):
            own = self._depths[self._arrays.leaves[value.buffer]] if isinstance(value, Load) else 0
            return max([own, *map(self._level, value.operands)])
        behind = self._values.upstream(value.operands, self._values.is_sink)
        inputs = (each for each in behind if self._values.is_sink(each) or isinstance(self._values[each], Load))
        return max(self._level(each) + (each != self._running[value_id]) for each in inputs)

    # One kernel

    def _add(self, sinks: Sequence[int], notes: tuple[str, ...]) -> bool:
        """Returns whether they fit in one."""
        values, summed = self._values, axes_of(self._values[sinks[0]])
        rows, columns = self._sides(sinks)
        outline = ChainSection((), (), (), (), self._lifted.axes, rows, columns, summed, tile=(0, 0))
        masks = find_masks(values, sinks, self._lifted.axes) if columns in summed else None
        stored = self._results(sinks, columns, is_split=False)
        draft = Cutter(values, self._arrays, sinks, rows, columns).section(
            outline, stored, masks.conditions if masks else (), None, {}
        )
        if (best := best_geometry(draft, self._target, self._prefers)) is None:
            return False
        geometry, time = best
        self.microseconds += time + self._target.costs.launch_us
        self._add_chain(
            sinks,
            replace(outline, tile=(geometry.rows, geometry.columns), parts=geometry.split),
            geometry,
            masks,
            notes,
        )
        return True

    def _sides(self, sinks: Sequence[int]) -> tuple[Var, Var]:
        """The rows and the columns."""
        values, summed, sides = self._values, axes_of(self._values[sinks[0]]), self._values.sides
        if set(sides).isdisjoint(summed):
            order = [
                *sides,
                *(axis for each in self._lifted.exports if each.value in self._ends(sinks) for axis in each.axes),
            ]
            rows, columns = sorted(sides, key=lambda side: (side.extent > 1, -order[::-1].index(side)))
        else:
            rows, columns = sides[::-1] if sides[0] in summed else sides
        for dot in map(values.__getitem__, sinks):
            if isinstance(dot, DotValue) and (
                rows in summed or columns not in summed or rows in values.varies[dot.operands[1]]
            ):
                raise obstacle_at(
                    replace(self._root, source=dot.source), "does not sum along exactly one side of the first"
                )
        return rows, columns

    def _ends(self, sinks: Sequence[int]) -> list[int]:
        """The exports that this kernel can finish: those that only scale and cast one of its large results."""
        values, level, ends = self._values, self._level(sinks[0]), []
        large = [each for each in sinks if isinstance(values[each], DotValue) or values.is_square(each)]
        for export in self._lifted.exports:
            behind = values.upstream([export.value], values.is_fold)
            others = [each for each in behind if each not in sinks and not isinstance(values[each], MapValue)]
            own = [each for each in behind if each in large]
            if len(own) == 1 and values.varies[own[0]] == values.varies[export.value]:
                ends += [export.value] * all(self._level(each) < level for each in others)
        return ends

    def _results(self, sinks: Sequence[int], columns: Var, *, is_split: bool) -> _Stored:
        values, ends = self._values, [] if is_split else self._ends(sinks)
        roots = [each.value for each in self._lifted.exports if each.value not in ends]
        roots += [operand for each in self._sinks if each not in sinks for operand in values[each].operands]
        read = set(values.upstream(roots, values.is_sink))
        if is_split:
            read.update(maximum for each in sinks if (maximum := self._running[each]) is not None)
        stored = {each.value: tuple(each.axes) for each in self._lifted.exports if each.value in ends}
        stored |= {
            each: self._arrays.in_order(values.varies[each]) for each in sinks if each in read and each not in stored
        }
        # A thread holds neighbours along a product's width, or else along the columns.
        wide = {
            columns,
            *(width_of(values, dot) for dot in map(values.__getitem__, sinks) if isinstance(dot, DotValue)),
        }
        return {each: tuple(sorted(axes, key=wide.__contains__)) for each, axes in stored.items()}

    def _add_chain(
        self,
        sinks: Sequence[int],
        outline: ChainSection,
        geometry: Geometry,
        masks: Masks | None,
        notes: tuple[str, ...],
    ) -> None:
        values, builder, is_split = self._values, self._builder, outline.parts > 1
        stored = self._results(sinks, outline.columns, is_split=is_split)
        stored = {each: (outline.part, *axes) for each, axes in stored.items()} if is_split else stored
        cutter = Cutter(values, self._arrays, sinks, outline.rows, outline.columns)
        span, at = (
            masks and find_span(values, masks, geometry),
            {row_tile_of(geometry): of(outline.rows) // geometry.rows},
        )
        section = cutter.section(outline, stored, masks.conditions if masks else (), span, at)
        shapes = tuple(tuple(axis.extent for axis in axes) for axes in stored.values())
        builder.source = values[sinks[-1]].source
        chain = builder.add(
            Chain(
                shape=(), dtype=NO_VALUE, operands=cutter.operands, primitive="chain", role="kernel", params="",
                serial=-1, section=section, shapes=shapes, notes=notes,
            )
        )  # fmt: skip
        results = {
            each: Array(
                builder.add(Result(shape=shape, dtype=values[each].dtype, operands=(chain,), position=number)), axes
            )
            for number, ((each, axes), shape) in enumerate(zip(stored.items(), shapes, strict=True))
        }
        self._arrays.known |= self._combined(results, outline.part) if is_split else results

    def _combined(self, results: dict[int, Array], part: Var) -> dict[int, Array]:
        """Each sum's parts are rescaled from their own maxima to the greatest, as its steps were."""
        values, combined = self._values, {}
        parts = {each: self._arrays.load(node, [of(axis) for axis in axes]) for each, (node, axes) in results.items()}
        for each, terms in parts.items():
            fold, maximum = values[each], self._running[each]
            if maximum in parts:
                exponential = next(
                    e for e in values.upstream(fold.operands[:1], values.is_sink) if values.op(e) == "shifted_exp2"
                )
                own = values.map("max", parts[maximum], values.literal(LOWEST))
                factor = values.map(
                    "shifted_exp2", own, values.reduce("max", own, [part]), values[exponential].operands[2]
                )
                terms = values.map("mul", terms, factor)
            op = str(fold.reducer.op) if isinstance(fold, ReduceValue) else "add"
            combined[each] = self._arrays.array(values.reduce(op, terms, [part]))
        return combined
