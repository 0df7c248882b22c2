"""Which of a plan's buffers are declared to XLA as complex, so that it never converts one. See `ir/pairs.py`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fusetrace.ir.nodes import Call, Node, Shape
from fusetrace.ir.pairs import view_of_whole_pairs
from fusetrace.kernels.plan import Launch, Plan


def wanted_as_complex(plan: Plan, complex_outputs: Iterable[int]) -> set[int]:
    """The nodes that JAX is to get as complex arrays, and those whose buffers they take over.

    `complex_outputs` are the positions of the graph's outputs that are complex to the caller.
    """
    graph = plan.graph
    wanted = {graph.outputs[position] for position in complex_outputs}
    for step in reversed(plan.steps):
        if isinstance(step, Launch):
            wanted.update(step.inputs[start] for start, output in step.aliases if step.outputs[output] in wanted)
        elif isinstance(node := graph[step.node], Call):
            wanted.update(node.operands[position] for position in node.complex_operands)
        elif step.node in wanted and node.operands and view_of_whole_pairs(node, graph[node.operands[0]].shape):
            wanted.add(node.operands[0])
    return wanted


def buffer_type(node: Node, as_complex: bool) -> tuple[Shape, np.dtype[Any]]:
    return (
        (node.shape[:-1], np.dtype(f"complex{2 * node.dtype.bits}")) if as_complex else (node.shape, node.dtype.numpy)
    )
