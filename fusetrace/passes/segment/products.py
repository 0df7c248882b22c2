"""Takes matrix products back from XLA, wherever a kernel of ours that does their neighbours' work too is faster.

This comes after all other fusion. So each choice weighs the kernels that would really run, on both sides.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from fusetrace.ir.nodes import Contract, Graph, Matmul, PartialContract, ProductCall
from fusetrace.passes.segment.groups import Group
from fusetrace.passes.segment.limits import LEAST_MULTIPLY_ADDS
from fusetrace.passes.segment.neighbourhood import Neighbourhood, Product
from fusetrace.passes.segment.proposals import Proposal, Proposer

Referee = Callable[[Graph], Matmul]
"""Given some products with the work around them, says who is to run them. "auto" leaves that to the cost model."""

_DOUBT, _DOUBT_US = 1.01, 1.0
"""A close call goes to XLA, whose kernels need no compiling."""


class ProductChooser:
    def __init__(self, around: Neighbourhood, referee: Referee | None) -> None:
        self._around, self._referee, self._proposer = around, referee, Proposer(around)
        self._subgraphs, self._nodes = around.subgraphs, around.nodes
        self.combines: list[Group] = []
        """The kernels that add up the parts of split sums."""

    def choose_all(self) -> None:
        """From the last, since a kernel that reads two products can only join the later one.

        An epilogue costs less than a prologue, so a kernel between two products is first offered to the earlier.
        """
        calls = [each for each in reversed(self._around.evaluations) if isinstance(self._nodes[each], ProductCall)]
        postponed = [
            call for call in calls if call in self._around.evaluations and not self._choose(call, is_last_try=False)
        ]
        for call in postponed:
            if call in self._around.evaluations:
                self._choose(call, is_last_try=True)

    def _choose(self, call: int, *, is_last_try: bool) -> bool:
        """Returns whether the product is settled."""
        product, skipped = self._around.product(call), []

        def may_inline(producer: Group) -> bool:
            if not is_last_try and self._reads_a_product(producer):
                skipped.append(producer)
            return producer not in skipped

        reason = self._why_not(product)
        needs_gain = product.contraction.matmul == "auto" and not self._referee
        best = None if reason else self._proposer.best(product, may_inline, needs_gain=needs_gain)
        if best is None:
            self._leave(call, reason or self._proposer.obstacle)
            return True
        estimate = f"ours would take about {best.ours:.0f} us, and XLA's {best.theirs:.0f} with the same work around it"
        choice, reason = product.contraction.matmul, f'the function has matmul="{product.contraction.matmul}"'
        if choice == "auto" and self._referee and (not skipped or best.gain > 0):
            choice, reason = self._referee(self._proposer.graph_of(best)), "autotuning has timed both"
        if choice == "auto":
            choice, reason = "fusetrace" if best.ours * _DOUBT + _DOUBT_US < best.theirs else "xla", estimate
        if choice == "fusetrace":
            self._take(best, reason)
        else:
            self._leave(call, reason)
        return not skipped

    def _why_not(self, product: Product) -> str:
        contraction = product.contraction
        if contraction.matmul == "xla":
            return 'the function has matmul="xla"'
        if not self._around.formats(product):
            left, right = (self._nodes[each].dtype.name for each in contraction.operands)
            return f"our kernels for tensor cores do not multiply {left} by {right} at this precision"
        if contraction.matmul == "auto" and math.prod(self._around.extents(product)) < LEAST_MULTIPLY_ADDS:
            return "it is too small for fusing it to pay"
        return ""

    def _leave(self, call: int, reason: str) -> None:
        self._subgraphs.put(call, replace(self._nodes[call], reason=reason))  # type: ignore[call-arg]

    def _take(self, proposal: Proposal, reason: str) -> None:
        for node_id, node in proposal.edits.items():
            self._subgraphs.put(node_id, node.changed(reason=reason) if isinstance(node, Contract) else node)
        added = self._around.replace(proposal.replaced, proposal.kernels)
        self.combines += added[-1:] * any(isinstance(node, PartialContract) for node in proposal.edits.values())
        for product in proposal.products:
            self._subgraphs.put(product.call, self._nodes[product.call].changed(operands=()))

    def _reads_a_product(self, group: Group) -> bool:
        return any(not self._why_not(product) for product in self._around.products_read_by(group))
