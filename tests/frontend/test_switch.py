"""`ft.enable` sends every `jax.jit` through fusetrace, and libraries' scripts give the same results under it."""

import gc
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import fusetrace as ft
from fusetrace.frontend import switch
from fusetrace.frontend.compilation.account import keeping_account

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(4, 16)


@pytest.fixture(autouse=True)
def account():
    with keeping_account() as entries:
        yield entries
    ft.disable()


def launches(fn, *args):
    """Whether the executable that a call would use has a kernel of ours."""
    return "fusetrace" in fn.lower(*args).compile().as_text().replace(ft.__path__[0], "")


def test_a_function_that_was_made_and_run_earlier_follows_the_switch(account):
    f = jax.jit(lambda x: jnp.tanh(x).sum(1))
    wanted = f(X)
    with ft.enable():
        np.testing.assert_allclose(f(X), wanted, rtol=1e-5, atol=1e-6)
        assert [entry.kernels for entry in account] == [1]
        assert launches(f, X)
    assert not launches(f, X)
    ft.enable()
    assert launches(f, X)
    ft.disable()
    assert not launches(f, X)


def test_a_warm_call_never_runs_the_other_settings_executable():
    """Only a kernel that is wrong on purpose can show which one ran."""
    from fusetrace.passes.simplify import rewrite

    def rule(builder, _, node):
        return builder.map("cos", *node.operands) if getattr(node, "op", "") == "sin" else builder.add(node)

    cosines = ft.Pipeline.default().insert(ft.Pass("cosines", lambda graph, _: rewrite(graph, rule)), after="simplify")
    f, zero = jax.jit(lambda x: 2 * jnp.sin(x) / 2), jnp.zeros(())
    for _ in range(2):
        assert [f(zero), f(zero)] == [0, 0]
        with ft.enable(pipeline=cosines):
            assert [f(zero), f(zero), jnp.sin(zero), ft.jit(jnp.sin)(zero)] == [1, 1, 0, 0]
            with ft.enable():
                assert f(zero) == 0
            assert f(zero) == 1


def test_other_threads_follow_it(account):
    ft.enable()
    thread = threading.Thread(target=lambda: jax.jit(lambda x: x * 3)(X))
    thread.start()
    thread.join()
    assert len(account) == 1


def test_op_by_op_calls_stay_xlas(account):
    ft.enable()
    x = jnp.asarray(X)
    jax.grad(lambda x: jax.nn.softmax(x @ x.T)[1, ::2].std() + jnp.where(x > 0, x, 0).at[0].add(1).sum())(x)
    jax.random.normal(jax.random.key(0), (3,)).sort()
    jnp.searchsorted(x[0], x[1])
    assert not account


def test_none_of_jaxs_own_jitted_functions_is_taken_for_a_users():
    ours = []
    for fn in (each for each in gc.get_objects() if type(each) is type(jnp.sin) and hasattr(each, "_jit_info")):
        name, _, place = fn._jit_info.fun_sourceinfo.partition(" at ")
        file = place.rpartition(":")[0]
        if file.startswith(switch._JAX) and any(fn is each for each in vars(sys.modules[fn.__module__]).values()):
            ours.append((name, switch._is_exported_plain(name, file)))
    assert len(ours) > 100
    assert [name for name, is_users in ours if is_users] == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(jax.nn.softmax)(X),
        lambda: jax.grad(jax.jit(lambda x: jnp.sin(x).sum()))(X),
        lambda: jax.vmap(jax.jit(lambda x, n: x**n, static_argnums=1), (0, None))(X, 2),
        lambda: jax.jit(lambda x: x + X, donate_argnums=0)(jnp.ones((4, 16))),
        lambda: jax.lax.scan(lambda c, x: (c / 2 + x, c), X[0], X)[1],
        lambda: jax.pmap(lambda x: x * 2)(X[:1]),
        lambda: jax.jit(checkify.checkify(lambda x: x * 2))(X)[1],
        lambda: jax.jit(lambda x: (x, 1.0, x * 2)[::2])(X),
        lambda: jax.random.key_data(jax.jit(lambda key: jax.random.split(key, 3))(jax.random.key(1))),
    ],
    ids=["jax's function", "grad", "vmap", "donation", "bare scan", "pmap", "checkify", "forwarded", "keys"],
)
def test_any_use_of_jit_gives_the_same_values(call, account):
    wanted = call()
    with ft.enable(fallback="error"):
        np.testing.assert_allclose(call(), wanted, rtol=1e-5, atol=1e-6)
    assert any(entry.kernels for entry in account)


