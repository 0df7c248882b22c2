"""Evaluate a jaxpr with every float held as a float64: precisely, correctly rounded, or with rounding noise."""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from fusetrace.compat import Jaxpr, open_jaxpr, scan_counts
from fusetrace.testing.corrections import refined, true_result, with_longer_sums
from fusetrace.testing.subnormals import to_float32, to_float64
from fusetrace.testing.xla import KEEPING_CASTS, quick_options

NOISE_ULPS = 2
"""A noisy evaluation moves each inexact result by between half of this many epsilons and all of them."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INLINED = _names("jit closed_call core_call custom_jvp_call custom_vjp_call remat2 fusetrace_call")
_COMBINING = _names("reduce reduce_window select_and_scatter scatter-add scatter-sub scatter-mul scatter-min "
                    "scatter-max scatter_add scatter_sub scatter_mul scatter_min scatter_max")  # fmt: skip
"""Primitives that hold a jaxpr on scalars."""
_FORMAT_BOUND = _names(
    "bitcast_convert_type nextafter reduce_precision iota rng_uniform select_and_gather_add population_count mulhi"
)
"""Primitives whose meaning depends on the format of their operands."""
_FOREIGN = _names("pure_callback io_callback debug_callback debug_print ffi_call shard_map custom_linear_solve")
"""Primitives that run code which we cannot widen."""
_ACCUMULATING = _FOREIGN | _names(
    "reduce reduce_sum reduce_prod reduce_window reduce_window_sum cumsum cumprod cumlogsumexp dot_general "
    "conv_general_dilated fft scatter-add scatter-sub scatter-mul scatter_add scatter_sub scatter_mul "
    "select_and_scatter_add polynomial"
)
"""Primitives whose error is relative to the size of their operands, which may cancel."""
_INEXACT = _ACCUMULATING | _names(
    "add add_any sub mul div fma square one_minus_square sqrt rsqrt cbrt pow integer_pow exp exp2 expm1 log log2 "
    "log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma "
    "digamma polygamma zeta igamma igammac igamma_grad_a regularized_incomplete_beta bessel_i0e bessel_i1e"
)
_DTYPE_PARAMS = ("new_dtype", "dtype", "out_dtype", "preferred_element_type")


def evaluate_precisely(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """The jaxpr's results, with floats as float64.

    Arithmetic is in float64. What the program itself asks for stays: casts to a narrower type, bitcasts and
    random bits are done in the program's own types.
    """
    return _evaluate_once(_Evaluator(), jaxpr, args)


def evaluate_correctly_rounded(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Like `evaluate_precisely`, but each op then rounds to its own type, as a kernel's does."""
    return _evaluate_once(_Evaluator(rounds=True), jaxpr, args)


def noisy_evaluator(jaxpr: Jaxpr, args: Sequence[Any]) -> Callable[[int], list[Any]]:
    """A function from a seed to results that a correct compiler might give, with floats as float64.

    Each inexact op is off by a few ulps of float32 (of float64, if that is its type), and then rounds to its own
    type. Equal values get equal noise, so ties stay ties. Seeds `2k` and `2k + 1` err in opposite directions.
    """
    run = _jit_keeping_casts(jaxpr, lambda seed, args: _Evaluator(rounds=True, seed=seed).run(jaxpr, _widen_all(args)))

    def evaluate(seed: int) -> list[Any]:
        with jax.enable_x64(True):
            return list(run(np.uint32(seed), args))

    return evaluate


