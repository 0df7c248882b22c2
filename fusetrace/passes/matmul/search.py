"""Ranks the schedules of a section with matrix products by their estimated times."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import Schedule, Scheduled, part_count
from fusetrace.ir.section import DotValue, ReduceValue, Section
from fusetrace.ir.target import Target
from fusetrace.passes.chains.cost import schedule_chain
from fusetrace.passes.matmul.candidates import outlines, with_epilogues
from fusetrace.passes.matmul.cost import kernel_time, least_time
from fusetrace.passes.matmul.demands import Demand, epilogue_demand, fixed_bytes, loader_demands, team_registers
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.passes.matmul.legality import MOST_SLOTS, check_matmul
from fusetrace.passes.matmul.parts import Parts, take_apart

_NO_EPILOGUE = Demand(0, 0, 0, 0, 0)
_AMPLE_STAGES, _MOST_OUTLINES = 4, 10
_STEADY_MARGIN = 1.06
"""The largest tile is kept unless another is this much faster, so that nearby numbers of rows share a kernel."""


def has_products(section: Section) -> bool:
    return bool(section.of_kind(DotValue))


def best_matmul(contiguity: Contiguity, target: Target, *, may_split: bool) -> Scheduled | Rejected:
    parts = take_apart(contiguity, target)
    if isinstance(parts, Rejected):
        return parts
    found: list[Scheduled] = []
    for number, (bound, outline, loaders) in enumerate(_bounded_outlines(parts, target)):
        if found and (bound > _STEADY_MARGIN * found[0].microseconds or number >= _MOST_OUTLINES):
            break
        limit = _STEADY_MARGIN * found[0].microseconds if found else math.inf
        for scheduled in itertools.islice(_legal(outline, loaders, limit, may_split=may_split), 1):
            bisect.insort(found, scheduled, key=_time)
    if not found:
        return Rejected("its product has too many tiles, or none holds all that its epilogue needs at once")
    close = [each for each in found if each.microseconds <= _STEADY_MARGIN * found[0].microseconds]
    return max(close, key=lambda each: _area(each.schedule))


def least_matmul_time(contiguity: Contiguity, target: Target) -> float:
    """What `best_matmul` cannot beat."""
    parts = take_apart(contiguity, target)
    return 0.0 if isinstance(parts, Rejected) else least_time(parts, target)


def ranked_matmuls(
    contiguity: Contiguity, target: Target, *, margin: float = 1.5, may_split: bool = False
) -> list[Scheduled]:
    """The legal candidates, from the one that is expected to be fastest to about `margin` times its time."""
    if isinstance(contiguity.section, ChainSection):
        return [each for each in [schedule_chain(contiguity, target)] if isinstance(each, Scheduled)]
    parts = take_apart(contiguity, target)
    found: list[Scheduled] = []
    for bound, outline, loaders in [] if isinstance(parts, Rejected) else _bounded_outlines(parts, target):
        limit = margin * found[0].microseconds if found else math.inf
        if bound <= limit:
            found = sorted([*found, *_legal(outline, loaders, limit, may_split=may_split)], key=_time)
    return found


def with_matmul_schedule(contiguity: Contiguity, schedule: Schedule, target: Target) -> Scheduled | Rejected:
    if isinstance(contiguity.section, ChainSection):
        only = schedule_chain(contiguity, target)
        is_other = isinstance(only, Scheduled) and only.schedule != schedule
        return (
            Rejected("a chain has only one schedule, since its masks were worked out for that tile")
            if is_other
            else only
        )
    parts = take_apart(contiguity, target)
    if isinstance(parts, Rejected):
        return parts
    geometry = Geometry(parts, schedule, target)
    return check_matmul(geometry) or _scheduled(geometry, loader_demands(geometry), epilogue_demand(geometry))


def _area(schedule: Schedule) -> int:
    """Of the part of a tile that is inside the result."""
    assert schedule.tiles is not None
    pairs = zip(schedule.tiles.extents[:-1], schedule.tilings, strict=False)
    return math.prod(min(length, tiling.extent) for length, tiling in pairs)


def _scheduled(geometry: Geometry, loaders: list[tuple[int, Demand]], epilogue: Demand) -> Scheduled:
    time = kernel_time(geometry, loaders, epilogue)
    return Scheduled(geometry.parts.contiguity, geometry.schedule, time, geometry.launch_registers)


def _time(scheduled: Scheduled) -> float:
    return scheduled.microseconds


def _bounded_outlines(parts: Parts, target: Target) -> list[tuple[float, Geometry, list[tuple[int, Demand]]]]:
    """Each with its loaders' demands, in the order of the time that it takes at the least."""
    bounded = []
    for outline in outlines(parts, target):
        loaders = loader_demands(outline)
        for roomy in _with_slots(outline, _NO_EPILOGUE):
            if team_registers(roomy, [*loaders, (0, _NO_EPILOGUE)]) is not None:
                bounded.append((kernel_time(roomy, loaders, _NO_EPILOGUE), outline, loaders))
    return sorted(bounded, key=lambda each: each[0])


def _legal(
    outline: Geometry, loaders: list[tuple[int, Demand]], limit: float, *, may_split: bool
) -> Iterator[Scheduled]:
    """The outline's schedules that take no longer than the limit, fastest first."""
    section, costed = outline.parts.epilogue.section, []
    settled = [
        (fold, count) for each, fold in section.of_kind(ReduceValue) if (count := section.terminal_reductions.get(each))
    ]
    for schedule in with_epilogues(outline):
        least = outline.with_schedule(schedule)
        if all(part_count(least.epilogue, fold) == count for fold, count in settled):
            epilogue = epilogue_demand(least)
            if team_registers(least, [*loaders, (schedule.threads, epilogue)]) is not None:
                costed += [(_scheduled(each, loaders, epilogue), each) for each in _with_slots(least, epilogue)]
    for scheduled, geometry in sorted(costed, key=lambda pair: _time(pair[0])):
        if _time(scheduled) <= limit and check_matmul(geometry, may_split=may_split) is None:
            yield scheduled


def _with_slots(geometry: Geometry, epilogue: Demand) -> Iterator[Geometry]:
    """With as many stages as fit, and a second tile of results if that leaves enough. Nothing if two do not fit."""
    room = geometry.target.shared_bytes_per_block - fixed_bytes(geometry, epilogue)
    stages, fewer = room // geometry.stage_bytes, (room - geometry.result_bytes) // geometry.stage_bytes
    has_second = fewer >= min(_AMPLE_STAGES, 2 * geometry.depth_steps)
    if stages >= 2:
        tiles = replace(geometry.tiles, stages=min(MOST_SLOTS, fewer if has_second else stages), results=1 + has_second)
        roomy = geometry.with_schedule(replace(geometry.schedule, tiles=tiles))
        yield roomy
        whole = replace(tiles, stages=tiles.stages // geometry.depth_steps * geometry.depth_steps)
        if 2 <= whole.stages < tiles.stages:
            fewer_stages = geometry.with_schedule(replace(geometry.schedule, tiles=whole))
            yield from [fewer_stages] if fewer_stages.stationary else []
