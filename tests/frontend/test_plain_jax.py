"""Where our kernels cannot take part, a function is plain JAX, and nothing warns of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import export
from jax.experimental import jet
from jax.extend import core

import fusetrace as ft

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
WRAPPERS = {
    "alone": ft.jit,
    "strict": functools.partial(ft.jit, fallback="error"),
    "inside jax.jit": lambda fn: jax.jit(ft.jit(fn)),
    "twice": lambda fn: ft.jit(ft.jit(fn)),
}
each_wrapper = pytest.mark.parametrize("jit", WRAPPERS.values(), ids=WRAPPERS)


def assert_close(got, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, wanted)


def looping(x):
    return jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x) / x.shape[0], x).sum()


@each_wrapper
@pytest.mark.parametrize("shape", ["3, 4", "batch, 4"])
def test_export(jit, shape):
    exported = export.export(jit(looping))(Spec(export.symbolic_shape(shape), np.float32))
    assert "custom_call @fusetrace" not in exported.mlir_module()
    assert_close(jax.value_and_grad(exported.call)(X), jax.value_and_grad(looping)(X))


def test_export_leaves_the_function_its_kernels():
    f = ft.jit(looping)
    exported = export.export(f, platforms=("cpu", "cuda", "tpu"))(X)
    assert_close(exported.call(X), looping(X))
    assert "custom_call @fusetrace" in f.lower(X).as_text()


def test_export_for_an_abstract_mesh():
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((4,), ("x",)), jax.P(None, "x"))
    assert export.export(ft.jit(ft.jit(looping)))(Spec(X.shape, X.dtype, sharding=rows)).nr_devices == 4


def test_symbolic_shapes_are_traced_and_lowered():
    spec = Spec(export.symbolic_shape("batch, 4"), np.float32)
    f = ft.jit(lambda x: jnp.concatenate([x, x * 2]))
    assert str(f.eval_shape(spec).shape) == "(2*batch, 4)"
    low = f.lower(spec)
    assert not low.kernels and low.fallbacks == ["mul", "concatenate"] and "stablehlo.multiply" in low.as_text()


@each_wrapper
@pytest.mark.parametrize("platforms", [("tpu",), ("rocm",), ("cpu", "cuda"), ("cuda",), ("cpu",)], ids="+".join)
def test_lowering_for_another_platform(jit, platforms):
    text = jit(looping).trace(X).lower(lowering_platforms=platforms).as_text()
    is_this_one = platforms == ({"gpu": "cuda"}.get(jax.default_backend(), "cpu"),)
    assert ("custom_call @fusetrace" in text, "stablehlo.tanh" in text) == (is_this_one, not is_this_one)


@each_wrapper
def test_taylor_mode(jit):
    fn, series = lambda x: jnp.exp(x) * jnp.sin(x), ((X, X * 0, X + 1),)
    assert_close(jet.jet(jit(fn), (X,), series), jet.jet(fn, (X,), series))


@each_wrapper
@pytest.mark.parametrize("use_tracer", [False, True])
def test_sparsify(jit, use_tracer):
    pytest.importorskip("scipy")
    from jax.experimental import sparse

    def fn(matrix, vector):
        return (matrix * 2) @ vector

    matrix = sparse.BCOO.fromdense(X * (X > 0))
    assert_close(sparse.sparsify(jit(fn), use_tracer=use_tracer)(matrix, X[0]), fn(matrix.todense(), X[0]))
    assert_close(ft.jit(sparse.sparsify(fn))(matrix, X[0]), fn(matrix.todense(), X[0]))


def test_a_librarys_own_interpreter_sees_jaxs_primitives():
    seen = []

    class Recorder(jax.core.Trace):
        def process_primitive(self, primitive, args, params):
            seen.append(primitive.name)
            if primitive is core.primitives.jit_p:
                with core.set_current_trace(self):
                    return core.jaxpr_as_fun(params["jaxpr"])(*args)
            with jax.core.eval_context():
                return primitive.bind(*args, **params)

    f = ft.jit(lambda x: jax.lax.sin(jax.lax.exp(x)))
    with core.set_current_trace(Recorder()):
        result = f(X)
    assert [name for name in seen if name != "jit"] == ["exp", "sin"]
    assert_close(result, np.sin(np.exp(X)))


def test_inside_a_pallas_kernel():
    pallas = pytest.importorskip("jax.experimental.pallas")
    f = ft.jit(lambda x: jnp.tanh(x) * 2)

    def kernel(source, result):
        result[...] = f(source[...])

    call = pallas.pallas_call(kernel, Spec(X.shape, X.dtype), interpret=True)
    assert "fusetrace_call" not in str(jax.make_jaxpr(call)(X))
    assert_close(call(X), f(X))
    assert "fusetrace_call" in str(jax.make_jaxpr(f)(X))


def test_pallas_estimates_the_cost_of_what_is_inside():
    pallas = pytest.importorskip("jax.experimental.pallas")
    ours, theirs = (pallas.estimate_cost(jit(lambda x: x @ x.T), X) for jit in (ft.jit, jax.jit))
    assert ours == theirs and ours.flops


def test_reused_keys_are_found():
    draw = ft.jit(lambda key: jax.random.bits(key, (2,)))
    with jax.debug_key_reuse(True):
        key = jax.random.key(0)
        draw(key)
        with pytest.raises(jax.errors.KeyReuseError):
            draw(key)
        with pytest.raises(jax.errors.KeyReuseError):
            ft.jit(lambda key: draw(key) + draw(key))(jax.random.key(1))
