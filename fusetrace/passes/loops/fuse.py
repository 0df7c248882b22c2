"""Chooses for each loop and branch whether it becomes a `LoopKernel`, and which worker runs it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import (
    Branch,
    Concat,
    ControlFlow,
    Gather,
    Graph,
    Loop,
    Map,
    Pad,
    Reduce,
    Result,
    Scatter,
    View,
    all_nodes,
    upstream,
)
from fusetrace.ir.target import MIB, WARP, Target
from fusetrace.ir.whole_kernels import Exit, LoopKernel, Worker
from fusetrace.passes.control_flow.carries import input_count
from fusetrace.passes.kernel.barriers import place_barriers
from fusetrace.passes.kernel.shared_memory import allocate_shared_memory
from fusetrace.passes.loops.batch import Batch, find_batch
from fusetrace.passes.loops.callbacks import stopping_at_callbacks
from fusetrace.passes.loops.cost import Launched, full_rate, kernel_time, launched
from fusetrace.passes.loops.flat import Flat
from fusetrace.passes.loops.phases import SMALL_IN_A_TEAM, Plan
from fusetrace.passes.loops.prepare import prepared, with_arithmetic_chosen, with_long_rows_split
from fusetrace.passes.loops.sums import with_sums_deferred
from fusetrace.passes.lower.emitter import Unfusable
from fusetrace.passes.lower.loop.routine import LoweredLoop, lower_plan
from fusetrace.passes.neighbours import Cutout, cut_out, fused_with_neighbours, with_neighbours
from fusetrace.passes.reasons import describe
from fusetrace.passes.segment.limits import MOST_BUFFERS
from fusetrace.passes.simplify.rewriting import rewrite_calls, without_dead_nodes

_LEAST_STREAMED = 1 << 15
"""A trip's slice of so many elements is computed in that trip. A smaller one would only lengthen the trip's wait."""
_SPARE_BYTES = 64 * MIB
_MOST_WORK_PER_OVERHEAD = 3
"""Beyond this, a resident grid would save less than its plainer sweeps lose."""


class _Candidate(NamedTuple):
    microseconds: float
    work: Graph
    rest: Graph
    """From the work's inputs and then its outputs, to the cutout's outputs."""
    lowered: LoweredLoop
    summary: str


def fuse_loops(graph: Graph, target: Target, forced: Sequence[Worker] = ()) -> Graph:
    """Afterwards each loop and branch that is left has a reason. The first of `forced` that can run one does."""

    def add(builder: Builder, node: ControlFlow, cutout: Cutout, inputs: Sequence[int]) -> Sequence[int] | str:
        try:
            return _add_kernel(builder, node, cutout, inputs, target, forced)
        except Unfusable as obstacle:
            return str(obstacle)

    return fused_with_neighbours(graph, ControlFlow, _with_neighbours, add)


def keep_loops(graph: Graph, target: Target) -> Graph:
    """In place of `fuse_loops`, where the pipeline has a user's pass."""
    reason = "the pipeline has a pass of your own, which is run on each body"
    nodes = (node.changed(reason=reason) if isinstance(node, ControlFlow) else node for node in graph.nodes)
    return Graph(tuple(nodes), graph.outputs)


def _with_neighbours(graph: Graph, users: Sequence[Sequence[int]], call: int, stored: Container[int]) -> Cutout:
    """Work on arrays as large as a stack stays outside, where it is not serial, unless each trip's slice is large."""
    node = graph[call]
    assert isinstance(node, ControlFlow)
    body, inner_users = node.bodies[0], node.bodies[0].users()
    sizes = {body[each].size for each in body.outputs if not isinstance(body[each], Scatter)}
    largest, vote, outside = max(sizes, default=1), None, set[int]()
    if isinstance(node, Loop):
        vote = node.operands[0] if node.is_masked else None
        for position in range(node.carry_count, len(node.operands)):
            slices = [body[each].size for each in inner_users[position] if isinstance(body[each], Gather)]
            size, operand = body[position].size, node.operands[position]
            if (
                len(inner_users[position]) == 1
                and slices == [size / (node.trips or 1)]
                and slices[0] >= _LEAST_STREAMED
            ):
                sizes.add(size)
            elif slices or (size not in sizes and size > SMALL_IN_A_TEAM):
                outside.add(graph[operand].operands[0] if isinstance(graph[operand], View) else operand)

    def may_precede(node_id: int) -> bool:
        each = graph[node_id]
        fits = (each.size <= largest or each.size in sizes) and each.dtype.bits >= 8 and node_id not in outside
        return (fits and isinstance(each, Map | Pad | Concat)) or (node_id == vote and isinstance(each, Reduce))

    def may_follow(node_id: int) -> bool:
        return isinstance(graph[node_id], Map) and graph[node_id].size <= largest and graph[node_id].dtype.bits >= 8

    return with_neighbours(graph, users, call, stored, may_precede, may_follow)


