"""High-level primitives and types, JAX's own and users', are expanded and then run as kernels."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import hijax

import fusetrace as ft

strict = functools.partial(ft.jit, fallback="error")
X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
Primitive = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive

USES = {
    "call": lambda jit, f: jit(f)(X),
    "compiled": lambda jit, f: jit(f).lower(X).compile()(X),
    "nested": lambda jit, f: jax.jit(jit(jit(f)))(X),
    "grad outside": lambda jit, f: jax.grad(jit(lambda x: f(x).sum()))(X),
    "grad inside": lambda jit, f: jit(jax.grad(lambda x: f(x).sum()))(X),
    "vmap": lambda jit, f: jax.vmap(jit(f))(X),
    "in a loop": lambda jit, f: jit(lambda x: jax.lax.map(f, x))(X),
    "loop outside": lambda jit, f: jax.lax.map(jit(f), X),
}
each_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


def assert_like_jax(use):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), use(strict), use(jax.jit))


class Cube(Primitive):
    """Its derivative is deliberately not that of its expansion."""

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x * x * x

    def vjp_fwd(self, nonzero, x):
        return self(x), x

    def vjp_bwd_retval(self, x, cotangent):
        return (7 * x * cotangent,)

    def batch(self, axis, args, dims):
        return cube(*args), dims[0]


def cube(x):
    return Cube(jax.typeof(x))(x)


@each_use
def test_a_users_primitive(use):
    assert_like_jax(lambda jit: use(jit, lambda x: jnp.sin(cube(x + 1))))


def test_the_expansion_fuses_with_its_neighbours():
    low = strict(lambda x: jnp.sin(cube(x + 1))).lower(X)
    assert len(low.kernels) == low.as_text().count("custom_call @fusetrace") == 1


@pytest.fixture
def high_level_jax():
    flags = [name for name in ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3") if name in jax.config.values]
    before = {name: jax.config.values[name] for name in flags}
    for name in flags:
        jax.config.update(name, True)
    yield
    for name in flags:
        jax.config.update(name, before[name])


@each_use
def test_jaxs_own_primitives(use, high_level_jax):
    doubled = jax.custom_vjp(lambda x: x * 2)
    doubled.defvjp(lambda x: (x * 2, x), lambda x, cotangent: (x * cotangent,))
    assert_like_jax(lambda jit: use(jit, lambda x: jax.checkpoint(jnp.sin)(doubled(x))))


def test_a_checkpoint_around_a_call(high_level_jax):
    assert_like_jax(lambda jit: jax.grad(jax.checkpoint(jit(lambda x: jnp.sin(jnp.sin(x)).sum())))(X))


@dataclass(frozen=True)
class Scaled:
    """One value to JAX, and two arrays to a kernel."""

    digits: jax.Array
    scale: jax.Array


@dataclass(frozen=True)
class ScaledType(hijax.HiType):
    shape: tuple

    def lo_ty(self):
        return [jax.core.ShapedArray(self.shape, jnp.int8), jax.core.ShapedArray((), jnp.float32)]

    def lower_val(self, value):
        return [value.digits, value.scale]

    def raise_val(self, digits, scale):
        return Scaled(digits, scale)


hijax.register_hitype(Scaled, lambda value: ScaledType(value.digits.shape))


class Quantise(Primitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), ScaledType(aval.shape), {}
        super().__init__()

    def expand(self, x):
        scale = abs(x).max() / 100
        return Scaled((x / scale).round().astype(jnp.int8), scale)


class Dequantise(Primitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), jax.core.ShapedArray(aval.shape, jnp.float32), {}
        super().__init__()

    def expand(self, value):
        return value.digits * value.scale


def test_a_users_type_as_result_argument_and_constant():
    def use(jit):
        value = jit(lambda x: Quantise(jax.typeof(x))(x))(X)
        restore = jit(lambda value: Dequantise(jax.typeof(value))(value) + 1)
        return value.digits, restore(value), restore.lower(value).compile()(value), jit(lambda: restore(value))()

    assert_like_jax(use)


@pytest.mark.skipif(not hasattr(hijax, "MutableHiType"), reason="JAX has dropped mutable hijax types")
def test_a_mutable_box():
    from jax._src.hijax import Box

    def use(jit):
        given, captured = Box(jnp.asarray(X)), Box(jnp.asarray(X))

        def step(box, x):
            box.set((box.get() * x, x))
            captured.set(captured.get() + 1)
            return x + 1

        return jit(step)(given, X), given.get(), captured.get()

    assert_like_jax(use)
