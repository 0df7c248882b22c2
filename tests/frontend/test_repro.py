"""`Lowered.repro()` gives a script with the same program, and with none of the user's data."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive

import fusetrace as ft
from fusetrace.ir.nodes import Call
from fusetrace.testing import random_program

X = np.random.default_rng(0).standard_normal((6, 8), dtype=np.float32)


def loaded(script):
    namespace = {"__name__": "repro"}
    exec(compile(script, "<repro>", "exec"), namespace)
    return namespace


def again(low):
    script = loaded(low.repro())
    return ft.jit(script["fn"]).lower(*script["args"], target=script["target"])


def outline(low):
    """All that was compiled, bodies included, but for the user's lines."""
    kernels = [[line for line in k.source.splitlines() if not line.lstrip().startswith("//")] for k in low.kernels]
    calls = sum(isinstance(node, Call) for node in low.stages["trace"].nodes)
    return kernels, [kernel.grid for kernel in low.kernels], calls, len(low.library_calls), low.fallbacks


def nested_loops(x):
    def row(carry, r):
        inner = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.tanh(c[1]) + r), (0, carry))[1]
        return lax.cond(inner.sum() > 0, jnp.sin, lambda y: y * x[0], inner), inner.max()

    return lax.scan(row, x[1], x, reverse=True, unroll=2)


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def legacy_bits(x):
    with jax.threefry_partitionable(False):
        return x + jax.random.uniform(jax.random.key(1), x.shape)


def on_two_devices(x):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("i",))

    def body(y):
        return lax.psum(lax.fori_loop(0, y[0, 0].astype(int), lambda _, c: c * 2, y), "i") + lax.axis_index("i")

    return jax.shard_map(body, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x)


def batched_while(x):
    return jax.vmap(lambda r: lax.while_loop(lambda c: c.sum() < 9, lambda c: jnp.abs(c) * 2 + 1, r))(x)


PROGRAMS = {
    "nested loops": nested_loops,
    "a batched while": batched_while,
    "a scan's gradient": jax.grad(lambda x: lax.scan(lambda c, r: (jnp.tanh(c * r), c), x[0], x)[1].sum()),
    "custom derivatives": jax.grad(lambda x: jax.nn.relu(halved_gradient(x)).var()),
    "a checkpoint": jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y @ y.T))(x).sum()),
    "linear algebra": lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(6), x) + jnp.fft.rfft(x).real.sum(),
    "scatters and windows": lambda x: lax.reduce_window(
        x.at[x.argmax(0) % 3].mul(2.0), 1.0, lambda a, b: a * b + 0.0, (2, 2), (1, 2), "SAME"
    ),
    "odd scalars": lambda x: (
        jnp.where(x > 0.1, -jnp.inf, jnp.nan),
        x.astype(jnp.bfloat16) * 0.3,
        x.astype(jnp.float8_e4m3fn) * -0.0,
        x.astype(jnp.int4) + 3,
    ),
    "keys": lambda x: x * jax.random.normal(jax.random.split(jax.random.key(3))[1], x.shape),
    "legacy random bits": legacy_bits,
    "callbacks": lambda x: io_callback(print, None, jax.pure_callback(np.sin, X, x * 2) + 1),
    "a foreign call": lambda x: jax.ffi.ffi_call("not_registered", X)(x * 2, table=X) + 1,
    "a sharding annotation": lambda x: jax.device_put(x * 2, jax.devices()[0]) + 1,
    "shard_map": on_two_devices,
}


@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_the_script_compiles_to_the_same_kernels(fn):
    low = ft.jit(fn).lower(X, target=ft.Target(sm_count=3))
    assert outline(again(low)) == outline(low)


@pytest.mark.parametrize("seed", range(6))
def test_so_does_that_of_a_random_program(seed, monkeypatch):
    program = random_program(Random(seed), most_operations=5)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    with jax.enable_x64(program.x64):
        low = ft.jit(program.fn).lower(*program.args)
        assert outline(again(low)) == outline(low)


def test_arguments_keep_their_types_and_strides():
    args = (X.T, X[::-1, ::2], np.broadcast_to(X[0], (3, 8)), X.astype(jnp.int4), X + 1j, X > 0, jax.random.key(0))
    low = ft.jit(lambda *xs: [jnp.stack([x, x]) for x in xs]).lower(*args)
    made = loaded(low.repro())["args"]
    assert list(map(jax.typeof, made)) == list(map(jax.typeof, args))
    assert [x.strides for x in made[:-1]] == [x.strides for x in args[:-1]]
    assert outline(again(low)) == outline(low)


def test_huge_arguments_are_not_made():
    low = ft.jit(lambda x: x.T + 1).lower(jax.ShapeDtypeStruct((1 << 17, 1 << 16), jnp.int8))
    assert outline(again(low)) == outline(low)


def test_an_unknown_primitive_has_a_stand_in():
    mine = Primitive("mine")
    mine.def_abstract_eval(lambda x, **_: x)
    script = ft.jit(lambda x: mine.bind(x * 2, size=3) + 1).lower(X).repro()
    assert "In place of mine" in script
    np.testing.assert_array_equal(loaded(script)["fn"](X)[0], np.full(X.shape, 2))


def test_no_array_is_given_away():
    secret = np.arange(8, dtype=np.float32) + 731904
    uniform, key = np.full(8, 731904, np.float32), jax.random.key(731904)

    def fn(x, scale):
        jax.debug.print("731904 {}", x)
        inner = jax.jit(lambda y: y * secret + uniform + jax.random.uniform(key))(x)
        looped = lax.scan(lambda c, r: (c + r * secret, None), x[0] + np.array([731904, 731905])[1:], x)[0]
        return inner + looped * jnp.asarray(secret) * scale * 0.625

    script = ft.jit(fn).lower(X * 0 + 731904, 731904.0).repro()
    assert "7319" not in script and "7.319" not in script and str(Path(__file__).parent) not in script
    assert "0.625" in script
    assert loaded(script)["fn"](*loaded(script)["args"])[0].shape == X.shape


def test_names_stay_text():
    nasty = "a\nraise SystemExit\r\"\"\"''' */ \\ \u2028 <script>\0"
    namespace = {}
    exec(compile("def fn(x):\n    return x * 2", nasty[:-1], "exec"), namespace)
    fn = namespace["fn"]
    fn.__name__ = fn.__qualname__ = nasty[:-1]
    fn.__code__ = fn.__code__.replace(co_name=nasty)
    script = ft.jit(fn).lower(X, target=ft.Target(arch=nasty)).repro()
    assert script.isascii() and "SystemExit" in script
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(script)))
    assert loaded(script)["target"].arch == nasty


def test_it_runs_in_a_fresh_process(tmp_path, x64):
    def fn(x, key):
        return nested_loops(x.astype(np.float64))[1], jax.pure_callback(np.sin, X, x) + jax.random.uniform(key)

    path = tmp_path / "repro.py"
    path.write_text(ft.jit(fn).lower(X[:, ::-1], jax.random.key(0)).repro())
    environment = os.environ | {"PYTHONPATH": str(Path(ft.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, path], env=environment, cwd=tmp_path, text=True, capture_output=True, check=False
    )
    assert done.returncode == 0 and "agree" in done.stdout, done.stderr
