"""How long a loop takes as one kernel, and how long it takes if XLA launches each trip's kernels."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Var, ceil_div
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.kernel.values import Space
from fusetrace.ir.nodes import (
    Branch,
    Call,
    Contract,
    Fold,
    Gather,
    Graph,
    Input,
    Loop,
    Map,
    Node,
    Scatter,
    loop_extents,
)
from fusetrace.ir.target import WARP, Target, most_blocks_per_sm
from fusetrace.ir.whole_kernels import Worker
from fusetrace.passes.contractions import THIN
from fusetrace.passes.lower.loop.routine import LoweredLoop
from fusetrace.passes.matmul.cost import library_time
from fusetrace.passes.recomputation import op_instructions

_SECTOR, _LINE = 32, 128
"""In bytes: what L2 moves at a time, and what L1 serves in a cycle."""
_KERNELS_PER_WAIT = 0.7
"""Some reductions are folded within a kernel."""
_RESIDENT_THREADS = 1024
"""Of an SM, at the number of registers that such kernels usually have."""


@dataclass(frozen=True)
class Launched:
    """The estimate for XLA's loop."""

    overhead_us: float = 0
    """For launches and for the host's waits."""
    work_us: float = 0
    instructions: float = 0
    """Of all threads together, if products too were done without tensor cores."""

    @property
    def microseconds(self) -> float:
        return self.overhead_us + self.work_us

    def __add__(self, other: "Launched") -> "Launched":
        return Launched(*(sum(pair) for pair in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Launched":
        return Launched(*(each * times for each in astuple(self)))


def launched(node: Node, target: Target) -> Launched:
    costs = target.costs.loop
    if isinstance(node, Loop):
        wait = Launched(costs.wait_us * (node.trips is None))
        return (_body(node.body, target) + wait) * (node.trips or costs.while_trips)
    if isinstance(node, Branch):
        arms = sum((_body(each, target) for each in node.bodies), Launched())
        return Launched(costs.wait_us) + arms * (1 / len(node.bodies))
    return Launched()


def _body(body: Graph, target: Target) -> Launched:
    users, depths = body.users(), list[int]()
    nbytes, instructions, products = 0.0, 0.0, Launched()
    for node_id, node in enumerate(body.nodes):
        operands = [body[each] for each in node.operands]
        waits = isinstance(node, Fold | Call | Scatter) and not (isinstance(node, Scatter) and not users[node_id])
        if isinstance(node, Contract):
            extents = loop_extents(node, operands)
            multiply_adds, waits = math.prod(extents), math.prod(extents[len(node.shape) :]) > THIN
            time = library_time(multiply_adds, operands[0].dtype.bits, 0, target) - target.costs.matmul.library_start_us
            products += Launched(0, time, multiply_adds)
        elif isinstance(node, Map):
            instructions += node.size * op_instructions(node.op, node.dtype)
        elif isinstance(node, Fold):
            instructions += operands[0].size
        elif isinstance(node, Input):
            nbytes += min(node.nbytes, sum(_bytes_touched(body, body[each], node_id) for each in users[node_id]))
        depths.append(max((depths[each] for each in node.operands), default=0) + waits)
    nbytes += sum(
        _bytes_touched(body, body[each], body[each].operands[0])
        if isinstance(body[each], Scatter)
        else body[each].nbytes
        for each in body.outputs
    )
    bandwidth = target.bytes_per_us * (target.costs.l2_speedup if 2 * nbytes < target.l2_bytes else 1)
    work = max(nbytes / bandwidth, instructions / full_rate(target))
    kernels = 1 + _KERNELS_PER_WAIT * max(depths, default=0)
    own = Launched(kernels * target.costs.loop.kernel_us, work, instructions) + products
    return sum((launched(node, target) for node in body.nodes), own)


def _bytes_touched(body: Graph, user: Node, array: int) -> int:
    if isinstance(user, Gather | Scatter) and user.operands[0] == array:
        return user.nbytes if isinstance(user, Gather) else body[user.operands[1]].nbytes
    return body[array].nbytes


def full_rate(target: Target) -> float:
    """The instructions of single threads that the whole GPU runs in a microsecond."""
    return WARP * target.costs.loop.issued_per_cycle * target.sm_count * target.cycles_per_us


@dataclass
class _Warp:
    """What one warp does, in cycles of each part of its SM."""

    instructions: float = 0
    waits: float = 0
    in_l1: float = 0
    beyond_l1: float = 0

    def add(self, other: "_Warp", times: float) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value * times)


def kernel_time(lowered: LoweredLoop, routine: Routine, target: Target) -> float:
    """In microseconds. `routine` is the lowered one, with its barriers."""
    costs, team = target.costs.loop, lowered.team
    lanes = lowered.member.variables if team.worker is Worker.THREAD else {routine.grid.thread.var}
    warp = _Tally(next(iter(lanes), None), team.worker, target).of(routine.body, 1)
    blocks = ceil_div(team.blocks, target.sm_count)
    room = target.shared_bytes_per_block // max(routine.shared_bytes, 1)
    at_once = max(1, min(most_blocks_per_sm(target), _RESIDENT_THREADS // team.threads, room))
    latency = (warp.instructions * costs.lone_cycles + warp.waits) * ceil_div(blocks, at_once)
    busiest = max(warp.instructions / costs.issued_per_cycle, warp.in_l1, warp.beyond_l1) * blocks * team.threads / WARP
    return math.hypot(latency, busiest) / target.cycles_per_us + costs.kernel_us


class _Tally:
    def __init__(self, lane: Var | None, worker: Worker, target: Target) -> None:
        """`lane` is the variable in which a warp's threads differ."""
        self._lane, self._worker, self._target, self._costs = lane, worker, target, target.costs.loop

    def of(self, body: Sequence[ops.KernelOp], unroll: int) -> _Warp:
        """The loads of one phase are taken to wait together, as are those of the trips that are unrolled."""
        warp, costs, longest_wait = _Warp(), self._costs, 0.0
        for op in body:
            match op:
                case ops.MapOp():
                    warp.instructions += op_instructions(op.op, op.result.dtype)
                case ops.LoadOp() | ops.StoreOp() if isinstance(op.operands[0].element, DType):
                    longest_wait = max(longest_wait, self._access(op, warp) * isinstance(op, ops.LoadOp))
                case ops.IotaOp() | ops.MaskOp() | ops.PositionOp():
                    warp.instructions += 1
                case ops.ReduceOp():
                    warp.waits += costs.fold_cycles / 2
                    warp.instructions += 10
                case ops.BarrierOp():
                    grid = costs.grid_barrier_us * self._target.cycles_per_us
                    warp.waits += longest_wait + (grid if op.scope is ops.Scope.GRID else costs.block_barrier_cycles)
                    longest_wait = 0
                case ops.BranchOp():
                    for arm in op.body:
                        warp.add(self.of(arm.body if isinstance(arm, ops.ArmOp) else (), 1), 1 / 2)
                case ops.LoopOp():
                    trips = costs.while_trips if isinstance(op, ops.WhileOp) else op.digit.var.extent
                    warp.add(self.of(op.body, op.unroll), 1 if isinstance(op, ops.TileLoopOp) else trips)
        warp.waits += longest_wait / unroll
        return warp

    def _access(self, op: ops.LoadOp | ops.StoreOp, warp: _Warp) -> float:
        """Counts it, and gives its latency."""
        array, costs, target = op.operands[0], self._costs, self._target
        stride = op.index.stride(self._lane) if self._lane else 0
        apart = (2 if stride is None else abs(stride)) * array.dtype.bits // 8
        warp.instructions += 2 + 3 * (not op.index.is_linear) + len(op.guards)
        warp.in_l1 += max(1, min(WARP, WARP * apart / _LINE))
        is_cached = not array.is_phased and array.nbytes <= costs.cached_bytes and self._worker is not Worker.GRID
        if array.space is not Space.GLOBAL or is_cached:
            return costs.near_cycles
        from_dram = target.bytes_per_us / target.cycles_per_us / target.sm_count
        rate = (
            min(from_dram, costs.l2_bytes_per_cycle) if 2 * array.nbytes > target.l2_bytes else costs.l2_bytes_per_cycle
        )
        warp.beyond_l1 += max(_SECTOR, WARP * min(apart, _SECTOR // 2)) / rate
        return costs.far_cycles
