"""The contractions that are still in the graph when it is cut, as calls of XLA's matrix product.

Once the kernels around them are known, `products` takes back those that ours would do better.
"""

from fusetrace.ir.builder import Builder
from fusetrace.ir.dot_general import DotGeneral
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Contract, Graph, Node, ProductCall, Result
from fusetrace.passes.contractions import with_result_axes
from fusetrace.passes.simplify import rewrite


def contractions_as_calls(graph: Graph) -> Graph:
    return rewrite(graph, _as_call) if any(isinstance(node, Contract) for node in graph.nodes) else graph


def _as_call(builder: Builder, _: int, node: Node) -> int:
    if not isinstance(node, Contract):
        return builder.add(node)
    product = DotGeneral.of(node)
    # Equal products may be taken for one, so they need no serial of their own.
    shape = tuple(node.shape[loop] for loop in product.result_loops)
    call = ProductCall(
        shape=(), dtype=NO_VALUE, operands=node.operands, primitive="dot_general", role="library", params=str(product),
        serial=-1, bind=product, source=node.source,
        contraction=with_result_axes(node, product.result_loops).changed(operands=()),
    )  # fmt: skip
    result = builder.add(Result(shape=shape, dtype=node.dtype, operands=(builder.add(call),), position=0))
    return builder.transpose(result, product.permutation)
