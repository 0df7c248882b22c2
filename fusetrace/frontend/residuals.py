"""Chooses what the forward pass of a call saves for its backward pass.

Left alone, JAX saves nearly every intermediate, and each is a store that a fused kernel would not have needed.
We save the results of library calls and reductions, and recompute the cheap values between them.
"""

import itertools
import weakref
from typing import Any

from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.jaxprs import INLINED, last_uses, piece_of
from fusetrace.tracer.rules import FAMILIES, TRANSPARENT_RULES

_CHEAP = frozenset().union(
    *(FAMILIES[family] for family in ("elementwise", "data movement", "random numbers")),
    TRANSPARENT_RULES,
    ("gather", "dynamic_slice"),
)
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
    for is_plain, group in itertools.groupby(jaxpr.eqns, _is_plain):
        eqns = list(group)
        end += len(eqns)
        if not is_plain:
            rewritten.extend(map(_with_bodies_rewritten, eqns))
            continue
        body = piece_of(jaxpr, eqns, [var for eqn in eqns for var in eqn.outvars if last_use.get(var, -1) >= end])
        params = {"jaxpr": body, "prevent_cse": False, "differentiated": False, "policy": _is_costly}
        source, remat_p = compat.without_scopes(eqns[0].source_info), core.primitives.remat_p
        rewritten.append(core.new_jaxpr_eqn(body.invars, body.outvars, remat_p, params, set(), source, eqns[0].ctx))
    return rewritten


def _is_plain(eqn: core.JaxprEqn) -> bool:
    if eqn.effects or eqn.primitive.name in _KEPT_OUTSIDE:
        return False
    return all(_is_plain(inner) for body in core.jaxprs_in_params(eqn.params) for inner in body.eqns)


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
