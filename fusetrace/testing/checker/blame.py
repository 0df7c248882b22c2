"""Find the first pass or kernel that makes a function's results wrong."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fusetrace import compat
from fusetrace.frontend.compilation.compiler import compile_jaxpr, plan_of
from fusetrace.frontend.compilation.failures import lines_of
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives import strided
from fusetrace.ir.control_flow import run_control_flow
from fusetrace.ir.interpreter import evaluate
from fusetrace.ir.nodes import Call, ControlFlow, Graph, Input, Loop, Node, Result, upstream
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.program import Evaluate
from fusetrace.runtime import bridge
from fusetrace.runtime.backends import resolve_backend, runnable_on
from fusetrace.runtime.execute import execute
from fusetrace.testing.checker.oracle import Oracle
from fusetrace.testing.checker.xla import KEEPING_CASTS, WITHOUT_YNNPACK
from fusetrace.tracer.avals import as_physical


def blame(fn: Callable[..., Any], args: Sequence[Any], options: Options, oracle: Oracle) -> str:
    """A sentence that names the culprit. Each suspect is judged by the final results that it leads to."""
    backend = resolve_backend(options.backend)
    packed = [strided.pack(arg) for arg in args]
    jaxpr = jax.make_jaxpr(lambda *packed: fn(*map(strided.unpack, packed)))(*packed)
    stages = compile_jaxpr(jaxpr, options, runnable_on(backend, options.target))
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = [_on_cpu(as_physical(x)) for x in (*compat.open_jaxpr(jaxpr)[1], *jax.tree.leaves(packed))]
        for name, stage in stages.items():
            results = _Interpreter(stage, inputs).outputs() if isinstance(stage, Graph) else None
            if results is not None and (problem := oracle.objection_to_values(results)):
                return f'The pass "{name}" is the first to go wrong: when its graph is interpreted, {problem}.'
        return _blame_a_kernel(plan_of(stages), inputs, backend, oracle)


def _blame_a_kernel(plan: Plan, inputs: Sequence[Any], backend: str, oracle: Oracle) -> str:
    suspects = [step for step in plan.steps if isinstance(step, Launch) or step.node in plan.bodies]

    def goes_wrong(count: int) -> bool:
        return oracle.objection_to_values(_run_partly(plan, suspects[:count], inputs, backend)) is not None

    count = bisect.bisect_left(range(len(suspects) + 1), True, key=goes_wrong)
    if count == 0:
        return "A pass that makes the plan is the first to go wrong: the plan's graph is wrong when it is interpreted."
    if count > len(suspects):
        return "Every pass and kernel is right when run alone. The fault is in how they are called, or comes and goes."
    culprit = suspects[count - 1]
    if isinstance(culprit, Evaluate):
        node = plan.graph[culprit.node]
        kind, place = "loop" if isinstance(node, Loop) else "branch", f" at {node.source}" if node.source else ""
        return f"The {kind}{place} is the first to go wrong: the results are right when its body is interpreted."
    launches = [step for step in suspects if isinstance(step, Launch)]
    number = sum(isinstance(step, Launch) for step in suspects[:count])
    sources = dict.fromkeys(map(str, lines_of(culprit, plan.graph)))
    return (
        f'The kernel "{culprit.kernel.name}" (launch {number} of {len(launches)}) is the first to go wrong: '
        "the results are right when it and the later ones are interpreted."
        + (f" It computes {', '.join(sources)}." if sources else "")
    )


class _Interpreter:
    """Evaluates a graph on demand, except for the values that have been put into `values`."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self.values = {at: inputs[node.position] for at, node in enumerate(graph.nodes) if isinstance(node, Input)}

    def read(self, wanted: Sequence[int]) -> list[Any]:
        for node_id in upstream(self._graph.nodes, wanted, self.values):
            node = self._graph[node_id]
            self.values[node_id] = _evaluate(node, [self.values[operand] for operand in node.operands])
        return [self.values[node_id] for node_id in wanted]

    def outputs(self) -> list[Any]:
        return self.read(self._graph.outputs)


def _run_partly(plan: Plan, steps: Sequence[Launch | Evaluate], inputs: Sequence[Any], backend: str) -> list[Any]:
    """The plan's outputs, with these launches, loops and branches run as kernels and all else interpreted."""
    graph, interpreter = plan.graph, _Interpreter(plan.graph, inputs)
    device = jax.devices("gpu" if backend == "cuda" else "cpu")[0]
    for step in steps:
        wanted = step.inputs if isinstance(step, Launch) else graph[step.node].operands
        values = interpreter.read(wanted)
        with jax.enable_x64(True):
            operands = jax.device_put(values, device)
        if isinstance(step, Launch):
            with jax.default_device(device), jax.enable_x64(True):
                types = [jax.ShapeDtypeStruct(graph[each].shape, graph[each].dtype.numpy) for each in step.outputs]
                results = bridge.launch(step.kernel, operands, types, step.aliases, backend)
            interpreter.values.update(zip(step.outputs, map(_on_cpu, results), strict=True))
        else:
            node = graph[step.node]
            assert isinstance(node, ControlFlow)
            bodies = [functools.partial(execute, body, backend=backend) for body in plan.bodies[step.node]]
            with jax.default_device(device):
                carries = jax.jit(functools.partial(run_control_flow, node, bodies=bodies))(operands)
            interpreter.values[step.node] = tuple(map(_on_cpu, carries))
    return interpreter.outputs()


def _evaluate(node: Node, operands: list[Any]) -> Any:
    """The interpreter's value, without the library that drops NaN."""
    if isinstance(node, Call | Result):
        return evaluate(node, operands)
    with jax.enable_x64(True):
        return _evaluate_array(replace(node, operands=()), operands)


_evaluate_array = jax.jit(evaluate, static_argnums=0, compiler_options=WITHOUT_YNNPACK | KEEPING_CASTS)


def _on_cpu(value: Any) -> jax.Array:
    """A kernel's result may have 64-bit elements whatever the user's setting."""
    with jax.enable_x64(True) if isinstance(value, jax.Array) else contextlib.nullcontext():
        return jax.numpy.asarray(np.asarray(value))
