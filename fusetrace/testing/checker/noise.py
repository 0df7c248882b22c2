"""A model of the rounding errors that a correct compiler may make, drawn at random for each op.

Narrow noise is as large as a good compiler's errors are on average, and serves the rule on a result's L2 error.
Wide noise is as large as they can be in one element, and serves the rule on each element.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusetrace.ir.tensor_cores import is_default
from fusetrace.passes.chains.regions import DEPTHS, SHORTEST_SIDE
from fusetrace.tracer.opaque import FREE, LIBRARY, ROUNDING_FAMILIES
from fusetrace.tracer.rules import ARRAY_RULES, TRANSPARENT_RULES

NOISE_ULPS = 2
"""Narrow noise moves each inexact result by between half of this many epsilons and all of them."""

_FLOAT32_EPS = float(np.finfo(np.float32).eps)
_TF32_EPS = 2.0**-10
_LONGEST_RUN = 128
"""A kernel adds no more terms than this one after another. Longer sums are trees, or are compensated."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""Odd, and with no pattern in its bits: 2**64 over the golden ratio."""
_NOT_AN_INTEGER = 2.0**60
"""Stands for such a term, and is too large to be part of any exact sum."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FOREIGN = names("pure_callback io_callback debug_callback debug_print ffi_call shard_map")
"""Primitives that run code which we cannot widen."""
_SCATTER_SUMS = names("scatter-add scatter-sub scatter_add scatter_sub")
_SUMS = _SCATTER_SUMS | names("reduce_sum reduce_window_sum cumsum dot_general conv_general_dilated")
_LONG_PRODUCTS = names("reduce_prod cumprod")
_ADDITIONS = names("add add_any sub")
_PRODUCTS = names("mul square integer_pow")
_ALGORITHMS = frozenset(name for name, family in LIBRARY.items() if family in ROUNDING_FAMILIES) - _SUMS
"""Transforms, solves and the like. Their error in any element is relative to the largest one."""
_ACCUMULATING = (_SUMS | _LONG_PRODUCTS | FOREIGN | _ALGORITHMS) | names(
    "reduce reduce_window cumlogsumexp scatter-mul scatter_mul select_and_scatter_add polynomial"
)
"""Primitives whose error is relative to the size of their operands, which may cancel."""
_INEXACT = (_ACCUMULATING | _ADDITIONS | _PRODUCTS) | names(
    "div fma one_minus_square sqrt rsqrt cbrt pow exp exp2 expm1 log log2 log1p logistic sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac "
    "igamma_grad_a regularized_incomplete_beta bessel_i0e bessel_i1e"
)
_KNOWN = {*_INEXACT, *FREE, *LIBRARY, *ARRAY_RULES, *TRANSPARENT_RULES} | names(
    "complex conj real imag broadcast_to zeros_like select_and_scatter rng_uniform xla_metadata_value fusetrace_retype"
)

Compute = Callable[[Sequence[Any]], list[Any]]
"""An equation's primitive, in float64, on the given operands."""


def is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def rounds(eqn: Any) -> bool:
    """Whether the equation is float arithmetic, whose true result its type may be unable to hold."""
    if eqn.primitive.name in ("abs", "sign"):
        return bool(eqn.invars[0].aval.dtype.kind == "c")
    return (eqn.primitive.name in _INEXACT or _is_opaque(eqn)) and any(is_inexact(var.aval) for var in eqn.outvars)


def may_be_chained(eqns: Iterable[Any]) -> bool:
    """Whether a shallow product's result is as large as an operand of a later one."""
    sizes = set()
    for eqn in (each for each in eqns if each.primitive.name == "dot_general"):
        if any(atom.aval.size in sizes for atom in eqn.invars):
            return True
        sizes.update([eqn.outvars[0].aval.size] * (_terms_in_a_run(eqn) in DEPTHS))
    return False


def _is_opaque(eqn: Any) -> bool:
    """Whether kernels may compute it by many ops that an evaluation does not follow one by one."""
    name = eqn.primitive.name
    if name == "scatter":
        return eqn.params["update_jaxpr"] is not None
    is_on_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
    return is_on_arrays and (name == "shard_map" or name not in _KNOWN)


