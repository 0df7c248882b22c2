"""The first kernel of a sort also computes its words, and the last what is made from them."""

from collections.abc import Container, Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Concat, Gather, Graph, Input, Map, Node, Pad, Result, View, coordinates, upstream
from fusetrace.ir.ops import OPS
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import Sort, SortKernel
from fusetrace.passes.neighbours import Cutout, cut_out, fused_with_neighbours, with_neighbours
from fusetrace.passes.segment.limits import MOST_BUFFERS
from fusetrace.passes.sorts.network import Schedule, choose_schedule, column_bits, sort_time

_CHEAP = 2
"""An op of so few instructions may be done again for each element that it is broadcast to."""
_SPARSE = 8
"""Of an array that is so many times as large as its words, a sort reads only a small part."""


def fuse_sorts(graph: Graph, target: Target) -> Graph:
    def add(builder: Builder, node: Sort, cutout: Cutout, inputs: Sequence[int]) -> Sequence[int] | str:
        (words,) = (cutout.work[each.operands[0]] for each in cutout.work.nodes if isinstance(each, Sort))
        schedule = choose_schedule(*_sizes(words), target)
        if schedule is None or len(inputs) + len(cutout.outputs) > min(MOST_BUFFERS, target.buffers_per_launch) - 2:
            return "a kernel of this GPU has no room for it"
        return _add_kernels(builder, cutout.work, inputs, schedule, target)

    return fused_with_neighbours(graph, Sort, _with_neighbours, add)


def _sizes(words: Node) -> tuple[int, int, int]:
    """The number of rows, their length, and the bytes of a word."""
    return words.size // words.shape[-1], words.shape[-1], words.dtype.bits // 8


def _with_neighbours(graph: Graph, users: Sequence[Sequence[int]], call: int, stored: Container[int]) -> Cutout:
    size = graph[graph[call].operands[0]].size

    def may_precede(node_id: int) -> bool:
        node = graph[node_id]
        is_cheap = isinstance(node, Map) and OPS[node.op].cost <= _CHEAP and node.size < size
        return is_cheap or (isinstance(node, Map | Pad | Concat | Gather) and node.size == size)

    def may_follow(node_id: int) -> bool:
        node = graph[node_id]
        if isinstance(node, View):
            return not users[node_id] and _is_reversal(node, graph[node.operands[0]])
        is_written_whole = node.dtype.bits >= 8
        return is_written_whole and (isinstance(node, Map) or (isinstance(node, Gather) and node.operands[0] < call))

    def may_repeat(node_id: int) -> bool:
        """The candidates of a `top_k` are computed again, so that its long rows are never stored."""
        node = graph[node_id]
        return isinstance(node, Map | Pad) and node.size >= _SPARSE * size and node_id not in graph.outputs

    return with_neighbours(graph, users, call, stored, may_precede, may_follow, may_repeat)


def _is_reversal(view: View, operand: Node) -> bool:
    *rows, column = coordinates(view.shape) or (None,)
    return column is not None and view.shape == operand.shape and view.index == (*rows, view.shape[-1] - 1 - column)


def _add_kernels(builder: Builder, work: Graph, inputs: Sequence[int], schedule: Schedule, target: Target) -> list[int]:
    call, sort = next((each, node) for each, node in enumerate(work.nodes) if isinstance(node, Sort))
    assert isinstance(sort, Sort)
    (words,), values = sort.operands, dict(enumerate(inputs))
    padded = Node(shape=(*work[words].shape[:-1], 1 << column_bits(work[words].shape[-1])), dtype=work[words].dtype)
    for number, run in enumerate(schedule.kernels):
        is_first, is_last = number == 0, number == len(schedule.kernels) - 1
        nodes = [*work.nodes, Result(shape=padded.shape, dtype=padded.dtype, operands=(call,), position=0)]
        outputs = work.outputs if is_last else (len(work.nodes),)
        if not is_first:  # It reads a node of its own, since what follows the sort may also read the words.
            nodes.append(Input(shape=padded.shape, dtype=padded.dtype, position=0))
            nodes[call] = sort.changed(operands=(len(nodes) - 1,))
        if not is_last:
            nodes[call] = nodes[call].changed(count=padded.shape[-1])
        needed = upstream(nodes, outputs)
        own = [each for each in needed if isinstance(nodes[each], Input)]
        kernel = SortKernel(
            shape=(), dtype=NO_VALUE, operands=tuple(values[each] for each in own), primitive=sort.primitive,
            role="kernel", params="", serial=sort.serial, stages=run.stages, tile_bits=run.bits,
            work=cut_out(Graph(tuple(nodes), ()), own, [each for each in needed if each not in own], outputs),
            register_bits=schedule.register_bits, aliases=() if is_first or is_last else ((0, 0),),
            microseconds=sort_time(schedule._replace(kernels=(run,)), *_sizes(work[words]), target),
            reason=f"pass {number + 1} of {len(schedule.kernels)} of a sort of rows of {work[words].shape[-1]:,}",
        )  # fmt: skip
        launch = builder.add(kernel)
        results = [builder.result(launch, *each) for each in enumerate(kernel.result_types)]
        values[len(work.nodes) + 1] = results[0]
    return results
