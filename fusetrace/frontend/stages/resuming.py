"""A pipeline that starts from stages which are already there, the last of them edited."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fusetrace.errors import ScheduleError
from fusetrace.ir.nodes import Call, Graph, all_nodes, with_calls
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Program
from fusetrace.ir.target import Target
from fusetrace.ir.verifier import VerificationError
from fusetrace.passes.manager import TRACE, Pass
from fusetrace.pipeline import Pipeline, pipeline_for_bodies
from fusetrace.tracer.rebind import Rebind


def resumed(pipeline: Pipeline, stages: Mapping[str, Any], target: Target, name: str, edited: Any) -> Pipeline:
    """Its passes up to `name` give the stages that they gave before, and that one gives `edited`."""
    if name not in stages:
        raise KeyError(f"there is no stage named {name!r}; the stages are {', '.join(stages)}")
    if type(edited) is not type(stages[name]):
        raise TypeError(f"the stage {name!r} must be a {type(stages[name]).__name__}, not {type(edited).__name__}")
    trace, *rest = pipeline if "trace" in pipeline.names else (TRACE, *pipeline)
    known = {**stages, name: edited}

    def same_trace(graph: Graph, wanted: Target) -> Any:
        traced = trace.run(graph, wanted)
        if traced != stages["trace"] or wanted != target:
            raise ValueError(
                "the stage was edited for other arguments or another target; lower the function for these. "
                "Layouts count, and `compile()` takes row-major arrays: for others, give `pipeline` to `jit`"
            )
        return _with_calls_of(traced, known["trace"], stages["trace"])

    count = list(stages).index(name)
    befores = list(stages.values())
    replayed = [
        Pass(step.name, _giving(known[step.name], before), step.verify)
        for step, before in zip(rest[:count], befores, strict=False)
    ]
    return Pipeline((Pass("trace", same_trace, trace.verify), *replayed, *rest[count:]), pipeline_for_bodies(pipeline))


def _giving(stage: Any, before: Any) -> Callable[[Any, Target], Any]:
    return lambda previous, target: _with_calls_of(previous, stage, before)


def _with_calls_of(fresh: Any, stage: Any, stale: Any) -> Any:
    """`stage` with the JAX objects of `fresh`'s calls in place of `stale`'s. Equal graphs may hold other callbacks."""
    graph, stale_calls, fresh_calls = _graph_of(stage), _calls_of(stale), _calls_of(fresh)

    def renewed(node: Call) -> Call:
        if not isinstance(node.bind, Rebind):
            return node
        if stale_calls.get(node.serial) is not node.bind or node.serial not in fresh_calls:
            return node  # The user's own.
        # The edit is not for the bodies of loops, which go on being compiled as they were.
        bind, wrap_body = fresh_calls[node.serial], node.bind.wrap_body
        return replace(node, bind=bind if bind.wrap_body is wrap_body else replace(bind, wrap_body=wrap_body))

    if graph is None or not stale_calls:
        return stage
    graph = with_calls(graph, renewed)
    return graph if isinstance(stage, Graph) else replace(stage, graph=graph)


def _graph_of(stage: Any) -> Graph | None:
    return stage.graph if isinstance(stage, Program | Plan) else stage if isinstance(stage, Graph) else None


def _calls_of(stage: Any) -> dict[int, Rebind]:
    nodes = all_nodes(graph) if (graph := _graph_of(stage)) else ()
    return {node.serial: node.bind for node in nodes if isinstance(node, Call) and isinstance(node.bind, Rebind)}


def refusal_behind(error: BaseException) -> str | None:
    """The broken rule that first caused the error, if that was its cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error) if isinstance(error, VerificationError | ScheduleError) else None
