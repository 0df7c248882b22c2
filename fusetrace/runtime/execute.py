"""Runs a plan on JAX arrays. Under a trace, this stages its launches and library calls."""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusetrace.ir import interpreter
from fusetrace.ir.control_flow import run_control_flow
from fusetrace.ir.nodes import (
    Call,
    ControlFlow,
    Gather,
    Graph,
    Input,
    Loop,
    Node,
    ProductCall,
    Uninitialised,
    scopes_of,
)
from fusetrace.ir.pairs import as_complex, as_pairs, complex_positions, is_complex
from fusetrace.ir.plan import Kernel, Launch, Plan
from fusetrace.ir.target import MIB
from fusetrace.runtime import bridge
from fusetrace.runtime.backends import resolve_backend
from fusetrace.runtime.complex_buffers import buffer_type, complex_results, wanted_as_complex
from fusetrace.runtime.readers import Readers

_LONG_PASS_BYTES = 16 * MIB
_MOST_TRIPS_AT_A_TIME = 16
_MOST_UNROLLED_STEPS = 80
"""XLA compiles each copy of a library call again."""


def execute(plan: Plan, args: Sequence[Any], backend: str, complex_outputs: Sequence[int] = ()) -> list[Any]:
    """The outputs of the plan's graph. As in the graph, a PRNG key comes and goes as its words.

    An argument may be a complex array in place of its pairs. The outputs at the given positions come back as such.
    """
    steps = (step for each in plan.with_nested() for step in each.steps)
    bridge.prepare([step.kernel for step in steps if isinstance(step, Launch)], backend)
    return _run(plan, backend, _Direction(), complex_outputs, args)


class _Direction:
    """Long passes over memory go forwards and backwards in turns, so that each starts with what L2 still holds."""

    def __init__(self) -> None:
        self._last_went_forwards = False

    def of(self, kernel: Kernel) -> Kernel:
        if not kernel.is_reversible:
            self._last_went_forwards |= kernel.bytes_read + kernel.bytes_written > _LONG_PASS_BYTES
            return kernel
        self._last_went_forwards = not self._last_went_forwards
        return kernel if self._last_went_forwards else replace(kernel, sizes=(*kernel.sizes[:-1], 1))

    def note_library_call(self) -> None:
        self._last_went_forwards = True


def _run(
    plan: Plan, backend: str, direction: _Direction, complex_outputs: Sequence[int], args: Sequence[Any]
) -> list[Any]:
    graph, readers, as_complexes = plan.graph, Readers(), wanted_as_complex(plan, complex_outputs)
    values = {node_id: args[node.position] for node_id, node in enumerate(graph.nodes) if isinstance(node, Input)}
    for step in plan.steps:
        if isinstance(step, Launch):
            updated = {step.inputs[operand]: step.outputs[result] for operand, result in step.aliases}
            values |= readers.wait_before_updating(updated, step.inputs, values)
            with _named(scopes_of(graph.nodes, step.outputs, step.inputs)):
                values |= _launch(replace(step, kernel=direction.of(step.kernel)), graph, values, backend, as_complexes)
            readers.record(step.inputs, step.outputs, updated)
        elif step.node not in values:
            node = graph[step.node]
            with _named(scopes_of(graph.nodes, [step.node], node.operands)):
                if isinstance(node, ControlFlow):
                    values[step.node] = _run_bodies(plan, step.node, values, backend, direction, as_complexes)
                else:
                    values[step.node] = _evaluate(node, [values[operand] for operand in node.operands], backend)
                    if isinstance(node, Call) and node.role == "library":
                        direction.note_library_call()
            readers.record_evaluation(step.node, node)
    results = (values[output] for output in graph.outputs)
    return [as_complex(value) if at in complex_outputs else as_pairs(value) for at, value in enumerate(results)]


def _evaluate(node: Node, operands: list[Any], backend: str) -> Any:
    if isinstance(node, Gather):  # Only a slice is left to XLA, so each position is the same everywhere.
        operands[1:] = (position.ravel()[0] for position in operands[1:])
    is_wide_product = isinstance(node, ProductCall) and node.contraction.dtype.numpy == jnp.float32
    if is_wide_product and resolve_backend(backend) == "emulator":
        # On the CPU, XLA has no bfloat16 product with a float32 result for some orders of axes, and splitting a sum
        # can make such an order. Widening the operands loses nothing.
        operands = [x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in operands]
    return interpreter.evaluate(node, operands)


def _run_bodies(
    plan: Plan,
    node_id: int,
    values: Mapping[int, Any],
    backend: str,
    direction: _Direction,
    as_complexes: Container[int],
) -> tuple[Any, ...]:
    graph, node, bodies = plan.graph, plan.graph[node_id], plan.bodies[node_id]
    assert isinstance(node, ControlFlow)
    # Each carry needs a buffer of its own, and XLA would make those by copying a shared one.
    operands = [
        lax.empty(*buffer_type(graph[each], each in as_complexes))
        if isinstance(graph[each], Uninitialised)
        else values[each]
        for each in node.operands
    ]
    if isinstance(node, Loop):
        complex_outputs = complex_positions(operands[: node.carry_count])
        unroll = _trips_at_a_time(bodies[0], node.trips) if node.trips else 1
    else:
        complex_outputs, unroll = complex_results(graph, node_id, as_complexes), 1
    runs = [functools.partial(_run, body, backend, direction, complex_outputs) for body in bodies]
    return run_control_flow(node, operands, runs, unroll)


def _trips_at_a_time(body: Plan, trips: int) -> int:
    """How many trips of a counted loop to put into the body of XLA's.

    That spares the host and XLA's own counter. And with two or more, a carry that cannot be updated in place goes
    back and forth between two buffers, where XLA would otherwise copy it after each trip. But before a call starts,
    XLA gives each launch in its body the call's addresses, which costs about as much as one of its own trips.
    """
    work = sum(isinstance(step, Launch) or isinstance(body.graph[step.node], Call) for step in body.steps)
    if body.bodies or not work:
        return 1
    balanced = 2 * math.ceil(math.sqrt(trips / work) / 2)
    return max(1, min(balanced, _MOST_TRIPS_AT_A_TIME, _MOST_UNROLLED_STEPS // work))


def _named(scopes: Sequence[str]) -> AbstractContextManager[Any]:
    """Labels what is staged with the user's named scopes, for profilers. XLA too joins those of fused work by ";"."""
    return jax.named_scope(";".join(dict.fromkeys(scopes))) if scopes else nullcontext()


def _launch(
    launch: Launch, graph: Graph, values: Mapping[int, Any], backend: str, as_complexes: Container[int]
) -> dict[int, jax.Array]:
    operands = [values[each] for each in launch.inputs]
    updated = {result: operand for operand, result in launch.aliases}
    # A result that is updated in place must have the type that its operand has.
    declared = [
        buffer_type(graph[node_id], is_complex(operands[updated[at]]) if at in updated else node_id in as_complexes)
        for at, node_id in enumerate(launch.outputs)
    ]
    # A buffer between two kernels may have 64-bit elements whatever the user's setting, and JAX would narrow it.
    with jax.enable_x64(True):
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in declared]
        for result, operand in updated.items():
            operands[operand] = lax.reshape(operands[operand], types[result].shape)
        results = bridge.launch(launch.kernel, operands, types, launch.aliases, backend)
    return dict(zip(launch.outputs, results, strict=True))
