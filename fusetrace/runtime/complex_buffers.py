"""Which of a plan's buffers are declared to XLA as complex, so that it never converts one. See `ir/pairs.py`."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from fusetrace.ir.nodes import Call, ControlFlow, Graph, Loop, Node, Result, Shape
from fusetrace.ir.pairs import view_of_whole_pairs
from fusetrace.ir.plan import Launch, Plan


def wanted_as_complex(plan: Plan, complex_outputs: Iterable[int]) -> set[int]:
    """The nodes that JAX is to get as complex arrays, and those whose buffers they take over.

    `complex_outputs` are the positions of the graph's outputs that are complex to the caller.
    """
    graph = plan.graph
    wanted = {graph.outputs[position] for position in complex_outputs}
    for step in reversed(plan.steps):
        if isinstance(step, Launch):
            wanted.update(step.inputs[start] for start, output in step.aliases if step.outputs[output] in wanted)
        elif isinstance(node := graph[step.node], ControlFlow):
            results, is_loop = complex_results(graph, step.node, wanted), isinstance(node, Loop)
            inside = set().union(*(wanted_as_complex(body, results) for body in plan.bodies[step.node]))
            arguments = enumerate(node.operands if is_loop else node.operands[1:])
            wanted.update(each for at, each in arguments if at in inside or (is_loop and at in results))
        elif isinstance(node, Call):
            wanted.update(node.operands[position] for position in node.complex_operands)
        elif step.node in wanted and node.operands and view_of_whole_pairs(node, graph[node.operands[0]].shape):
            wanted.add(node.operands[0])
    return wanted


def complex_results(graph: Graph, call: int, wanted: Container[int]) -> tuple[int, ...]:
    """The positions of a loop's or a branch's results that are among the wanted nodes."""
    nodes = (node for node_id, node in enumerate(graph.nodes) if node_id in wanted)
    return tuple(node.position for node in nodes if isinstance(node, Result) and node.operands == (call,))


def buffer_type(node: Node, as_complex: bool) -> tuple[Shape, np.dtype[Any]]:
    return (
        (node.shape[:-1], np.dtype(f"complex{2 * node.dtype.bits}")) if as_complex else (node.shape, node.dtype.numpy)
    )
