"""The true results of primitives that JAX gets wrong, or gets too roughly to serve as a float64 reference."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusetrace.errors import SetupError

_IN_SCIPY = {"regularized_incomplete_beta": "betainc", "igamma": "gammainc", "igammac": "gammaincc"}
"""JAX sums their series in float64, which leaves an error of many ulps."""
_IN_NUMPY = {"log1p": np.log1p, "atanh": np.arctanh}
"""On the CPU, JAX's are up to 128 ulps out in float64. That matters only to a program in float64."""
_ROUNDING_ONLY = 1e-9
_E8M0_NAN = 0xFF


def true_result(eqn: Any, operands: Sequence[Any]) -> Any | None:
    """For operands in the program's own types; None where JAX is right. docs/numerics.md lists these faults."""
    name, dtype = eqn.primitive.name, getattr(operands[0], "dtype", None) if operands else None
    if name == "convert_element_type" and dtype == jnp.float4_e2m1fn:
        return operands[0].astype(np.float32).astype(eqn.params["new_dtype"])
    if name == "population_count" and dtype == jnp.int4:
        return lax.population_count(operands[0].astype(np.int32) & 15).astype(dtype)
    if name == "mulhi" and dtype in (jnp.int4, jnp.uint4):
        return ((operands[0].astype(np.int32) * operands[1].astype(np.int32)) >> 4).astype(dtype)
    if name == "nextafter" and dtype == jnp.float8_e8m0fnu:
        start, goal = (lax.bitcast_convert_type(x, np.uint8).astype(np.int32) for x in operands)
        bits = jnp.where(jnp.maximum(start, goal) == _E8M0_NAN, _E8M0_NAN, start + jnp.sign(goal - start))
        return lax.bitcast_convert_type(bits.astype(np.uint8), dtype)
    return None


def refined(eqn: Any, operands: Sequence[Any], results: list[Any]) -> list[Any]:
    """JAX's float64 results, with better last digits. At the edges of a domain, JAX's conventions stand."""
    name = eqn.primitive.name
    if name == "log1p" and eqn.outvars[0].aval.dtype == np.complex128:
        (z,), (rough,) = operands, results
        return [lax.complex(_with_last_digits(_log_of_distance, [z.real, z.imag], rough.real), rough.imag)]
    if name in _IN_NUMPY and eqn.outvars[0].aval.dtype == np.float64:
        return [_with_last_digits(_IN_NUMPY[name], operands, *results)]
    return [_with_last_digits(_in_scipy(name), operands, *results)] if name in _IN_SCIPY else results


def _with_last_digits(function: Callable[..., Any], operands: Sequence[Any], rough: Any) -> Any:
    fine = _on_host(function, [jnp.broadcast_to(x, rough.shape) for x in operands], rough.shape)
    return jnp.where(jnp.abs(fine - rough) <= _ROUNDING_ONLY * jnp.abs(rough), fine, rough)


def _log_of_distance(x: Any, y: Any) -> Any:
    """The real part of `log1p(x + iy)`. NumPy's own loses digits near zero."""
    x, y = x.astype(np.longdouble), y.astype(np.longdouble)
    distance = np.hypot(1 + x, y)
    return np.where(distance > 0.5, np.log1p(x * (2 + x) + y * y) / 2, np.log(distance))


def _in_scipy(primitive: str) -> Any:
    """SciPy is optional: few programs use these functions."""
    try:
        import scipy.special
    except ImportError as error:
        raise SetupError(f"checking `{primitive}` needs SciPy. Install it with `pip install scipy`.") from error
    return getattr(scipy.special, _IN_SCIPY[primitive])


def with_longer_sums(eqn: Any, operands: Sequence[Any], results: list[Any]) -> list[Any]:
    """JAX's float64 results, with a float64 program's sums taken in long double. JAX's own can be many ulps off."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("reduce_sum", "cumsum") or eqn.outvars[0].aval.dtype != np.float64 or not operands[0].size:
        return results
    (rough,) = results

    def add_up(terms: Any) -> Any:
        if name == "reduce_sum":
            return terms.sum(tuple(params["axes"]), np.longdouble)
        turned = (params["axis"],) if params["reverse"] else ()
        return np.flip(np.flip(terms, turned).cumsum(params["axis"], np.longdouble), turned)

    fine = _on_host(add_up, operands, rough.shape)
    return [jnp.where(jnp.isfinite(fine) & jnp.isfinite(rough), fine, rough)]


def _on_host(function: Callable[..., Any], operands: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Float64 goes there and back as pairs of words, as a callback runs on a thread where 64-bit types may be off."""

    def on_words(*words: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*(np.ascontiguousarray(each).view(np.float64)[..., 0] for each in words))
            return np.asarray(result, np.float64)[..., None].view(np.uint32)

    words = [lax.bitcast_convert_type(x, np.uint32) for x in operands]
    result = jax.pure_callback(on_words, jax.ShapeDtypeStruct((*shape, 2), np.uint32), *words)
    return lax.bitcast_convert_type(result, np.float64)
