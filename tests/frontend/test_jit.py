"""`fusetrace.jit` behaves as `jax.jit` does, and `lower` tells the truth about it."""

import copy
import dataclasses
import functools
import gc
import inspect
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.frontend.compilation import compiler
from fusetrace.passes.manager import Pass
from fusetrace.runtime import bridge

jit = functools.partial(ft.jit, fallback="error")
X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)


def assert_like_jax(fn, *args, options=None, **kwargs):
    ours, theirs = (wrap(fn, **(options or {}))(*args, **kwargs) for wrap in (jit, jax.jit))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), ours, theirs)


def double(x):
    """Twice x."""
    return x * 2


def falls_back(x):
    return x + lax.rng_bit_generator(jnp.ones(4, jnp.uint32), x.shape)[1] % 2


def test_pytrees_and_keywords():
    def fn(tree, *, shift, nothing=None):
        return {"sum": tree["a"] + tree["b"][0] + shift, "rest": (nothing, [tree["a"]])}

    assert_like_jax(fn, {"a": X, "b": (X[0],)}, shift=jnp.float32(3))


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "how"}])
def test_static_arguments_by_position_and_by_name(options):
    traces = []

    def fn(x, how):
        traces.append(how)
        return x * 2 if how == "double" else x

    f = jit(fn, **options)
    for _ in range(2):
        np.testing.assert_array_equal(f(X, "double"), X * 2)
        np.testing.assert_array_equal(f(X, how="keep"), X)
    assert traces == ["double", "keep"]
    assert f.lower(X, "double").kernels


def test_decorator_forms_and_methods():
    class Model:
        @ft.jit(static_argnums=0, fallback="error")
        def apply(self, x):
            return x * 2

        @staticmethod
        @functools.partial(ft.jit, fallback="error")
        def plain(x):
            return x * 2

    for f in (Model().apply, functools.partial(Model.apply, Model()), Model.plain, copy.deepcopy(jit(double))):
        np.testing.assert_array_equal(f(X), X * 2)


def test_it_looks_like_the_function():
    f = jit(double)
    assert (f.__name__, f.__doc__, f.__wrapped__) == ("double", "Twice x.", double)
    assert inspect.signature(f) == inspect.signature(double)
    assert f.eval_shape(X).shape == X.shape
    assert "fusetrace_call" in str(f.trace(X).jaxpr)


def test_clear_cache_traces_again():
    traces = []
    f = jit(lambda x: traces.append(x) or x * 2)
    f(X), f(X)
    f.clear_cache()
    f(X)
    assert len(traces) == 2


def test_wrapping_a_function_again_reuses_its_trace_and_does_not_keep_it_alive():
    traces = []

    def fn(x):
        traces.append(None)
        return x * 2

    jit(fn)(X), jit(fn)(X)
    assert len(traces) == 1
    alive = weakref.ref(fn)
    del fn
    gc.collect()
    assert alive() is None


def test_callables_that_are_not_functions():
    class Doubler:
        __hash__ = None

        def __call__(self, x):
            return x * 2

    for fn in (Doubler(), Doubler().__call__, functools.partial(jnp.multiply, 2), jax.jit(double)):
        np.testing.assert_array_equal(jit(fn)(X), X * 2)


def test_donation():
    x = jnp.array(X) + 0
    np.testing.assert_array_equal(jit(double, donate_argnums=0)(x), X * 2)
    assert x.is_deleted()


def test_python_scalars_stay_weak():
    assert_like_jax(lambda x, s, n, flag: (x * s, s * 2, n + 1, ~flag), X.astype(jnp.bfloat16), 0.5, 3, True)


def test_results_that_need_no_work():
    assert_like_jax(lambda x, unused: (x, x, 1.5, np.arange(3), jnp.zeros((0, 2)), None), X, X)
    assert jit(lambda: None)() is None
    assert jit(lambda x: None).lower(X).kernels == []


def test_closed_over_arrays_and_tracers():
    on_device = jnp.asarray(X)
    assert_like_jax(lambda x: x * on_device + X[0], X)
    np.testing.assert_array_equal(jax.jit(lambda y: jit(lambda x: x * y[0])(X))(X), X * X[0])


