"""How the threads that fold together lie in a block, and so which of them shuffle and which meet in shared memory."""

import math
from dataclasses import dataclass

from fusetrace.ir.index import ceil_div
from fusetrace.ir.target import WARP

_DIRECT_READS = 48
"""A thread reads up to this many words of partial results itself; beyond, the block shares that work."""


def folds_by_warp(parts: int, lanes: int) -> bool:
    """Whether a warp reads partial results one to a lane and shuffles them, rather than all of them in every lane."""
    return lanes == WARP and parts > 8


def shares_final_fold(parts: int, words_per_thread: int, lanes: int) -> bool:
    """Whether partial results in shared memory are folded once by the block, rather than by every thread."""
    reads = ceil_div(parts, WARP) if folds_by_warp(parts, lanes) else parts
    return reads * words_per_thread > _DIRECT_READS and parts > 2


@dataclass(frozen=True)
class Spread:
    """How the threads of a block that fold together are laid out."""

    shuffled: tuple[tuple[int, int], ...]
    """(stride, count) of each run of lanes that a warp can fold by shuffles."""
    parts: int
    """How many results are left after that, to meet in shared memory."""

    @property
    def lanes(self) -> int:
        return math.prod(count for _, count in self.shuffled)


def thread_runs(threads: list[int], folded: list[int]) -> list[tuple[int, int]]:
    """(stride, count) of each run of neighbouring folded digits of the thread's number."""
    runs: list[tuple[int, int]] = []
    stride = 1
    for number, count in enumerate(threads):
        if number in folded and count > 1:
            start, before = runs.pop() if runs and math.prod(runs[-1]) == stride else (stride, 1)
            runs.append((start, before * count))
        stride *= count
    return runs


def spread(threads: list[int], folded: list[int]) -> Spread:
    """`threads` has each tiling's count, and `folded` the numbers of the folded tilings."""
    shuffled, parts = [], 1
    for stride, count in thread_runs(threads, folded):
        lanes = math.gcd(count, WARP // stride) if WARP % stride == 0 and math.prod(threads) % WARP == 0 else 1
        if lanes > 1:
            shuffled.append((stride, lanes))
        parts *= count // lanes
    return Spread(tuple(shuffled), parts)
