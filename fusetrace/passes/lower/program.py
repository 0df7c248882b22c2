"""The `lower` pass: each segment becomes a routine, and each `WholeKernel` a launch of its own."""

from dataclasses import replace
from typing import Any

from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.nodes import Result
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import LoopKernel, SortKernel, WholeKernel
from fusetrace.passes.lower.loop.routine import lower_loop
from fusetrace.passes.lower.routine import lower
from fusetrace.passes.lower.sort import lower_sort
from fusetrace.passes.manager import blaming, for_each_segment


def lower_program(program: Program[Any], target: Target) -> Program[Routine]:
    lowered = for_each_segment(lower)(program, target)
    nodes = list(program.graph.nodes)
    results = {(node.operands[0], node.position): each for each, node in enumerate(nodes) if isinstance(node, Result)}
    steps: list[Bundle[Routine] | Evaluate] = []
    for step in lowered.steps:
        node = nodes[step.node] if isinstance(step, Evaluate) else None
        if isinstance(step, Evaluate) and isinstance(node, WholeKernel):
            # A launch writes all its results, also those that nothing reads.
            for position, like in enumerate(node.result_types):
                if results.setdefault((step.node, position), len(nodes)) == len(nodes):
                    nodes.append(Result(shape=like.shape, dtype=like.dtype, operands=(step.node,), position=position))
            outputs = tuple(results[step.node, position] for position in range(len(node.result_types)))
            overwrites = tuple((outputs[result], node.operands[operand]) for result, operand in node.aliases)
            segment = Segment(node.operands, outputs, _routine(node, target), (), overwrites, node.work.sources)
            steps.append(Bundle((segment,)))
        elif not (isinstance(node, Result) and isinstance(nodes[node.operands[0]], WholeKernel)):
            steps.append(step)
    return replace(lowered, graph=replace(program.graph, nodes=tuple(nodes)), steps=tuple(steps))


def _routine(node: WholeKernel, target: Target) -> Routine:
    with blaming(node.work.nodes):
        if isinstance(node, SortKernel):
            return lower_sort(node)
        assert isinstance(node, LoopKernel)
        return lower_loop(node.work, node.worker, target).routine
