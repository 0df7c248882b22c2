"""The importer: calls, constants, source lines, what is left to JAX, and graphs as values."""

import dataclasses
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive, Var, new_jaxpr_eqn
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusetrace import compat
from fusetrace.errors import FusetraceError
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Branch, Call, Constant, Contract, Input, Loop, Map
from fusetrace.tracer import import_jaxpr
from fusetrace.tracer.avals import is_key
from fusetrace.tracer.coverage import coverage_page
from tests.tracer.tracing import agrees, calls, graph_of, nodes, normal, physical, trace

needs_two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


graph_p = Primitive("interpreted")
graph_p.multiple_results = True
graph_p.def_effectful_abstract_eval(lambda *_, jaxpr: ([var.aval for var in jaxpr.outvars], jaxpr.effects))


def run_graph(*args, jaxpr):
    results = interpret(import_jaxpr(jaxpr, wrap_body=through_graph), [physical(arg) for arg in args])
    return [
        jax.random.wrap_key_data(result) if is_key(var.aval) else result
        for result, var in zip(results, jaxpr.outvars, strict=True)
    ]


mlir.register_lowering(graph_p, mlir.lower_fun(run_graph))


def through_graph(body):
    """A `wrap_body` under which a body runs from its own graph."""
    inner, _ = compat.open_jaxpr(body)
    results, first = [Var(var.aval) for var in inner.outvars], inner.eqns[0]
    call = new_jaxpr_eqn(inner.invars, results, graph_p, {"jaxpr": inner}, inner.effects, first.source_info, first.ctx)
    return compat.replace_in_jaxpr(body, eqns=[call], outvars=results)


def test_calls_are_inlined():
    @jax.custom_vjp
    def twice(x):
        return 2 * x

    twice.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    batched = jax.custom_batching.sequential_vmap(jnp.abs)

    def fn(x, scale):
        x = jax.checkpoint(lambda x: checkpoint_name(twice(jax.nn.relu(x)), "kept"))(jax.device_put(x))
        x = lax.composite(jnp.negative, "test.negative")(batched(lax.stop_gradient(jnp.copy(x))))
        return lax.custom_linear_solve(lambda v: v * scale, x, lambda _, v: v / (scale * 1), symmetric=True)

    assert not nodes(agrees(fn, normal(4), np.float32(2)), Call)


def test_high_level_primitives_are_expanded():
    agrees(lambda x: (jnp.searchsorted(jnp.arange(-3.0, 4), x), jnp.frexp(x)), normal(5))


def test_constant_arrays_of_inner_jaxprs():
    table, zeros, key = normal(4), np.array([0.0, -0.0, 0.0, 0.0], np.float32), jax.random.key(7)
    inner = jax.make_jaxpr(lambda x: (x * table, x * zeros, x + np.full(4, 3, np.float32), key))(normal(4))

    call_p = Primitive("fusetrace_call")
    call_p.multiple_results = True
    call_p.def_abstract_eval(lambda *_, call_jaxpr: call_jaxpr.out_avals)

    def fn(x):
        return [call_p.bind(v, call_jaxpr=inner) for v in (x, -x)]

    graph, _ = trace(fn, normal(4))
    assert calls(graph, "free") == ["constant"] * 3
    assert [node.value for node in nodes(graph, Constant)] == [3]
    product, signed_zeros, _, words = interpret(graph, [jnp.ones(4)])[:4]
    np.testing.assert_array_equal(product, table)
    np.testing.assert_array_equal(np.signbit(signed_zeros), np.signbit(zeros))
    np.testing.assert_array_equal(words, jax.random.key_data(key))


def test_consts_are_refused():
    table = normal(3)
    with pytest.raises(ValueError, match="without consts"):
        import_jaxpr(jax.make_jaxpr(lambda x: x + table)(table).jaxpr)


def test_every_node_has_the_users_line():
    def model(x, key):
        y = jax.nn.softmax(x)
        return y + jax.random.normal(key, (3,))

    jax.nn.softmax(jnp.ones(3))  # A cached trace of a helper must not lend its first caller's line.
    graph = graph_of(model, normal(3), jax.random.key(0))
    first = model.__code__.co_firstlineno
    assert {dataclasses.astuple(node.source)[:4] for node in graph.nodes if not isinstance(node, Input)} == {
        (__file__, first + 1, "model", "y = jax.nn.softmax(x)"),
        (__file__, first + 2, "model", "return y + jax.random.normal(key, (3,))"),
    }


