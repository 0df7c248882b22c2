"""Primitives that add no node: calls, which are inlined, and identities."""

from collections.abc import Sequence
from typing import Any

import jax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Call
from fusetrace.ir.pairs import complex_positions
from fusetrace.tracer.avals import HANDLE, physical_dtype
from fusetrace.tracer.equation import Equation, Inexpressible, Rule

_CALLS = """call closed_call composite custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr fusetrace_call jit
    linear_call remat_opt"""
_IDENTITIES = "copy name pvary random_clone random_unwrap random_wrap stage stop_gradient"
_CALLEE_PARAMS = ("call_jaxpr", "jaxpr", "call", "callee", "fwd_jaxpr")


def call(b: Builder, eq: Equation) -> Sequence[int]:
    callee = next(eq.params[name] for name in _CALLEE_PARAMS if name in eq.params)
    return eq.importer.inline(callee, eq.operands)


def checkpoint(b: Builder, eq: Equation) -> Sequence[int]:
    """A backward pass's copy of the forward pass. As in JAX, a barrier keeps it from being merged with the original."""
    asked = eq.params["prevent_cse"]
    flags = asked if isinstance(asked, tuple) else (asked,) * len(eq.operands)
    avals = [atom.aval for atom in eq.eqn.invars]
    hidden = [
        position
        for position, aval in enumerate(avals)
        if eq.params["differentiated"] and flags[position] and physical_dtype(aval).kind != "foreign"
    ]
    operands = list(eq.operands)
    if hidden:
        barrier = Call(
            shape=(), dtype=NO_VALUE, operands=tuple(operands[each] for each in hidden), primitive="checkpoint",
            role="free", params="", serial=next(eq.importer.serials), bind=_barrier,
            complex_operands=complex_positions(avals[each] for each in hidden),
        )  # fmt: skip
        barrier_id = b.add(barrier)
        for number, position in enumerate(hidden):
            operands[position] = b.result(barrier_id, number, b[operands[position]])
    return eq.importer.inline(eq.params["jaxpr"], operands)


def _barrier(*values: Any) -> Sequence[Any]:
    return tuple(jax.lax.optimization_barrier(values))


def linear_solve(b: Builder, eq: Equation) -> Sequence[int]:
    """Of its four functions only `solve` ever runs: the others are there for derivatives."""
    counts = eq.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    arguments = eq.operands[start : start + counts.solve] + eq.operands[sum(counts) :]
    return eq.importer.inline(eq.params["jaxprs"].solve, arguments)


def high_level(b: Builder, eq: Equation) -> Sequence[int]:
    """A primitive that JAX expands into ordinary ones just before lowering, such as `searchsorted` in 0.12."""
    eqn = eq.eqn
    if any(physical_dtype(atom.aval) == HANDLE for atom in (*eqn.invars, *eqn.outvars)):
        raise Inexpressible("it takes or returns something other than arrays")
    with eqn.ctx.manager:
        expand = jax.make_jaxpr(lambda *operands: eqn.primitive.to_lojax(*operands, **eqn.params))
        expansion = expand(*(atom.aval for atom in eqn.invars))
    return eq.importer.inline(expansion, eq.operands)


def device_put(b: Builder, eq: Equation) -> Sequence[int]:
    if any(device is not None for device in eq.params["devices"]):
        raise Inexpressible("it names a device")
    return eq.operands


RULES: dict[str, Rule] = {
    **dict.fromkeys(_CALLS.split(), call),
    **dict.fromkeys(_IDENTITIES.split(), lambda b, eq: eq.operands),
    "call_hi_primitive": high_level,
    "custom_linear_solve": linear_solve,
    "device_put": device_put,
    "remat2": checkpoint,
    "tie": lambda b, eq: eq.operands[1],
}