def test_typed_keys_in_and_out():
    def fn(key):
        first, second = jax.random.split(key)
        return first, jax.random.bits(second, (5,))

    (key, bits), (jax_key, jax_bits) = (wrap(fn)(jax.random.key(1)) for wrap in (jit, jax.jit))
    assert key.dtype == jax_key.dtype
    assert key == jax_key
    np.testing.assert_array_equal(bits, jax_bits)


def test_x64(x64):
    x = 1 + np.arange(4) * 2.0**-40
    result = jit(double)(x)
    assert result.dtype == np.float64
    np.testing.assert_array_equal(result, x * 2)


def test_disable_jit_runs_python():
    with jax.disable_jit():
        np.testing.assert_array_equal(jit(lambda x: x if x[0, 0] < 0 else -x)(X.T), X.T)


def test_ordered_effects_run_once_and_in_order(capsys):
    def fn(x):
        jax.debug.print("first {}", x[0, 0] * 2, ordered=True)
        lax.fori_loop(0, 2, lambda i, _: jax.debug.print("step {}", i, ordered=True), None)
        jax.debug.print("last", ordered=True)

    jit(fn)(X)
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["first -4.0", "step 0", "step 1", "last"]


def test_refs_as_arguments_captured_and_inside():
    captured, argument = jax.new_ref(jnp.zeros(6)), jax.new_ref(jnp.asarray(X))

    @jit
    def fn(ref):
        scratch = jax.new_ref(ref[0])
        lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(scratch, ..., ref[i]), None)
        captured[...] += scratch[...]
        ref[1] = jnp.ones(6)

    low = fn.lower(argument)
    assert low.kernels
    fn(argument)
    np.testing.assert_allclose(captured[...], X[0] + X[:3].sum(0), rtol=1e-6)
    np.testing.assert_array_equal(argument[...], [X[0], np.ones(6), X[2], X[3]])


def test_a_ref_that_lives_only_inside():
    def fn(x):
        ref = jax.new_ref(x)
        ref[0] *= 2
        return ref[...]

    assert_like_jax(fn, X)
    assert jit(fn).lower(X).kernels