def test_a_ref_is_updated(account):
    total = jax.new_ref(jnp.zeros(16))

    @jax.jit
    def add(x):
        total[...] += x.sum(0)

    with ft.enable():
        add(X)
    np.testing.assert_allclose(total[...], X.sum(0), atol=1e-5)
    assert account[0].kernels


def test_an_export_is_plain_jax():
    with ft.enable():
        assert "fusetrace_" not in jax.export.export(jax.jit(lambda x: x * 2))(X).mlir_module()


def test_a_bad_option_changes_nothing():
    with pytest.raises(ValueError, match="matmul must be one of"):
        ft.enable(matmul="fast")
    assert not launches(jax.jit(lambda x: x + 1), X)


def test_ft_jit_can_be_put_in_the_place_of_jax_jit(monkeypatch):
    monkeypatch.setattr(jax, "jit", ft.jit)
    np.testing.assert_array_equal(jax.jit(lambda x: x * 2)(X), X * 2)


def nnx_parts():
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    def step(model, optimiser, x):
        loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x[:, :8]) ** 2).mean())(model)
        optimiser.update(model, gradients)
        return loss

    return step, model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


def with_nnx():
    from flax import nnx

    step, model, optimiser = nnx_parts()
    step = nnx.jit(step)
    return [step(model, optimiser, X) for _ in range(3)]


def with_linen():
    from flax import linen

    model = linen.Sequential([linen.Dense(8), linen.LayerNorm(), linen.gelu])
    params = model.init(jax.random.key(0), X)
    return jax.tree.leaves(jax.jit(jax.grad(lambda params: model.apply(params, X).sum()))(params))[-1]


def with_diffrax():
    import diffrax
    import equinox

    @equinox.filter_jit
    def solve(start):
        term, control = diffrax.ODETerm(lambda t, y, _: -y * t), diffrax.PIDController(1e-4, 1e-6)
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 1, 0.1, start, stepsize_controller=control).ys

    return solve(jnp.asarray(X[0]))


def with_numpyro():
    import numpyro
    from numpyro import distributions, infer

    def model():
        numpyro.sample("x", distributions.Normal(numpyro.sample("mean", distributions.Normal()), 1), obs=X[3])

    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=3, num_samples=3, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc.get_samples()["mean"]


@pytest.mark.parametrize(
    ("library", "script"),
    [
        ("flax", with_nnx),
        ("flax", with_linen),
        ("diffrax", with_diffrax),
        pytest.param("numpyro", with_numpyro, marks=pytest.mark.slow),
    ],
)
def test_a_librarys_script_gives_the_same_results_from_our_kernels(library, script, account):
    pytest.importorskip(library)
    with jax.default_matmul_precision("highest"):
        wanted = script()
        with ft.enable(fallback="error"):
            np.testing.assert_allclose(script(), wanted, rtol=1e-4, atol=1e-5)
    assert any(entry.kernels for entry in account)


def test_ft_jit_says_when_it_would_lose_an_nnx_modules_update():
    pytest.importorskip("flax")
    step, model, optimiser = nnx_parts()
    with pytest.warns(
        RuntimeWarning, match=r"step writes to its NNX argument Sequential and Optimizer.*nnx\.jit.*enable"
    ):
        ft.jit(step).eval_shape(model, optimiser, X)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        ft.jit(lambda model, optimiser: (step(model, optimiser, X), model, optimiser)).eval_shape(model, optimiser)
        model.eval()
        ft.jit(lambda model: model(X)).eval_shape(model)


def test_so_it_does_for_a_bare_variable_and_for_a_plain_attribute():
    nnx = pytest.importorskip("flax.nnx")

    def count(module):
        module.in_features += 1

    with pytest.warns(RuntimeWarning, match="writes to its NNX argument Variable"):
        ft.jit(lambda variable: variable.set_value(variable[...] + 1)).eval_shape(nnx.Variable(jnp.zeros(4)))
    with pytest.warns(RuntimeWarning, match="writes to its NNX argument Linear"):
        ft.jit(count).eval_shape(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
