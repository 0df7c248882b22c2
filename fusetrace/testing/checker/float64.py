"""Evaluate a jaxpr with every float held as a float64: precisely, or with the errors of a correct compiler."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from fusetrace.compat import Jaxpr, all_equations, inner_jaxprs, open_jaxpr, scan_counts
from fusetrace.testing.checker.callees import callee
from fusetrace.testing.checker.corrections import refined, true_result, with_longer_sums
from fusetrace.testing.checker.noise import FOREIGN, Noise, is_inexact, may_be_chained, names, rounds
from fusetrace.testing.checker.subnormals import to_float32, to_float64
from fusetrace.testing.checker.xla import KEEPING_CASTS, options_for_many_runs, quick_options

_COMBINING = names("reduce reduce_window select_and_scatter scatter-add scatter-sub scatter-mul scatter-min "
                    "scatter-max scatter_add scatter_sub scatter_mul scatter_min scatter_max")  # fmt: skip
"""Primitives that hold a jaxpr on scalars."""
_FORMAT_BOUND = names(
    "bitcast_convert_type nextafter reduce_precision iota rng_uniform select_and_gather_add population_count mulhi"
)
"""Primitives whose meaning depends on the format of their operands."""
_FEW_EVALUATIONS = 7
_DTYPE_PARAMS = ("new_dtype", "dtype", "out_dtype", "preferred_element_type")


def evaluate_precisely(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """The jaxpr's results, with floats as float64.

    Arithmetic is in float64. What the program itself asks for stays: casts to a narrower type, bitcasts and
    random bits are done in the program's own types.
    """
    options = quick_options(jaxpr) | KEEPING_CASTS
    with jax.enable_x64(True):
        return list(jax.jit(lambda args: _Evaluator().run(jaxpr, args), compiler_options=options)(_widen_args(args)))


def noisy_evaluator(jaxpr: Jaxpr, args: Sequence[Any]) -> Callable[..., list[Any]]:
    """A function from a seed to results that a correct compiler might give, with floats as float64.

    Each inexact op gets an error, which `noise.py` draws, and then rounds to its own type. With None for a seed, ops
    only round.
    """

    def run(noise: Noise, args: Sequence[Any]) -> list[Any]:
        return _Evaluator(noise, args_are_noisy=False).run(jaxpr, args)

    # Most results are settled by a few evaluations, and optimising this code can take minutes.
    quick, lasting, calls = quick_options(jaxpr), options_for_many_runs(jaxpr), itertools.count()
    at_first = jax.jit(run, compiler_options=quick | KEEPING_CASTS)
    later = at_first if lasting == quick else jax.jit(run, compiler_options=lasting | KEEPING_CASTS)

    wide_args, has_chain = _widen_args(args), may_be_chained(all_equations(jaxpr.eqns))

    def evaluate(seed: int | None, *, wide: bool = False, on_gpu: bool = False) -> list[Any]:
        # Wide noise goes on choosing between neighbours in half of its draws.
        chained = np.bool_(seed is not None and not (wide and seed & 8)) if has_chain else None
        noise = Noise(np.uint64(seed or 0), np.float64(seed is not None), np.float64(wide), np.float64(on_gpu), chained)
        with jax.enable_x64(True):
            return list((at_first if next(calls) < _FEW_EVALUATIONS else later)(noise, wide_args))

    return evaluate


@dataclass(frozen=True)
class _Evaluator:
    noise: Noise | None = None
    """None for a precise evaluation."""
    args_are_noisy: bool = True
    """Whether a jaxpr's arguments may come from arithmetic that rounds. A cast of any other value is exact."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = open_jaxpr(jaxpr)
        values = dict(zip(jaxpr.invars, [*_widen_all(consts), *args], strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return _widen(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

        noisy = set(jaxpr.invars if self.args_are_noisy else ())
        for eqn in jaxpr.eqns:
            is_noisy = any(not isinstance(atom, Literal) and atom in noisy for atom in eqn.invars)
            with eqn.ctx.manager:
                results = self.apply(eqn, [read(atom) for atom in eqn.invars], is_noisy)
            values.update(zip(eqn.outvars, results, strict=True))
            if self.noise is not None and (is_noisy or _has_rounding(eqn)):
                noisy.update(eqn.outvars)
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, eqn: Any, operands: list[Any], is_noisy: bool) -> Sequence[Any]:
        if call := callee(eqn, operands):
            return replace(self, args_are_noisy=is_noisy).run(*call)
        if eqn.primitive.name in ("scan", "while", "cond"):
            return replace(self, args_are_noisy=True).control_flow(eqn, operands)
        if self.noise is None:
            return with_longer_sums(eqn, operands, _compute(eqn, operands))

        if is_noisy and _is_cast_to_16_bits(eqn):
            (x,) = operands
            # An integer may be the result of exact arithmetic, which leaves no choice in how it is rounded.
            return [self.noise.round(x, eqn.params["new_dtype"], (jnp.floor(x) != x) | (jnp.abs(x) > 2**16))]
        if rounds(eqn):
            results = self.noise.apply(eqn, operands, functools.partial(_compute, eqn), is_noisy)
        else:
            results = _compute(eqn, operands)
        if rounds(eqn) or _may_leave_its_format(eqn):
            pairs = zip(results, eqn.outvars, strict=True)
            results = [_widen(_narrow(x, var.aval)) if _is_tiny_float(var.aval) else x for x, var in pairs]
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


def _compute(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The equation's results in float64, or in its own types where its meaning depends on them."""
    params = eqn.params
    if _is_flushing_cast(eqn):
        x = _widen(_narrow(operands[0], eqn.invars[0].aval))
        return [x != 0 if params["new_dtype"] == np.bool_ else _widen(_narrow(x, eqn.outvars[0].aval))]
    if _needs_own_types(eqn):
        operands = [_narrow(x, atom.aval) for x, atom in zip(operands, eqn.invars, strict=True)]
        corrected = true_result(eqn, operands)
        results = _widen_all(_bind(eqn, operands, params) if corrected is None else [corrected])
    else:
        results = _bind(eqn, operands, {key: _widen_param(key, value) for key, value in params.items()})
        results = refined(eqn, operands, results)
    if eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_:
        # XLA would turn a product with this mask into a select, which makes 0 of NaN times 0.
        return list(lax.optimization_barrier(results))
    return results


def _has_rounding(eqn: Any) -> bool:
    """Whether the equation rounds, or one inside it does."""
    return rounds(eqn) or any(rounds(inner) for body in inner_jaxprs(eqn) for inner in all_equations(body.eqns))


def _is_cast_to_16_bits(eqn: Any) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    return eqn.invars[0].aval.dtype == np.float32 and eqn.params["new_dtype"] in (jnp.bfloat16, jnp.float16)


def _is_tiny_float(aval: Any) -> bool:
    """Whether it is an 8-bit or 4-bit float. Each has its own way to overflow, so JAX's casts round to them."""
    return is_inexact(aval) and aval.dtype.itemsize == 1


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
    return name in _FORMAT_BOUND or name in FOREIGN or (holds_jaxpr and name not in _COMBINING)


def _may_leave_its_format(eqn: Any) -> bool:
    """e8m0fnu has no zero and no sign, so even an exact op, such as `floor` or `neg`, may have to give NaN."""
    return any(getattr(var.aval, "dtype", None) == jnp.float8_e8m0fnu for var in eqn.outvars)


def _holds(target: Any, source: Any) -> bool:
    """Whether both are floats, and a cast from `source` to `target` never rounds."""
    if not (is_inexact(target) and is_inexact(source)):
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


def _wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widen_args(args: Sequence[Any]) -> list[Any]:
    return [_widen_on_host(x) if is_inexact(x) else x for x in args]


def _widen_on_host(x: Any) -> Any:
    """NumPy keeps subnormals, and leaves XLA less to compile."""
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return np.asarray(x).astype(_wide_dtype(x.dtype))


def _widen(x: Any) -> Any:
    if is_inexact(x) and isinstance(x, np.ndarray):
        return jnp.asarray(_widen_on_host(x))
    if is_inexact(x):
        return lax.convert_element_type(x, np.complex128) if x.dtype.kind == "c" else to_float64(x)
    return jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype != jax.dtypes.float0 else x


def _widen_all(values: Sequence[Any]) -> list[Any]:
    return [_widen(x) for x in values]


def _narrow(x: Any, aval: Any) -> Any:
    """Back to the program's own type. A narrow op computes in float32, so that is the first rounding."""
    if not is_inexact(aval):
        return x
    return (to_float32(x) if aval.dtype.itemsize <= 4 else x).astype(aval.dtype)
