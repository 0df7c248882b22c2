"""The `simplify` pass, and `rewrite`, with which the other graph passes are written."""

from fusetrace.passes.simplify.rewriting import Rule, rewrite, simplify
from fusetrace.passes.simplify.simplifier import Simplifier

__all__ = ["Rule", "Simplifier", "rewrite", "simplify"]
