"""Schedules that a user or the autotuner chose, in place of the cost model's."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import SupportsIndex, TypeVar

from fusetrace.errors import ScheduleError
from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.index import Var
from fusetrace.ir.program import Bundle, Evaluate, Program, Rejected
from fusetrace.ir.schedule import PIECES, Schedule, Scheduled, Tiles, Tiling
from fusetrace.ir.target import Target
from fusetrace.passes.matmul.search import has_products, with_matmul_schedule
from fusetrace.passes.schedule.legality import check_schedule
from fusetrace.passes.schedule.search import costed

ItemT = TypeVar("ItemT")


def with_schedule(contiguity: Contiguity, schedule: Schedule, target: Target) -> Scheduled | Rejected:
    """The section under this very schedule, which no later pass will change."""
    if has_products(contiguity.section):
        scheduled = with_matmul_schedule(contiguity, schedule, target)
        return scheduled if isinstance(scheduled, Rejected) else replace(scheduled, is_fixed=True)
    if rejected := check_schedule(contiguity.section, schedule, target):
        return rejected
    return replace(costed(contiguity, schedule, target), is_fixed=True)


def reschedule(program: Program[Scheduled], schedules: Mapping[int, Schedule], target: Target) -> Program[Scheduled]:
    """The program with new schedules for some segments, which are numbered in order from 0."""
    segments = list(program.segments())
    for number, schedule in schedules.items():
        if not isinstance(schedule, Schedule):
            raise TypeError(f"schedule {number} must be a Schedule, not {type(schedule).__name__}")
        if number not in range(len(segments)):
            raise ScheduleError(f"there is no schedule {number!r}: the function has {len(segments)}")
        try:
            schedule = _well_typed(schedule)
        except TypeError as error:
            raise ScheduleError(f"schedule {number} is malformed: {error}") from None
        work = with_schedule(segments[number].work.contiguity, schedule, target)
        if isinstance(work, Rejected):
            raise ScheduleError(f"schedule {number} is illegal: {work.reason}")
        segments[number] = replace(segments[number], work=work)
    remaining = iter(segments)
    steps = [
        step if isinstance(step, Evaluate) else Bundle(tuple(next(remaining) for _ in step.segments))
        for step in program.steps
    ]
    return Program(program.graph, tuple(steps))


def _well_typed(schedule: Schedule) -> Schedule:
    """With tuples for lists, and Python's integers for NumPy's."""

    def tiling(old: Tiling) -> Tiling:
        return Tiling(_items("axes", old.axes, Var), *(_integer(piece, getattr(old, piece)) for piece in PIECES))

    def values(name: str) -> tuple[int, ...]:
        return tuple(_integer(name, each) for each in _items(name, getattr(schedule, name), object))

    if not isinstance(schedule.tiles, Tiles | None):
        raise TypeError(f"`tiles` must be None or those of another schedule, not {schedule.tiles!r}")
    for flag in ("keep_in_shared", "prefetch"):
        if getattr(schedule, flag) not in (False, True):
            raise TypeError(f"`{flag}` must be True or False, not {getattr(schedule, flag)!r}")
    return replace(
        schedule,
        tilings=tuple(map(tiling, _items("tilings", schedule.tilings, Tiling))),
        kept=values("kept"),
        staged=values("staged"),
        align_to=None if schedule.align_to is None else _integer("align_to", schedule.align_to),
    )


def _items(name: str, items: object, kind: type[ItemT]) -> tuple[ItemT, ...]:
    if not isinstance(items, tuple | list) or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"`{name}` must be a tuple{f' of {kind.__name__}s' * (kind is not object)}, not {items!r}")
    return tuple(items)


def _integer(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"`{name}` takes integers, not {value!r}")
    return operator.index(value)
