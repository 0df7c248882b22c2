"""A schedule: how its axes are cut into pieces, and which thread holds which element of a block's tile."""

import itertools
import math
from dataclasses import dataclass, replace

from fusetrace.display.code import expression
from fusetrace.display.markup import Html, join, note, table, tag, tint
from fusetrace.ir.schedule import PIECES, Schedule, Scheduled, Tiling, tiling_name
from fusetrace.ir.target import WARP
from fusetrace.ir.words import counted

_COLUMNS, _ROWS = 14, 10


@dataclass(frozen=True)
class _Vector:
    """Neighbouring elements that one thread holds."""

    start: int
    width: int
    thread: int

    def __str__(self) -> str:
        return f"{self.start}..{self.start + self.width - 1}" if self.width > 1 else str(self.start)


def _sample(count: int, most: int) -> list[int | None]:
    """The first few and the last, with None for the gap."""
    return list(range(count)) if count <= most else [*range(most - 2), None, count - 1]


def _vectors(tiling: Tiling, most: int) -> list[_Vector | None]:
    """Some of the vectors of the tiling's first tile, with None where others are left out."""
    reps = _sample(tiling.rep, max(4, most // min(tiling.thread, 4)))
    threads = _sample(tiling.thread, max(4, most // sum(rep is not None for rep in reps)))
    vectors: list[_Vector | None] = []
    for rep, thread in itertools.product(reps, threads):
        if rep is not None and thread is not None:
            vectors.append(_Vector((rep * tiling.thread + thread) * tiling.lane, tiling.lane, thread))
        elif vectors[-1] is not None:
            vectors.append(None)
    return vectors


def thread_map(schedule: Schedule) -> Html:
    """The first tiling runs across, and the next that has a tile runs down."""
    across = schedule.tilings[0]
    number = next((number for number, tiling in enumerate(schedule.tilings) if number and tiling.tile > 1), None)
    down = Tiling(()) if number is None else schedule.tilings[number]
    columns = _vectors(across, _COLUMNS)

    def cell(column: _Vector | None, row: _Vector | None) -> Html:
        if column is None or row is None:
            return tag("td.dim", "⋮" if column else "…" if row else "")
        # A shifted row may reach into one more vector than its extent needs.
        if column.start >= across.extent + (schedule.align_to is not None) * (across.lane - 1):
            return tag("td.dim", "idle")
        if row.start >= down.extent:
            return tag("td.dim", "idle")
        thread = column.thread + across.thread * row.thread
        return tag(f"td.{'lit' if thread else 'first'}.{tint(thread // WARP)}", thread)

    rows = [
        tag("tr", tag("th", (str(row) if row else "⋮") if number else "thread"), (cell(each, row) for each in columns))
        for row in _vectors(down, _ROWS)
    ]
    corner = f"{tiling_name(number)} ↓  x →" if number else "x →"
    legend = note(
        "The thread that holds each element of the first block's tile. A colour is a warp, and thread 0 is bold.",
        " The other tilings are at position 0." * (sum(tiling.tile > 1 for tiling in schedule.tilings[1:]) > 1),
        " Each row is first shifted back to the start of a vector." * (schedule.align_to is not None),
    )
    return join(table([corner, *(str(column or "…") for column in columns)], rows, "threads"), legend)


def schedule_view(schedule: Schedule) -> Html:
    if not schedule.tilings:
        return note("One thread computes one point.")
    rows = []
    for number, tiling in enumerate(schedule.tilings):
        counts = (getattr(tiling, piece) for piece in PIECES)
        cells = (
            tag("td", expression(f"{tiling_name(number)} = ({', '.join(map(str, tiling.axes))})")),
            tag("td.number", f"{tiling.extent:,}"),
            (tag("td.number.lit", f"{count:,}") if count > 1 else tag("td.number.dim", "·") for count in counts),
            tag("td.number", f"{tiling.covered:,}"),
        )
        rows.append(tag("tr", cells))
    finishing = replace(schedule, tilings=schedule.tilings[:-1]) if schedule.tiles else schedule
    elements = math.prod(tiling.rep * tiling.lane for tiling in finishing.tilings)
    facts = [
        f"{counted(schedule.blocks, 'tile')}, each finished by {counted(schedule.threads, 'thread')}"
        if schedule.tiles
        else f"{counted(schedule.blocks, 'block')} of {counted(schedule.threads, 'thread')}",
        f"a thread holds {counted(elements, 'element')} at once",
        *str(schedule).splitlines()[len(schedule.tilings) :],
    ]
    pieces = table(["Tiling", "Extent", *PIECES, "Covers"], rows)
    return join(pieces, tag("p", "; ".join(facts), "."), thread_map(finishing))


def scheduled_view(scheduled: Scheduled) -> Html:
    estimate = (
        f"The cost model estimates {scheduled.microseconds:,.1f} µs and {scheduled.registers} registers a thread."
    )
    return join(schedule_view(scheduled.schedule), note(estimate))
