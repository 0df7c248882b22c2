"""Every difference between the supported JAX versions, and every use of JAX's private modules."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify, config, core, dispatch, source_info_util, util
from jax._src.interpreters import ad, batching, mlir, pxla, remat
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import special
from jax._src.random import core as random_core
from jax._src.random import prng
from jax._src.state import discharge
from jax.experimental.key_reuse import _core as key_reuse
from jax.extend import core as extend_core

Jaxpr = Any
"""An open or a closed jaxpr. They are two classes in JAX 0.10, and one from 0.11 on."""

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__[:2])

jax_jit = jax.jit
"""JAX's own, even if a program later puts `fusetrace.jit` in its place."""

_JITTED = type(jax.numpy.sin)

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


def all_equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """These, and those of their inner jaxprs."""
    for eqn in eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner.eqns)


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


def function_name(fn: Callable[..., Any]) -> str:
    """The name that `jax.jit` gives to a callable."""
    return util.fun_name(fn)


def is_jitted(fn: object) -> bool:
    """Whether `jax.jit` made it."""
    return isinstance(fn, _JITTED)


def origin_of(jaxpr: Jaxpr) -> tuple[str, str]:
    """The name of the function that a closed jaxpr was traced from, and its file, which may be empty."""
    about = (jaxpr.jaxpr if JAX_VERSION < (0, 11) else jaxpr).debug_info
    return about.func_name, about.func_filename or ""


