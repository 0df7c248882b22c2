"""Write each launch as a complete CUDA translation unit."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from types import MappingProxyType

from fusetrace.codegen.dispatch import Dispatch
from fusetrace.codegen.functions import define_combiner, define_reducer
from fusetrace.codegen.routine import define_routine, uses_atomic_add
from fusetrace.codegen.scalar import prelude_files
from fusetrace.codegen.tensor_cores import define_wgmma, wgmma_name
from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import ceil_div
from fusetrace.ir.kernel.ops import AccumulateOp, DotOp, KernelOp, LoadOp, MapOp, PairOp, StoreOp, walk
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.nodes import Graph, Map, Reducer, Scatter
from fusetrace.ir.ops import OPS
from fusetrace.ir.plan import PRELUDE_END, Kernel, Launch, Plan
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment, in_launch_order
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import TensorMap

_PRELUDE: Mapping[str, str] = MappingProxyType(
    {
        file.name: file.read_text(encoding="utf-8")
        for file in resources.files("fusetrace.codegen").joinpath("prelude").iterdir()
        if file.name.endswith(".cuh")
    }
)
_NAMED_OPS = 3
_LARGEST_SMALL_BLOCK = 256
_USUAL_LIMIT = 128
"""ptxas keeps to this many registers where it can, and does so with fewer spills than when it is told to."""
_SMALLEST_BOUND_BLOCK = 64
"""For smaller blocks, an SM's limit on their number comes before its limit on threads."""


def emit(program: Program[Routine], target: Target) -> Plan:
    kernels: dict[object, Kernel] = {}
    steps: list[Launch | Evaluate] = []
    for step in program.steps:
        if not isinstance(step, Bundle):
            steps.append(step)
            continue
        segments = in_launch_order(step.segments, lambda routine: routine.grid.blocks)
        targets, shares_output = _targets(program.graph, segments), _shares_output(segments)
        key = len(targets), shares_output, tuple((segment.work, segment.sources) for segment in segments)
        if key not in kernels:
            kernels[key] = _kernel([each.work for each in segments], len(targets), shares_output, target)
        steps.append(_launch(segments, targets, kernels[key]))
    return Plan(program.graph, tuple(steps))


def _targets(graph: Graph, segments: Sequence[Segment[Routine]]) -> dict[int, int]:
    """For each output that is made in place, the node whose buffer it takes."""
    outputs = (output for segment in segments for output in segment.outputs)
    scatters = {output: graph[output].operands[0] for output in outputs if isinstance(graph[output], Scatter)}
    return scatters | {output: old for segment in segments for output, old in segment.overwrites}


def _launch(segments: Sequence[Segment[Routine]], targets: Mapping[int, int], kernel: Kernel) -> Launch:
    inputs = [each.inputs[position] for each in segments for position, _ in each.work.inputs]
    outputs = list(dict.fromkeys(output for segment in segments for output in segment.outputs))
    aliases = tuple((len(inputs) + number, outputs.index(output)) for number, output in enumerate(targets))
    return Launch(kernel, (*inputs, *targets.values()), tuple(outputs), aliases)


def _shares_output(segments: Sequence[Segment[Routine]]) -> bool:
    """Whether they write the pieces of one concatenation."""
    return len(segments) > 1 and segments[0].outputs == segments[1].outputs


def _kernel(routines: Sequence[Routine], targets: int, shares_output: bool, target: Target) -> Kernel:
    """`routines` has one entry for each segment, and `targets` counts the buffers that are updated in place."""
    distinct = list(dict.fromkeys(routines))
    threads, cluster = max(routine.grid.threads for routine in routines), routines[0].grid.cluster
    inputs = sum(len(routine.inputs) for routine in routines)
    buffer_count = inputs + targets + (1 if shares_output else sum(len(routine.outputs) for routine in routines))
    every_op = [op for routine in distinct for op in walk(routine.body)]
    name = _name(every_op, routines[0].kind)
    attributes = f"__cluster_dims__({cluster}, 1, 1) " * (cluster > 1) + _launch_bounds(routines, threads, target)
    is_reversible = _is_worth_reversing(routines, target)
    entry = Dispatch(routines, inputs + targets, shares_output, is_reversible)
    maps = _tensor_maps(routines[0])
    parameters = f"const __grid_constant__ Buffers<{buffer_count}, {len(entry.sizes)}> buffers"
    parameters += f", const __grid_constant__ TensorMaps<{len(maps)}> maps" * bool(maps)
    lines = [
        *_definitions(every_op),
        *(line for number, routine in enumerate(distinct) for line in define_routine(f"section{number}", routine)),
        f'extern "C" __global__ void {attributes}',
        f"{name}({parameters}) {{",
        *(f"  {line}" for line in entry.lines),
        "}",
    ]
    return Kernel(
        name=name,
        source="\n".join(lines) + "\n",
        grid=(sum(routine.grid.blocks for routine in routines), 1, 1),
        block=(threads, 1, 1),
        buffer_count=buffer_count,
        cluster=cluster,
        shared_bytes=max(routine.shared_bytes for routine in distinct),
        bytes_read=sum(routine.bytes_read for routine in routines),
        bytes_written=sum(routine.bytes_written for routine in routines),
        sizes=tuple(entry.sizes),
        tensor_maps=maps,
        is_reversible=is_reversible,
        is_resident=routines[0].grid.barrier is not None,
        rereads_outputs=routines[0].rereads_outputs,
    )


