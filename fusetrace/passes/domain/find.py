"""Give a segment one set of axes, and say what is computed at each point of it.

`align` splits and identifies the axes of the segment's nodes, `expand` turns nodes into scalar values
whose addresses are composed views, `merge` joins the axes that every access steps through as one, and `masks`
finds the loads that can be skipped.
"""

from fusetrace.ir.chain import Chain
from fusetrace.ir.nodes import Graph
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import Section
from fusetrace.passes.domain.align import align
from fusetrace.passes.domain.expand import expand
from fusetrace.passes.domain.masks import guard_masked_loads
from fusetrace.passes.domain.merge import merge_axes


def find_domain(body: Graph) -> Section | Rejected:
    """The section that computes a segment's outputs. A body of one op always has one."""
    if chain := next((node for node in body.nodes if isinstance(node, Chain)), None):
        return chain.section
    alignment = align(body)
    if isinstance(alignment, Rejected):
        return alignment
    section = expand(body, alignment)
    return section if isinstance(section, Rejected) else guard_masked_loads(merge_axes(section))
