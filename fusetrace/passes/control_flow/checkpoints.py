"""The barrier of a `jax.checkpoint`, which keeps the backward pass's copy of some work apart from the original."""

from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Call, Concat, Constant, Gather, Graph, Input, Iota, Map, Node, Pad, Result, View
from fusetrace.passes.simplify import rewrite


def narrow_checkpoints(graph: Graph) -> Graph:
    """Whatever passes a barrier must be stored, so values that have no original to be merged with go around it.

    Those are constants, and what only the barrier reads of the inputs, such as a layer's slice of stacked weights.
    """
    barriers = [
        each for each, node in enumerate(graph.nodes) if isinstance(node, Call) and node.primitive == "checkpoint"
    ]
    if not barriers:
        return graph
    users = graph.users()
    constant: set[int] = set()
    from_inputs: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        if isinstance(node, Input | Constant | Iota | Map | View | Pad | Concat | Gather):
            if from_inputs.issuperset(node.operands):
                from_inputs.add(node_id)
            if constant.issuperset(node.operands) and not isinstance(node, Input):
                constant.add(node_id)

    def must_pass(operand: int) -> bool:
        is_unshared = operand in from_inputs and len(set(users[operand])) == 1 and not isinstance(graph[operand], Input)
        return not (operand in constant or is_unshared)

    results: dict[int, list[int]] = {}

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if isinstance(node, Result) and graph[old_id].operands[0] in results:
            return results[graph[old_id].operands[0]][node.position]
        if old_id not in barriers or not isinstance(node, Call):
            return builder.add(node)
        kept = [place for place, operand in enumerate(graph[old_id].operands) if must_pass(operand)]
        complex_operands = tuple(new for new, place in enumerate(kept) if place in node.complex_operands)
        operands = tuple(node.operands[place] for place in kept)
        call = builder.add(replace(node, operands=operands, complex_operands=complex_operands))
        results[old_id] = [
            builder.result(call, kept.index(place), builder[operand]) if place in kept else operand
            for place, operand in enumerate(node.operands)
        ]
        return call

    return rewrite(graph, rule)
