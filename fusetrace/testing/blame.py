"""Find the first pass or kernel that makes a function's results wrong."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fusetrace import compat
from fusetrace.frontend import strided
from fusetrace.frontend.compiler import compile_jaxpr, plan_of
from fusetrace.frontend.failures import lines_of
from fusetrace.frontend.options import Options
from fusetrace.ir.interpreter import evaluate
from fusetrace.ir.nodes import Call, Graph, Input, Node, Result, upstream
from fusetrace.kernels.plan import Launch, Plan
from fusetrace.runtime import bridge
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.testing.oracle import Oracle
from fusetrace.testing.xla import KEEPING_CASTS, WITHOUT_YNNPACK
from fusetrace.tracer.avals import as_physical


def blame(fn: Callable[..., Any], args: Sequence[Any], options: Options, oracle: Oracle) -> str:
    """A sentence that names the culprit. Each suspect is judged by the final results that it leads to."""
    backend = resolve_backend(options.backend)
    packed = [strided.pack(arg) for arg in args]
    jaxpr = jax.make_jaxpr(lambda *packed: fn(*map(strided.unpack, packed)))(*packed)
    stages = compile_jaxpr(jaxpr, options, options.target or target_for(backend))
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = [_on_cpu(as_physical(x)) for x in (*compat.open_jaxpr(jaxpr)[1], *jax.tree.leaves(packed))]
        for name, stage in stages.items():
            if isinstance(stage, Graph) and (problem := oracle.objection_to_values(_run_partly(stage, [], inputs))):
                return f'The pass "{name}" is the first to go wrong: when its graph is interpreted, {problem}.'
        return _blame_a_kernel(plan_of(stages), inputs, backend, oracle)


def _blame_a_kernel(plan: Plan, inputs: Sequence[Any], backend: str, oracle: Oracle) -> str:
    launches = [step for step in plan.steps if isinstance(step, Launch)]

    def goes_wrong(count: int) -> bool:
        return oracle.objection_to_values(_run_partly(plan.graph, launches[:count], inputs, backend)) is not None

    count = bisect.bisect_left(range(len(launches) + 1), True, key=goes_wrong)
    if count == 0:
        return "A pass that makes the plan is the first to go wrong: the plan's graph is wrong when it is interpreted."
    if count > len(launches):
        return "Every pass and kernel is right when run alone. The fault is in how they are called, or comes and goes."
    culprit = launches[count - 1]
    sources = dict.fromkeys(map(str, lines_of(culprit, plan.graph)))
    return (
        f'The kernel "{culprit.kernel.name}" (launch {count} of {len(launches)}) is the first to go wrong: '
        "the results are right when it and the later ones are interpreted."
        + (f" It computes {', '.join(sources)}." if sources else "")
    )


def _run_partly(graph: Graph, launches: Sequence[Launch], inputs: Sequence[Any], backend: str = "") -> list[Any]:
    """The graph's outputs, with these launches run as kernels and all else interpreted."""
    values = {node_id: inputs[node.position] for node_id, node in enumerate(graph.nodes) if isinstance(node, Input)}

    def read(wanted: Sequence[int]) -> list[Any]:
        for node_id in upstream(graph.nodes, wanted, values):
            values[node_id] = _evaluate(graph[node_id], [values[operand] for operand in graph[node_id].operands])
        return [values[node_id] for node_id in wanted]

    device = jax.devices("gpu" if backend == "cuda" else "cpu")[0]
    for launch in launches:
        operands = jax.device_put(read(launch.inputs), device)
        types = [jax.ShapeDtypeStruct(graph[output].shape, graph[output].dtype.numpy) for output in launch.outputs]
        with jax.default_device(device):
            results = bridge.launch(launch.kernel, operands, types, launch.aliases, backend)
        values.update(zip(launch.outputs, map(_on_cpu, results), strict=True))
    return read(graph.outputs)


def _evaluate(node: Node, operands: list[Any]) -> Any:
    """The interpreter's value, without the library that drops NaN."""
    if isinstance(node, Call | Result):
        return evaluate(node, operands)
    with jax.enable_x64(True):
        return _evaluate_array(replace(node, operands=()), operands)


_evaluate_array = jax.jit(evaluate, static_argnums=0, compiler_options=WITHOUT_YNNPACK | KEEPING_CASTS)


def _on_cpu(value: Any) -> jax.Array:
    return jax.numpy.asarray(np.asarray(value))