class Noise(NamedTuple):
    """One draw of errors. Its fields are traced, so that one executable serves every draw.

    Equal values get equal errors, so ties stay ties. Seeds `2k` and `2k + 1` err in opposite directions.
    """

    seed: Any
    narrow: Any
    """1.0, or 0.0 for an evaluation that only rounds."""
    wide: Any
    """1.0 to add the wide noise, or else 0.0."""
    on_gpu: Any
    """1.0 if matrix products and convolutions ran on a GPU, or else 0.0."""
    chained: Any
    """Whether 16-bit roundings are left out or made at another scale, as between chained products. None if
    the program has none of those."""

    def apply(self, eqn: Any, operands: Sequence[Any], compute: Compute, is_noisy: bool) -> list[Any]:
        """The results of an equation that `rounds`, with errors, and rounded to their own types.

        `is_noisy` says whether the operands may have errors already.
        """
        name = eqn.primitive.name
        if name in _SUMS | _LONG_PRODUCTS:
            return [self._accumulate(eqn, operands, compute)]
        if _is_opaque(eqn):
            # Its inner ops round to their own types, of which its operands' are the best guess.
            epsilons = [float(jnp.finfo(atom.aval.dtype).eps) for atom in eqn.invars if is_inexact(atom.aval)]
            operands = self._shake_operands(eqn, operands, self.wide * max(epsilons, default=0))
        elif name in _ACCUMULATING:
            operands = self._shake_operands(eqn, operands)
        results = compute(operands)
        return [
            self._finish(eqn, operands, result, var.aval.dtype, is_noisy) if is_inexact(result) else result
            for result, var in zip(results, eqn.outvars, strict=True)
        ]

    def round(self, x: Any, dtype: Any, may_vary: Any = True) -> Any:
        """`x` in the precision of `dtype`, still as a float64. Only float32, float16 and bfloat16 are rounded here.

        A compiler may skip a rounding to 16 bits, or round a scaled value in its place. So most draws of wide noise
        choose between the two neighbours at random, the nearer one more often.
        """
        if x.dtype.kind == "c":
            return lax.complex(*(self.round(part, jnp.finfo(dtype).dtype) for part in (x.real, x.imag)))
        if dtype == np.float32:
            return _round(x, None, np.dtype(dtype))
        if dtype not in (jnp.bfloat16, jnp.float16):
            return x
        is_random = may_vary & (self.wide > 0) & (self.seed & 6 != 0)
        direction = 1.0 - 2.0 * (self.seed & 1)
        draw = direction * _draw(x, self._key("rounding"))
        rounded = _round(x, jnp.where(is_random, draw, 0), np.dtype(dtype))
        if self.chained is None:
            return rounded
        # Rounded at another scale, a value is as far off as at its own, but independently. Here 0.72 is the mean ulp.
        info = jnp.finfo(dtype)
        ulp = jnp.maximum(0.72 * float(info.eps) * jnp.abs(x), float(info.smallest_subnormal))
        # Each tile has a scale of its own, so in some draws of wide noise equal values part.
        by_place = direction * _draw(_places(x), self._key("tile"))
        draw = jnp.where((self.wide > 0) & (self.seed & 16 != 0), by_place, draw)
        elsewhere = jnp.where(x == 0, x, x + ulp * draw * (self.seed & 6 != 6))
        return jnp.where(self.chained & may_vary & jnp.isfinite(rounded), elsewhere, rounded)

    def _finish(self, eqn: Any, operands: Sequence[Any], result: Any, dtype: Any, is_noisy: bool) -> Any:
        """The result of any op but a sum or a long product, with its error."""
        name, size = eqn.primitive.name, _size(result)
        wide = _wide_error(eqn, operands, result, is_noisy)
        if name == "sub" and is_noisy:
            # Half of the draws keep `a - a` at zero. In a softmax's row that is all masked by -1e30, any error in
            # subtracting the maximum overflows the exponential, and the whole draw is NaN.
            wide = jnp.where((size == 0) & (self.seed & 32 != 0), 0, wide)
        ulps = self.narrow * NOISE_ULPS * size + self.wide * wide
        if name == "add_any" and self.chained is not None:
            ulps += self.wide * self._dropped_correction(operands)
        exact = _is_exact(eqn, operands, result, dtype)
        # Each prefix rounds in its own way.
        axes = (eqn.params["axis"],) if name == "cumlogsumexp" else ()
        moved = self._move(result, jnp.where(exact, 0, _epsilon(dtype) * ulps), name, axes)
        if name in _ADDITIONS and dtype.kind != "c":
            moved = self._either_zero(eqn, moved, operands[0] == 0)
        # The product of two 16-bit floats is exact in float32, yet its rounding is still the compiler's choice.
        rounded = self.round(moved, dtype, ~(exact & _is_integer(result)))
        # A chain computes no product that a mask makes zero.
        may_be_masked = name == "mul" and self.chained is not None
        return self._either_zero(eqn, rounded, self.chained) if may_be_masked else rounded

    def _accumulate(self, eqn: Any, operands: Sequence[Any], compute: Compute) -> Any:
        """A sum or a long product, whose terms a compiler may take in any order."""
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        sign = -1 if name.endswith("sub") else 1

        def total(measure: Callable[[Any], Any]) -> Any:
            terms = [measure(x).astype(x.dtype) if is_inexact(x) else x for x in operands]
            if name in ("dot_general", "conv_general_dilated"):
                terms = [x if is_inexact(x) else jnp.abs(x) for x in terms]
            return jnp.abs(compute([*terms[:-1], sign * terms[-1]] if sign < 0 else terms)[0])

        # A scatter adds in memory, and so in its own type. Everything else accumulates in float32 at least.
        epsilon = float(jnp.finfo(dtype).eps) if name in _SCATTER_SUMS else _epsilon(dtype)
        # A product that names no precision is only excused on a GPU, and only element by element.
        share = jnp.maximum(self.wide, self.narrow / 2) if eqn.params.get("precision") else self.wide * self.on_gpu
        coarse = share * _TF32_EPS if _may_use_tf32(eqn) else 0.0
        if self.chained is not None and name == "dot_general":
            operands = self._in_the_narrower_type(eqn, operands)
        largest = jnp.where(coarse > 0, 2 / _TF32_EPS, _NOT_AN_INTEGER)
        # If all terms are integers and their sizes add up to one that the type holds, so does every partial sum.
        bound = total(lambda x: jnp.where(_is_integer(x) & (_size(x) <= largest), _size(x), _NOT_AN_INTEGER))
        exact = bound <= 2 / epsilon

        (true,), (shaken,) = compute(operands), compute(self._shake_operands(eqn, operands, coarse))
        size, magnitude = _size(shaken), total(_size)
        count = total(jnp.ones_like) if name in _SCATTER_SUMS else _terms_in_a_run(eqn)
        # Terms that cancel leave errors of their own size, and terms of one sign leave errors that pile up.
        wide = epsilon * (magnitude + jnp.sqrt(count) / 2 * size) + coarse * size
        if name in _SCATTER_SUMS:
            wide = jnp.where(count > 1, wide, 0)
            exact |= count == 1
        if name == "conv_general_dilated":
            # cuDNN may go through Winograd's or Fourier's transform, which spreads errors and is never exact.
            wide += self.on_gpu * 4 * epsilon * _largest(magnitude)
            exact &= self.on_gpu == 0
        moved = self._move(shaken, self.narrow * NOISE_ULPS * _epsilon(dtype) * size + self.wide * wide, name)
        return self.round(self._either_zero(eqn, jnp.where(exact, true, moved), name in _SUMS), dtype, ~exact)

    def _in_the_narrower_type(self, eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        """At the default precision, a chain rounds a product's float32 operand to the type of a 16-bit one."""
        narrow, wide = sorted((atom.aval.dtype for atom in eqn.invars), key=lambda dtype: dtype.itemsize)
        if wide != np.float32 or narrow not in (jnp.bfloat16, jnp.float16) or not is_default(eqn.params["precision"]):
            return operands
        pairs = zip(operands, eqn.invars, strict=True)
        return [
            jnp.where(self.chained, self.round(x, narrow), x) if atom.aval.dtype == wide else x for x, atom in pairs
        ]

    def _dropped_correction(self, operands: Sequence[Any]) -> Any:
        """In epsilons. A chain drops sums that are zero in real arithmetic, as the gradient of a row's maximum is.

        In a row with one weight of nearly 1, adding that sum takes back the errors of terms far larger than the row's.
        """
        is_corrected = (_size(operands[0]) > 0) & (_size(operands[1]) > 0)
        is_one_in_a_row = self.chained & (SHORTEST_SIDE * is_corrected.sum() <= is_corrected.size)
        return jnp.where(is_corrected & is_one_in_a_row, 32 * _largest(jnp.maximum(*map(_size, operands))), 0)

    def _shake_operands(self, eqn: Any, operands: Sequence[Any], coarse: Any = 0.0) -> list[Any]:
        """Each float moves by a few epsilons of itself, and by `coarse` times itself besides."""
        name = eqn.primitive.name
        axes = eqn.params["axes"] if name in ("reduce_sum", "reduce_prod") else ()

        def shake(x: Any, dtype: Any) -> Any:
            relative = (self.narrow * NOISE_ULPS + self.wide * 2 * (name not in _SUMS)) * _epsilon(dtype) + coarse
            return self._move(x, relative * _size(x), f"{name} operand", axes)

        pairs = zip(operands, eqn.invars, strict=True)
        return [shake(x, atom.aval.dtype) if is_inexact(x) else x for x, atom in pairs]

    def _move(self, x: Any, distance: Any, salt: str, ordered_axes: Sequence[int] = ()) -> Any:
        """`x`, moved up or down by between half of `distance` and all of it."""
        if x.dtype.kind == "c":
            real = self._move(x.real, distance, salt, ordered_axes)
            return lax.complex(real, self._move(x.imag, distance, f"{salt} imaginary", ordered_axes))
        return _move(x, distance, self._key(salt), self.seed, tuple(ordered_axes))

    def _either_zero(self, eqn: Any, x: Any, where: Any) -> Any:
        """The sign of a sum that is zero depends on whether the compiler starts from zero, or drops an `x + 0`."""
        if x.dtype.kind == "c":
            return x
        # The first two draws give all zeros one sign. Later ones give each its own, so that their products get both.
        is_odd = self.seed & 1 == 1
        key = self._key(f"zero of {eqn.primitive.name} {eqn.invars[0].aval.shape}")
        is_negative = jnp.where(self.seed < 2, is_odd, _draw(_places(x) + is_odd / 2, key) < 0)
        return jnp.where(where & (x == 0) & (self.wide > 0), jnp.where(is_negative, -0.0, 0.0), x)

    def _key(self, salt: str) -> Any:
        return ((self.seed >> 1) + np.uint64(zlib.crc32(salt.encode()))) * _MIXER


def _wide_error(eqn: Any, operands: Sequence[Any], result: Any, is_noisy: bool) -> Any:
    """What wide noise adds to the narrow, in epsilons. docs/numerics.md has the errors that this must cover."""
    name, size = eqn.primitive.name, _size(result)
    if name in _ADDITIONS:
        # A chain of additions may become one reduction, and a fused multiply-add leaves a residue of `ab - ab`.
        terms = _size(operands[0]) + _size(operands[1])
        return terms if is_noisy else jnp.where(size == 0, 0, terms)
    if name in _ALGORITHMS or name == "shard_map":
        return 8 * _largest(size)
    if name in ("exp", "exp2"):
        return (2 + _size(operands[0])) * size  # As `fast_exp`.
    if result.dtype.kind == "c":
        # These are made of several real ops, and a power of an exponential and a logarithm.
        return 6 * size * (1 + _size(operands[1] * jnp.log(operands[0])) if name == "pow" else 1)
    if name == "logistic":
        return (2 + jnp.maximum(-operands[0], 0)) * size
    if name == "tanh":
        return 7 * size  # As XLA's own.
    if name in ("lgamma", "digamma", "cumlogsumexp"):
        return 4 * (1 + size)  # They pass through zero by cancellation.
    return 0.0 if name in ("mul", "square") else 2 * size


def _is_exact(eqn: Any, operands: Sequence[Any], result: Any, dtype: Any) -> Any:
    """Where every correct compiler gets the true result, before it is rounded to a type narrower than float32."""
    name = eqn.primitive.name
    if name == "div" and dtype.kind != "c":
        is_short = _round(result, None, np.dtype(np.float32)) == result
        return (
            is_short
            & (_size(operands[0]) < 2**24)
            & _is_integer(operands[0])
            & _is_integer(operands[1])
            & (result * operands[1] == operands[0])
        )
    if name not in _ADDITIONS | _PRODUCTS or eqn.params.get("y", 0) < 0:
        return np.False_
    if name in _PRODUCTS and dtype.kind != "c":
        return _round(result, None, np.dtype(np.float32)) == result
    # Other sums are exact only by the luck of their order.
    integers = functools.reduce(jnp.logical_and, map(_is_integer, operands))
    bound = _size(operands[0]) + _size(operands[1]) if name in _ADDITIONS else 2 * _size(result)
    return integers & (bound <= 2 / _epsilon(dtype))


def _terms_in_a_run(eqn: Any) -> int:
    """How many terms may be added one after another."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape
    if name == "dot_general":
        return math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return math.prod(eqn.invars[1].aval.shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    if name == "reduce_window_sum":
        return min(math.prod(params["window_dimensions"]), _LONGEST_RUN)
    axes = params["axes"] if "axes" in params else (params["axis"],)
    return min(math.prod(shape[axis] for axis in axes), _LONGEST_RUN)


def _may_use_tf32(eqn: Any) -> bool:
    """Whether the program lets tensor cores cut the float32 operands of a product down to 10 bits of mantissa."""
    if "precision" not in eqn.params or all(atom.aval.dtype not in (np.float32, np.complex64) for atom in eqn.invars):
        return False
    return bool(eqn.params["precision"] != (lax.Precision.HIGHEST, lax.Precision.HIGHEST))


def _epsilon(dtype: Any) -> float:
    """That of the type in which a kernel computes values of `dtype`."""
    return min(float(jnp.finfo(dtype).eps), _FLOAT32_EPS)


def _size(x: Any) -> Any:
    """The absolute value, or for a complex number a bound on it that is an integer if its parts are."""
    return jnp.abs(x.real) + jnp.abs(x.imag) if x.dtype.kind == "c" else jnp.abs(x)


def _largest(sizes: Any) -> Any:
    return jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))


def _places(x: Any) -> Any:
    return jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)


def _is_integer(x: Any) -> Any:
    return _is_integer(x.real) & _is_integer(x.imag) if x.dtype.kind == "c" else jnp.floor(x) == x


# The functions below run for every op, and compiling them is most of a check's time. So they use few ops.


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _move(x: Any, distance: Any, key: Any, seed: Any, ordered_axes: tuple[int, ...]) -> Any:
    # The same terms in another order may have another sum, so for half of the seeds the position counts too.
    for axis in ordered_axes:
        key = key * _MIXER + lax.broadcasted_iota(np.uint64, x.shape, axis) * (seed & 4)
    draw = _draw(x, key)
    step = distance * (lax.sign(draw) * 0.5 + draw) * (1.0 - 2.0 * (seed & 1))
    return lax.select((step != 0) & lax.is_finite(step), x + step, x)


def _draw(x: Any, key: Any) -> Any:
    """A number between -0.5 and 0.5: a hash of the key, and of the bits that `x` would have as a float32."""
    word = ((lax.bitcast_convert_type(x, np.uint64) >> 29) + key) * _MIXER
    word = (word ^ (word >> 32)) * _MIXER
    return lax.bitcast_convert_type(word, np.int64).astype(np.float64) * 2.0**-64


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _round(x: Any, offset: Any, dtype: Any) -> Any:
    """The value of `dtype` nearest to `x` plus `offset` ulps, as a float64. Subnormals are kept."""
    info = jnp.finfo(dtype)
    exponent_bits = lax.bitcast_convert_type(x, np.uint64) & np.uint64(0x7FF << 52)
    power = lax.bitcast_convert_type(exponent_bits, np.float64)
    ulp = lax.clamp(float(info.smallest_normal), power, 2.0**info.maxexp) * float(info.eps)
    size = lax.abs(x) / ulp
    size = lax.round(size if offset is None else size + offset, lax.RoundingMethod.TO_NEAREST_EVEN) * ulp
    return lax.sign(x) * jnp.where(size > float(info.max), np.inf, lax.abs(size))