def test_roles_of_what_jax_runs():
    def fn(x):
        spectrum = jnp.fft.fft(lax.optimization_barrier(lax.approx_max_k(x @ x, 4)[0]))
        return jnp.abs(spectrum * 2j) + lax.rng_bit_generator(jnp.ones(4, np.uint32), x.shape)[1] % np.arange(
            1, 5, dtype=np.uint32
        )

    graph = agrees(fn, normal(4, 4), exact=False, fallbacks=["rng_bit_generator"])
    assert calls(graph, "library") == ["approx_top_k", "fft"] and len(nodes(graph, Contract)) == 1
    assert calls(graph, "free") == ["optimization_barrier"]
    assert {call.reason for call in nodes(graph, Call)} == {"", "there is no rule for rng_bit_generator"}


def test_equal_calls_stay_apart_and_effects_run_in_order():
    seen = []

    def fn(x):
        for value in (x, x, x + 1):
            jax.debug.callback(lambda v: seen.append(int(v)), value, ordered=True)
        return jnp.fft.fft(x[None] + 0j)

    graph = graph_of(fn, np.int32(1))
    assert [call.effectful for call in nodes(graph, Call)] == [True, True, True, False]
    jax.jit(lambda x: interpret(graph, [x]))(np.int32(1))
    jax.effects_barrier()
    assert seen == [1, 1, 2]


def test_float0_and_tokens_are_free():
    def fn(x, n):
        lax.after_all(lax.create_token())
        return jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True)(x, n)

    graph, consts = trace(fn, normal(3), np.arange(3))
    assert not calls(graph, "fallback")
    dx, dn = jax.jit(lambda *args: interpret(graph, args))(*consts, normal(3), np.arange(3))
    np.testing.assert_array_equal(dx, [0, 1, 2])
    assert (dn.shape, dn.dtype) == ((3,), jax.dtypes.float0)


def test_mutable_references_fall_back():
    def fn(x):
        total = jax.new_ref(x)
        lax.fori_loop(0, 3, lambda i, _: total.__setitem__(i, 0.0), None)
        return total[...] * 2

    agrees(fn, normal(4), fallbacks=["new_ref", "scan", "get"])


def control_flow(x, key):
    def step(carry, row):
        total, key = carry
        key, use = jax.random.split(key)
        return (lax.cond(row[0] > 0, jnp.maximum, jnp.minimum, total, row), key), jax.random.bits(use)

    (total, key), bits = lax.scan(step, (x[0], key), x)
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, total)), key, bits


def test_control_flow_holds_its_bodies_as_graphs():
    graph = agrees(control_flow, normal(3, 4), jax.random.key(0))
    assert calls(graph, "library") == ["scan", "cond", "while"]
    scan, unbounded = nodes(graph, Loop)
    assert (scan.trips, unbounded.trips) == (3, None)
    assert [len(branch.bodies) for branch in nodes(scan.body, Branch)] == [2]


@needs_two_devices
def test_shard_map_survives_the_loss_of_varying_axes():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P("x"), P()), out_specs=(P("x"), P()))
    def fn(x, w):
        start = lax.pcast(jnp.zeros(4), "x", to="varying")
        total, _ = lax.scan(lambda total, row: (total + row, None), start, x @ w)
        return total + lax.axis_index("x"), lax.psum(start + 1, "x")

    graph = agrees(fn, normal(4, 3).round(), normal(3, 4).round(), wrap_body=through_graph)
    assert calls(graph, "library") == ["shard_map", "scan", "axis_index", "psum_invariant"]
    assert not any(call.effectful for call in nodes(import_jaxpr(nodes(graph, Call)[0].bind.bodies[0]), Call))


