"""Splits the sum of a matrix product that has few rows, and leaves its parts to the kernel that reads the result.

Such a product has too few tiles for the GPU. A library splits it too, but then adds the parts in a launch of its own,
in every trip of a recurrent layer.
"""

import functools
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import ceil_div, constant
from fusetrace.ir.nodes import Call, Contract, Graph, Map, View, coordinates
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import operand_formats

_TILE = 64
"""The rows, the columns and the terms that a library's block takes at a time, in a product of this kind."""
_MOST_ROWS, _MOST_TERMS = 128, 1 << 14
_MOST_PARTS, _LEAST_STEPS = 8, 2


def is_read_by_a_kernel(graph: Graph, users: list[list[int]], node_id: int) -> bool:
    """Whether a kernel of ours would follow in any case. XLA could do a view or a cast itself."""

    def needs_a_kernel(user_id: int) -> bool:
        user = graph[user_id]
        if isinstance(user, View) or (isinstance(user, Map) and user.op == "convert"):
            return is_read_by_a_kernel(graph, users, user_id)
        return not isinstance(user, Call | Contract)

    return any(map(needs_a_kernel, users[node_id]))


def best_part_count(builder: Builder, node: Contract, target: Target) -> int:
    """Into how many parts a plain product's sum is best split."""
    left, right = map(builder.__getitem__, node.operands)
    has_tensor_cores = operand_formats(left.dtype, right.dtype, node.dtype, node.precision) is not None
    if node.matmul != "auto" or len(node.shape) != 2 or not (has_tensor_cores and node.dtype.is_float):
        return 1
    terms, tiles = left.shape[node.loops[0].index(2)], ceil_div(node.shape[0], _TILE) * ceil_div(node.shape[1], _TILE)
    if min(node.shape) > _MOST_ROWS or terms > _MOST_TERMS:
        return 1
    most = min(_MOST_PARTS, target.sm_count // tiles, terms // (_LEAST_STEPS * _TILE))
    return max((parts for parts in range(1, most + 1) if terms % (parts * _TILE) == 0), default=1)


def in_parts(builder: Builder, node: Contract, parts: int) -> int:
    """A plain product as a batch of products, whose results are added in float32."""
    operands, loops = [], []
    for operand, own in zip(node.operands, node.loops, strict=True):
        shape, summed = builder[operand].shape, own.index(2)
        operands.append(
            builder.reshape(operand, (*shape[:summed], parts, shape[summed] // parts, *shape[summed + 1 :]))
        )
        loops.append((*(loop + 1 for loop in own[:summed]), 0, *(loop + 1 for loop in own[summed:])))
    batch = builder.add(
        replace(node, shape=(parts, *node.shape), dtype=F32, operands=tuple(operands), loops=(loops[0], loops[1]))
    )
    partial = (builder.view(batch, node.shape, (constant(part), *coordinates(node.shape))) for part in range(parts))
    return builder.convert(functools.reduce(functools.partial(builder.map, "add"), partial), node.dtype)
