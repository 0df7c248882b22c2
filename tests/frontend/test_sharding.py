"""Several devices: CPU devices with the emulator, whatever else the machine has."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import fusetrace as ft

jit = functools.partial(ft.jit, fallback="error")
X = np.sin(np.arange(8 * 12, dtype=np.float32)).reshape(8, 12)
W = np.cos(np.arange(12 * 12, dtype=np.float32)).reshape(12, 12) / 4
LABELS = np.array([3, 0, 11, 5, 5, 7, 1, 3], np.int32)
ROWS, COLUMNS, TILES, ALL_ROWS = P("a"), P(None, "b"), P("a", "b"), P(("a", "b"))


def make_mesh(axis_type=AxisType.Auto):
    first, second, third, fourth = jax.devices("cpu")[:4]
    # Out of order, since a device's place in the mesh need not be its number.
    return jax.sharding.Mesh([[second, first], [third, fourth]], ("a", "b"), (axis_type,) * 2)


def put(array, spec, mesh=None):
    return jax.device_put(array, NamedSharding(mesh or make_mesh(), spec))


def count(op, text):
    return len(re.findall(rf" {op}(?:-start)?\(", text))


def assert_sharded_like_jax(fn, *args, wrap=jit, outer=lambda f: f):
    """Same values and shardings as `jax.jit`, no more all-gathers, and no tanh left to XLA. Returns the HLO."""
    ours, theirs = (jax.jit(outer(f)).lower(*args).compile() for f in (wrap(fn), fn))
    for got, expected in zip(jax.tree.leaves(ours(*args)), jax.tree.leaves(theirs(*args)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
        assert got.sharding.is_equivalent_to(expected.sharding, got.ndim)
    text = ours.as_text()
    assert count("all-gather", text) <= count("all-gather", theirs.as_text())
    if wrap is jit:
        assert count("tanh", text) == 0
        assert 'custom_call_target="fusetrace' in text
    return text


def normalise(x, scale):
    centred = jnp.tanh(x) - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True)) * scale


def loss(params, labels):
    hidden = normalise(params["table"][labels] @ params["w"] + params["bias"], 2.0)
    return -jnp.take_along_axis(jax.nn.log_softmax(hidden), labels[:, None], 1).mean()


@pytest.mark.parametrize(("spec", "shard"), [(ALL_ROWS, "2,12"), (COLUMNS, "8,6"), (TILES, "4,6"), (P(), "8,12")])
def test_kernels_run_on_shards(spec, shard):
    text = assert_sharded_like_jax(normalise, put(X, spec), put(W[0], P()))
    assert re.search(rf"f32\[{shard}\].* custom-call\(", text)
    assert count("all-gather", text) == 0


CASES = {
    "views": (lambda x: jnp.tanh(x).reshape(4, 2, 3, 4).transpose(2, 0, 1, 3).reshape(3, 32), ALL_ROWS),
    "slices along a whole axis": (
        lambda x: jnp.pad(jnp.concatenate([-x[:, 6:], jnp.tanh(x[:, :6])], 1), ((0, 0), (1, 0))).cumsum(1),
        ROWS,
    ),
    "a halo": (lambda x: jnp.tanh(x[1:] - x[:-1]), ALL_ROWS),
    "its own transpose": (lambda x: jnp.tanh(x[:, :8] + x[:, :8].T), ROWS),
    "iota": (lambda x: jnp.tril(jnp.tanh(x)), TILES),
    "random bits": (lambda x: jnp.tanh(x) * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), TILES),
    "reductions": (lambda x: (jnp.tanh(x).sum(), x.max(0), (x > 0.99).any(0), x.argmax(1)), ROWS),
    "a loop": (lambda x: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x) + i, x), TILES),
    "an update in place": (lambda x: lax.dynamic_update_slice_in_dim(x, jnp.tanh(x[:, :2]), 5, 1), ROWS),
    "a constraint": (
        lambda x: jnp.tanh(lax.with_sharding_constraint(jnp.tanh(x), NamedSharding(make_mesh(), COLUMNS))),
        ROWS,
    ),
}


@pytest.mark.parametrize(("fn", "spec"), CASES.values(), ids=CASES)
def test_each_kind_of_node(fn, spec):
    assert_sharded_like_jax(fn, put(X, spec))


def test_a_data_parallel_training_step():
    params = put({"table": W, "w": W.T.copy(), "bias": W[0]}, P())
    text = assert_sharded_like_jax(jax.value_and_grad(loss), params, put(LABELS, ALL_ROWS))
    assert count("all-gather", text) == 0


def test_grad_outside_with_sharded_weights():
    def fn(w, bias, x):
        return normalise(x @ w, bias * 2).sum(1).var()

    args = put(W, COLUMNS), put(W[0], ROWS), put(X, ROWS)
    assert_sharded_like_jax(fn, *args, outer=lambda f: jax.grad(f, (0, 1)))


def test_a_view_that_two_library_calls_read_is_gathered_once():
    def fn(x, w):
        view = x.reshape(2, 4, 12)
        return view @ w, view @ jnp.tanh(w)

    assert_sharded_like_jax(fn, put(X, COLUMNS), put(np.tile(W, (1, 8)), COLUMNS))


def test_in_and_out_shardings():
    rows, columns = (NamedSharding(make_mesh(), spec) for spec in (ROWS, COLUMNS))
    result = jit(jnp.tanh, in_shardings=rows, out_shardings=columns)(X[::-1])
    assert result.sharding == columns
    np.testing.assert_allclose(result, np.tanh(X[::-1]), rtol=1e-5)


@pytest.mark.parametrize("spec", [ALL_ROWS, TILES])
def test_explicit_mode(spec):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = put(X, spec, mesh), put(W[0], P(), mesh)
        assert_sharded_like_jax(normalise, *args)
        assert jax.typeof(jit(normalise)(*args)) == jax.typeof(normalise(*args))
        assert_sharded_like_jax(lambda x, s: normalise(x, s).var(), *args, outer=lambda f: jax.grad(f, (0, 1)))


def test_work_across_shards_is_left_to_xla_and_reported():
    def fn(x):
        return jnp.tanh(x.cumsum(0))

    message = r"`cumsum` at .*test_sharding.py.*reads across the shards"
    with pytest.warns(RuntimeWarning, match=message):
        assert count("tanh", assert_sharded_like_jax(fn, put(X, ROWS), wrap=ft.jit)) == 0
    with pytest.raises(ft.UnsupportedError, match=message):
        jit(fn)(put(X, ROWS))


def per_shard(x, w):
    """Mixes values that vary over one mesh axis, both and neither, and hands each to a call that JAX checks."""
    hidden = jnp.tanh(x) @ jnp.tanh(w)
    total = lax.psum(hidden * lax.axis_index("b"), "b")
    return lax.scan(lambda carry, row: (jnp.tanh(carry + row), carry), total[0], total)[1] + jnp.sort(jnp.tanh(w))[0]


def mapped(f, **options):
    return jax.shard_map(f, mesh=make_mesh(), in_specs=(ROWS, P()), out_specs=ROWS, **options)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_outside_and_inside(check_vma):
    args, over_mesh = (put(X, ROWS), put(W, P())), functools.partial(mapped, check_vma=check_vma)
    assert_sharded_like_jax(per_shard, *args, outer=over_mesh)
    assert_sharded_like_jax(over_mesh(per_shard), *args)
    assert jit(over_mesh(per_shard)).lower(*args).library_calls[0] == "shard_map"


def test_grad_and_shard_map():
    def gradient(f):
        return jax.grad(lambda x, w: f(x, w).sum(), (0, 1))

    args = put(X, ROWS), put(W, P())
    assert_sharded_like_jax(per_shard, *args, outer=lambda f: gradient(mapped(f)))
    assert_sharded_like_jax(mapped(per_shard), *args, outer=gradient)


def test_shard_map_over_some_axes_is_left_to_xla_and_reported():
    def over_rows(f):
        return jax.shard_map(f, mesh=make_mesh(), in_specs=ROWS, out_specs=ROWS, axis_names={"a"})

    with pytest.warns(RuntimeWarning, match="leaves some mesh axes to XLA"):
        assert_sharded_like_jax(jnp.tanh, put(X, TILES), wrap=ft.jit, outer=over_rows)
    with pytest.raises(ft.UnsupportedError, match="leaves some mesh axes to XLA"):
        jax.jit(over_rows(jit(jnp.tanh)))(put(X, TILES))


def test_a_sharded_call_runs_where_jaxs_persistent_cache_could_answer(tmp_path):
    script = """
