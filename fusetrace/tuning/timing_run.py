"""Times one slot's candidates, and finds the winner."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from fusetrace.errors import ScheduleError
from fusetrace.ir.schedule import Schedule
from fusetrace.timing import Timing
from fusetrace.tuning.comparison import Comparison, CompilePool, Executable, kernel_us
from fusetrace.tuning.slot import Slot

Timer = Callable[[Mapping[tuple[Schedule, int], Callable[[], Any]], int], Mapping[tuple[Schedule, int], Timing]]
"""Like `timing.device_times`. A key is a schedule, and which of its several timings this is."""

_HEAT_REPEATS, _FINAL_REPEATS = 3, 7
_FINALISTS = 3
_FINAL_ROUNDS = 2
_CLEAR_SHARE, _CLEAR_US = 0.015, 0.2
"""By both of these, the winner's slowest round must beat the default's fastest."""


@dataclass(frozen=True)
class Outcome:
    winner: Schedule
    us: float
    """The time of the whole launch."""
    default_us: float
    dropped: tuple[tuple[Schedule, str], ...]
    """The candidates that failed or gave other results, each with the reason."""


def time_candidates(slot: Slot, compile_pool: CompilePool, timer: Timer, show: Callable[[str], None]) -> Outcome:
    """The default wins unless a rival gives its results, and is faster by more than noise. `show` gets the progress."""
    default = slot.work.schedule
    comparison = Comparison(slot.plan(default), compile_pool)
    compiling: dict[Schedule, Future[Executable]] = {}
    for rival in slot.rivals():
        with contextlib.suppress(ScheduleError):  # The cost model only estimates the shared memory that it needs.
            compiling[rival] = comparison.compile(slot.plan(rival))
    comparison.prepare()
    entrants, dropped = {default: comparison.reference.result()}, {}
    for number, (rival, job) in enumerate(compiling.items(), start=1):
        show(f"checking candidate {number} of {len(compiling)}")
        if objection := comparison.objection(job):
            dropped[rival] = objection
        else:
            entrants[rival] = job.result()

    def times(schedules: list[Schedule], rounds: int, repeats: int) -> dict[Schedule, list[float]]:
        calls = {(each, turn): comparison.timed_call(entrants[each]) for turn in range(rounds) for each in schedules}
        timings = compile_pool.run(timer, calls, repeats)
        return {each: [kernel_us(timings[each, turn]) for turn in range(rounds)] for each in schedules}

    show(f"timing {len(entrants)} candidates")
    heats = times(list(entrants), 1, _HEAT_REPEATS)
    promising = sorted(
        (each for each in heats if _is_clearly_faster(heats[each], heats[default])), key=heats.__getitem__
    )
    # The best of many noisy times flatters its candidate, so the decision rests on new ones.
    final = times([default, *promising[:_FINALISTS]], _FINAL_ROUNDS, _FINAL_REPEATS) if promising else heats
    faster = [each for each in final if _is_clearly_faster(final[each], final[default])]
    winner = min(faster, key=lambda each: sum(final[each]), default=default)
    return Outcome(winner, min(final[winner]), min(final[default]), tuple(dropped.items()))


def _is_clearly_faster(times: list[float], default_times: list[float]) -> bool:
    return min(default_times) - max(times) > max(_CLEAR_SHARE * min(default_times), _CLEAR_US)
