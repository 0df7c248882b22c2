"""Complex numbers in kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.runtime import nvrtc

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

UNARY = """abs acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log1p logistic rsqrt sign sin sinh sqrt
    square tan tanh"""
EDGES = [-np.inf, -2, -1, -0.5, -0.0, 0.0, 0.5, 1, 2, np.inf, np.nan]
GRID = np.array([complex(x, y) for x in EDGES for y in EDGES], np.complex64)
DISPUTED = {
    "abs": np.isinf(GRID) & np.isnan(GRID),
    "exp2": ~np.isfinite(GRID.real),
    **dict.fromkeys(("cosh", "exp", "logistic", "sinh"), np.isinf(GRID.real) & ~np.isfinite(GRID.imag)),
}
"""Where the versions of JAX disagree with each other."""
INDICES = np.array([4, 0, 4, 9, 2, 4, -1], np.int32)


def normal(*shape, dtype=np.complex64, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2)).view(np.complex128)[..., 0].astype(dtype)


def on_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn)(*args)


def assert_agrees(fn, *args, tolerance=2e-5):
    results, expected = ft.jit(fn, fallback="error")(*args), on_cpu(fn, *args)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(np.asarray(got)), part(np.asarray(wanted)), tolerance, tolerance)


def test_functions_at_zeros_infinities_nans_and_branch_cuts():
    def everything(z):
        return {name: getattr(lax, name)(z) for name in UNARY.split()}

    results, expected = ft.jit(everything, fallback="error")(GRID), on_cpu(everything, GRID)
    for name, got in results.items():
        settled = ~DISPUTED.get(name, np.zeros(len(GRID), bool))
        for part in (np.real, np.imag):
            ours, theirs = (part(np.asarray(each))[settled] for each in (got, expected[name]))
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=name)


def test_arithmetic_at_zeros_infinities_and_nans():
    def everything(z, w):
        powers = [lax.integer_pow(z, n) for n in (0, 1, 3, -2)]
        return z + w, z - w, z * w, z / w, lax.pow(z, w), lax.max(z, w), lax.min(z, w), z == w, z != w, powers

    assert_agrees(everything, np.repeat(GRID, len(GRID)), np.tile(GRID, len(GRID)))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_accuracy_from_the_smallest_to_the_largest_numbers(dtype, rng, x64):
    """NumPy's long doubles have the range and the precision to judge both types."""
    limits = np.finfo(dtype)

    def spread():
        exponents = rng.uniform(-1, 1, (2, 2000)) * rng.choice([1, 8, 40, limits.maxexp - 3], (2, 2000))
        x, y = rng.choice([-1, 1], (2, 2000)) * 2**exponents
        circle = np.exp(1j * rng.uniform(-3, 3, 100))
        return np.concatenate([x + 1j * y, circle, [complex(limits.max, limits.max) / 1.1]]).astype(dtype)

    names = "abs arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp log sign sin sinh sqrt tan tanh"

    def everything(xp, z, w):
        return {name: getattr(xp, name)(z) for name in names.split()} | {"divide": z / w}

    z, w = spread(), spread()
    results = ft.jit(lambda z, w: everything(jnp, z, w), fallback="error")(z, w)
    with np.errstate(all="ignore"):
        for name, exact in everything(np, z.astype(np.clongdouble), w.astype(np.clongdouble)).items():
            in_range = np.maximum(abs(exact.real), abs(exact.imag)) < limits.max
            errors = abs(np.asarray(results[name]) - exact) / (abs(exact) + limits.tiny)
            assert errors[in_range].max() < 6 * limits.eps, name


def test_the_logarithms_small_real_part_beside_the_unit_circle(rng):
    z = np.exp(1j * rng.uniform(-3, 3, 500)).astype(np.complex64)
    results = ft.jit(lambda z, w: (jnp.log(z).real, jnp.log1p(w).real), fallback="error")(z, z - 1)
    for got, wide in zip(results, (z.astype(complex), (z - 1).astype(complex) + 1), strict=True):
        np.testing.assert_allclose(got, np.log(abs(wide)), rtol=1e-5, atol=1e-14)


def updates(z, u, i):
    at = z.at[i]
    return at.add(u), at.subtract(u), at.multiply(u), at.min(u), at.max(u), at.apply(lambda w: w * (1 + 1j))


