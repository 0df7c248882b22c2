"""Every difference between the supported JAX versions, and every use of JAX's private modules."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import checkify, core, dispatch, source_info_util, util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import special
from jax._src.random import core as random_core
from jax._src.random import prng
from jax._src.state import discharge
from jax.extend import core as extend_core

Jaxpr = Any
"""An open or a closed jaxpr. They are two classes in JAX 0.10, and one from 0.11 on."""

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__[:2])

ArrayImpl: type = jax._src.array.ArrayImpl
"""The class of concrete JAX arrays. Comparing types with it is much quicker than `isinstance(x, jax.Array)`."""

OLD_CPU_EMITTERS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if JAX_VERSION < (0, 11) else {}
"""XLA's options for its earlier code generator, which compiles four times as fast, where it still has that."""


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """An open jaxpr whose leading inputs are the constants of `jaxpr`, and the values that it holds for them."""
    consts = list(getattr(jaxpr, "consts", ()))
    inner: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return (pe.convert_constvars_jaxpr(inner) if inner.constvars else inner), consts


def inner_jaxprs(eqn: Any) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    return list(core.jaxprs_in_params(eqn.params))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried. The rest are scanned over."""
    body = eqn.params["jaxpr"]
    # What is scanned over, and what is stacked, has one more axis outside the body than inside.
    whole = sum(atom.aval.ndim == aval.ndim for atom, aval in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(var.aval.ndim == aval.ndim for var, aval in zip(eqn.outvars, body.out_avals, strict=True))
    return whole - carried, carried


def close_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """An open jaxpr without constants, in the form that a call primitive takes."""
    return pe.close_jaxpr(jaxpr)


def replace_in_jaxpr(jaxpr: Jaxpr, **fields: Any) -> Jaxpr:
    """A copy with other equations or outputs. It is open or closed as `jaxpr` is, and keeps its constants."""
    if JAX_VERSION < (0, 11) and hasattr(jaxpr, "consts"):
        return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(**fields))
    return jaxpr.replace(**fields)


def without_scopes(source_info: Any) -> Any:
    """An equation's source, for a call that is put around it. JAX would repeat the call's scopes on all inside."""
    return source_info.replace(name_stack=source_info_util.new_name_stack())


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr with its mutable arrays turned into values, as `jax.jit` does before it lowers one."""
    return discharge.discharge_state(jaxpr)


def on_key_words(eqn: Any, generator: Any) -> Callable[..., Any]:
    """JAX's own definition of a primitive that makes or uses keys, as a function of the keys' uint32 words."""
    name, key_shape = eqn.primitive.name, eqn.invars[0].aval.shape
    params = {key: value for key, value in eqn.params.items() if key != "out_sharding"}
    if name in ("random_gamma", "random_poisson"):
        sample = getattr(random_core, f"{name.removeprefix('random')}_impl{'_local' * (JAX_VERSION >= (0, 12))}")
        params.update({"use_vmap": True} if name == "random_gamma" else {})
        return lambda words, shape_parameter: sample(prng.random_wrap(words, impl=generator), shape_parameter, **params)
    definition = getattr(prng, f"{name}_impl_base")
    if name == "random_seed":
        return functools.partial(definition, **params)
    if name == "random_fold_in":
        return lambda words, data: definition(generator, words, data, key_shape)
    return lambda words: definition(generator, words, len(key_shape), **params)


def key_implementation(aval: Any) -> Any:
    return aval.dtype._impl


