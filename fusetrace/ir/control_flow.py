"""Stages a loop or a branch in JAX, given a function that runs each of its bodies."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.nodes import ControlFlow, Loop
from fusetrace.ir.retype import plain

RunBody = Callable[[Sequence[Any]], Sequence[Any]]


def run_control_flow(
    node: ControlFlow, operands: Sequence[Any], bodies: Sequence[RunBody], unroll: int = 1
) -> tuple[Any, ...]:
    """Its results. A counted loop gives XLA up to `unroll` trips at a time."""
    if isinstance(node, Loop):
        return _run_loop(node, operands, bodies[0], unroll)
    index, *arguments = operands
    branches = [lambda body=body: _plain(body(arguments)) for body in bodies]
    is_boolean = index.dtype == BOOL.numpy
    return tuple(lax.cond(index, branches[1], branches[0]) if is_boolean else lax.switch(index, branches))


def _run_loop(node: Loop, operands: Sequence[Any], body: RunBody, unroll: int) -> tuple[Any, ...]:
    carries, invariants = _plain(operands[: node.carry_count]), operands[node.carry_count :]

    def advance(carries: tuple[Any, ...], trips: int) -> tuple[Any, ...]:
        for trip in range(trips):
            # XLA lets a value take an earlier carry's buffer only if it depends on all that carry's readers.
            ordered = lax.optimization_barrier(carries) if trip else carries
            carries = _plain(body([*ordered, *invariants]))
        return carries

    if node.trips is None:
        return tuple(lax.while_loop(lambda carries: carries[0], lambda carries: advance(carries, 1), carries))
    # XLA replays the launches of its loop as a graph, so as few trips as possible are left outside.
    unroll = min(unroll, max(1, node.trips // 2))
    unroll = min(range(unroll, unroll // 2, -1), key=lambda count: (node.trips or 0) % count)
    rounds, rest = divmod(node.trips, unroll)
    carries, _ = lax.scan(lambda carries, _: (advance(carries, unroll), None), carries, length=rounds)
    return advance(carries, rest)


def _plain(values: Sequence[Any]) -> tuple[Any, ...]:
    """JAX wants weak types and mesh axes to be equal across trips and branches, and a graph ignores them."""
    return tuple(map(plain, values))