def rewrite_before_lowering(rewrite: Callable[[Jaxpr], Jaxpr]) -> None:
    """Have JAX lower `rewrite(jaxpr)` for each outermost `jax.jit` that is to run in this process."""
    lower = pxla.lower_sharding_computation

    @functools.wraps(lower)
    def rewriting(jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        is_for_elsewhere = kwargs["lowering_platforms"] or kwargs["lowering_parameters"].for_export
        return lower(jaxpr if is_for_elsewhere else rewrite(jaxpr), *args, **kwargs)

    pxla.lower_sharding_computation = rewriting


def is_eager() -> bool:
    """Whether operations run at once, with no trace or transformation in progress."""
    return core.trace_state_clean()


def is_making_jaxpr() -> bool:
    """Whether operations go straight into a jaxpr, as they do in a function that `jax.jit` traces."""
    return isinstance(core.trace_ctx.trace, pe.DynamicJaxprTrace)


def in_pallas_kernel() -> bool:
    """Whether the body of a Pallas kernel is being traced."""
    if (pallas := sys.modules.get("jax._src.pallas.core")) is None:
        return False
    if JAX_VERSION < (0, 12):
        return pallas._pallas_tracing_env.grid_context is not None
    return pallas._grid_context.value is not None


def with_current_settings(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, to run later under the mesh and the values of JAX's flags that hold now, such as `jax_enable_x64`."""
    flags, mesh = list(config.config_states.values()), jax.sharding.get_abstract_mesh()
    values = [flag.value for flag in flags]

    def run(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for flag, value in zip(flags, values, strict=True):
                if flag.value is not value:
                    stack.callback(flag.set_local, flag.swap_local(value))
            if jax.sharding.get_abstract_mesh() != mesh:
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            return fn(*args)

    return run


def fields_of(stage_class: Any) -> Sequence[str]:
    """The names of what a `Traced`, a `Lowered` or a `Compiled` of `jax.stages` holds."""
    return [*stage_class.__slots__, *(["_call"] if stage_class is jax.stages.Compiled else [])]


def copy_stage(stage: Any, subclass_instance: Any) -> None:
    for name in fields_of(type(stage)):
        setattr(subclass_instance, name, getattr(stage, name))


def with_jaxpr(traced: jax.stages.Traced, jaxpr: Jaxpr) -> jax.stages.Traced:
    """A traced function with another jaxpr of the same type."""
    changed = copy.copy(traced)
    changed._params, changed._lojax = {**traced._params, "jaxpr": jaxpr}, None
    return changed


def jvp_of(jaxpr: Jaxpr) -> Jaxpr:
    """The forward derivative of an open jaxpr with respect to all of its floating-point inputs."""
    perturbed = [var.aval.to_tangent_aval().dtype != jax.dtypes.float0 for var in jaxpr.invars]
    return ad.jvp_jaxpr(close_jaxpr(jaxpr), perturbed, False)[0]


def cache_while_alive(function: Callable[..., Any], size: int, by_settings: bool = True) -> Callable[..., Any]:
    """An LRU cache that holds its first argument weakly and obeys `clear_caches`. JAX's settings may be in its key."""
    return util.weakref_lru_cache(function, maxsize=size, trace_context_in_key=by_settings)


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


def wrap_jaxpr_rules(primitive: core.Primitive, wrap: Callable[[Any], Any]) -> None:
    """Decorate those of a call primitive's rules that JAX applies to an equation, without binding it."""
    tables: list[dict[Any, Any]] = [
        pe.dce_rules,
        pe.partial_eval_jaxpr_custom_rules,
        ad.fancy_transposes,
        core.custom_typechecks,
    ]
    for table in tables:
        table[primitive] = wrap(table[primitive])


def register_key_reuse_rule(primitive: core.Primitive) -> None:
    """Have `jax_debug_key_reuse` look inside a call primitive."""
    key_reuse.key_reuse_signatures[primitive] = key_reuse.dynamic_key_reuse_signature(
        lambda eqn: key_reuse.jaxpr_type_signature(open_jaxpr(eqn.params["call_jaxpr"])[0])
    )


def register_rules_of_imported_tools(primitive: core.Primitive) -> None:
    """Have `sparsify` and Pallas's `estimate_cost` look inside a call primitive, if the program has imported them.

    We do not import them ourselves, since that is slow, and the first needs SciPy.
    """
    if sparse := sys.modules.get("jax.experimental.sparse.transform"):

        def inline(environment: Any, *operands: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
            return sparse.eval_sparse(call_jaxpr.jaxpr, call_jaxpr.consts, operands, environment)

        sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = inline
    if costs := sys.modules.get("jax._src.pallas.cost_estimate"):
        costs.register_cost_rule(primitive, lambda ctx, call_jaxpr, **_: costs._pjit_cost_rule(ctx, jaxpr=call_jaxpr))


def register_call_rules(primitive: core.Primitive) -> None:
    """Make `primitive(*args, call_jaxpr=closed, **params)` a call that every transformation passes through.

    A transformed call is the same primitive with the same other parameters, around the transformed jaxpr.
    """
    if JAX_VERSION >= (0, 11):
        getattr(extend_core, "register_call_primitive_rules")(primitive)  # noqa: B009 - 0.10 has no such name
        return
    primitive.multiple_results = True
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
    primitive.to_lojax = rules.to_lojax  # type: ignore[method-assign]
    pe.custom_staging_rules[primitive] = rules.stage
    remat.rules[primitive] = rules.remat
    core.custom_typechecks[primitive] = rules.typecheck
    tables: list[dict[Any, Any]] = [pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]
    for table in tables:
        table[primitive] = table[core.closed_call_p]


class _CallRules:
    """The transformation rules of a call primitive on JAX 0.10, which exports none."""

    def __init__(self, primitive: core.Primitive) -> None:
        self.primitive = primitive
        self.bind: Callable[..., Any] = primitive.bind

    def typecheck(self, context: Any, *atoms: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
        return core._check_call(context, self.primitive, atoms, {"call_jaxpr": call_jaxpr.jaxpr})

    def stage(self, trace: Any, source_info: Any, *args: Any, **params: Any) -> Any:
        """A mutable hijax value, such as a `Box`, leaves the call with the type that the body gave it."""
        results = trace.default_process_primitive(self.primitive, args, params, source_info=source_info)
        for var, arg in zip(params["call_jaxpr"].jaxpr.invars, args, strict=True):
            if var.initial_qdd:
                arg.aval_mutable_qdd.mutable_qdd.update(var.final_qdd)
        return results

    def to_lojax(self, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> list[Any]:
        """The same call with its hijax primitives expanded, and with arrays in place of its hijax values."""
        types = zip(call_jaxpr.in_aval_qdds, args, strict=True)
        arrays = [aval.read_loval_in(arg) if aval.has_qdd else aval.lower_val(arg) for aval, arg in types]
        array_types = [[jax.typeof(array) for array in each] for each in arrays]
        expanded, result_types = pe.lower_jaxpr(call_jaxpr, jax._src.tree_util.FlatTree.flatten((array_types, {})))
        flat = self.bind(*(array for each in arrays for array in each), call_jaxpr=expanded, **params)
        mutations, results = result_types.update(flat).unpack()
        for aval, arg, mutation in zip(call_jaxpr.final_aval_qdds, args, mutations.unpack(), strict=True):
            if aval.has_qdd:
                aval.aval.update_from_loval2(aval.qdd, arg, mutation)
        return [aval.raise_val2(each) for aval, each in zip(call_jaxpr.out_avals, results.unpack(), strict=True)]

    def remat(self, policy: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        forward, again, _ = remat.remat_jaxpr(call_jaxpr, policy)
        results, count = self.bind(*args, call_jaxpr=forward, **params), len(call_jaxpr.out_avals)
        return results[:count], functools.partial(self.bind, *results[count:], call_jaxpr=again, **params)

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
