"""The threads that run a loop's kernel."""

from dataclasses import dataclass

from fusetrace.ir.index import ceil_div
from fusetrace.ir.kernel.ops import Scope
from fusetrace.ir.nodes import Reduce
from fusetrace.ir.target import WARP, Target
from fusetrace.ir.whole_kernels import Worker
from fusetrace.ir.words import counted
from fusetrace.passes.loops.phases import Plan, size_along

_TERMS_PER_LANE = 8
"""A row's terms are shared among as many threads as get this many each."""
_BLOCK_OF_MEMBERS = 128
_USUAL_THREADS = 512
"""With more, a thread would have only 64 registers."""


@dataclass(frozen=True)
class Team:
    worker: Worker
    blocks: int
    threads: int
    """Of each block."""

    @property
    def lanes(self) -> int:
        """The threads of a block that work on one member."""
        return 1 if self.worker is Worker.THREAD else self.threads

    @property
    def sharing_blocks(self) -> int:
        return self.blocks if self.worker is Worker.GRID else 1

    @property
    def scope(self) -> Scope | None:
        return {Worker.BLOCK: Scope.BLOCK, Worker.GRID: Scope.GRID}.get(self.worker)

    def describe(self, members: int) -> str:
        if self.worker is Worker.GRID:
            return f"one resident grid of {counted(self.blocks, 'block')} runs all the trips"
        worker = "thread" if self.worker is Worker.THREAD else f"block of {self.threads} threads"
        if members == 1:
            return f"one {worker} runs all the trips"
        return f"each of {members:,} independent members has a {worker}, which runs all its trips"


def power_of_two_from(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def choose_team(plan: Plan, target: Target) -> Team:
    """Few members are spread over many SMs, since each then waits less for its neighbours' instructions."""
    members = plan.batch.members

    def block_of(wanted: int, most: int) -> int:
        return max(WARP, min(power_of_two_from(wanted), most, power_of_two_from(target.threads_per_block + 1) // 2))

    if plan.worker is Worker.THREAD:
        threads = block_of(members // (2 * target.sm_count), _BLOCK_OF_MEMBERS)
        return Team(plan.worker, ceil_div(members, threads), threads)
    widest = max((_parallelism(plan, each) for each in _swept_in_bodies(plan)), default=1)
    if plan.worker is Worker.BLOCK:
        room = target.sm_count * 2 * _USUAL_THREADS // members
        return Team(plan.worker, members, block_of(min(widest, max(room, widest // 16)), _USUAL_THREADS))
    threads = block_of(max(ceil_div(widest, target.sm_count), _BLOCK_OF_MEMBERS), _USUAL_THREADS)
    return Team(plan.worker, min(target.sm_count, ceil_div(widest, threads)), threads)


def _swept_in_bodies(plan: Plan) -> list[int]:
    flat = plan.flat
    named = {name for control in flat.bodies for _, name in flat.handovers(control)} - plan.small
    updated = {each for each in named if plan.is_updated_by_scatters(each)}
    return sorted(named - updated | {each for each in plan.swept if flat.region_of[each] is not flat.top})


def _parallelism(plan: Plan, node_id: int) -> int:
    """How many threads the node's sweep can keep busy."""
    points = size_along(plan.flat.access_shape(node_id), plan.access_spread(node_id))
    if isinstance(plan.flat[node_id], Reduce) and node_id not in plan.small:
        return points * min(WARP, ceil_div(plan.access_size(node_id) // plan.local_size(node_id), _TERMS_PER_LANE))
    return points
