"""The jaxprs that call-like primitives run, so that an evaluation can follow them inside."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusetrace.compat import Jaxpr

_CALLS = """call closed_call composite core_call custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr
    fusetrace_call jit linear_call remat2 remat_opt"""
_CALLEE_PARAMS = ("call_jaxpr", "jaxpr", "call", "callee", "fwd_jaxpr")


def callee(eqn: Any, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]] | None:
    """The jaxpr that gives the equation's results, and its arguments. None if the equation is not a call."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS.split():
        return next(params[key] for key in _CALLEE_PARAMS if key in params), list(operands)
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        start = counts.matvec + counts.vecmat
        return params["jaxprs"].solve, [*operands[start : start + counts.solve], *operands[sum(counts) :]]
    if name == "call_hi_primitive" and _computes_floats_from_arrays(eqn):
        expand = jax.make_jaxpr(lambda *operands: eqn.primitive.to_lojax(*operands, **params))
        return expand(*(atom.aval for atom in eqn.invars)), list(operands)
    return None


def _computes_floats_from_arrays(eqn: Any) -> bool:
    if not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars)):
        return False
    return any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in eqn.outvars)