import jax, numpy as np, fusetrace as ft
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("x",)), jax.P("x"))
ft.jit(lambda x: x + 1)(1.0)  # Until some launch has registered our handler, JAX cannot read its entry at all.
print(ft.jit(lambda x: (x * 2).sum(), fallback="error")(jax.device_put(np.ones((8, 4)), rows)))
"""
    flags = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | flags, text=True) == "64.0\n"
        assert any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "specs", [(ROWS, COLUMNS, P("b")), (TILES, P("b"), P()), (ALL_ROWS, ROWS, P())], ids=["tiles", "summed", "weights"]
)
def test_automatically_sharded_products_keep_the_collectives_and_add_none(specs, rng):
    def layer(x, w, b):
        return jnp.tanh((x @ w + b) / 64)

    shapes = (128, 96), (96, 160), (160,)
    args = [put(rng.integers(-2, 3, shape).astype(np.float32), spec) for shape, spec in zip(shapes, specs, strict=True)]
    text = assert_sharded_like_jax(layer, *args, wrap=functools.partial(jit, matmul="fusetrace"))
    theirs = jax.jit(layer).lower(*args).compile().as_text()
    for collective in ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"):
        assert count(collective, text) == count(collective, theirs)


def test_products_in_a_shard_map_are_ours_and_keep_its_sum(rng):
    @functools.partial(jax.shard_map, mesh=make_mesh(), in_specs=(TILES, P("b")), out_specs=ROWS)
    def layer(x, w):
        return jnp.tanh(lax.psum(jnp.abs(x) @ w, "b") / 64)

    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((128, 96), (96, 160)))
    text = assert_sharded_like_jax(
        layer, put(x, TILES), put(w, P("b")), wrap=functools.partial(jit, matmul="fusetrace")
    )
    assert (count("dot", text), count("all-reduce", text)) == (0, 1) and "fusetrace_matmul" in text
