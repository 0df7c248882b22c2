"""Tunes schedules. This pass follows "bundle", so that it times the launches that will really run, and adds none."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusetrace.ir.program import Bundle, Program
from fusetrace.ir.schedule import Schedule, Scheduled
from fusetrace.ir.target import Target
from fusetrace.runtime.backends import gpu_ordinals, resolve_backend, target_for
from fusetrace.timing import device_times
from fusetrace.tuning.comparison import CompilePool
from fusetrace.tuning.first_release import former_section, migrated
from fusetrace.tuning.records import gpu_key, schedule_from, schedule_record, segment_key
from fusetrace.tuning.slot import Slot, slots_of, with_works
from fusetrace.tuning.store import TuningFile, warn
from fusetrace.tuning.timing_run import Timer, time_candidates

one_at_a_time = threading.Lock()
"""A process has one profiler, and it sees every thread's kernels."""


@dataclass(frozen=True)
class Autotuner:
    """Pins each segment to its saved winner. Where there is none, it finds and saves one, if it has the GPU."""

    path: Path
    backend: str

    def __call__(self, program: Program[Scheduled], target: Target) -> Program[Scheduled]:
        alike: dict[str, list[Slot]] = {}
        for slot in {(slot.work, slot.threads): slot for slot in slots_of(program, target)}.values():
            alike.setdefault(str(slot.key), []).append(slot)
        with one_at_a_time:
            winners = self._winners([slots[0] for slots in alike.values()], target)
        works = {
            (slot.work, slot.threads): slot.pinned(winners[slots[0]])
            for slots in alike.values()
            if slots[0] in winners
            for slot in slots
        }
        steps = (with_works(step, works) if isinstance(step, Bundle) else step for step in program.steps)
        return Program(program.graph, tuple(steps))

    def _winners(self, slots: Sequence[Slot], target: Target) -> dict[Slot, Schedule]:
        file = TuningFile(self.path)
        winners = {slot: saved for slot in slots if (saved := _saved_winner(slot, file))}
        missing = [slot for slot in slots if slot not in winners]
        backend = "emulator" if self.backend == "emulator" else backend_like(target)
        timer = timer_for(backend, target)
        if missing and timer is None:
            warn_that_nothing_is_timed(gpu_key(target))
        elif missing and timer:
            with CompilePool(backend) as compile_pool, _progress_line() as show:
                for number, slot in enumerate(missing, start=1):
                    heading = f"fusetrace: tuning segment {number} of {len(missing)}"
                    if winner := _tune(slot, file, compile_pool, timer, functools.partial(show, heading)):
                        winners[slot] = winner
        return winners


def timer_for(backend: str, target: Target) -> Timer | None:
    """Only the GPU that the target describes can say which schedule is best for it."""
    is_that_gpu = resolve_backend(backend) == "cuda" and gpu_key(target) == gpu_key(target_for(backend))
    return device_times if is_that_gpu else None


def backend_like(target: Target) -> str:
    """That of the first GPU that the target describes, or else the emulator."""
    backends = (f"cuda:{ordinal}" for ordinal in gpu_ordinals())
    return next((backend for backend in backends if gpu_key(target_for(backend)) == gpu_key(target)), "emulator")


def _saved_winner(slot: Slot, file: TuningFile) -> Schedule | None:
    reasons = []
    for read in _saved_schedules(slot, file):
        try:
            schedule = read()
            slot.plan(schedule)
        except ValueError as error:
            reasons.append(error)
        else:
            return schedule
    if reasons:
        warn(f"the schedule in {file.path} for {slot} is not legal, so it is ignored and left there: {reasons[0]}")
    return None


def _saved_schedules(slot: Slot, file: TuningFile) -> Iterator[Callable[[], Schedule]]:
    """For each entry of the slot, from the newest, a function that reads it."""
    for entry in file.find(slot.key):
        yield functools.partial(schedule_from, entry.get("schedule"), slot.work.section)
    segment = next(each for each in slot.launch.segments if each.work == slot.work)
    former = None if file.is_empty or slot.work.schedule.tiles else former_section(slot.graph, segment)
    if former and segment_key(former) != slot.key["segment"]:
        for entry in file.find(slot.key | {"segment": segment_key(former)}):
            yield functools.partial(migrated, entry.get("schedule"), former, slot.work, slot.target)


def _tune(
    slot: Slot, file: TuningFile, compile_pool: CompilePool, timer: Timer, show: Callable[[str], None]
) -> Schedule | None:
    show("compiling")
    try:
        outcome = time_candidates(slot, compile_pool, timer, show)
    except Exception as error:  # Such as too little free memory, or a busy profiler. The function can still run.
        warn(f"{slot} could not be timed, and keeps its default schedule: {type(error).__name__}: {error}")
        return None
    if outcome.dropped:
        schedule, reason = outcome.dropped[0]
        warn(
            f"{len(outcome.dropped)} of the candidates for {slot} did not give the default schedule's results, and "
            f"were dropped. Unless those are mere rounding noise, this is a bug in fusetrace. "
            f"Under {schedule_record(schedule)}, {reason}"
        )
    times = {"us": round(outcome.us, 2), "default_us": round(outcome.default_us, 2)}
    file.add({**slot.key, "about": str(slot), "schedule": schedule_record(outcome.winner), **times})
    return outcome.winner


@functools.cache
def warn_that_nothing_is_timed(gpu: str) -> None:
    warn(f"this function is not running on a GPU of its target ({gpu}), so segments with no saved winner keep their "
         "default schedules")  # fmt: skip


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[str, str], None]]:
    """Gives a function that rewrites one line of a terminal, and writes nothing anywhere else."""

    def write(text: str) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda heading, step: write(f"{heading}: {step}")
    finally:
        write("")