def manual_axes(eqn: Any) -> frozenset[Any]:
    """The mesh axes that a `shard_map` makes manual."""
    return frozenset(eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes")))


def uses_legacy_threefry(eqn: Any) -> bool:
    """Whether `jax_threefry_partitionable` was off when the equation was traced."""
    with eqn.ctx.manager:
        return not jax.threefry_partitionable.value


def elementwise_definition(name: str) -> Callable[..., Any]:
    """The Python function by which JAX 0.12 lowers a primitive, for float32 or float64 operands of one shape."""
    definition: Callable[..., Any]
    if name == "random_gamma_grad":
        definition = special.random_gamma_grad
    else:
        module = importlib.import_module("jax._src.lax.trig" if name.endswith("pi") else "jax._src.lax.exp_log")
        definition = getattr(module, f"_{name}_impl")
    return definition


def portable_lowering(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The primitive's lowering rule, or None if it has none or has a special one for the CPU or for CUDA."""
    if any(primitive in mlir._platform_specific_lowerings.get(platform, ()) for platform in ("cpu", "cuda")):
        return None
    entry = mlir._lowerings.get(primitive)
    return entry.rule if entry else None


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and the names that a `jax.jit` function treats as static, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def cache_while_alive(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """An LRU cache that holds its first argument weakly, is keyed by JAX's settings too, and obeys `clear_caches`."""
    return util.weakref_lru_cache(function, maxsize=size)


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def require_devices_when_lowering(primitive: core.Primitive) -> None:
    """Have JAX tell the primitive's lowering rule which devices the program is for."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def rewrite_before_linearizing(primitive: core.Primitive, rewrite: Callable[[Jaxpr], Jaxpr]) -> None:
    """Have reverse-mode differentiation of a call primitive see `rewrite(call_jaxpr)`."""
    linearize = ad.primitive_linearizations[primitive]
    ad.primitive_linearizations[primitive] = lambda *args, call_jaxpr, **params: linearize(
        *args, call_jaxpr=rewrite(call_jaxpr), **params
    )


def register_checkify_rule(primitive: core.Primitive, stage: Callable[..., Any]) -> None:
    """Have `checkify` reach into a call primitive. `stage(fn, args, kwargs, **params)` makes a new call."""

    def rule(*args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        count = 1 if JAX_VERSION >= (0, 11) else 0
        context, (error, enabled, *operands) = args[:count], args[count:]
        checked = functools.partial(checkify.checkify_jaxpr, *context, call_jaxpr, enabled)
        return stage(checked, (error, *operands), {}, **params)

    checkify.error_checks[primitive] = rule


def register_call_rules(primitive: core.Primitive) -> None:
    """Make `primitive(*args, call_jaxpr=closed, **params)` a call that every transformation passes through.

    A transformed call is the same primitive with the same other parameters, around the transformed jaxpr.
    """
    if JAX_VERSION >= (0, 11):
        getattr(extend_core, "register_call_primitive_rules")(primitive)  # noqa: B009 - 0.10 has no such name
        return
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, call_jaxpr, **_: core.jaxpr_as_fun(call_jaxpr)(*args))
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, core.positional_effects(call_jaxpr))
    )
    rules = _CallRules(primitive)
    ad.primitive_jvps[primitive] = rules.jvp
    ad.primitive_linearizations[primitive] = rules.linearize
    ad.fancy_transposes[primitive] = rules.transpose
    batching.fancy_primitive_batchers[primitive] = rules.batch
    pe.custom_partial_eval_rules[primitive] = rules.partial_eval
    discharge.register_discharge_rule(primitive)(rules.discharge)
    tables: list[dict[Any, Any]] = [core.custom_typechecks, pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]
    for table in tables:
        table[primitive] = table[core.closed_call_p]


class _CallRules:
    """The transformation rules of a call primitive on JAX 0.10, which exports none."""

    def __init__(self, primitive: core.Primitive) -> None:
        self.primitive = primitive
        self.bind: Callable[..., Any] = primitive.bind

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        nonzero = [type(tangent) is not ad.Zero for tangent in tangents]
        jvp_jaxpr, nonzero_out = ad.jvp_jaxpr(call_jaxpr, nonzero, False)
        results = self.bind(*primals, *_select(nonzero, tangents), call_jaxpr=jvp_jaxpr, **params)
        count = len(nonzero_out)
        return results[:count], _fill(nonzero_out, results[count:], _zero_tangents(call_jaxpr))

    def linearize(self, is_vjp: bool, nonzero: Sequence[bool], *primals: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        forward, _, nonzero_out, forwarded, linear = ad.linearize_jaxpr(call_jaxpr, nonzero, is_vjp=is_vjp)
        results = self.bind(*primals, call_jaxpr=forward, **params)
        count = len(nonzero_out)

        def tangent_call(residuals: Sequence[Any], *tangents: Any) -> list[Any]:
            operands = map(ad.instantiate_zeros, _select(nonzero, tangents))
            tangents_out = self.bind(*residuals, *operands, call_jaxpr=linear, **params)
            return _fill(nonzero_out, tangents_out, _zero_tangents(call_jaxpr))

        residuals = _residuals(forwarded, [*call_jaxpr.consts, *primals], results[count:])
        return results[:count], nonzero_out, residuals, tangent_call

    def transpose(self, cotangents: Sequence[Any], *args: Any, call_jaxpr: Jaxpr, **params: Any) -> None:
        known, specs = ad.project_accums(args)
        operands, tree = jax.tree.flatten((known, cotangents))
        transposed, out_tree = jax._src.pjit._transpose_jaxpr_fancy(
            call_jaxpr, tree, tuple(map(jax.typeof, operands)), specs
        )
        results = out_tree.unflatten(self.bind(*operands, call_jaxpr=transposed, **params))
        for arg, cotangent in zip(args, results, strict=True):
            if isinstance(arg, ad.ValAccum):
                arg.accum(cotangent)

    def batch(self, axis: Any, args: Sequence[Any], dims: Sequence[Any], *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        batched, dims_out = batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
        return self.bind(*args, call_jaxpr=batched, **params), list(dims_out)

    def partial_eval(self, trace: Any, *tracers: Any, call_jaxpr: Jaxpr, **params: Any) -> list[Any]:
        unknown = [not tracer.pval.is_known() for tracer in tracers]
        now, later, unknown_out, _, forwarded = pe.partial_eval_jaxpr_nounits_fwd(call_jaxpr, unknown, False)
        known = [tracer.pval.get_known() for tracer in tracers if tracer.pval.is_known()]
        results = self.bind(*known, call_jaxpr=now, **params)
        count = list(unknown_out).count(False)
        residuals = _residuals(forwarded, [*call_jaxpr.consts, *known], results[count:])
        operands = [*map(trace.new_instantiated_const, residuals), *_select(unknown, tracers)]
        staged = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in later.out_avals]
        recipe = pe.new_eqn_recipe(
            trace,
            operands,
            staged,
            self.primitive,
            dict(params, call_jaxpr=later),
            core.positional_effects(later),
            jax._src.source_info_util.current(),
        )
        for tracer in staged:
            tracer.recipe = recipe
        if jax._src.effects.partial_eval_kept_effects.filter_in(later.effects):
            trace.effect_handles.append(pe.EffectHandle(operands, recipe))
        sources = iter(results[:count]), iter(staged)
        return [next(sources[is_unknown]) for is_unknown in unknown_out]

    def discharge(self, avals: Sequence[Any], avals_out: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        results = self.bind(*args, call_jaxpr=without_refs(call_jaxpr), **params)
        is_ref = [isinstance(aval, jax.ref.AbstractRef) for aval in avals]
        return _fill(is_ref, results[len(avals_out) :], [None] * len(avals)), results[: len(avals_out)]


def _select(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value for value, chosen in zip(values, mask, strict=True) if chosen]


def _fill(mask: Sequence[bool], values: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
    """`defaults`, with `values` in the places where `mask` is set."""
    take = functools.partial(next, iter(values))
    return [take() if chosen else default for chosen, default in zip(mask, defaults, strict=True)]


def _zero_tangents(jaxpr: Jaxpr) -> list[Any]:
    return [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]


def _residuals(forwarded: Sequence[int | None], inputs: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
    """Each residual is the input that `forwarded` names, or else the next computed value."""
    passed_on = [None if position is None else inputs[position] for position in forwarded]
    return _fill([position is None for position in forwarded], computed, passed_on)
