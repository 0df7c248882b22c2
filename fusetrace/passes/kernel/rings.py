"""The waits between teams: each acquires a ring's slot before its first use, and releases it after its last."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.index import Guard, of
from fusetrace.ir.kernel.ops import (
    AcquireOp,
    AsyncCopyOp,
    AwaitOp,
    BarrierOp,
    DotOp,
    KernelOp,
    LoopOp,
    OpenRingOp,
    ReleaseOp,
    RingOp,
    Scope,
    StoreOp,
    TeamOp,
    walk,
    written_array,
)
from fusetrace.ir.kernel.routine import barriers_of
from fusetrace.ir.kernel.values import Ring
from fusetrace.ir.target import WARP


def with_rings_synchronised(body: Sequence[KernelOp]) -> list[KernelOp]:
    """For a body of teams. It is unchanged if it has no ring, or has its waits already."""
    every_op = list(walk(body))
    rings = list(dict.fromkeys(value.ring for op in every_op for value in op.operands if value.ring))
    if not rings or any(isinstance(op, RingOp) for op in every_op):
        return list(body)
    stored = {op.operands[0].ring for op in every_op if isinstance(op, StoreOp)}
    releases: Counter[tuple[Ring, bool]] = Counter()
    teams: list[KernelOp] = []
    for team in body:
        assert isinstance(team, TeamOp)
        for ring in rings:
            if uses := [op for op in walk(team.body) if _touches(op, ring)]:
                release, threads = _release(ring, uses, team), team.digit.var.extent
                fences = ring in stored and any(isinstance(op, DotOp) and op.warpgroup_columns for op in uses)
                acquire = AcquireOp(ring=ring, fills=release.fills, fences=fences)
                releases[ring, release.fills] += threads // WARP if release.by == "warp" else threads
                team = replace(team, body=tuple(_holding(team.body, acquire, release, None)))
        teams.append(team)
    opening = (
        OpenRingOp(
            operands=(barriers_of(ring),), ring=ring, fillers=releases[ring, True], drainers=releases[ring, False]
        )
        for ring in rings
    )
    return [*opening, BarrierOp(scope=Scope.BLOCK), *teams]


def _touches(op: KernelOp, ring: Ring) -> bool:
    return any(value.ring == ring for value in op.operands)


def _release(ring: Ring, uses: Sequence[KernelOp], team: TeamOp) -> ReleaseOp:
    release = ReleaseOp(ring=ring, fills=any(map(written_array, uses)))
    if any(isinstance(op, AsyncCopyOp) for op in uses):
        return replace(release, by="copies")
    return replace(release, by="thread") if team.digit.var.extent < WARP else release


def _holding(body: Sequence[KernelOp], acquire: AcquireOp, release: ReleaseOp, loop: LoopOp | None) -> list[KernelOp]:
    """The body of that loop, or of a team, with the waits for one ring."""
    ops = list(body)
    users = [number for number, op in enumerate(ops) if any(_touches(each, release.ring) for each in walk([op]))]
    first, last = users[0], users[-1]
    has_slots = loop is not None and loop.digit.var == release.ring.loop
    if isinstance(inner := ops[first], LoopOp) and inner.slot_trips and first == last and not has_slots:
        ops[first] = replace(inner, body=tuple(_holding(inner.body, acquire, release, inner)))
        if _lags(inner.body, release.ring):
            ops.insert(_next_await(ops, first) + 1, release)
        return ops
    assert loop is not None, "every team has a loop over tiles"
    trip = of(loop.digit.var)
    if loop.slot_trips > 1:
        acquire = replace(acquire, guards=(Guard(trip % loop.slot_trips, 0, 1),))
        release = replace(release, guards=(Guard(trip % loop.slot_trips, loop.slot_trips - 1, loop.slot_trips),))
    if isinstance(dot := ops[last], DotOp) and dot.warpgroup_columns:
        if _lags(ops, release.ring):
            release = replace(release, guards=(Guard(trip, 1, trip.high + 2),))
        last = _next_await(ops, last)
    ops.insert(last + 1, release)
    ops.insert(first + (last < first), acquire)
    return ops


def _lags(body: Sequence[KernelOp], ring: Ring) -> bool:
    """Whether a trip's products still read the ring when it ends. Each then releases the slot of the one before."""
    is_read = False
    for op in body:
        if isinstance(op, DotOp) and op.warpgroup_columns and _touches(op, ring):
            is_read = True
        elif isinstance(op, AwaitOp) and not op.pending:
            is_read = False
    return is_read


def _next_await(ops: Sequence[KernelOp], start: int) -> int:
    """In a loop's body, it may be that of the next trip."""
    numbers = [number for number, op in enumerate(ops) if isinstance(op, AwaitOp)]
    return next((number for number in numbers if number >= start), numbers[0])
