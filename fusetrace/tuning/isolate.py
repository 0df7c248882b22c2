"""One launch of a program, as a program of its own that can be run and timed."""

from collections.abc import Iterable
from dataclasses import replace

from fusetrace.ir.nodes import Graph, Input, Node, upstream
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Bundle, Evaluate, Program
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.target import Target
from fusetrace.pipeline import Pipeline


def isolate(graph: Graph, launch: Bundle[Scheduled]) -> Program[Scheduled]:
    """What the launch reads becomes the inputs, and what it writes the outputs."""
    inputs = dict.fromkeys(node_id for segment in launch.segments for node_id in segment.inputs)
    outputs = dict.fromkeys(node_id for segment in launch.segments for node_id in segment.outputs)
    body = upstream(graph.nodes, outputs, inputs)
    new_ids = {old: new for new, old in enumerate((*inputs, *body))}

    def renamed(node_ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(new_ids[node_id] for node_id in node_ids)

    nodes: list[Node] = [Input(shape=graph[old].shape, dtype=graph[old].dtype, position=new_ids[old]) for old in inputs]
    nodes += [replace(graph[old], operands=renamed(graph[old].operands)) for old in body]
    segments = (replace(each, inputs=renamed(each.inputs), outputs=renamed(each.outputs)) for each in launch.segments)
    return Program(Graph(tuple(nodes), renamed(outputs)), (*map(Evaluate, renamed(inputs)), Bundle(tuple(segments))))


def emitted(program: Program[Scheduled], target: Target) -> Plan:
    """Runs the passes from "index" on. A schedule that needs too much shared memory raises `CompileError`."""
    pipeline = Pipeline.default()
    stage: object = program
    for step in pipeline.passes[pipeline.names.index("index") :]:
        stage = step.run(stage, target)
        if step.verify:
            step.verify(stage, target)
    assert isinstance(stage, Plan)
    return stage
