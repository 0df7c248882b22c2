"""Software pipelining: each trip of a serial loop loads what the next will use, and works on what the last loaded."""

from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.index import ZERO, Guard, Index, of, open_guards
from fusetrace.ir.kernel.ops import FenceOp, KernelOp, LoadOp, LoopOp, UnrolledOp, unrolled, walk, with_bodies
from fusetrace.ir.kernel.routine import Names, Routine
from fusetrace.ir.kernel.values import Space, Value
from fusetrace.ir.target import Target


def prefetch_loads(routine: Routine, target: Target) -> Routine:
    """Afterwards every loop has a depth of 1. The loads that a deeper one ran ahead have become its carries."""
    if not any(isinstance(op, LoopOp) and op.depth > 1 for op in walk(routine.body)):
        return routine
    names = Names(routine.body)

    def change(body: Sequence[KernelOp]) -> list[KernelOp]:
        return [
            new for op in body for new in (_rotated(op, names) if isinstance(op, LoopOp) and op.depth > 1 else [op])
        ]

    return replace(routine, body=with_bodies(routine.body, change))


def _independent_load(op: KernelOp) -> LoadOp | None:
    """The load that a nest consists of, if it reads global memory at addresses that the loop does not compute."""
    while isinstance(op, UnrolledOp) and len(op.body) == 1:
        op = op.body[0]
    return op if isinstance(op, LoadOp) and not op.positions and op.operands[0].space is Space.GLOBAL else None


def _rotated(loop: LoopOp, names: Names) -> list[KernelOp]:
    """The first trip's loads, and then the loop."""
    step = loop.digit.var
    loads = [load for op in loop.body if (load := _independent_load(op))]
    rest = [op for op in loop.body if _independent_load(op) is None]
    while rest[0] == FenceOp():
        del rest[0]
    has_next = [guard.substitute({step: of(step) + 1}) for guard in loop.guards]

    def renamed(value: Value, suffix: str) -> Value:
        return replace(value, name=names.fresh(f"{value.name}_{suffix}"))

    def at_trip(load: LoadOp, trip: Index, suffix: str, guards: Sequence[Guard] = ()) -> LoadOp:
        own = open_guards(guard.substitute({step: trip}) for guard in load.guards)
        index = load.index.substitute({step: trip})
        return replace(load, results=(renamed(load.result, suffix),), index=index, guards=(*guards, *own))

    firsts = [at_trip(load, ZERO, "first") for load in loads]
    aheads = [_keeping(at_trip(load, of(step) + 1, "next", has_next), load.result) for load in loads]
    rotated = replace(
        loop,
        operands=(*loop.operands, *(load.result for load in firsts)),
        carries=(*loop.carries, *(load.result for load in loads)),
        nexts=(*loop.nexts, *(load.result for load in aheads)),
        results=(*loop.results, *(renamed(load.result, "last") for load in loads)),
        body=(*_nests(aheads), FenceOp(), *rest),
        depth=1,
    )
    return [*_nests(firsts), rotated]


def _keeping(load: LoadOp, present: Value) -> LoadOp:
    """Registers that are not loaded keep what they have, which saves clearing them.

    Chunks of less than a word are merged into their registers, so those do have to be cleared.
    """
    fills_words = all(chunk.width * present.dtype.bits >= 32 for chunk in load.chunks)
    return replace(load, operands=(*load.operands, present)) if fills_words else load


def _nests(loads: Sequence[LoadOp]) -> list[KernelOp]:
    return [op for load in loads for op in unrolled(load.result.layout.in_thread[:-1], [load])]
