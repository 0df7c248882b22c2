"""What one thread visits under some tilings. Many sections are costed under the same ones, and share this."""

import itertools
import math
import operator
from typing import Any

from fusetrace.ir.costs import Costs
from fusetrace.ir.index import ceil_div
from fusetrace.ir.schedule import Tiling
from fusetrace.ir.target import WARP
from fusetrace.passes.schedule.features import AccessSummary, GroupSet


class Extents:
    def __init__(self, tilings: tuple[Tiling, ...], anchor: AccessSummary | None, costs: Costs) -> None:
        """`anchor` is the access to whose vector boundaries the rows are shifted, if they are."""
        self.tilings, self.anchor, self.costs = tilings, anchor, costs
        self.totals = [tiling.extent for tiling in tilings]
        self.threads = [tiling.thread for tiling in tilings]
        self.block_size = math.prod(self.threads)
        self.warps = ceil_div(self.block_size, WARP)
        self.cluster = math.prod([tiling.rank for tiling in tilings])
        self.blocks = self.cluster * math.prod([tiling.block for tiling in tilings])
        self.steps = math.prod([tiling.step for tiling in tilings])
        self.rows = math.prod([tiling.rep for tiling in tilings[1:]])
        """How many rows of the first tiling a thread holds at once."""
        self.serial = {number for number, tiling in enumerate(tilings) if tiling.step > 1}
        self.overshoots = [tiling.covered > total for tiling, total in zip(tilings, self.totals, strict=True)]
        outside = itertools.accumulate(self.threads, operator.mul, initial=1)
        self.in_warp = [
            min(count, max(1.0, WARP / before)) for count, before in zip(self.threads, outside, strict=False)
        ]
        """How many of each group's threads one warp has."""
        self.repeating = {number for number, tiling in enumerate(tilings) if tiling.rep * tiling.step > 1}
        """The groups of which a thread visits more than one vector."""
        self.known: dict[object, Any] = {}
        """What each access and each fold costs here, once it has been worked out."""

    def elements(self, span: GroupSet) -> int:
        """In one step."""
        count = 1
        for group in span.groups:
            count *= self.tilings[group].rep
        for group in span.elements:
            count *= self.tilings[group].lane
        return count

    def trips(self, span: GroupSet) -> int:
        return 1 if self.serial.isdisjoint(span.groups) else self.steps
