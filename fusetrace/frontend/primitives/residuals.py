"""Chooses what the forward pass of a call saves for its backward pass.

Left alone, JAX saves nearly every intermediate, and each is a store that a fused kernel would not have needed.
We save the results of library calls and reductions, and recompute the elementwise work between them, whatever
it costs: a residual holds its memory until the backward pass, which limits the size of a model. The square of a chain
of products is computed again too, with its reductions, so that the backward pass's kernels can keep it on chip.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.primitives.jaxprs import INLINED, last_uses, piece_of
from fusetrace.ir.dtypes import F32, dtype_of
from fusetrace.ir.tensor_cores import operand_formats
from fusetrace.passes.chains.regions import DEPTHS, least_multiply_adds
from fusetrace.tracer.opaque import FREE, LIBRARY
from fusetrace.tracer.rules import ARRAY_RULES, FAMILIES, TRANSPARENT_RULES

_CHEAP = frozenset().union(
    *(FAMILIES[family] for family in ("elementwise", "data movement", "random numbers")),
    TRANSPARENT_RULES,
    ("gather", "dynamic_slice"),
)
_EXTREMES = ("reduce_max", "reduce_min")
_JAXS_OWN = frozenset().union(ARRAY_RULES, TRANSPARENT_RULES, LIBRARY, FREE)
_BODY_PARAM = {"jit": "jaxpr", "scan": "jaxpr", "shard_map": "jaxpr", "cond": "branches"}
# Control flow would run twice under a checkpoint. With the other two, the user has chosen the residuals.
_KEPT_OUTSIDE = frozenset(("scan", "while", "cond", "shard_map", "remat2", "custom_vjp_call"))

# JAX caches derivatives by the identity of a jaxpr, so one jaxpr must always give the same object.
_rewritten: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()


def recompute_cheap_values(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with each stretch of plain equations under a `jax.checkpoint` that saves the costly ones."""
    if jaxpr not in _rewritten:
        _rewritten[jaxpr] = compat.replace_in_jaxpr(jaxpr, eqns=_checkpointed(compat.open_jaxpr(jaxpr)[0]))
    return _rewritten[jaxpr]


def _checkpointed(jaxpr: Jaxpr) -> list[core.JaxprEqn]:
    if jaxpr.is_high:  # Primitives that users define through `hijax` need not have the rules of a checkpoint.
        return list(jaxpr.eqns)
    last_use = last_uses(jaxpr)
    rewritten: list[core.JaxprEqn] = []
    end = 0
    for is_plain, group in itertools.groupby(jaxpr.eqns, functools.partial(_is_plain, jaxpr)):
        eqns = list(group)
        end += len(eqns)
        if not is_plain:
            rewritten.extend(map(_with_bodies_rewritten, eqns))
            continue
        body = piece_of(jaxpr, eqns, [var for eqn in eqns for var in eqn.outvars if last_use.get(var, -1) >= end])
        policy = _Policy(
            any(each.primitive.name in _EXTREMES for each in compat.all_equations(eqns)), _square_sizes(eqns)
        )
        params = {"jaxpr": body, "prevent_cse": False, "differentiated": False, "policy": policy}
        source, remat_p = compat.without_scopes(eqns[0].source_info), core.primitives.remat_p
        rewritten.append(core.new_jaxpr_eqn(body.invars, body.outvars, remat_p, params, set(), source, eqns[0].ctx))
    return rewritten


