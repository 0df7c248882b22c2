"""A final concatenation as one segment for each piece, all writing to one buffer in one launch."""

from collections import Counter
from dataclasses import replace

from fusetrace.ir.nodes import Concat, Graph, Input, Unwritten
from fusetrace.ir.program import Rejected, Segment
from fusetrace.ir.section import Access
from fusetrace.ir.target import MOST_BLOCKS
from fusetrace.passes.bundle import common_block_size
from fusetrace.passes.planner import Planner
from fusetrace.passes.segment.groups import Fusion
from fusetrace.passes.segment.subgraphs import Subgraphs

_WORTH_TRYING = 1.15
"""Pieces are tried only if the single section takes at least this multiple of the time to move its bytes."""
_LATENCY_US = 1.5
"""What even the smallest kernel takes."""


def piecewise(subgraphs: Subgraphs, fusion: Fusion) -> tuple[Segment[Graph], ...]:
    """The segments, if the fusion makes one concatenation and would be faster in pieces. Otherwise none."""
    output = fusion.subgraph.outputs[0]
    concat = subgraphs.nodes[output]
    floor = fusion.scheduled.contiguity.footprint(Access) / subgraphs.target.bytes_per_us
    if not isinstance(concat, Concat) or fusion.scheduled.microseconds < _WORTH_TRYING * floor + _LATENCY_US:
        return ()
    # Each piece gets whole blocks, of perhaps one element for each thread.
    if concat.size // common_block_size(subgraphs.target) > MOST_BLOCKS // 2:
        return ()
    segments, start, time = [], 0, 0.0
    for piece in concat.operands:
        loaded = frozenset(fusion.subgraph.inputs)
        subgraph = subgraphs.subgraph([piece], loaded)
        inputs = subgraph.inputs if subgraph.body else (piece,)
        alone = Input(shape=subgraphs.nodes[piece].shape, dtype=concat.dtype, position=0)
        body = _placed(subgraphs.graph(subgraph) if subgraph.body else Graph((alone,), (0,)), concat, start)
        time += _busy_time(body, subgraphs.planner)
        segments.append(Segment(inputs, (output,), body))
        start += alone.shape[concat.axis]
    # What another piece has read comes from L2, in about half the time.
    readers = Counter(node_id for segment in segments for node_id in segment.inputs)
    sizes = {node_id: min(subgraphs.nodes[node_id].nbytes, concat.nbytes // len(segments)) for node_id in readers}
    if sum(sizes.values()) < subgraphs.target.l2_bytes / 2:
        time -= sum((readers[each] - 1) * size for each, size in sizes.items()) / subgraphs.target.bytes_per_us / 2
    fits = sum(len(segment.inputs) for segment in segments) < subgraphs.target.buffers_per_launch
    return tuple(segments) if fits and time < fusion.scheduled.microseconds else ()


def _placed(piece: Graph, concat: Concat, start: int) -> Graph:
    """The piece's graph, with its result put between the parts of the concatenation that it leaves alone."""
    after = concat.shape[concat.axis] - start - piece[piece.outputs[0]].shape[concat.axis]
    gaps = [
        Unwritten(
            shape=(*concat.shape[: concat.axis], extent, *concat.shape[concat.axis + 1 :]), dtype=concat.dtype, bits=0
        )
        for extent in (start, after)
    ]
    count = len(piece.nodes)
    return Graph((*piece.nodes, *gaps, replace(concat, operands=(count, piece.outputs[0], count + 1))), (count + 2,))


def _busy_time(body: Graph, planner: Planner) -> float:
    """What the piece adds to a launch that is running anyway."""
    scheduled = planner.plan(body, threads=common_block_size(planner.target))
    return float("inf") if isinstance(scheduled, Rejected) else max(scheduled.microseconds - _LATENCY_US, 0.01)
