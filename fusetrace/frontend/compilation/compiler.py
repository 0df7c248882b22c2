"""From a jaxpr to the stages of its compilation, and the errors and warnings of the `fallback` option."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.errors import CompileError, UnsupportedError
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.call import wrap_body
from fusetrace.ir.nodes import Call, ControlFlow, Graph, Input, Node, Source, array_type
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Evaluate
from fusetrace.ir.target import Target
from fusetrace.passes.manager import run_passes
from fusetrace.pipeline import Pipeline, as_run, pipeline_for_bodies
from fusetrace.runtime import plans
from fusetrace.runtime.backends import checking
from fusetrace.tracer import import_jaxpr

# JAX keeps the executables. This only spares a second run of the passes for `lower` and for shared bodies.
REMEMBERED_COMPILATIONS = 32
_remembered = functools.partial(compat.cache_while_alive, size=REMEMBERED_COMPILATIONS, by_settings=False)


class Stages(Mapping[str, Any]):
    """Each pass's output for one graph, by name and in order."""

    def __init__(self, stages: Mapping[str, Any], bodies: Mapping[int, tuple["Stages", ...]]) -> None:
        self._stages = stages
        self.bodies = bodies
        """By the node of each loop and branch in the last stage, the stages of its bodies."""

    def __getitem__(self, name: str) -> Any:
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"<Stages: {', '.join(self)}>"


def compile_jaxpr(jaxpr: Jaxpr, options: Options, target: Target, platform: str | None = None) -> Stages:
    """The stages of a jaxpr, whose constants become leading inputs. `platform` is where JAX has placed it."""
    platform = platform or _usual_platform(options)
    stages: Stages = _compile_jaxpr(jaxpr, options, target, platform, _circumstances(options))
    _refuse_planned_fallbacks(plan_of(stages), options)
    return stages


def plan_for(jaxpr: Jaxpr, options: Options, target: Target, platform: str | None = None) -> Plan:
    """The plan of `compile_jaxpr`, from the disk cache if no option can change or check what the passes do."""
    if checking() or options.pipeline is not None or options.tuning_file is not None:
        return plan_of(compile_jaxpr(jaxpr, options, target, platform))
    graph = _remembered_graph(jaxpr, options, platform or _usual_platform(options))
    plan = plans.fetch(graph, target, lambda: plan_of(compile_jaxpr(jaxpr, options, target, platform)))
    _refuse_planned_fallbacks(plan, options)
    return plan


def _usual_platform(options: Options) -> str:
    return "cuda" if options.backend != "emulator" and jax.default_backend() == "gpu" else "cpu"


def _refuse_planned_fallbacks(whole: Plan, options: Options) -> None:
    for plan in whole.with_nested():
        refuse_fallbacks((plan.graph[step.node] for step in plan.steps if isinstance(step, Evaluate)), options)


@_remembered
def _remembered_graph(jaxpr: Jaxpr, options: Options, platform: str) -> Graph:
    return trace_graph(jaxpr, options, platform)


def _circumstances(options: Options) -> object:
    """What else decides a compilation: whether it is verified, and the state of the tuning file."""
    if options.tuning_file is None:
        return checking()
    try:
        status = options.tuning_file.stat()
    except OSError:
        return object()  # It may have been deleted so as to tune again.
    return checking(), status.st_mtime_ns, status.st_size


@_remembered
def _compile_jaxpr(jaxpr: Jaxpr, options: Options, target: Target, platform: str, _cache_key: object) -> Stages:
    return compile_graph(_remembered_graph(jaxpr, options, platform), options, target)


def compile_graph(graph: Graph, options: Options, target: Target) -> Stages:
    """Runs the passes on the graph, and then on each body that is left in it."""
    with _without_garbage_collection():
        stages = run_passes(_passes(options), graph, target, verify=checking() or options.pipeline is not None)
    last, plan = list(stages.items())[-1]
    if options.pipeline is not None:
        _require_same_signature(graph, plan.graph)
        options = replace(options, pipeline=pipeline_for_bodies(options.pipeline))
    bodies = {
        node_id: tuple(compile_graph(body, options, target) for body in node.bodies)
        for node_id, node in enumerate(plan.graph.nodes)
        if isinstance(node, ControlFlow)
    }
    body_plans = {node_id: tuple(map(plan_of, each)) for node_id, each in bodies.items()}
    return Stages({**stages, last: replace(plan, bodies=body_plans)}, bodies)


def _passes(options: Options) -> Pipeline:
    return replace(options, pipeline=options.pipeline and as_run(options.pipeline)).passes


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The passes make millions of objects and few cycles, which would take a fifth of its time to look for."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _require_same_signature(traced: Graph, final: Graph) -> None:
    """Each stage is verified alone, so an edit could leave kernels that read past the ends of the real arguments."""
    arguments = {node.position: array_type(node) for node in traced.nodes if isinstance(node, Input)}
    for node in final.nodes:
        if isinstance(node, Input) and array_type(node) != (given := arguments.get(node.position, "missing")):
            raise CompileError(f"the passes take input {node.position} as {array_type(node)}, and it is {given}")
    wanted, made = ([array_type(graph[output]) for output in graph.outputs] for graph in (traced, final))
    if made != wanted:
        raise CompileError(f"the passes give the results ({', '.join(made)}) in place of ({', '.join(wanted)})")


@_without_garbage_collection()
def trace_graph(jaxpr: Jaxpr, options: Options, platform: str | None = None, *, for_sharding: bool = False) -> Graph:
    return import_jaxpr(
        compat.open_jaxpr(jaxpr)[0],
        wrap_body=functools.partial(wrap_body, options=options),
        platform=platform or _usual_platform(options),
        for_sharding=for_sharding,
        matmul=options.matmul,
    )


def plan_of(stages: Stages) -> Plan:
    plan: Plan = list(stages.values())[-1]
    return plan


def describe(primitive: str, source: Source | None) -> str:
    """Names an operation and the user's line that it came from."""
    return f"`{primitive}`" + (f" at {source} (`{source.text}`)" if source else "")


def function_name(jaxpr: Jaxpr) -> str:
    return str(compat.open_jaxpr(jaxpr)[0].debug_info.func_src_info)


def refuse_fallbacks(nodes: Iterable[Node], options: Options) -> None:
    """Under fallback="error", raises `UnsupportedError` for the first fallback. `Lowered.fallbacks` lists them."""
    for node in nodes:
        if isinstance(node, Call) and node.role == "fallback" and options.fallback == "error":
            raise _unsupported(describe(node.primitive, node.source), node.reason)


def report_fallback(what: str, reason: str, options: Options) -> None:
    """For a fallback that the devices or the limits cause, and that is not a node: a warning or an error."""
    if options.fallback == "error":
        raise _unsupported(what, reason)
    warnings.warn(f"XLA runs {what} in place of fusetrace: {reason}.", RuntimeWarning, stacklevel=2)


def _unsupported(what: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"fusetrace has no kernel for {what}: {reason}. "
        'Pass fallback="allow" to let XLA run it, or move it out of the function.'
    )
