"""What must hold of every pass, on random programs."""

import graphlib
import math
import pickle
from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.frontend.compilation.compiler import trace_graph
from fusetrace.frontend.options import Options
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Call, Graph
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Evaluate
from fusetrace.testing import check, random_pipeline, random_program
from fusetrace.testing.checker.oracle import Oracle
from fusetrace.testing.checker.xla import KEEPING_CASTS, WITHOUT_YNNPACK

AS_WRITTEN = WITHOUT_YNNPACK | KEEPING_CASTS | {"xla_backend_optimization_level": 0}


@pytest.fixture(scope="module", params=range(1000, 1006))
def case(request):
    program = random_program(Random(request.param), most_operations=6)
    args = [np.array(arg, order="C") for arg in program.args]
    with jax.enable_x64(program.x64):
        yield program, args, ft.jit(program.fn, fallback="error").lower(*args, target=program.target)


def test_each_pass_is_a_function_of_its_input_and_leaves_it_alone(case):
    *_, low = case
    for step, given in zip(low.pipeline, low.stages.values(), strict=False):
        before = pickle.loads(pickle.dumps(given))
        made = low.stages[step.name]
        # The plans of loops' bodies are added to the last stage after its pass has run.
        assert step.run(given, low.target) == (replace(made, bodies={}) if isinstance(made, Plan) else made)
        assert given == before and hash(given) == hash(before) and str(given) == str(before)


def test_each_graph_means_what_the_function_does(case):
    program, args, _ = case
    graph = trace_graph(jax.make_jaxpr(program.fn)(*args), Options())
    stages = ft.Pipeline.default().until("segment").run(graph, program.target or ft.Target())
    graphs = dict.fromkeys(stage if isinstance(stage, Graph) else stage.graph for stage in stages.values())
    oracle = Oracle(program.fn, args)
    with jax.default_device(jax.devices("cpu")[0]):
        for graph in graphs:
            run = jax.jit(lambda args, graph=graph: interpret(graph, args), compiler_options=AS_WRITTEN)
            assert oracle.objection_to_values(run(args)) is None


@pytest.mark.parametrize("stage", ["segment", "bundle"])
def test_the_steps_have_no_cycle_and_are_in_order(case, stage):
    program = case[-1].stages[stage]
    makers, needs = {}, {}
    for number, step in enumerate(program.steps):
        if isinstance(step, Evaluate):
            makers[step.node], needs[number] = number, program.graph[step.node].operands
        else:
            makers |= {output: number for segment in step.segments for output in segment.outputs}
            needs[number] = [node for segment in step.segments for node in segment.inputs]
    waits_for = {number: {makers[node] for node in nodes} for number, nodes in needs.items()}
    graphlib.TopologicalSorter(waits_for).prepare()
    assert all(earlier < number for number, each in waits_for.items() for earlier in each)


def order_free(x):
    """No order of its reductions can change a bit of it."""
    shifted = x * 0.3 + 1.7 - (x * 0.3).max(1, keepdims=True)
    counts = (jnp.exp(shifted) > 2).astype(jnp.int32)
    return (shifted.astype(jnp.bfloat16) * 3).T, counts.sum(0), counts.cumsum(1)


def test_random_cuts_and_schedules_give_the_same_bits(rng):
    x = rng.standard_normal((37, 200), dtype=np.float32)
    expected, plans, cuts = check(order_free, x), set(), 0
    for seed in range(6):
        jitted = ft.jit(order_free, fallback="error", pipeline=random_pipeline(seed))
        jax.tree.map(np.testing.assert_array_equal, jitted(x), expected)
        low = jitted.lower(x)
        plans.add(tuple(low.schedules))
        cuts += any(isinstance(node, Call) for node in low.stages["cut"].nodes)
    assert len(plans) == 6 and cuts


def test_random_merges_do_not_multiply_unrelated_axes_without_bound():
    # On so small a GPU a scan is done in levels, each with an axis of its own.
    target = ft.Target(threads_per_sm=128, threads_per_block=32, registers_per_sm=1024, cluster_size=1)
    x = jax.ShapeDtypeStruct((4099, 9), jnp.float32)
    for seed in range(8):
        jitted = ft.jit(lambda x: jax.lax.cumsum(x, 0, reverse=True), pipeline=random_pipeline(seed))
        for segment in jitted.lower(x, target=target).stages["domain"].segments():
            assert math.prod(axis.extent for axis in segment.work.axes) < 2**26
