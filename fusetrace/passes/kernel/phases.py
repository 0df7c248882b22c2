"""Places the barriers between phases, which say for themselves what they touch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusetrace.ir.kernel.ops import BarrierOp, BranchOp, KernelOp, LoopOp, PhaseOp, RegionOp, Use, walk

_Pending = frozenset[Use]
"""What other threads may still be doing."""


def with_phases_synchronised(body: Sequence[KernelOp]) -> Sequence[KernelOp]:
    """A phase waits only if it touches an element that another thread has touched, and one of the two writes it."""
    first = next((op for op in walk(body) if isinstance(op, PhaseOp)), None)
    return _synchronised(body, frozenset(), BarrierOp(scope=first.scope))[0] if first else body


def _synchronised(ops: Sequence[KernelOp], pending: _Pending, barrier: BarrierOp) -> tuple[list[KernelOp], _Pending]:
    body: list[KernelOp] = []
    for op in ops:
        if op == barrier:
            pending = frozenset()
        elif isinstance(op, PhaseOp):
            if _conflict(pending, op.uses):
                body.append(barrier)
                pending = frozenset()
            pending = pending.union(op.uses)
        elif isinstance(op, BranchOp):
            arms = [(arm, *_synchronised(arm.body, pending, barrier)) for arm in op.body if isinstance(arm, RegionOp)]
            op = replace(op, body=tuple(replace(arm, body=tuple(own)) for arm, own, _ in arms))
            pending = frozenset().union(*(after for *_, after in arms))
        elif isinstance(op, LoopOp):
            op, pending = _loop(op, pending, barrier)
        body.append(op)
    return body, pending


def _loop(loop: LoopOp, pending: _Pending, barrier: BarrierOp) -> tuple[LoopOp, _Pending]:
    """A trip may follow what came before the loop, or another trip. After the last, either copy may be the first."""

    def swapped(uses: _Pending) -> _Pending:
        return frozenset(use._replace(copy=1 - use.copy) if use.loop == loop.digit.var else use for use in uses)

    while True:
        trip, end = _synchronised(loop.body, pending, barrier)
        if swapped(end) <= pending:
            return replace(loop, body=tuple(trip)), pending | swapped(pending)
        pending |= swapped(end)


def _conflict(pending: _Pending, uses: Iterable[Use]) -> bool:
    return any(
        (old.writes or new.writes) and (old.owner is None or old.owner != new.owner)
        for new in uses
        for old in pending
        if (old.array.name, old.copy) == (new.array.name, new.copy)
    )