def _is_worth_reversing(routines: Sequence[Routine], target: Target) -> bool:
    """Whether its blocks pass over more than L2 keeps, and may do so in any order."""
    moved = sum((each.bytes_read + each.bytes_written) * each.typical_share for each in routines)
    blocks = (each.grid.blocks * (each.typical_share if each.grid.grows else 1) for each in routines)
    is_plain = routines[0].kind in ("", "sort") and routines[0].grid.cluster == 1
    return is_plain and 2 * moved > target.l2_bytes and min(blocks) > target.sm_count


def _tensor_maps(routine: Routine) -> tuple[TensorMap, ...]:
    """Only a routine that has its launch to itself has any. Its buffers get the launch's numbers here."""
    positions = [position for position, _ in routine.inputs]
    return tuple(replace(each, buffer=positions.index(each.buffer)) for each in routine.tensor_maps)


def _launch_bounds(routines: Sequence[Routine], threads: int, target: Target) -> str:
    """Tells ptxas how many blocks an SM must hold, where its own choice of registers would be wrong.

    Left alone it may spill so as to fit one more block, which does not pay for large blocks. And a grid that is meant
    to be resident all at once takes twice as long if even one block does not fit.
    """
    wanted = threads * max(routine.registers for routine in routines)
    per_sm = ceil_div(sum(routine.grid.blocks for routine in routines), target.sm_count)
    fits = per_sm * wanted <= target.registers_per_sm and per_sm * threads <= target.threads_per_sm // 2
    needs_telling = threads >= _SMALLEST_BOUND_BLOCK and per_sm * threads * _USUAL_LIMIT != target.registers_per_sm
    if (per_sm == 1 or (fits and needs_telling)) and not any(routine.grid.grows for routine in routines):
        return f"__launch_bounds__({threads}, {per_sm})"
    is_large = threads > _LARGEST_SMALL_BLOCK and 2 * wanted > target.registers_per_sm
    return f"__launch_bounds__({threads}{', 1' * is_large})"


def _name(every_op: Sequence[KernelOp], kind: str) -> str:
    """Its reducers and its costliest ops, which tell kernels apart in a profile."""
    reducers = (op.result.reducer for op in every_op if isinstance(op, AccumulateOp))
    folds = [f"{'reduce' if reducer.op else 'fold'}_{reducer.name}" for reducer in reducers]
    maps = sorted((op.op for op in every_op if isinstance(op, MapOp)), key=lambda op: (-OPS[op].cost, op == "convert"))
    scatters = ["scatter" for op in every_op if isinstance(op, StoreOp) and (op.positions or op.combiner)]
    scatters = scatters if kind in ("", "matmul") else []  # The others' positions mostly say which trip it is.
    words = list(dict.fromkeys([*filter(None, [kind]), *scatters, *folds, *maps]))[:_NAMED_OPS] or ["copy"]
    return "fusetrace_" + re.sub(r"\W", "", "_".join(words), flags=re.ASCII)


def _definitions(every_op: Sequence[KernelOp]) -> Iterator[str]:
    """Those files of the prelude that the ops need, and their reducers and combiners."""
    elements = dict.fromkeys(value.element for op in every_op for value in (*op.results, *op.operands))
    reducers = [element for element in elements if isinstance(element, Reducer)]
    combining = [op for op in every_op if isinstance(op, StoreOp) and op.combiner]
    combiners = dict.fromkeys(op.combiner for op in combining if op.combiner and not uses_atomic_add(op))
    nodes = [node for body in (*combiners, *(reducer.body for reducer in reducers)) for node in body.nodes]
    used = {each.op for each in (*every_op, *nodes) if isinstance(each, MapOp | Map)}
    dtypes = {element for element in elements if isinstance(element, DType)} | {node.dtype for node in nodes}
    optional = ["folds.cuh"] * bool(reducers) + ["scatter.cuh"] * bool(combining)
    optional += ["pairs.cuh"] * any(isinstance(op, PairOp) for op in every_op)
    optional += ["scalars.cuh"] * any(map(_moves_a_scalar, every_op))
    dots = [op for op in every_op if isinstance(op, DotOp)]
    if dots:
        optional += ["teams.cuh", "fragments.cuh", "hopper.cuh" if dots[0].warpgroup_columns else "warp_dot.cuh"]
        used.add("round_to_tf32")
    for file in ("device.cuh", *prelude_files(used, dtypes), "memory.cuh", *optional):
        yield _PRELUDE[file]
    for dot in {wgmma_name(dot): dot for dot in dots if dot.warpgroup_columns}.values():
        yield "\n".join(define_wgmma(dot)) + "\n"
    yield PRELUDE_END
    for lines in (*map(define_reducer, reducers), *map(define_combiner, combiners)):
        yield "\n".join(lines) + "\n"


def _moves_a_scalar(op: KernelOp) -> bool:
    return isinstance(op, LoadOp | StoreOp) and not op.chunks and isinstance(op.operands[0].element, DType)