@needs_two_devices
def test_calls_get_their_explicit_shardings_back():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))
    x = normal(4, 3).round()
    with jax.set_mesh(mesh):
        sharded, whole = (jax.device_put(x, NamedSharding(mesh, spec)) for spec in (P("x"), P()))
        graph = graph_of(lambda x: lax.fori_loop(0, 2, lambda _, c: c + c, x), sharded)
        (result,) = jax.jit(lambda x: interpret(graph, [x]))(whole)
    np.testing.assert_array_equal(result, 4 * x)


def test_calls_get_their_weak_types_back():
    primitive = Primitive("promote")
    primitive.def_impl(lambda x: x * jnp.ones((), jnp.float16))
    primitive.def_abstract_eval(lambda x: jax.core.ShapedArray((), jnp.float16 if x.weak_type else x.dtype))
    graph = graph_of(primitive.bind, 2.0)
    assert interpret(graph, [jnp.float32(2)])[0].dtype == jnp.float16


def many_calls(x, key):
    y = jax.pure_callback(lambda v: v, x, x @ x)
    return control_flow(jnp.sort(y), key), lax.scan(lambda c, row: (c + jax.nn.relu(row), None), x[0], x)


def many_calls_graph():
    return graph_of(many_calls, normal(4, 4), jax.random.key(0))


def test_graphs_are_equal_values_in_every_process():
    graph = many_calls_graph()
    script = f"import pickle, sys, {__name__} as tests; pickle.dump(tests.many_calls_graph(), sys.stdout.buffer)"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    other = pickle.loads(
        subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True).stdout
    )
    assert graph == other == many_calls_graph()
    assert hash(graph) == hash(other)
    assert str(graph) == str(other)


def test_graphs_differ_when_only_a_body_does():
    first, second = (graph_of(lambda x, k=k: lax.map(lambda v: v * k, x), normal(3)) for k in (2.0, 3.0))
    assert first != second


def test_a_matmul_and_a_loop_survive_pickling_and_a_callback_says_that_it_does_not():
    x = jnp.asarray(normal(3, 3).round())
    functions = (lambda x: x @ x, lambda x: lax.map(abs, x), lambda x: jax.pure_callback(lambda y: y, x, x))
    matmul, loop, callback = (pickle.loads(pickle.dumps(graph_of(fn, x))) for fn in functions)
    np.testing.assert_array_equal(interpret(matmul, [x])[0], x @ x)
    np.testing.assert_array_equal(interpret(loop, [x])[0], abs(x))
    with pytest.raises(FusetraceError, match=r"unpickled.*pure_callback"):
        interpret(callback, [x])


def test_a_long_chain_takes_linear_time():
    def seconds(length):
        step = jax.make_jaxpr(lambda x: jnp.sin(x) * x)(normal(4))
        jaxpr = jax.make_jaxpr(lambda x: [x := jax.core.eval_jaxpr(step.jaxpr, (), x)[0] for _ in range(length)][-1])
        jaxpr = jaxpr(normal(4)).jaxpr
        start = time.process_time()
        graph = import_jaxpr(jaxpr)
        elapsed = time.process_time() - start
        assert len(nodes(graph, Map)) == 2 * length
        return elapsed

    assert seconds(10_000) < 30 * seconds(1_000)


@pytest.mark.slow
def test_a_flax_training_step():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(11, 8)(tokens)
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(tokens)))
            x = nn.max_pool(nn.gelu(nn.Conv(4, (3,))(x)), (3,), (2,), "SAME")
            return nn.Dropout(0.25, deterministic=False)(x)

    def loss(params, tokens, key):
        return -jax.nn.log_softmax(Model().apply(params, tokens, rngs={"dropout": key}))[..., 0].mean()

    tokens, key = np.arange(12).reshape(2, 6) % 11, jax.random.key(0)
    shapes = jax.eval_shape(Model().init, key, tokens)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 8, shapes)
    with jax.default_matmul_precision("highest"):
        graph = agrees(jax.value_and_grad(loss), params, tokens, key, exact=False)
    assert set(calls(graph, "library")) == {"conv_general_dilated"} and nodes(graph, Contract)


def test_the_coverage_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "coverage.md"
    assert page.read_text() == coverage_page(), "run: python -m fusetrace.tracer.coverage > docs/coverage.md"