def custom_reductions(z):
    def larger(left, right):
        wins = abs(left[0]) > abs(right[0])
        return lax.select(wins, left[0], right[0]), lax.select(wins, left[1], right[1])

    zero, positions = np.zeros((), z.dtype), lax.broadcasted_iota(np.int32, z.shape, 1)
    pooled = lax.reduce_window(z, zero, lambda a, b: a + b + a * b, (2, 2), (2, 1), "VALID")
    return lax.reduce((z, positions), (zero, np.int32(0)), larger, (1,)), pooled


def loops(z):
    last, steps = lax.scan(lambda carry, row: (carry * 0.5j + row, carry.conj()), z[0], z)
    grown = lax.while_loop(lambda w: abs(w).max() < 50, lambda w: w.at[1].multiply(2j), z)
    return last, steps, grown, lax.cond(z[0, 0].real > 0, jnp.exp, lambda w: w, z)


CASES = {
    "casts": lambda z: [lax.convert_element_type(x, t) for x in (z, z.real > 0) for t in (np.complex64, "int8", bool)],
    "parts": lambda z: (z.real, z.imag, jnp.angle(z), lax.complex(z.imag, z.real), jnp.stack([z.imag, z.real], -1)),
    "powers": lambda z: (z**1.5, lax.pow(z, 2), 2**z, jnp.log2(z), jnp.polyval(z[0], z), jnp.reciprocal(z)),
    "others": lambda z: (lax.atan2(z, z[::-1]), lax.clamp(z[0, 0], z, z[1, 1]), lax.conj(z.real), jnp.isnan(z)),
    "constants": lambda z: (z * normal(5, seed=1), normal(2), 1j, jnp.ones_like(z), jnp.arange(4, dtype=z.dtype)),
    "views": lambda z: (z.T, z[::-2, 1:], z.reshape(2, -1), jnp.tile(z[1], 2), jnp.split(z, 2), z[:0], z[0, 0], z),
    "computed views": lambda z: ((z * z).T[1:], jnp.concatenate([z, z * z], 1), jnp.stack([z * 2, z]), z[:0] * 2),
    "pads": lambda z: (lax.pad(z, z[0, 0], [(1, -1, 1), (0, 2, 0)]), jnp.pad(z, 1, constant_values=2j)),
    "selects": lambda z: (jnp.where(z.real > 0, z, 1j), lax.select_n(jnp.int32(2), z, -z, z * z), jnp.tril(z)),
    "gathers": lambda z: (z[INDICES], [z.at[INDICES].get(mode="fill", fill_value=x) for x in (None, 1 - 2j)]),
    "dynamic slices": lambda z: (z[z.real.argmax() % 6], z.at[z.real.argmin() % 6].set(z[0] * 1j)),
    "repeated updates": lambda z: updates(z, normal(7, 5, dtype=z.dtype, seed=2), INDICES),
    "single updates": lambda z: updates(z, z[0], z.real.argmax() % 6),
    "sets": lambda z: z.at[INDICES].set(normal(7, 5, dtype=z.dtype, seed=2)),
    "reductions": lambda z: (z.sum(), z.prod(0), z.max(1), z.min(), z.var(0), z[:0].prod(0), jnp.linalg.norm(z)),
    "prefixes": lambda z: (z.cumsum(0), lax.cumprod(z, 1, reverse=True), lax.cummax(z), lax.cummin(z, 1)),
    "log-sum-exp": lambda z: (lax.cumlogsumexp(z), jax.nn.logsumexp(z, 1)),
    "windows": lambda z: [
        lax.reduce_window(z, np.array(start, z.dtype), op, (3, 2), (2, 1), "SAME")
        for start, op in ((0, lax.add), (-np.inf, lax.max), (np.inf, lax.min))
    ],
    "custom reductions": custom_reductions,
    "library calls": lambda z: (jnp.fft.ifft(jnp.fft.fft(z.T) * z.T).real, jnp.fft.rfft(z.real), jnp.sort(z * 2)),
    "products": lambda z: (z.conj().T @ z + 1, z.real @ z.T, (z @ z.T).real, z @ normal(5, 2), z @ jnp.ones(5)),
    "loops": loops,
    "gradients": jax.grad(lambda z: abs(jax.checkpoint(jnp.tanh)(z[INDICES % 6]) / z[0]).sum()),
    "collectives": jax.vmap(lambda z: z / lax.psum(z, "rows"), axis_name="rows"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_program_agrees_with_jax(name):
    with jax.default_matmul_precision("highest"):
        assert_agrees(CASES[name], normal(6, 5))


@pytest.mark.parametrize("name", ["casts", "repeated updates", "reductions", "library calls"])
def test_a_program_agrees_with_jax_in_complex128(name, x64):
    assert_agrees(CASES[name], normal(6, 5, dtype=np.complex128), tolerance=1e-12)


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: z * z,
        lambda z: jnp.fft.ifft(jnp.fft.fft(z.reshape(4, -1)) * 2j).conj(),
        lambda z: (z * 2).T @ z - 1,
        lambda z: (z * z).at[z.real.argmax()].add(1j),
        lambda z: lax.scan(lambda carry, row: (carry * row, carry + row), z[0], z),
        lambda z: lax.while_loop(lambda w: abs(w).max() < 50, lambda w: w * w, z),
    ],
    ids=["elementwise", "FFT", "matmul", "in place", "scan", "while"],
)
def test_xla_converts_no_buffer(fn):
    text = ft.jit(fn, fallback="error").lower(normal(16, 8)).as_text()
    assert "fusetrace" in text
    assert re.findall(r"stablehlo\.(?:real|imag|complex)\b", text) == []


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, z: jnp.einsum("bik,kbj->bij", x, z),
        lambda x, z: jnp.einsum("kbj,bik->bji", z * 2, x.astype(z.dtype).conj()),
        lambda x, z: jnp.einsum("bik,kbj->bij", jnp.exp(1j * x), z * z).real,
        lambda x, z: jnp.tensordot(z * z, x * (1 + 2j), ((1, 0), (0, 2))).real,
    ],
    ids=["real by complex", "complex by real", "real part", "real part, two axes"],
)
def test_half_of_a_complex_product_is_a_real_product(fn):
    args = normal(2, 12, 7).real.copy(), normal(7, 2, 3, seed=1)
    with jax.default_matmul_precision("highest"):
        assert_agrees(fn, *args)
    assert not re.search(r"dot_general.*complex", ft.jit(fn).lower(*args).as_text())


