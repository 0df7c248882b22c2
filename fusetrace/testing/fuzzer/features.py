"""What a random program reached: its ops and types, and the kinds of value and schedule in its kernels."""

import re
from collections.abc import Iterator

from fusetrace.frontend.stages.lowered import Lowered
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.nodes import Branch, Loop, Node, all_nodes
from fusetrace.ir.schedule import PIECES, Scheduled, folded_by
from fusetrace.ir.section import FoldValue, MapValue
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import LoopKernel, SortKernel, Worker
from fusetrace.passes.chains.cost import chain_geometry
from fusetrace.passes.index.matmul import geometry_of
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.testing.fuzzer.program import Program, Value


def features(program: Program, lowered: Lowered) -> frozenset[str]:
    """Each is a family and a name, such as "op: exp"."""
    segments = list(lowered.stages["bundle"].segments())
    reached = {feature for segment in segments for feature in _of_section(segment.work)}
    for work in (segment.work for segment in segments if segment.work.schedule.tiles):
        if isinstance(work.section, ChainSection):
            reached.update(_of_chain(work.section, lowered.target))
        else:
            reached.update(_of_product(geometry_of(work, lowered.target)))
    reached.update(f"library call: {name}" for name in lowered.library_calls)
    reached.update(feature for node in lowered.stages["sorts"].nodes for feature in _of_whole_kernel(node))
    arrays = [value.array for value in program.values if value.array]
    traits = {
        "several segments": len(segments) > 1,
        "segments that share a launch": len(segments) > len(lowered.kernels),
        "several outputs": len(program.outputs) > 1,
        "gradient": program.gradient,
        "donated arguments": program.donated,
        "complex numbers": any(value.is_complex for value in program.values),
        "a matrix product": any(re.search("einsum| @ ", value.expression) for value in program.values),
        "an update": any(re.search(r"\.(set|add|multiply)\(|update_slice", v.expression) for v in program.values),
        "a loop or a branch": any(map(_control_flow, program.values)),
        "nested loops or branches": any(len(_control_flow(value)) > 1 for value in program.values),
        "random target": program.target,
        "random cuts and schedules": program.pipeline_seed is not None,
        "strided argument": any(array.strides for array in arrays),
        "empty value": any(0 in value.shape for value in program.values),
        "rank 0": any(not value.shape for value in program.values),
        "rank 5 or more": any(len(value.shape) >= 5 for value in program.values),
        "small integers only": all(array.values in ("integers", "indices", "distinct") for array in arrays),
        "NaN, infinities or extremes": any(array.values == "special" for array in arrays),
    }
    return frozenset(reached | {f"program: {name}" for name, holds in traits.items() if holds})


def _control_flow(value: Value) -> list[str]:
    return re.findall(r"lax\.(scan|fori_loop|while_loop|cond|switch)\(", value.expression)


def _of_whole_kernel(node: Node) -> Iterator[str]:
    if isinstance(node, SortKernel):
        yield f"sort: {'one pass' if node.stages[0].level == 1 else 'a later pass'}"
    if isinstance(node, LoopKernel):
        loops = [each for each in all_nodes(node.work) if isinstance(each, Loop)]
        traits = {
            "any": True,
            "a while": any(each.trips is None for each in loops),
            "a while under vmap": any(each.is_masked for each in loops),
            "nested loops": len(loops) > 1,
            "a branch": any(isinstance(each, Branch) for each in all_nodes(node.work)),
            "scratch memory": len(node.extras) > (node.worker is Worker.GRID),
        }
        yield from (f"loop by {node.worker.value}s: {name}" for name, holds in traits.items() if holds)


def _of_product(geometry: Geometry) -> Iterator[str]:
    parts, instruction = geometry.parts, "wgmma" if geometry.is_hopper else "mma.sync"
    traits = {
        f"{instruction} on {parts.sides[0].dtype.name}": True,
        "several tiles": geometry.schedule.blocks > 1,
        "several tiles for a block": geometry.schedule.blocks > geometry.target.sm_count,
        "batch axes": parts.batch,
        "a split sum": parts.part,
        "two products": len(parts.results) > 1,
        "swapped sides": geometry.tiles.is_swapped,
        "a transposed operand": any(side.is_along_lines for side in parts.sides),
        "a computed operand": not all(side.is_plain for side in parts.sides),
        "a stationary operand": geometry.stationary,
        "a fold in the epilogue": parts.epilogue.section.of_kind(FoldValue),
    }
    return (f"tensor cores: {name}" for name, holds in traits.items() if holds)


def _of_chain(section: ChainSection, target: Target) -> Iterator[str]:
    geometry = chain_geometry(section, target)
    parts, instruction = geometry.parts, "wgmma" if geometry.is_hopper else "mma.sync"
    traits = {
        f"{instruction} on {section.values[parts.sources[0].right].dtype.name}": True,
        "a running maximum": parts.running,
        "masked tiles skipped": section.masks,
        "two sources": len(parts.sources) > 1,
        "a split sum": section.parts > 1,
        "several summed axes": len(section.summed) > 1,
        "results of the square's shape": not section.sums_columns,
        "a fetched bias or mask": any(each.ring == "elements" for each in parts.fetched.values()),
        "pairs of tiles": geometry.pairs_rows,
        "sinks that lag": geometry.lags,
    }
    return (f"chain: {name}" for name, holds in traits.items() if holds)


def _of_section(scheduled: Scheduled) -> Iterator[str]:
    schedule = scheduled.schedule
    for value in scheduled.section.values:
        yield f"value: {type(value).__name__}"
        yield f"dtype: {value.dtype.name}"
        if isinstance(value, MapValue):
            yield f"op: {value.op}"
        if isinstance(value, FoldValue) and not isinstance(scheduled.section, ChainSection):
            tilings = [schedule.tilings[number] for number in folded_by(schedule, value)]
            spanned = (piece for piece in PIECES for tiling in tilings if getattr(tiling, piece) > 1)
            yield from (f"fold: {type(value).__name__} across {piece}s" for piece in spanned)
            yield f"reducer: {value.reducer.name}"
    settings = {
        "vectors": any(tiling.lane > 1 for tiling in schedule.tilings),
        "a tile transposed in registers": sum(tiling.lane > 1 for tiling in schedule.tilings) > 1,
        "a ragged last tile": any(tiling.covered > tiling.extent for tiling in schedule.tilings),
        "a serial loop": any(tiling.step > 1 for tiling in schedule.tilings),
        "a cluster": schedule.cluster > 1,
        "values kept in registers": schedule.kept and not schedule.keep_in_shared,
        "values kept in shared memory": schedule.kept and schedule.keep_in_shared,
        "tiles staged in shared memory": schedule.staged,
        "rows shifted to a vector boundary": schedule.align_to is not None,
        "prefetch": schedule.prefetch,
    }
    yield from (f"schedule: {name}" for name, used in settings.items() if used)
