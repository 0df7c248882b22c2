"""The view of one segment's work, at whichever stage it is, and of one kernel."""

from collections.abc import Mapping
from typing import Any

from fusetrace.display.addresses import index_view, product_index_view
from fusetrace.display.code import cuda_beside_source, folded_prelude, preformatted, routine_view, split_prelude
from fusetrace.display.graphs import graph_view
from fusetrace.display.markup import Html, join, tag
from fusetrace.display.sections import broadcast_view, contiguity_view, domain_view
from fusetrace.display.threads import scheduled_view
from fusetrace.ir.addressed import Addressed, AddressedChain, AddressedMatmul
from fusetrace.ir.analyses import Broadcast, Contiguity
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.nodes import Graph, Shape
from fusetrace.ir.plan import Kernel
from fusetrace.ir.program import Segment
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Buffer, Section
from fusetrace.ir.words import counted, size

WORKS = (Graph, Section, Broadcast, Contiguity, Scheduled, Addressed, AddressedMatmul, AddressedChain, Routine)


def work_view(work: object, shapes: Mapping[Buffer, Shape], colour: str = "t0") -> Html:
    """A chain's schedule and tiles are shown as text, as is what a pass of the user's own has made."""
    match work:
        case Graph():
            return graph_view(work, colour)
        case Section():
            return domain_view(work, shapes)
        case Broadcast():
            return broadcast_view(work)
        case Contiguity():
            return contiguity_view(work)
        case Scheduled() if not isinstance(work.section, ChainSection):
            return scheduled_view(work)
        case Addressed():
            return index_view(work)
        case AddressedMatmul():
            return product_index_view(work)
        case Routine():
            return routine_view(work)
    return preformatted(str(work))


def buffer_shapes(graph: Graph, segment: Segment[Any], section: object) -> dict[Buffer, Shape]:
    """A section's buffers are flat. The graph still knows the arrays that they hold."""
    if not isinstance(section, Section):
        return {}
    pairs = zip((*section.inputs, *section.outputs), (*segment.inputs, *segment.outputs), strict=True)
    return {buffer: graph[node_id].shape for buffer, node_id in pairs}


def launch_facts(kernel: Kernel) -> str:
    facts = [
        f"{counted(kernel.grid[0], 'block')} of {counted(kernel.block[0], 'thread')}",
        f", in clusters of {kernel.cluster}" * (kernel.cluster > 1),
        f", with {size(kernel.shared_bytes)} of shared memory" * (kernel.shared_bytes > 0),
        f"; reads {size(kernel.bytes_read)} and writes {size(kernel.bytes_written)}",
    ]
    return "".join(facts)


def kernel_view(kernel: Kernel, *, with_prelude: bool = True) -> Html:
    prelude, own = split_prelude(kernel.source)
    heading = tag("p", tag("code", tag("b", kernel.name)), ": ", launch_facts(kernel), ".")
    return join(heading, folded_prelude(prelude) if prelude and with_prelude else None, cuda_beside_source(own))
