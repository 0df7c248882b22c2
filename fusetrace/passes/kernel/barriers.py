"""Places a barrier wherever a thread could otherwise see shared memory too early, or overwrite it too soon."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.kernel.ops import BarrierOp, BranchOp, KernelOp, LoopOp, RegionOp, Scope, StoreOp, TeamOp, walk
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.kernel.values import Space, Value
from fusetrace.ir.target import Target
from fusetrace.passes.kernel.phases import with_phases_synchronised
from fusetrace.passes.kernel.rings import with_rings_synchronised


@dataclass(frozen=True)
class _Pending:
    """The arrays that other threads may still be using. Stores to one array between two barriers never overlap."""

    written: frozenset[Value] = frozenset()
    read: frozenset[Value] = frozenset()

    def __or__(self, other: "_Pending") -> "_Pending":
        return _Pending(self.written | other.written, self.read | other.read)

    def after(self, barrier: BarrierOp) -> "_Pending":
        """A block's barrier does not wait for the other blocks of its cluster."""
        if barrier.scope in (Scope.CLUSTER, Scope.GRID):
            return _Pending()
        return _Pending(_in_cluster(self.written), _in_cluster(self.read)) if barrier.scope is Scope.BLOCK else self

    def barrier_before(self, access: "_Pending") -> BarrierOp | None:
        conflicts = (self.written & access.read) | (self.read & access.written)
        if not conflicts:
            return None
        # A store to another block will soon need the wider barrier anyway.
        return BarrierOp(scope=Scope.CLUSTER if _in_cluster(conflicts | self.written) else Scope.BLOCK)


def place_barriers(routine: Routine, target: Target) -> Routine:
    """Each barrier is as late as it can be. Those that the routine has already are kept."""
    body, _ = _synchronised(with_phases_synchronised(with_rings_synchronised(routine.body)), _Pending())
    writers = [number for number, op in enumerate(body) if _in_cluster(_accesses(op).written)]
    if writers and BarrierOp(scope=Scope.CLUSTER_WAIT) not in body:
        # A block may store to the others only once they have started.
        body.insert(writers[0], BarrierOp(scope=Scope.CLUSTER_WAIT))
        body.insert(0, BarrierOp(scope=Scope.CLUSTER_ARRIVE))
    return replace(routine, body=tuple(body), has_barriers=True)


def _synchronised(ops: Sequence[KernelOp], pending: _Pending) -> tuple[list[KernelOp], _Pending]:
    """The ops with their barriers, and what is pending after them."""
    body: list[KernelOp] = []
    for op in ops:
        if isinstance(op, BarrierOp):
            pending = pending.after(op)
        elif isinstance(op, TeamOp):
            op = replace(op, body=tuple(_synchronised(op.body, _Pending())[0]))
        elif isinstance(op, BranchOp):
            arms = [(arm, *_synchronised(arm.body, pending)) for arm in op.body if isinstance(arm, RegionOp)]
            op = replace(op, body=tuple(replace(arm, body=tuple(own)) for arm, own, _ in arms))
            pending = arms[0][2] | arms[1][2]
        elif isinstance(op, LoopOp):
            trip, after_a_trip = _closed(*_synchronised(op.body, pending))
            op = replace(op, body=tuple(trip))
            pending |= after_a_trip  # It may have no trips.
        else:
            access = _accesses(op)
            if barrier := pending.barrier_before(access):
                body.append(barrier)
                pending = pending.after(barrier)
            pending |= access
        body.append(op)
    return body, pending


def _closed(body: list[KernelOp], end: _Pending) -> tuple[list[KernelOp], _Pending]:
    """A loop's body, ending with a barrier if the next trip could otherwise overtake this one."""
    for closing in ([], [BarrierOp(scope=Scope.BLOCK)]):
        after = end.after(closing[0]) if closing else end
        if _synchronised(body, after)[0] == body:
            return body + closing, after
    return [*body, BarrierOp(scope=Scope.CLUSTER)], _Pending()


def _accesses(outer: KernelOp) -> _Pending:
    """Of an op and all that is inside it. Elements that belong to one thread do not count, nor do rings or phases."""
    written: set[Value] = set()
    read: set[Value] = set()
    for op in walk([outer]):
        if (
            op.operands
            and op.operands[0].is_in_shared_memory
            and not (op.operands[0].is_per_thread or op.operands[0].ring or op.operands[0].is_phased)
        ):
            (written if isinstance(op, StoreOp) else read).add(op.operands[0])
    return _Pending(frozenset(written), frozenset(read))


def _in_cluster(arrays: frozenset[Value]) -> frozenset[Value]:
    return frozenset(array for array in arrays if array.space is Space.CLUSTER)
