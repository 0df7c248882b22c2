"""The contractions that are still in the graph when it is cut, as calls of XLA's matrix product."""

from fusetrace.ir.builder import Builder
from fusetrace.ir.dot_general import DotGeneral
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Call, Contract, Graph, Node, Result
from fusetrace.passes.simplify import rewrite


def contractions_as_calls(graph: Graph) -> Graph:
    return rewrite(graph, _as_call) if any(isinstance(node, Contract) for node in graph.nodes) else graph


def _as_call(builder: Builder, _: int, node: Node) -> int:
    if not isinstance(node, Contract):
        return builder.add(node)
    product = DotGeneral.of(node)
    # Equal products may be taken for one, so they need no serial of their own.
    call = Call(
        shape=(), dtype=NO_VALUE, operands=node.operands, primitive="dot_general", role="library", params=str(product),
        serial=-1, bind=product, source=node.source,
    )  # fmt: skip
    shape = tuple(node.shape[loop] for loop in product.result_loops)
    result = builder.add(Result(shape=shape, dtype=node.dtype, operands=(builder.add(call),), position=0))
    return builder.transpose(result, product.permutation)
