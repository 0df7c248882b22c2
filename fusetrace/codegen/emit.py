"""Write each launch as a complete CUDA translation unit."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from types import MappingProxyType

from fusetrace.ir.index import of
from fusetrace.ir.nodes import Graph, Map, Scatter
from fusetrace.ir.ops import OPS
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment
from fusetrace.ir.section import Apply, Folded, Load, Section, Store, Update
from fusetrace.ir.target import Target
from fusetrace.codegen.dispatch import Dispatch, parameters, used_inputs
from fusetrace.codegen.functions import define_combiner, define_reducer
from fusetrace.kernels.lower import BLOCK
from fusetrace.ir.plan import PRELUDE_END, Kernel, Launch, Plan
from fusetrace.codegen.scalar import prelude_files
from fusetrace.kernels.statements import Routine, format_statements
from fusetrace.passes.index.loops import SIZE
from fusetrace.ir.schedule import describe_tiling, tiling_name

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
"""An SM may not take as many smaller blocks as its threads allow."""


def emit(program: Program[Routine], target: Target) -> Plan:
    kernels: dict[tuple[int, ...], Kernel] = {}
    steps: list[Launch | Evaluate] = []
    for step in program.steps:
        if not isinstance(step, Bundle):
            steps.append(step)
            continue
        segments = _in_launch_order(step.segments)
        targets = _targets(program.graph, segments)
        key = (len(targets), *(id(segment.work) for segment in segments))
        if key not in kernels:
            kernels[key] = _kernel([each.work for each in segments], len(targets), _shares_output(segments), target)
        steps.append(_launch(segments, targets, kernels[key]))
    return Plan(program.graph, tuple(steps))


def _in_launch_order(segments: Sequence[Segment[Routine]]) -> list[Segment[Routine]]:
    """Segments that share a routine are neighbours. Those with few blocks start first, lest they finish last."""
    firsts: dict[int, int] = {}
    for number, segment in enumerate(segments):
        firsts.setdefault(id(segment.work), number)
    return sorted(segments, key=lambda each: (each.work.addressed.scheduled.schedule.blocks, firsts[id(each.work)]))


def _targets(graph: Graph, segments: Sequence[Segment[Routine]]) -> dict[int, int]:
    """For each output that is made in place, the node whose buffer it takes."""
    outputs = (output for segment in segments for output in segment.outputs)
    scatters = {output: graph[output].operands[0] for output in outputs if isinstance(graph[output], Scatter)}
    return scatters | {output: old for segment in segments for output, old in segment.overwrites}


def _launch(segments: Sequence[Segment[Routine]], targets: Mapping[int, int], kernel: Kernel) -> Launch:
    inputs = [
        each.inputs[position] for each in segments for position in used_inputs(each.work.addressed.scheduled.section)
    ]
    outputs = list(dict.fromkeys(output for segment in segments for output in segment.outputs))
    aliases = tuple((len(inputs) + number, outputs.index(output)) for number, output in enumerate(targets))
    return Launch(kernel, (*inputs, *targets.values()), tuple(outputs), aliases)


def _shares_output(segments: Sequence[Segment[Routine]]) -> bool:
    """Whether they write the pieces of one concatenation."""
    return len(segments) > 1 and segments[0].outputs == segments[1].outputs


def _kernel(routines: Sequence[Routine], targets: int, shares_output: bool, target: Target) -> Kernel:
    """`routines` has one entry for each segment, and `targets` counts the buffers that are updated in place."""
    distinct = list({id(routine): routine for routine in routines}.values())
    scheduled = [routine.addressed.scheduled for routine in routines]
    schedules = [each.schedule for each in scheduled]
    threads, cluster = max(schedule.threads for schedule in schedules), schedules[0].cluster
    inputs = sum(len(used_inputs(each.section)) for each in scheduled)
    buffer_count = inputs + targets + (1 if shares_output else sum(len(each.section.outputs) for each in scheduled))
    name = _name([routine.addressed.section for routine in distinct])
    attributes = f"__cluster_dims__({cluster}, 1, 1) " * (cluster > 1) + _launch_bounds(routines, threads, target)
    entry = Dispatch(routines, inputs + targets, shares_output)
    lines = [
        *_definitions(distinct),
        *(line for number, routine in enumerate(distinct) for line in _function(f"section{number}", routine)),
        f'extern "C" __global__ void {attributes}',
        f"{name}(const __grid_constant__ Buffers<{buffer_count}, {len(entry.sizes)}> buffers) {{",
        *(f"  {line}" for line in entry.lines),
        "}",
    ]
    return Kernel(
        name=name,
        source="\n".join(lines) + "\n",
        grid=(sum(schedule.blocks for schedule in schedules), 1, 1),
        block=(threads, 1, 1),
        buffer_count=buffer_count,
        cluster=cluster,
        shared_bytes=max(routine.shared_bytes for routine in distinct),
        bytes_read=sum(each.contiguity.footprint(Load) for each in scheduled),
        bytes_written=sum(each.contiguity.footprint(Store) for each in scheduled),
        sizes=tuple(entry.sizes),
    )


def _launch_bounds(routines: Sequence[Routine], threads: int, target: Target) -> str:
    """Unaided, ptxas weighs registers against occupancy well, but may spill to fit one more block on an SM.

    That is wasted on a large block. And a grid that is meant to be resident all at once needs no more than that,
    but takes twice as long with less.
    """
    sections = [routine.addressed.scheduled for routine in routines]
    wanted = threads * max(section.registers for section in sections)
    per_sm = -(-sum(section.schedule.blocks for section in sections) // target.sm_count)
    fits = per_sm * wanted <= target.registers_per_sm and per_sm * threads <= target.threads_per_sm // 2
    needs_telling = threads >= _SMALLEST_BOUND_BLOCK and per_sm * threads * _USUAL_LIMIT != target.registers_per_sm
    if (per_sm == 1 or (fits and needs_telling)) and not any(map(_grid_may_grow, routines)):
        return f"__launch_bounds__({threads}, {per_sm})"
    is_large = threads > _LARGEST_SMALL_BLOCK and 2 * wanted > target.registers_per_sm
    return f"__launch_bounds__({threads}{', 1' * is_large})"


def _grid_may_grow(routine: Routine) -> bool:
    loops = routine.addressed.loops
    return loops.size is not None and loops.schedule.tilings[loops.size.tiling].step == 1


def _name(sections: Sequence[Section]) -> str:
    """Its reducers and its dearest ops, which tell kernels apart in a profile."""
    values = [value for section in sections for value in section.values]
    folds = [
        f"{'fold' if value.reducer.name not in OPS else 'reduce'}_{value.reducer.name}"
        for value in values
        if isinstance(value, Folded)
    ]
    ops = sorted(
        (value.op for value in values if isinstance(value, Apply)), key=lambda op: (-OPS[op].cost, op == "convert")
    )
    scatters = ["scatter" for value in values if isinstance(value, Update)]
    words = list(dict.fromkeys([*scatters, *folds, *ops]))[:_NAMED_OPS] or ["copy"]
    return "fusetrace_" + "".join(
        char for char in "_".join(words) if char.isascii() and (char.isalnum() or char == "_")
    )


def _definitions(routines: Sequence[Routine]) -> Iterator[str]:
    reducers = dict.fromkeys(reducer for routine in routines for reducer in routine.reducers)
    combiners = dict.fromkeys(combiner for routine in routines for combiner in routine.combiners)
    values = [value for routine in routines for value in routine.addressed.section.values]
    nodes = [node for body in (*combiners, *(reducer.body for reducer in reducers)) for node in body.nodes]
    ops = {each.op for each in (*values, *nodes) if isinstance(each, Apply | Map)}
    dtypes = {value.dtype for value in values} | {node.dtype for node in nodes}
    combines = any(isinstance(value, Update) and value.combiner for value in values)
    optional = ["folds.cuh"] * bool(reducers) + ["scatter.cuh"] * combines
    for file in ("device.cuh", *prelude_files(ops, dtypes), "memory.cuh", *optional):
        yield _PRELUDE[file]
    yield PRELUDE_END
    for lines in (*map(define_reducer, reducers), *map(define_combiner, combiners)):
        yield "\n".join(lines) + "\n"


def _function(name: str, routine: Routine) -> Iterator[str]:
    scheduled = routine.addressed.scheduled
    size, summary = routine.addressed.loops.size, str(scheduled.schedule).splitlines()
    if size:
        tiling = describe_tiling(scheduled.schedule.tilings[size.tiling], str(of(size.var) * size.unit))
        summary[size.tiling] = f"{tiling_name(size.tiling)}: {tiling}"
    yield from (f"// {line}" for line in summary)
    numbers = [BLOCK, *[SIZE] * (size is not None)]
    counts = ", ".join(f"const {routine.index_type} {number}" for number in numbers)
    buffers = "".join(f",\n    {kind} __restrict__ {buffer}" for kind, buffer in parameters(scheduled.section))
    yield f"DEVICE void {name}({counts}{buffers}) {{"
    yield from format_statements(routine.body, routine.index_type, "  ")
    yield "}\n"
