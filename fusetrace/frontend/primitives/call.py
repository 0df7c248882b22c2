"""The call primitive: it marks a jaxpr as ours, and keeps doing so under JAX's transformations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.residuals import recompute_cheap_values
from fusetrace.frontend.recursion import deeper_stack


class _CallPrimitive(core.Primitive):
    def is_high(self, *_: Any, call_jaxpr: Jaxpr, **__: Any) -> bool:
        """Whether it holds hijax primitives, which JAX must expand before lowering."""
        return bool(call_jaxpr.is_high)

    def bind_with_trace(self, trace: Any, args: Sequence[Any], avals: Any, params: dict[str, Any], /) -> Any:
        with deeper_stack:
            if type(trace).__module__.startswith("jax._src."):
                return super().bind_with_trace(trace, args, avals, params)  # type: ignore[no-untyped-call]
            # Any other interpreter, such as `jet` or a library's, has no rule for us. It gets the equations inside.
            with core.set_current_trace(trace):
                return _evaluate(*args, **params)


def _evaluate(*args: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
    """One equation at a time. Unlike `jaxpr_as_fun`, this lets `jax_debug_nans` check each."""
    return jax.core.eval_jaxpr(call_jaxpr.jaxpr, call_jaxpr.consts, *args)


call_p: Any = _CallPrimitive("fusetrace_call")
compat.register_call_rules(call_p)
call_p.def_impl(_evaluate)
compat.wrap_jaxpr_rules(call_p, deeper_stack)
compat.register_key_reuse_rule(call_p)
compat.rewrite_before_linearizing(call_p, recompute_cheap_values)

left_to_xla = jax.make_user_context(False)
"""Within `with left_to_xla(True)`, `fusetrace.jit` functions are JAX's alone. JAX's caches keep the two apart."""


def stage(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> Any:
    """`fn(*args, **kwargs)` as one call. Its operands are what `fn` closes over, and then the arguments' leaves."""
    explains, structures = jax.explain_cache_misses.value, []

    @functools.wraps(fn, updated=())
    def explained(*args: Any, **kwargs: Any) -> Any:
        with jax.explain_cache_misses(explains):
            result = fn(*args, **kwargs)
        # `return_shape` would build the result from placeholders, which a pytree's constructor may refuse.
        structures.append(jax.tree.structure(result))
        return result

    # JAX has just explained why it traces the user's function, and would do so again for this trace within that one.
    with deeper_stack, jax.explain_cache_misses(False):
        closed = jax.make_jaxpr(explained)(*args, **kwargs)
    body, consts = compat.open_jaxpr(closed)
    operands = [*consts, *jax.tree.leaves((args, kwargs))]
    results = call_p.bind(*operands, call_jaxpr=compat.close_jaxpr(body), options=options)
    return jax.tree.unflatten(structures[-1], results)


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


def with_options(traced: jax.stages.Traced, options: Options) -> jax.stages.Traced:
    """A traced `fusetrace.jit` function, to be compiled with other options."""
    eqns = [
        eqn.replace(params={**eqn.params, "options": options}) if eqn.primitive is call_p else eqn
        for eqn in traced.jaxpr.eqns
    ]
    return compat.with_jaxpr(traced, compat.replace_in_jaxpr(traced.jaxpr, eqns=eqns))


def without_our_calls(jaxpr: Jaxpr) -> Jaxpr:
    """The same function with JAX's own call in place of ours, at any depth."""

    @functools.cache
    def in_jaxpr(inner: Jaxpr) -> Jaxpr:
        return compat.replace_in_jaxpr(inner, eqns=[in_equation(eqn) for eqn in inner.eqns])

    def in_equation(eqn: Any) -> Any:
        if eqn.primitive is call_p:
            params = {"call_jaxpr": in_jaxpr(eqn.params["call_jaxpr"])}
            return eqn.replace(primitive=core.primitives.closed_call_p, params=params)
        return eqn.replace(params={name: in_parameter(value) for name, value in eqn.params.items()})

    def in_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(in_parameter, value))
        return in_jaxpr(value) if isinstance(value, core.Jaxpr | core.ClosedJaxpr) else value

    return in_jaxpr(jaxpr)


compat.register_checkify_rule(call_p, stage)
