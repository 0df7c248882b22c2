"""Decide what each contraction is: a sum of products in an ordinary kernel, or a matrix product.

One with few rows, few columns or a short sum does too little arithmetic to need tensor cores. It becomes ordinary
nodes, and fuses with what makes its operands. Any other becomes a plain, perhaps batched, matrix product, laid out so
that XLA need transpose neither an operand that our kernels make nor the result. The segmenter decides who runs it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jax import lax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, F32, F64
from fusetrace.ir.index import Index, constant, flatten
from fusetrace.ir.nodes import (
    Contract,
    Gather,
    Graph,
    Input,
    Node,
    Result,
    Scatter,
    Shape,
    View,
    axis_vars,
    coordinates,
    loop_extents,
)
from fusetrace.ir.reducers import simple
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import operand_formats
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.split_sums import best_part_count, in_parts, is_read_by_a_kernel

THIN = 8
"""The most rows, columns or terms of a thin contraction."""
_USES_PER_BYTE = 2
"""How many products an element of a stored operand can take part in, for each of its bytes, at the speed of memory."""
_LARGE, _ROWS_BESIDE_UNPACKING = 1 << 24, 2
"""Computing so large an operand takes most of a thread's time. Tensor cores are better for any more rows than these."""
_LARGE_STORED = 1 << 23
"""The copy engine reads a 16-bit matrix of this size faster than threads that sum its columns do."""
_REORDERING_STORED = 4
"""How much more it costs to reorder an array that is in memory than one that a kernel is about to write."""


@dataclass(frozen=True)
class _Groups:
    """A contraction's loops, by the part that they play."""

    extents: Shape
    batch: list[int]
    own: tuple[list[int], list[int]]
    """Those that only the left operand has, and only the right."""
    summed: list[int]

    @classmethod
    def of(cls, builder: Builder, node: Contract) -> "_Groups":
        left, right = node.loops
        return cls(
            loop_extents(node, [builder[operand] for operand in node.operands]),
            [loop for loop in left if loop in right and loop < len(node.shape)],
            ([loop for loop in left if loop not in right], [loop for loop in right if loop not in left]),
            [loop for loop in left if loop >= len(node.shape)],
        )

    def size(self, loops: Sequence[int]) -> int:
        return math.prod(self.extents[loop] for loop in loops)


def place_contractions(graph: Graph, target: Target) -> Graph:
    if not any(isinstance(node, Contract) for node in graph.nodes):
        return graph
    users = graph.users()

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not isinstance(node, Contract):
            return builder.add(node)
        wanted = _wanted_order(node, [graph[user] for user in users[old_id]])
        node = with_result_axes(node, wanted)
        groups = _Groups.of(builder, node)
        is_shared = any(len(users[each]) > 1 and graph[each].size >= _LARGE for each in graph[old_id].operands)
        if _is_thin(builder, node, groups, is_shared):
            placed = as_sum(builder, node)
        else:
            placed = _as_matrix_product(builder, node, groups, functools.partial(add_product, builder, old_id))
        return builder.transpose(placed, [wanted.index(axis) for axis in range(len(wanted))])

    def add_product(builder: Builder, old_id: int, product: Contract) -> int:
        parts = best_part_count(builder, product, target)
        weights = max(product.operands, key=lambda each: builder[each].size)
        # XLA merges the products of one operand, such as a layer's queries, keys and values, which gives it more tiles.
        smaller = min(graph[old_id].operands, key=lambda each: graph[each].size)
        is_alone = sum(isinstance(graph[user], Contract) for user in users[smaller]) == 1
        if parts > 1 and is_alone and _is_stored(builder, weights) and is_read_by_a_kernel(graph, users, old_id):
            return in_parts(builder, product, parts)
        return builder.add(product)

    return rewrite(graph, rule)


def _is_stored(builder: Builder, node_id: int) -> bool:
    node = builder[node_id]
    while isinstance(node, View | Gather):
        node = builder[node.operands[0]]
    return isinstance(node, Input | Result | Scatter | Contract)