def test_tracing_errors_name_the_users_function_and_argument():
    def branchy(flag):
        return 1 if flag + 1 else 0

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)branchy.*argument flag"):
        jit(branchy)(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "cdua"}, ValueError, "backend must be one of 'auto', 'cuda', 'emulator', not 'cdua'"),
        ({"fallback": True}, ValueError, "fallback must be one of"),
        ({"target": "sm_13"}, ValueError, "unknown target 'sm_13'"),
        ({"target": 90}, TypeError, "target must be"),
        ({"no_such_option": 1}, TypeError, "no_such_option"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        ft.jit(double, **options)


def test_the_emulator_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cpu = jax.devices("cpu")[0]
    results = [
        jit(double, backend="emulator")(jnp.asarray(X)),
        jit(double, backend="emulator")(X),
        jit(double)(jax.device_put(X, cpu)),
    ]
    for result in results:
        assert {device.platform for device in result.devices()} == {"cpu"}
        np.testing.assert_array_equal(result, X * 2)
    # A gradient goes back to where its argument came from.
    argument = jnp.asarray(X)
    (gradient,) = jax.vjp(jit(lambda x: x * 2, backend="emulator"), argument)[1](argument)
    assert gradient.devices() == argument.devices()
    np.testing.assert_array_equal(gradient, X * 2)


def test_cuda_refuses_arrays_on_the_cpu_but_still_lowers():
    f = jit(double, backend="cuda")
    assert len(f.lower(X).kernels) == 1
    with pytest.raises(ft.SetupError, match='backend="cuda"'):
        f(jax.device_put(X, jax.devices("cpu")[0]))


def test_fallbacks_are_listed_and_run():
    f = ft.jit(falls_back)
    assert f.lower(X).fallbacks == ["rng_bit_generator"]
    np.testing.assert_allclose(f(X), falls_back(X), rtol=1e-6)


@pytest.mark.parametrize("fn", [falls_back, lambda x: lax.map(falls_back, x)], ids=["plain", "in a loop"])
def test_fallback_error_says_what_where_why_and_what_to_do(fn):
    message = r'`rng_bit_generator` at .*test_jit.py:\d+ \(`return x \+ lax.rng_.*: .+ Pass fallback="allow"'
    for attempt in (jit(fn), jit(fn).lower, jax.jit(jit(fn))):
        with pytest.raises(ft.UnsupportedError, match=message):
            attempt(X)


@pytest.fixture(params=["pass", "compiler"])
def broken(request, monkeypatch):
    def fail(*_):
        raise AssertionError("planted")

    if request.param == "pass":
        monkeypatch.setattr("fusetrace.pipeline.PIPELINE", (Pass("broken", fail, fail),))
    else:
        monkeypatch.setattr(bridge, "prepare", fail)


def test_our_own_failure_warns_and_lets_xla_answer(broken):
    with pytest.warns(RuntimeWarning, match=r"(?s)test_jit.py.*planted.*XLA runs this code instead"):
        np.testing.assert_array_equal(ft.jit(lambda x: x * 3)(X.T), X.T * 3)
    with pytest.raises(ft.CompileError, match="planted"):
        jit(lambda x: x * 3)(X)


def test_lower_takes_shapes_and_compiles_nothing(monkeypatch):
    monkeypatch.delattr(bridge, "_load")
    low = jit(lambda x, w: jnp.tanh(x.T @ w)).lower(*[jax.ShapeDtypeStruct((64, 32), np.float32)] * 2, target="sm_80")
    assert low.target.arch == "sm_80"
    assert {"trace", "segment", "domain", "broadcast", "contiguity", "index"} <= set(low.stages)
    assert (low.library_calls, low.delegated, low.fallbacks) == (["dot_general"], [], [])
    (kernel,) = low.kernels
    assert isinstance(kernel, ft.Kernel)
    assert kernel.bytes_read == kernel.bytes_written == 32 * 32 * 4
    assert kernel.name in low.explain()


def test_lower_counts_each_body_once():
    def fn(x):
        def step(carry, row):
            return lax.cond(row[0] > 0, jnp.sin, lambda c: jnp.fft.fft(jnp.cos(c)).real, carry), None

        return lax.scan(step, x[0], x)[0]

    low = jit(fn).lower(X)
    assert low.library_calls == ["scan", "cond", "fft"]
    assert len(low.kernels) == low.as_text().count("custom_call @fusetrace")
    assert all(kernel.name in low.explain() for kernel in low.kernels)


def test_a_call_runs_the_very_plan_that_lower_showed(monkeypatch):
    f = jit(lambda x, unused: x * 2, target=dataclasses.replace(ft.Target(), sm_count=3))
    low = f.lower(X, X)
    assert low.target.sm_count == 3
    monkeypatch.delattr(compiler, "run_passes")
    np.testing.assert_array_equal(f(X, X), X * 2)
    np.testing.assert_array_equal(low.compile()(X, X), X * 2)


def test_lower_passes_on_an_argument_named_target():
    assert len(jit(lambda x, target: x - target).lower(X, target=X).kernels) == 1


def test_a_warm_call_runs_one_python_frame():
    f, x = jit(double), jnp.asarray(X)
    f(x)
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_filename))
    try:
        f(x)
    finally:
        sys.setprofile(None)
    assert sum("frontend" in file for file in frames) == 1


def test_the_ir_loads_without_jax():
    code = "import sys, fusetrace.ir.nodes; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ft.__path__[0] + "/..", check=False).returncode == 0


def test_a_target_that_no_gpu_could_be_is_refused():
    assert ft.Target.named("sm_80").cluster_size == 1
    for fields, words in [
        ({"arch": "sm_80"}, "no clusters"),
        ({"sm_count": 0}, "positive"),
        ({"l2_bytes": 1.5}, "integer"),
    ]:
        with pytest.raises(ValueError, match=words):
            ft.Target(**fields)
