"""How XLA compiles the references: without its known fault, and quickly where compiling is most of the cost."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.tracer.opaque import LIBRARY, ROUNDING_FAMILIES

WITHOUT_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
"""Before JAX 0.12, XLA hands large reductions on the CPU to a library whose `max` and `min` drop NaN."""

KEEPING_CASTS = {"xla_allow_excess_precision": False}
"""XLA would otherwise drop a narrowing cast when a cast back follows it."""

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_SMALL_ELEMENTS = 1 << 20
_ELEMENTS_PER_EQUATION = 1 << 16
_FEW_EQUATIONS = 300
_FEW_SHIFTS = 8
_NARROW_TYPES = ("float8", "float4", "int4", "uint4")


def jit_reference(fn: Callable[..., Any], args: Sequence[Any], *, exact: bool = False) -> Callable[..., Any]:
    """`jax.jit(fn)`. Unless its very bits are wanted, it is not optimised for arguments that are small."""
    if exact or sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args)) > _SMALL_ELEMENTS:
        return jax.jit(fn, compiler_options=WITHOUT_YNNPACK)
    return jax.jit(fn, compiler_options=quick_options(jax.jit(fn).trace(*args).jaxpr))


def quick_options(jaxpr: Jaxpr) -> dict[str, Any]:
    """For code that runs only a few times."""
    return WITHOUT_YNNPACK | _UNOPTIMISED | (compat.OLD_CPU_EMITTERS if _suits_the_old_emitters(jaxpr) else {})


def options_for_many_runs(jaxpr: Jaxpr) -> dict[str, Any]:
    """For code that may run dozens of times: optimised if that is likely to take less time in all.

    That is never so with XLA's newer emitters: LLVM can take many minutes on what they make of an attention layer.
    """
    if not (compat.OLD_CPU_EMITTERS and _suits_the_old_emitters(jaxpr)):
        return quick_options(jaxpr)
    elements = sum(getattr(var.aval, "size", 0) for eqn in compat.all_equations(jaxpr.eqns) for var in eqn.outvars)
    is_large = elements > _ELEMENTS_PER_EQUATION * sum(1 for _ in compat.all_equations(jaxpr.eqns))
    return {key: value for key, value in quick_options(jaxpr).items() if not (is_large and key in _UNOPTIMISED)}


def has_rounding_library_call(jaxpr: Jaxpr) -> bool:
    return any(LIBRARY.get(eqn.primitive.name) in ROUNDING_FAMILIES for eqn in compat.all_equations(jaxpr.eqns))


def _suits_the_old_emitters(jaxpr: Jaxpr) -> bool:
    """They get some casts to narrow types wrong, and take exponential time over a chain of pads and slices."""
    eqns = list(itertools.islice(compat.all_equations(jaxpr.eqns), _FEW_EQUATIONS + 1))
    dtypes = {str(getattr(atom.aval, "dtype", "")) for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)}
    shifts = sum(eqn.primitive.name in ("pad", "concatenate", "slice", "split") for eqn in eqns)
    is_narrow = any(dtype.startswith(_NARROW_TYPES) for dtype in dtypes)
    return len(eqns) <= _FEW_EQUATIONS and shifts <= _FEW_SHIFTS and not is_narrow
