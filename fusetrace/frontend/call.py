"""The call primitive: it marks a jaxpr as ours, and keeps doing so under JAX's transformations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.options import Options
from fusetrace.frontend.residuals import recompute_cheap_values

call_p = core.Primitive("fusetrace_call")
compat.register_call_rules(call_p)
compat.rewrite_before_linearizing(call_p, recompute_cheap_values)

left_to_xla = jax.make_user_context(False)
"""Within `with left_to_xla(True)`, `fusetrace.jit` functions are JAX's alone. JAX's caches keep the two apart."""


def stage(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
    """`fn(*args, **kwargs)` as one call. Its operands are what `fn` closes over, and then the arguments' leaves."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
    body, consts = compat.open_jaxpr(closed)
    operands = [*consts, *jax.tree.leaves((args, kwargs))]
    results = call_p.bind(*operands, call_jaxpr=compat.close_jaxpr(body), options=options)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def wrap_body(body: Jaxpr, options: Options) -> Jaxpr:
    """A jaxpr of the same type and kind as `body`, whose one equation is a call of it."""
    if not body.eqns:
        return body
    inner, _ = compat.open_jaxpr(body)
    results = [core.Var(result.aval) for result in inner.outvars]
    params = {"call_jaxpr": compat.close_jaxpr(inner), "options": options}
    first = inner.eqns[0]
    source = compat.without_scopes(first.source_info)
    call = core.new_jaxpr_eqn(inner.invars, results, call_p, params, inner.effects, source, first.ctx)
    return compat.replace_in_jaxpr(body, eqns=[call], outvars=results)


compat.register_checkify_rule(call_p, stage)
