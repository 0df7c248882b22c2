"""Rewrites each equation on complex numbers into nodes of reals.

A complex value is one node with a last axis of 2, as in memory. The result of arithmetic is a concatenation of its two
parts, which the next rule takes apart again, so the parts are interleaved only where something needs the array.
"""

from fusetrace.tracer.complex.folds import graph_of_parts
from fusetrace.tracer.complex.rules import RULES as COMPLEX_RULES

__all__ = ["COMPLEX_RULES", "graph_of_parts"]
