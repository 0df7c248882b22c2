"""What the cost model's picks lose against the best schedules that were measured. This needs no GPU."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, fields

from benchmarks.cost_model.open_segments import OpenSegment, open_segments
from benchmarks.harness.markdown import number, table
from benchmarks.harness.supervisor import Row
from benchmarks.harness.workers import workers
from benchmarks.kernels.measure_kernels import CASES
from fusetrace import Target
from fusetrace.tuning.records import schedule_from, schedule_record


@dataclass(frozen=True)
class Judged:
    """One segment's measured candidates, each with an "estimate_us", and which of them the compiler picks."""

    row: Row
    segment: Row
    candidates: list[Row]
    """Empty if the compiler no longer makes this segment."""
    pick: Row | None = None
    """None if what it picks was not measured."""


def as_recorded(results: Row) -> list[Judged]:
    return [
        Judged(row, segment, _measured(segment), segment["candidates"][0] if "us" in segment["candidates"][0] else None)
        for row in results["rows"]
        for segment in row.get("segments", ())
    ]


def measured_target(results: Row) -> Target:
    """The GPU on which the results were measured, with today's constants."""
    recorded = results["machine"]["target"]
    return Target(**{each.name: recorded[each.name] for each in fields(Target) if each.repr and each.name in recorded})


def recosted(results: Row, jobs: int) -> list[Judged]:
    """By the compiler as it is now, for the GPU on which they were measured."""
    rows = [row for row in results["rows"] if row.get("segments")]
    if not rows:
        return []
    recost = functools.partial(_recost_row, target=measured_target(results))
    if min(jobs, len(rows)) == 1:
        return [judged for row in rows for judged in recost(row)]
    with workers(min(jobs, len(rows))) as pool:
        return [judged for each in pool.map(recost, rows) for judged in each]


def _recost_row(row: Row, target: Target) -> list[Judged]:
    segments = open_segments(*CASES[row["name"]](), target) if row["name"] in CASES else {}
    current = {segment.key: segment for segment in segments}
    return [
        _recost(row, each, current[each["key"]]) if each["key"] in current else Judged(row, each, [])
        for each in row["segments"]
    ]


def _recost(row: Row, recorded: Row, segment: OpenSegment) -> Judged:
    def estimate(candidate: Row) -> float:
        try:
            return segment.costed(schedule_from(candidate["schedule"], segment.section)).microseconds
        except ValueError:
            return math.inf

    candidates = [candidate | {"estimate_us": estimate(candidate)} for candidate in _measured(recorded)]
    chosen = schedule_record(segment.chosen)
    return Judged(row, recorded, candidates, next((each for each in candidates if each["schedule"] == chosen), None))


def _measured(segment: Row) -> list[Row]:
    return [candidate for candidate in segment["candidates"] if "us" in candidate]


def regret_report(segments: Sequence[Judged]) -> list[str]:
    """From the least regret to the most, since the end of the output is what one sees."""
    lines, errors = [], []
    for judged in (each for each in segments if each.candidates):
        pick = judged.pick or min(judged.candidates, key=lambda each: each["estimate_us"])
        best = min(judged.candidates, key=lambda each: each["us"])
        errors += [each["estimate_us"] / each["us"] for each in judged.candidates if each["estimate_us"] < math.inf]
        times = (judged.segment["floor_us"], judged.row["xla"]["us"], pick["estimate_us"], pick["us"], best["us"])
        cells = [
            f"{judged.row['name']} {judged.segment['key'][:4]}{'' if judged.pick else '*'}",
            str(len(judged.candidates)),
            *(number(us, 1) for us in times),
            number(pick["us"] / best["us"]),
            _kind(pick),
            _kind(best),
        ]
        lines.append((pick["us"] / best["us"], cells))
    notes = []
    if gone := [each.row["name"] for each in segments if not each.candidates]:
        notes.append(f"Left out, as the compiler no longer makes the recorded segment: {', '.join(gone)}.")
    if not lines:
        return [*notes, "There are no measured candidates."]
    if unmeasured := sum(bool(each.candidates) and not each.pick for each in segments):
        notes.append(
            f"* In {unmeasured} the pick was not measured. The measured one with the least estimate stands in."
        )
    regrets = [regret for regret, _ in lines]
    header = [
        "Segment",
        "Timed",
        "Floor µs",
        "jax.jit µs",
        "Estimate µs",
        "Pick µs",
        "Best µs",
        "Regret",
        "Pick",
        "Best",
    ]
    return [
        table(header, [cells for _, cells in sorted(lines)]),
        *notes,
        f"Mean regret: {statistics.geometric_mean(regrets):.3f} (geometric) over {len(regrets)} segments, and at most "
        f"{max(regrets):.2f}. The median of {len(errors)} estimates is off by a factor of "
        f"{number(statistics.median(max(error, 1 / error) for error in errors) if errors else None)}.",
    ]


def _kind(candidate: Row) -> str:
    parts = f", {candidate['parts']} parts" if candidate["parts"] > 1 else ""
    return candidate["kind"] + parts + (", spills" if candidate.get("spill_bytes") else "")