def _is_plain(whole: Jaxpr, eqn: core.JaxprEqn) -> bool:
    if eqn.effects or eqn.primitive.name in _KEPT_OUTSIDE:
        return False
    if not all(_survives_saving(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return False
    if _has_users_derivative(eqn) and not _derivative_is_plain(whole, eqn):
        return False
    return all(_is_plain(body, inner) for body in core.jaxprs_in_params(eqn.params) for inner in body.eqns)


def _survives_saving(aval: Any) -> bool:
    """A checkpoint puts what it saves through `reduce_precision`, which refuses complex and overflows in float8."""
    dtype = getattr(aval, "dtype", None)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jnp.inexact):
        return True
    return jax.dtypes.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _has_users_derivative(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" or eqn.primitive.name not in _JAXS_OWN


def _derivative_is_plain(whole: Jaxpr, eqn: core.JaxprEqn) -> bool:
    """A checkpoint would refuse or repeat the effects of a derivative rule, and they show only once it is traced."""
    if eqn.params.get("symbolic_zeros"):
        return False  # The rule may do something else for each set of inputs that is differentiated.
    try:
        first = compat.jvp_of(piece_of(whole, [eqn], eqn.outvars))
        second = compat.jvp_of(first)
    except Exception:  # It may have no derivative, which is no error unless the program asks for one.
        return False
    return not first.effects and not second.effects and _all_survive_saving(first)


def _all_survive_saving(jaxpr: Jaxpr) -> bool:
    return all(
        all(_survives_saving(var.aval) for var in eqn.outvars)
        and all(map(_all_survive_saving, compat.inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
    )


def _with_bodies_rewritten(eqn: core.JaxprEqn) -> Any:
    name = _BODY_PARAM.get(eqn.primitive.name)
    if name is None:
        return eqn
    old = eqn.params[name]
    new = tuple(map(recompute_cheap_values, old)) if isinstance(old, tuple) else recompute_cheap_values(old)
    return eqn.replace(params={**eqn.params, name: new})


def _is_costly(primitive: core.Primitive, /, *operand_types: Any, **params: Any) -> bool:
    if primitive.name in INLINED:
        return any(
            _is_costly(eqn.primitive, **eqn.params) for body in core.jaxprs_in_params(params) for eqn in body.eqns
        )
    return primitive.name not in _CHEAP


def _square_sizes(eqns: Iterable[core.JaxprEqn]) -> frozenset[int]:
    """The sizes of the products that are likely to be chained: some other product has an operand of that size."""
    products: list[tuple[list[Any], Mapping[str, Any]]] = [
        ([var.aval for var in eqn.invars], eqn.params)
        for eqn in compat.all_equations(eqns)
        if eqn.primitive.name == "dot_general"
    ]
    read = {aval.size for avals, _ in products for aval in avals}
    return frozenset(read.intersection(_square_size(avals, params) for avals, params in products)) - {0}


def _square_size(operand_types: Sequence[Any], params: Mapping[str, Any]) -> int:
    """That of a shallow product which is larger than its operands, and which tensor cores can take. Otherwise 0."""
    (left, right), ((summed, _), (batch, _)) = operand_types, params["dimension_numbers"]
    depth, members = (math.prod(left.shape[axis] for axis in axes) for axes in (summed, batch))
    if depth not in DEPTHS or not members or not jnp.issubdtype(left.dtype, jnp.floating):
        return 0
    size: int = left.size * right.size // (depth * depth * members)
    formats = operand_formats(dtype_of(left.dtype), dtype_of(right.dtype), F32, params["precision"])
    return size if formats and size > left.size + right.size and size * depth >= least_multiply_adds(formats[0]) else 0


@dataclass(frozen=True)
class _Policy:
    """Says whether to save an equation's results."""

    saves_matches: bool
    """The gradient of a maximum goes to the elements that equal it, so those are found in the pass that made both."""
    square_sizes: frozenset[int]

    def __call__(self, primitive: core.Primitive, /, *operand_types: Any, **params: Any) -> bool:
        if primitive.name == "dot_general":
            return _square_size(operand_types, params) not in self.square_sizes
        reads_a_square = any(getattr(each, "size", 0) in self.square_sizes for each in operand_types)
        if primitive.name in (*_EXTREMES, "reduce_sum", "eq", *INLINED) and reads_a_square:
            return False
        is_match = (
            self.saves_matches and primitive.name == "eq" and jnp.issubdtype(operand_types[0].dtype, jnp.floating)
        )
        return is_match or _is_costly(primitive, *operand_types, **params)