def _add_kernel(
    builder: Builder, node: ControlFlow, cutout: Cutout, inputs: Sequence[int], target: Target, forced: Sequence[Worker]
) -> Sequence[int]:
    """Gives the cutout's outputs."""
    by_xla = launched(node, target)
    best = _best(cutout.work, by_xla, target, forced)
    may_exit, lowered = any(isinstance(each, Exit) for each in all_nodes(best.work)), best.lowered
    if may_exit and isinstance(node, Loop) and (stopping := stopping_at_callbacks(node)):
        return builder.splice(_with_root(cutout.work, stopping), inputs)
    first_zeroed = len(best.work.outputs) + len(lowered.extras) - lowered.zeroed
    zeros = [builder.constant(0, (), each.dtype) for each in lowered.extras[len(lowered.extras) - lowered.zeroed :]]
    kernel = LoopKernel(
        shape=(), dtype=NO_VALUE, operands=(*inputs, *zeros), primitive=node.primitive, role="kernel", params="",
        serial=node.serial, work=best.work, extras=lowered.extras, worker=lowered.team.worker, may_exit=may_exit,
        aliases=(*lowered.updated, *((first_zeroed + each, len(inputs) + each) for each in range(len(zeros)))),
        microseconds=best.microseconds,
        reason=f"{best.summary}; that should take {best.microseconds:.0f} us, and XLA's loop {by_xla.microseconds:.0f}",
    )  # fmt: skip
    call = builder.add(kernel)
    results = [builder.result(call, *each) for each in enumerate(kernel.result_types)]
    outputs = builder.splice(best.rest, [*inputs, *results[: len(best.work.outputs)]])
    return _unless_given_up(builder, node, cutout.work, results[-1], inputs, outputs) if may_exit else outputs


def _with_root(work: Graph, replacement: Graph) -> Graph:
    return rewrite_calls(work, lambda builder, call: builder.splice(replacement, call.operands))


def _unless_given_up(
    builder: Builder, node: ControlFlow, work: Graph, gave_up: int, inputs: Sequence[int], outputs: Sequence[int]
) -> list[int]:
    """The kernel's outputs, or else those of the same work with XLA's loop."""
    reason = "it runs only if the loop's kernel has met a callback, and has given up"
    again = Graph(
        tuple(replace(each, reason=reason) if isinstance(each, ControlFlow) else each for each in work.nodes),
        work.outputs,
    )
    arms = Builder(), Builder()
    kept, rerun = (
        [arm.input(builder[each].shape, builder[each].dtype) for each in (*inputs, *outputs)] for arm in arms
    )
    bodies = arms[0].graph(kept[len(inputs) :]), arms[1].graph(arms[1].splice(again, rerun[: len(inputs)]))
    return builder.control_flow(
        Branch(
            shape=(), dtype=NO_VALUE, operands=(gave_up, *inputs, *outputs), primitive="cond", role="library",
            params="", serial=node.serial, effectful=node.effectful, bodies=bodies,
            reason="it asks once whether the loop's kernel has met a callback",
        )
    )  # fmt: skip


