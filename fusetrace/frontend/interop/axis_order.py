"""The order in memory that PyTorch gives an elementwise result: that of its operands, such as channels last."""

import contextlib
import math

from fusetrace.compat import Jaxpr
from fusetrace.frontend.compilation.compiler import trace_graph
from fusetrace.frontend.options import Options
from fusetrace.frontend.stages.lowered import sole_call
from fusetrace.ir.nodes import Constant, Graph, Input, Iota, Map, Node, View, axis_vars

Order = tuple[int, ...]
"""An array's axes, from the slowest in memory to the fastest."""


def result_orders(traced: Jaxpr, options: Options) -> dict[int, Order]:
    """By number, the results of a traced `fusetrace.jit` function that are not to be row-major."""
    eqn = sole_call(traced)
    if eqn is not None:
        with contextlib.suppress(Exception):  # Compiling meets the same failure, and reports it as the options ask.
            return _output_orders(trace_graph(eqn.params["call_jaxpr"], options))
    return {}


def _output_orders(graph: Graph) -> dict[int, Order]:
    inherited: list[set[Order]] = []
    for node in graph.nodes:
        if isinstance(node, Map):
            inherited.append(set().union(*(inherited[operand] for operand in node.operands)))
        else:
            inherited.append(_own_order(node, graph))
    agreed = {number: min(inherited[each]) for number, each in enumerate(graph.outputs) if len(inherited[each]) == 1}
    return {number: order for number, order in agreed.items() if list(order) != sorted(order)}


def _own_order(node: Node, graph: Graph) -> set[Order]:
    """Empty for a constant or a broadcast, which have no say."""
    if isinstance(node, Constant | Iota):
        return set()
    if isinstance(node, View):
        source = graph[node.operands[0]]
        if isinstance(source, Input) and len(source.shape) == 1:
            return _order_in_span(node)
        if source.size < node.size or len(source.shape) < len(node.shape):
            return set()
    return {tuple(range(len(node.shape)))}


def _order_in_span(view: View) -> set[Order]:
    (address,) = view.index
    strides = {axis: abs(address.stride(var) or 0) for axis, var in enumerate(axis_vars(view.shape)) if var.extent > 1}
    if not strides or 0 in strides.values():
        return set()

    def stride(axis: int) -> float:
        """An axis of extent 1 stays first, or else goes with a neighbour, so that PyTorch still sees channels last."""
        neighbour = min((other for other in strides if other >= axis), default=max(strides))
        return math.inf if axis < min(strides) else strides[neighbour]

    return {tuple(sorted(range(len(view.shape)), key=stride, reverse=True))}
