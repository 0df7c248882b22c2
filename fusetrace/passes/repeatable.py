"""The values whose bits must not depend on what else uses them.

A backward pass is another graph, which computes values again and meets them with a maximum or a threshold that the
forward pass saved. One bit of difference would fail `x == max(x)`, and could make `sqrt(x - min(x))` NaN.
"""

from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.nodes import Call, Concat, Constant, Fold, Gather, Graph, Map, Node, Pad, Result, Scatter, View

_Recomputed = Map | View | Pad | Concat | Gather


def must_be_repeatable(graph: Graph) -> set[int]:
    """All that leads to a selection by order, or to what may be a meeting with a saved one."""
    from_inputs = _computed_from_inputs_alone(graph)
    repeatable: set[int] = set()
    for node_id in reversed(range(len(graph.nodes))):
        node = graph[node_id]
        is_meeting = _compares(graph, node) or (node_id in from_inputs and _cancels(graph, node))
        if is_meeting or _selects_by_order(node) or (node_id in repeatable and isinstance(node, _Recomputed)):
            repeatable.update(node.operands)
    return repeatable


def _computed_from_inputs_alone(graph: Graph) -> set[int]:
    """In a backward pass, both a saved selection and the value that it was taken from are among these."""
    found: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        if not isinstance(node, Fold | Scatter | Result) and found.issuperset(node.operands):
            found.add(node_id)
    return found


def _selects_by_order(node: Node) -> bool:
    match node:
        case Fold():
            return node.reducer.name not in ("add", "mul", "moments")
        case Scatter(combiner=Graph(nodes=nodes)):
            return any(isinstance(each, Map) and each.op in ("max", "min") for each in nodes)
    return isinstance(node, Call) and node.primitive in ("sort", "top_k", "approx_top_k")


def _compares(graph: Graph, node: Node) -> bool:
    return isinstance(node, Map) and node.dtype == BOOL and _takes_two_computed_floats(graph, node)


def _cancels(graph: Graph, node: Node) -> bool:
    """Whether equal operands give exactly 0 or 1."""
    return isinstance(node, Map) and node.op in ("sub", "div") and _takes_two_computed_floats(graph, node)


def _takes_two_computed_floats(graph: Graph, node: Map) -> bool:
    operands = [graph[operand] for operand in node.operands]
    return len(operands) == 2 and all(each.dtype.is_float and not isinstance(each, Constant) for each in operands)
