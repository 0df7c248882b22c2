"""What must hold after each pass that works on segments."""

from fusetrace.ir.addressed import Addressed, AddressedChain, AddressedMatmul
from fusetrace.ir.analyses import Broadcast, Contiguity
from fusetrace.ir.index import Var
from fusetrace.ir.kernel.ops import ReduceOp, ScanOp, walk
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.kernel.verifier import verify_routine
from fusetrace.ir.loops import TileLoops
from fusetrace.ir.nodes import Graph, position_var
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.program import Bundle, Program, Rejected
from fusetrace.ir.schedule import PIECES, Scheduled
from fusetrace.ir.section import Access, FoldValue, Indexed, Position, Section, Store
from fusetrace.ir.target import MOST_BLOCKS, Target
from fusetrace.ir.verifier import VerificationError, verify
from fusetrace.passes.kernel.barriers import place_barriers
from fusetrace.passes.matmul.search import has_products, with_matmul_schedule
from fusetrace.passes.schedule.legality import check_schedule


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise VerificationError(problem)


def verify_order(program: Program[object]) -> None:
    """Every step reads only what earlier steps made, and in the end every output has been made."""
    made: set[int] = set()
    for step in program.steps:
        if isinstance(step, Bundle):
            reads = {node for segment in step.segments for node in segment.inputs}
            writes = {node for segment in step.segments for node in segment.outputs}
        else:
            reads, writes = set(program.graph[step.node].operands), {step.node}
        _require(reads <= made, f"the step that makes {sorted(writes)} reads {sorted(reads - made)} too early")
        _require(made.isdisjoint(writes), f"the nodes {sorted(made & writes)} are made twice")
        made |= writes
    _require(made.issuperset(program.graph.outputs), "an output is never made")


def verify_segments(program: Program[Graph], target: Target) -> None:
    verify(program.graph)
    verify_order(program)
    for segment in program.segments():
        verify(segment.work)
        inside = (*segment.work.nodes[: len(segment.inputs)], *map(segment.work.__getitem__, segment.work.outputs))
        outside = map(program.graph.__getitem__, (*segment.inputs, *segment.outputs))
        matches = all(
            (own.shape, own.dtype) == (other.shape, other.dtype) for own, other in zip(inside, outside, strict=True)
        )
        _require(matches, f"the segment for {segment.outputs} has the wrong types at its edges")


def _verify_values(section: Section, loops: set[Var]) -> None:
    for value_id, value in enumerate(section.values):
        _require(all(operand < value_id for operand in value.operands), f"v{value_id} reads a later value")
        if isinstance(value, Indexed):
            operands = ((each, section.values[each]) for each in value.operands)
            positions = {
                position_var(each, operand.limit) for each, operand in operands if isinstance(operand, Position)
            }
            _require(value.variables <= loops | positions, f"v{value_id} uses a variable that nothing defines")


def verify_section(section: Section, target: Target) -> None:
    _require(all(axis.extent > 1 for axis in section.axes), "an axis has extent 1")
    _require({store.buffer for _, store in section.of_kind(Store)} == set(section.outputs), "an output has no store")
    for value_id, value in enumerate(section.values):
        if isinstance(value, Store | FoldValue):
            _require(set(value.axes) <= set(section.axes), f"v{value_id} runs over an axis that the section lacks")
    _verify_values(section, set(section.axes))


def verify_broadcast(broadcast: Broadcast, target: Target) -> None:
    for value_id, store in broadcast.section.of_kind(Store):
        _require(
            set(broadcast.varies[value_id]) == set(store.axes), f"v{value_id} would store several values in one place"
        )


def verify_contiguity(contiguity: Contiguity, target: Target) -> None:
    accesses = [value_id for value_id, _ in contiguity.section.of_kind(Access)]
    _require([pattern.value for pattern in contiguity.patterns] == accesses, "not every access has one pattern")


def verify_schedule(scheduled: Scheduled, target: Target) -> None:
    if has_products(scheduled.section):
        outcome: object = with_matmul_schedule(scheduled.contiguity, scheduled.schedule, target)
    else:
        outcome = check_schedule(scheduled.section, scheduled.schedule, target)
    if isinstance(outcome, Rejected):
        raise VerificationError(outcome.reason)


def verify_indices(addressed: Addressed | AddressedMatmul | AddressedChain, target: Target) -> None:
    if isinstance(addressed, AddressedChain):
        return
    if isinstance(addressed, AddressedMatmul):
        for team in addressed.teams:
            verify_indices(team, target)
        return
    loops = addressed.loops
    given = {loops.size.var, *loops.definitions()} if loops.size else set()
    if isinstance(loops, TileLoops):
        given.update(*(start.variables for *_, start in loops.step_starts))
    _verify_values(addressed.section, given | {var for piece in PIECES for var in loops.of_piece(piece)})
    members = sorted(value_id for vector in addressed.vectors for value_id, _ in vector.members)
    accesses = [value_id for value_id, _ in addressed.section.of_kind(Access)]
    _require(members == accesses, "not every access is in exactly one vector")
    for vector in addressed.vectors:
        kinds = {type(addressed.section.values[value_id]) for value_id, _ in vector.members}
        _require(len(kinds) == 1, f"a vector of {vector.buffer.name} is both read and written")
        for offset, width in vector.chunks if not vector.realign else ():
            _require((vector.base + offset).residue(width) == 0, f"a chunk of {vector.buffer.name} is not aligned")


def verify_bundles(program: Program[Scheduled], target: Target) -> None:
    verify_order(program)
    program.map(lambda scheduled: verify_schedule(scheduled, target))


def verify_lowered(routine: Routine, target: Target) -> None:
    verify_routine(routine)


def verify_allocated(routine: Routine, target: Target) -> None:
    verify_routine(routine)
    allocated = {value for value, _ in routine.allocations}
    for op in walk(routine.body):
        _require(
            not isinstance(op, ReduceOp | ScanOp) or op.via is not None, "a fold does not say how its threads meet"
        )
        for value in op.operands:
            _require(not value.is_in_shared_memory or value in allocated, f"{value} has no place in shared memory")
    _require(
        routine.shared_bytes <= target.shared_bytes_per_block,
        f"a block needs {routine.shared_bytes} bytes of shared memory; {target.shared_bytes_per_block} fit",
    )


def verify_synchronised(routine: Routine, target: Target) -> None:
    verify_allocated(routine, target)
    _require(place_barriers(routine, target) == routine, "a barrier is missing")


def verify_plan(plan: Plan, target: Target) -> None:
    for step in plan.steps:
        if isinstance(step, Launch):
            kernel, buffers = step.kernel, len(step.inputs) + len(step.outputs)
            _require(kernel.buffer_count == buffers, f"{kernel.name} is launched with the wrong number of buffers")
            _require(kernel.grid[0] <= MOST_BLOCKS, f"{kernel.name} has a grid of {kernel.grid[0]} blocks")
