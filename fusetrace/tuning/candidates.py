"""Which of the scheduler's candidates are worth a measurement."""

import math
from collections import Counter
from collections.abc import Iterable

from fusetrace.ir.schedule import Schedule, Scheduled

_HOPELESS_RATIO, _HOPELESS_US = 6.0, 20.0
"""An estimate beyond both this multiple of the best one and this margin is no error of the cost model's."""


def kind_of(schedule: Schedule) -> str:
    """Such as "vectors 8x1, serial, prefetch". The cost model errs more between kinds than within one."""
    if tiles := schedule.tiles:
        shape = f"{'swapped ' * tiles.is_swapped}tiles {sorted(tiles.extents[:-1])[-2:]} of {tiles.extents[-1]}"
        return f"{shape}, {schedule.threads} and {tiles.loader_threads} threads"
    traits = {
        "staged": bool(schedule.staged),
        "shifted": schedule.align_to is not None,
        "serial": any(tiling.step > 1 for tiling in schedule.tilings),
        "cluster": schedule.cluster > 1,
        "shared": schedule.keep_in_shared,
        "prefetch": schedule.prefetch,
    }
    widths = "x".join(str(tiling.lane) for tiling in schedule.tilings)
    return ", ".join([f"vectors {widths}", *(name for name, is_present in traits.items() if is_present)])


def varied(ranked: Iterable[Scheduled], *, leading: int, per_kind: int, most: int) -> list[Scheduled]:
    """The `leading` candidates, then the best of every kind, then the second best, and so on."""
    seen: Counter[str] = Counter()
    placed: list[tuple[int, Scheduled]] = []
    limit = math.inf
    for rank, candidate in enumerate(ranked):
        limit = min(limit, max(_HOPELESS_RATIO * candidate.microseconds, candidate.microseconds + _HOPELESS_US))
        if candidate.microseconds >= limit:
            break
        kind = kind_of(candidate.schedule)
        seen[kind] += 1
        if rank < leading or seen[kind] <= per_kind:
            placed.append((0 if rank < leading else seen[kind], candidate))
    return [candidate for _, candidate in sorted(placed, key=lambda pair: pair[0])[:most]]