def test_both_parts_of_a_product_may_be_read():
    def fn(z):
        product = (z * z) @ (z * 2).T
        return product.real, product.imag

    with jax.default_matmul_precision("highest"):
        assert_agrees(fn, normal(6, 5))


def test_parts_are_interleaved_only_in_memory():
    z = jax.ShapeDtypeStruct((512, 1024), np.complex64)
    low = ft.jit(lambda z, w: (z * w.conj()) / jnp.linalg.norm(z, axis=1, keepdims=True)).lower(z, z, target="sm_90")
    (kernel,) = low.kernels
    assert kernel.bytes_read + kernel.bytes_written == 3 * 8 * z.size
    assert re.findall(r"(\d+) bytes at a time", low.explain()) == ["16"] * 3


@pytest.mark.nvrtc
def test_atomic_updates_and_functions_compile_for_a_gpu():
    def fn(z):
        return z.at[INDICES].multiply(jnp.arctanh(z[0]) / jnp.arcsin(z[1])).cumprod(0)

    for kernel in ft.jit(fn, fallback="error").lower(normal(6, 5), target="sm_90").kernels:
        assert nvrtc.compile(kernel.source, "sm_90")


def test_a_donated_array_is_updated_in_place():
    z = jnp.array(normal(64, 8)) + 0
    expected, address = z.at[3].set(2j), z.unsafe_buffer_pointer()
    updated = ft.jit(lambda z, i: z.at[i].set(2j), donate_argnums=0, fallback="error")(z, 3)
    np.testing.assert_array_equal(updated, expected)
    assert updated.unsafe_buffer_pointer() == address


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_sharded_arrays():
    def fn(z):
        return jnp.fft.fft(z * z.conj() + 1j).T * 2, z.sum(0), abs(z), z - jnp.exp(z).mean(), z.prod(1)

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("rows",)), jax.P("rows"))
    z = jax.device_put(normal(8, 6), sharding)
    for got, wanted in zip(ft.jit(fn, fallback="error")(z), jax.jit(fn)(z), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5)
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