def _evaluate_once(evaluator: "_Evaluator", jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    with jax.enable_x64(True):
        return list(_jit_keeping_casts(jaxpr, lambda args: evaluator.run(jaxpr, _widen_all(args)))(args))


def _jit_keeping_casts(jaxpr: Jaxpr, evaluate: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(evaluate, compiler_options=quick_options(jaxpr) | KEEPING_CASTS)


@dataclass(frozen=True)
class _Evaluator:
    rounds: bool = False
    """Whether each op rounds to its own type."""
    seed: jax.Array | None = None
    """None for no noise."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = open_jaxpr(jaxpr)
        values = dict(zip(jaxpr.invars, [*_widen_all(consts), *args], strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return _widen(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                values.update(zip(eqn.outvars, self.apply(eqn, [read(atom) for atom in eqn.invars]), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _INLINED:
            return self.run(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], operands)
        if name in ("scan", "while", "cond"):
            return self.control_flow(eqn, operands)

        noisy = self.seed is not None and name in _INEXACT
        if noisy and name in _ACCUMULATING:
            axes = params.get("axes", ()) if name in ("reduce_sum", "reduce_prod") else ()
            pairs = zip(operands, eqn.invars, strict=True)
            operands = [self.shake(x, atom.aval, f"{name} operand", axes) for x, atom in pairs]
        if _is_flushing_cast(eqn):
            x = _widen(_narrow(operands[0], eqn.invars[0].aval))
            results = [x != 0 if params["new_dtype"] == np.bool_ else _widen(_narrow(x, eqn.outvars[0].aval))]
        elif _needs_own_types(eqn):
            operands = [_narrow(x, atom.aval) for x, atom in zip(operands, eqn.invars, strict=True)]
            corrected = true_result(eqn, operands)
            results = _widen_all(_bind(eqn, operands, params) if corrected is None else [corrected])
        else:
            results = _bind(eqn, operands, {key: _widen_param(key, value) for key, value in params.items()})
            results = refined(eqn, operands, results)
            if self.seed is None:
                results = with_longer_sums(eqn, operands, results)
        if name == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_:
            # XLA would turn a product with this mask into a select, which makes 0 of NaN times 0.
            results = lax.optimization_barrier(results)
        if noisy:
            # Each prefix rounds in its own way. A cumsum is left out, as it is often exact.
            axes = (params["axis"],) if name == "cumlogsumexp" else ()
            results = [self.shake(x, var.aval, name, axes) for x, var in zip(results, eqn.outvars, strict=True)]
        if self.rounds and (name in _INEXACT or _may_leave_its_format(eqn)):
            results = [_widen(_narrow(x, var.aval)) for x, var in zip(results, eqn.outvars, strict=True)]
        return results

    def control_flow(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        params = eqn.params
        if eqn.primitive.name == "cond":
            branches = [functools.partial(self.run, branch) for branch in params["branches"]]
            return list(lax.switch(operands[0], branches, operands[1:]))
        if eqn.primitive.name == "while":
            test_end = params["cond_nconsts"]
            body_end = test_end + params["body_nconsts"]
            return lax.while_loop(
                lambda carry: self.run(params["cond_jaxpr"], operands[:test_end] + carry)[0].any(),
                lambda carry: self.step_while(eqn, operands[:test_end], operands[test_end:body_end], carry),
                operands[body_end:],
            )
        fixed, carried = scan_counts(eqn)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], operands[:fixed] + carry + slices)
            return results[:carried], results[carried:]

        start, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, stacked = lax.scan(step, start, scanned, length=params["length"], reverse=params["reverse"])
        return [*carry, *stacked]

    def step_while(self, eqn: Any, test_consts: list[Any], body_consts: list[Any], carry: list[Any]) -> list[Any]:
        """Under `vmap` the test has batch axes, and the members that have finished keep their values."""
        (going,) = self.run(eqn.params["cond_jaxpr"], test_consts + carry)
        stepped = self.run(eqn.params["body_jaxpr"], body_consts + carry)
        return [
            lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)
            for new, old in zip(stepped, carry, strict=True)
        ]

    def shake(self, x: Any, aval: Any, salt: str, ordered_axes: Sequence[int] = ()) -> Any:
        """`x` with a relative error that depends on the seed, the salt and the leading bits of each element.

        For half of the seeds it also depends on the position along `ordered_axes`, since the same terms in another
        order may have another sum.
        """
        if not _is_inexact(aval) or self.seed is None:
            return x
        epsilon = min(float(jnp.finfo(aval.dtype).eps), float(jnp.finfo(np.float32).eps))
        leading_bits = (lax.bitcast_convert_type(x.real, np.uint64) >> 40).astype(np.uint32)
        for axis in ordered_axes:
            leading_bits = _scramble(leading_bits) + lax.broadcasted_iota(np.uint32, x.shape, axis) * (self.seed & 4)
        noise = _scramble(leading_bits ^ _scramble(self.seed // 2 + np.uint32(zlib.crc32(salt.encode()))))
        size = NOISE_ULPS * epsilon * (0.5 + noise.astype(np.float64) / 2.0**33)
        return x * (1 + jnp.where((noise ^ self.seed) & 1, size, -size))


def _scramble(word: Any) -> Any:
    """The finaliser of MurmurHash3."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _is_flushing_cast(eqn: Any) -> bool:
    """A cast in which XLA would take a subnormal of float32 for zero."""
    if eqn.primitive.name != "convert_element_type":
        return False
    source, target = eqn.invars[0].aval.dtype.name, eqn.outvars[0].aval.dtype.name
    return (source, target) in (("float32", "bool"), ("bfloat16", "bool"), ("float64", "float32"))


def _needs_own_types(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return not _holds(eqn.outvars[0].aval, eqn.invars[0].aval)
    holds_jaxpr = any(hasattr(value, "eqns") for value in eqn.params.values())
    return name in _FORMAT_BOUND or name in _FOREIGN or (holds_jaxpr and name not in _COMBINING)


def _may_leave_its_format(eqn: Any) -> bool:
    """e8m0fnu has no zero and no sign, so even an exact op, such as `floor` or `neg`, may have to give NaN."""
    return any(getattr(var.aval, "dtype", None) == jnp.float8_e8m0fnu for var in eqn.outvars)


def _holds(target: Any, source: Any) -> bool:
    """Whether both are floats, and a cast from `source` to `target` never rounds."""
    if not (_is_inexact(target) and _is_inexact(source)):
        return False
    wide, narrow = jnp.finfo(target.dtype), jnp.finfo(source.dtype)
    return wide.nmant >= narrow.nmant and wide.maxexp >= narrow.maxexp and wide.bits >= max(narrow.bits, 16)


def _bind(eqn: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _widen_param(key: str, value: Any) -> Any:
    if key in _DTYPE_PARAMS and value is not None:
        return _wide_dtype(value)
    if hasattr(value, "eqns"):
        scalars = [jax.ShapeDtypeStruct((), _wide_dtype(var.aval.dtype)) for var in value.invars]
        widened = jax.make_jaxpr(functools.partial(_Evaluator().run, value))(scalars)
        return widened if hasattr(value, "consts") else widened.jaxpr
    return value


def _is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def _wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widen(x: Any) -> Any:
    if _is_inexact(x):
        return lax.convert_element_type(x, np.complex128) if x.dtype.kind == "c" else to_float64(x)
    return jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype != jax.dtypes.float0 else x


def _widen_all(values: Sequence[Any]) -> list[Any]:
    return [_widen(x) for x in values]


def _narrow(x: Any, aval: Any) -> Any:
    """Back to the program's own type. A narrow op computes in float32, so that is the first rounding."""
    if not _is_inexact(aval):
        return x
    return (to_float32(x) if aval.dtype.itemsize <= 4 else x).astype(aval.dtype)