def _is_thin(builder: Builder, node: Contract, groups: _Groups, has_shared_operand: bool) -> bool:
    if 0 in groups.extents:
        return True
    if node.matmul == "xla" or isinstance(node.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False  # The program has said how the operands are to be rounded.
    left, right = (builder[operand].dtype for operand in node.operands)
    formats = operand_formats(left, right, node.dtype, node.precision)
    if groups.size(groups.summed) <= THIN or (node.matmul == "fusetrace" and formats is None):
        return True
    rows, columns = map(groups.size, groups.own)
    larger = node.operands[rows < columns]
    most = _USES_PER_BYTE * builder[larger].dtype.bits // 8 if _is_stored(builder, larger) else THIN
    if formats and formats[0].bits <= 16 and not has_shared_operand:
        if not _is_stored(builder, larger):
            most = _ROWS_BESIDE_UNPACKING if builder[larger].size >= _LARGE else most
        elif builder[larger].size >= _LARGE_STORED and _sums_down_columns(builder, node, groups, int(rows < columns)):
            most = 0
    return min(rows, columns) <= min(most, THIN)


def _sums_down_columns(builder: Builder, node: Contract, groups: _Groups, side: int) -> bool:
    order = _order_in_memory(builder, node.operands[side], node.loops[side])
    return not groups.batch and order[-1] not in groups.summed


def as_sum(builder: Builder, node: Contract) -> int:
    """As elementwise products and a reduction."""
    groups = _Groups.of(builder, node)
    dtypes = [node.dtype, *(builder[operand].dtype for operand in node.operands)]
    dtype = (F64 if F64 in dtypes else F32) if any(each.is_float for each in dtypes) else node.dtype
    if not node.dtype.is_float and dtypes[1] != dtypes[2]:
        dtype = node.dtype  # JAX casts operands of two types to that of the result.
    times, plus = ("and", "or") if dtype == BOOL else ("mul", "add")
    wide = [builder.convert(operand, dtype) for operand in node.operands]

    def factors(shape: Shape, at: Sequence[Index]) -> list[int]:
        return [
            builder.view(each, shape, [at[loop] for loop in loops])
            for each, loops in zip(wide, node.loops, strict=True)
        ]

    depth = groups.extents[len(node.shape) :]
    if not 0 < math.prod(depth) <= THIN:
        terms = builder.map(
            times if dtype == BOOL else "product", *factors(groups.extents, coordinates(groups.extents))
        )
        return builder.convert(builder.reduce(simple(plus, dtype), [terms], groups.summed)[0], node.dtype)
    # Written out, a short sum is elementwise work, which any kernel may compute again.
    total = None
    for point in itertools.product(*map(range, depth)):
        pair = factors(node.shape, (*coordinates(node.shape), *map(constant, point)))
        if total is None:
            total = builder.map(times, *pair)
        else:
            total = (
                builder.map("fma", *pair, total)
                if dtype.is_float
                else builder.map(plus, total, builder.map(times, *pair))
            )
    assert total is not None
    return builder.convert(total, node.dtype)


def _wanted_order(node: Contract, users: Sequence[Node]) -> list[int]:
    """The result's axes from the outermost, as a transpose that is its only user has them."""
    axes = list(range(len(node.shape)))
    if len(users) != 1 or not isinstance(view := users[0], View):
        return axes
    places = {var: place for place, var in enumerate(axis_vars(view.shape))}
    return sorted(axes, key=lambda axis: max((places[var] for var in view.index[axis].variables), default=-1))


def with_result_axes(node: Contract, axes: Sequence[int]) -> Contract:
    """The contraction whose result is this transpose of the node's."""
    left, right = (tuple(axes.index(loop) if loop in axes else loop for loop in loops) for loops in node.loops)
    return replace(node, shape=tuple(node.shape[axis] for axis in axes), loops=(left, right))


def _order_in_memory(builder: Builder, operand: int, loops: Sequence[int]) -> list[int]:
    """An operand's loops from the outermost, looking through a view."""
    view = builder[operand]
    if not isinstance(view, View):
        return list(loops)
    address = flatten(view.index, builder[view.operands[0]].shape)
    first_steps = (
        abs(
            address.evaluate({each: int(each == var) for each in address.variables})
            - address.evaluate(dict.fromkeys(address.variables, 0))
        )
        for var in axis_vars(view.shape)
    )
    steps = dict(zip(loops, first_steps, strict=True))
    return sorted(loops, key=lambda loop: -(steps[loop] or math.inf))


def _as_matrix_product(builder: Builder, node: Contract, groups: _Groups, add: Callable[[Contract], int]) -> int:
    """Each group of loops is merged into one axis, in the order of the array that it would cost most to reorder."""
    wanted = list(range(len(node.shape)))
    orders = [_order_in_memory(builder, each, loops) for each, loops in zip(node.operands, node.loops, strict=True)]
    prices = [builder[each].nbytes * (_REORDERING_STORED if _is_stored(builder, each) else 1) for each in node.operands]
    ranked = [order for _, order in sorted(zip([*prices, node.nbytes], [*orders, wanted], strict=True), reverse=True)]

    def ordered(group: list[int]) -> list[int]:
        return next([loop for loop in order if loop in group] for order in ranked if set(group) <= set(order))

    batch, summed, own = ordered(groups.batch), ordered(groups.summed), [ordered(each) for each in groups.own]
    innermost = [loop for loop in wanted if groups.extents[loop] > 1 and loop not in batch][-1:]
    sides = (1, 0) if set(innermost) & set(own[0]) else (0, 1)
    parts = [batch] * bool(batch) + [own[side] for side in sides]

    operands, loops = [], []
    for place, side in enumerate(sides, start=bool(batch)):
        last = [loop for loop in orders[side] if groups.extents[loop] > 1 and loop not in batch][-1:]
        inner = [(len(parts), summed), (place, own[side])]
        layout = [(0, batch)] * bool(batch) + (inner if set(last) & set(own[side]) else inner[::-1])
        axes = [node.loops[side].index(loop) for _, group in layout for loop in group]
        transposed = builder.transpose(node.operands[side], axes)
        operands.append(builder.reshape(transposed, [groups.size(group) for _, group in layout]))
        loops.append(tuple(loop for loop, _ in layout))
    shape = tuple(map(groups.size, parts))
    product = add(replace(node, shape=shape, operands=tuple(operands), loops=(loops[0], loops[1])))
    made = [loop for part in parts for loop in part]
    unmerged = builder.reshape(product, [groups.extents[loop] for loop in made])
    return builder.transpose(unmerged, [made.index(loop) for loop in range(len(node.shape))])