def _best(work: Graph, by_xla: Launched, target: Target, forced: Sequence[Worker]) -> _Candidate:
    """Raises `Unfusable` if there is none, or if XLA's loop is better."""
    limit = float("inf") if forced else by_xla.microseconds
    if by_xla.instructions / full_rate(target) > limit:
        raise Unfusable("its trips are mostly matrix products, which need tensor cores and so kernels of their own")
    best, problems, slower = None, list[str](), dict[float, str]()
    for plan, own, rest in _plans(prepared(work), by_xla, limit, target, forced, problems):
        try:
            lowered = lower_plan(plan, target)
            time = _time(lowered, own, target)
        except Unfusable as problem:
            problems.append(str(problem))
            continue
        summary = lowered.team.describe(plan.batch.members)
        doubted = time * (target.costs.loop.doubt if plan.worker is Worker.GRID else 1)
        if doubted >= limit:
            slower[time] = f"it would take {time:.0f} us if {summary}, and takes {by_xla.microseconds:.0f} like this"
        elif best is None or doubted < best.microseconds:
            best = _Candidate(time, own, rest, lowered, summary)
        if best and (forced or _cannot_be_beaten(plan, best, by_xla)):
            break
    if best is None:
        raise Unfusable(slower[min(slower)] if slower else problems[-1])
    return best


def _plans(
    work: Graph, by_xla: Launched, limit: float, target: Target, forced: Sequence[Worker], problems: list[str]
) -> Iterator[tuple[Plan, Graph, Graph]]:
    """Each worker's plan, with its work and what is left to do afterwards. Those that are hopeless are left out."""
    deferred, rest = _split_at_sums(with_sums_deferred(work))
    deferred = with_arithmetic_chosen(deferred, target)
    flat = Flat(deferred)
    batch = find_batch(flat)
    for worker in forced or Worker:
        threads = batch.members * (1 if worker is Worker.THREAD else 4 * WARP)
        if worker is not Worker.GRID:
            if by_xla.instructions / (threads * target.cycles_per_us) < limit:
                yield Plan(flat, batch, worker), deferred, rest
        elif forced or by_xla.work_us <= _MOST_WORK_PER_OVERHEAD * by_xla.overhead_us:
            whole = with_long_rows_split(with_arithmetic_chosen(work, target), target)
            yield Plan(Flat(whole), Batch(), worker), *_split_at_sums(whole)
        elif not problems:
            mixer = (
                None
                if batch.mixer is None
                else describe(flat[batch.mixer], "makes elements depend on each other", briefly=True)
            )
            problems.append(
                f"{mixer}; " * bool(mixer) + "each trip has so much work that launches cost little beside it"
            )


def _cannot_be_beaten(plan: Plan, best: _Candidate, by_xla: Launched) -> bool:
    """Whether it is needless to try the workers that have more threads."""
    widest = max(map(plan.access_size, range(len(plan.flat.graph.nodes))))
    return widest <= SMALL_IN_A_TEAM or best.microseconds * 4 < by_xla.overhead_us


def _time(lowered: LoweredLoop, work: Graph, target: Target) -> float:
    routine = place_barriers(allocate_shared_memory(lowered.routine, target), target)
    given = sum(node.nbytes for node in work.nodes[: input_count(work)]) + sum(
        work[each].nbytes for each in work.outputs
    )
    if sum(each.nbytes for each in lowered.extras) > _SPARE_BYTES + 4 * given:
        raise Unfusable("its temporaries would take too much memory")
    if routine.shared_bytes > target.shared_bytes_per_block or len(routine.inputs) + 2 * len(routine.outputs) > min(
        target.buffers_per_launch, MOST_BUFFERS
    ):
        raise Unfusable("it has more arrays than one kernel can take")
    return kernel_time(lowered, routine, target)


def _split_at_sums(work: Graph) -> tuple[Graph, Graph]:
    """The work before the sums that were put off, and the rest."""
    inputs, later = range(input_count(work)), set[int]()
    for node_id, node in enumerate(work.nodes):
        if (isinstance(node, Reduce) and node.reducer.is_sum) or not later.isdisjoint(node.operands):
            later.add(node_id)
    needed = {*work.outputs, *(operand for each in later for operand in work[each].operands)} - later
    outputs = sorted(each for each in needed if _follows_a_result(work, each))
    rest = cut_out(work, [*inputs, *outputs], upstream(work.nodes, work.outputs, {*inputs, *outputs}), work.outputs)
    return without_dead_nodes(replace(work, outputs=tuple(outputs))), rest


def _follows_a_result(work: Graph, node_id: int) -> bool:
    return any(isinstance(work[each], Result) for each in upstream(work.nodes, [node_id]))
