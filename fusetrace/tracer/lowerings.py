"""Primitives that another library defines in terms of JAX, such as Equinox's and Lineax's.

If a primitive's lowering is `mlir.lower_fun(function)`, or only hands back operands, it means the same on every device,
and its definition is inlined. Any other lowering writes StableHLO itself, and stays with XLA.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fusetrace import compat
from fusetrace.tracer.avals import HANDLE, physical_dtype, physical_shape
from fusetrace.tracer.equation import Equation, Inexpressible

_LOWER_FUN_CODE = mlir.lower_fun(int).__code__


def is_defined_by_a_library(eq: Equation) -> bool:
    """True if the primitive lowers to a function from outside JAX. Its name may then be anything, even one of JAX's."""
    function = _lowered_function(compat.portable_lowering(eq.eqn.primitive))
    while isinstance(function, functools.partial):
        function = function.func
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return function is not None and package not in ("jax", "fusetrace")


def inline_lowering(eq: Equation) -> Sequence[int]:
    """The results of the equation, by the definition in its lowering."""
    eqn, lowering = eq.eqn, compat.portable_lowering(eq.eqn.primitive)
    if lowering is None or any(physical_dtype(atom.aval) == HANDLE for atom in (*eqn.invars, *eqn.outvars)):
        raise Inexpressible(f"there is no rule for {eq.name}")
    if function := _lowered_function(lowering):
        results = eq.importer.inline(_trace(function, eqn), eq.operands)
    else:
        results = _operands_handed_back(lowering, eq)
    nodes = [eq.importer.builder[result] for result in results]
    declared = [(physical_shape(var.aval), physical_dtype(var.aval)) for var in eqn.outvars]
    if [(node.shape, node.dtype) for node in nodes] != declared:
        raise Inexpressible(f"the lowering of {eq.name} gives other types than the primitive declares")
    return results


def _lowered_function(lowering: Any) -> Callable[..., Any] | None:
    """The function that `mlir.lower_fun` made this lowering from, if it did."""
    if isinstance(lowering, functools.partial) and not lowering.args:
        function = _lowered_function(lowering.func)
        return function and functools.partial(function, **lowering.keywords)
    if getattr(lowering, "__code__", None) is not _LOWER_FUN_CODE:
        return None
    return inspect.getclosurevars(lowering).nonlocals.get("fun")


def _trace(function: Callable[..., Any], eqn: Any) -> compat.Jaxpr:
    try:
        with eqn.ctx.manager:
            trace = jax.make_jaxpr(lambda *operands: function(*operands, **eqn.params))
            definition = trace(*(atom.aval for atom in eqn.invars))
    except Exception as error:
        # If the equation is live, JAX meets the same error when it lowers it, and reports it as the library meant.
        raise Inexpressible(f"its lowering raised {type(error).__name__}") from error
    return compat.without_refs(definition) if definition.effects else definition


def _operands_handed_back(lowering: Callable[..., Any], eq: Equation) -> list[int]:
    """Runs the lowering on placeholders. It fails if it makes an operation, or asks for more than the types."""
    eqn, placeholders = eq.eqn, [object() for _ in eq.operands]
    operand_of = dict(zip(placeholders, eq.operands, strict=True))
    context = SimpleNamespace(avals_in=[atom.aval for atom in eqn.invars], avals_out=[var.aval for var in eqn.outvars])
    if not eqn.effects:
        # No operation can be made in a context that has no location, so none can reach the module being lowered.
        with contextlib.suppress(Exception), ir.Context():
            return [operand_of[result] for result in lowering(context, *placeholders, **eqn.params)]
    raise Inexpressible(f"there is no rule for {eq.name}")
