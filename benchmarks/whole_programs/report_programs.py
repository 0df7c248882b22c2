"""The results of `programs`, beside their limits and goals."""

import itertools
import statistics
from collections.abc import Iterable

from benchmarks.harness.markdown import number, table
from benchmarks.harness.supervisor import Row
from benchmarks.targets import (
    ATTENTION_TIMES,
    LEAST_SPEEDUP,
    MATMUL_TIMES,
    MODEL_SPEEDUPS,
    PROGRAM_SPEEDUPS,
    PROGRAMS_MEAN_SPEEDUP,
    TEMPORARIES_RATIO,
    TEMPORARIES_SLACK,
    WALL_SPEEDUPS,
)

_PEER_GOALS = MATMUL_TIMES | ATTENTION_TIMES
_SHARED_COLUMNS = ["Launches", "Temporaries MB", "Misses"]


def speedup(row: Row) -> float:
    """Over jax.jit: in wall time for a whole program, and in device time for a contraction."""
    field = "wall_ms" if row["name"] in WALL_SPEEDUPS else "us"
    return row["xla"][field] / row["fusetrace"][field]


def program_misses(row: Row) -> list[str]:
    if "error" in row:
        return ["failed"]
    ours, xla = row["fusetrace"], row["xla"]
    checks = {
        "wrong": ours["wrong"],
        "fallback": "fallback" in ours,
        "time": speedup(row) < LEAST_SPEEDUP,
        "memory": ours["temporary_bytes"] > TEMPORARIES_RATIO * xla["temporary_bytes"] + TEMPORARIES_SLACK,
    }
    return [name for name, missed in checks.items() if missed]


def programs_report(results: Row) -> list[str]:
    rows = [row for row in results["rows"] if "error" not in row]
    whole = [row for row in rows if row["name"] in WALL_SPEEDUPS]
    contractions = [row for row in rows if row["name"] in _PEER_GOALS]
    parts = ["A pair of figures is fusetrace's, then jax.jit's."]
    parts += [whole_table(whole)] if whole else []
    parts += [contraction_table(contractions)] if contractions else []
    return [*parts, "\n".join(_summary(results["rows"], contractions))]


def everyday_speedups(rows: Iterable[Row]) -> dict[str, float]:
    """Those of programs.py, whose mean is the headline."""
    names = PROGRAM_SPEEDUPS.keys() - MODEL_SPEEDUPS.keys()
    return {row["name"]: speedup(row) for row in rows if row["name"] in names and "error" not in row}


def whole_table(rows: Iterable[Row]) -> str:
    def line(row: Row) -> list[str]:
        goal, times = WALL_SPEEDUPS[row["name"]], (_pair(row, "wall_ms", 2), _pair(row, "us", 2, 1000))
        return [row["name"], number(speedup(row)), number(goal), *times, *_shared_cells(row, speedup(row) >= goal)]

    return table(["Program", "Speed-up", "Goal", "Wall ms", "Device ms", *_SHARED_COLUMNS], list(map(line, rows)))


def times_peer(row: Row) -> float | None:
    peer_us = row[_PEER_GOALS[row["name"]][0]].get("us")
    return row["fusetrace"]["us"] / peer_us if peer_us else None


def contraction_table(rows: Iterable[Row]) -> str:
    def line(row: Row) -> list[str]:
        (peer, goal), multiple = _PEER_GOALS[row["name"]], times_peer(row)
        times = [number(speedup(row)), _pair(row, "us"), peer, number(multiple, 3), number(goal)]
        return [row["name"], *times, *_shared_cells(row, multiple is None or multiple <= goal)]

    header = ["Contraction", "Speed-up", "Device µs", "Peer", "Times peer", "Goal", *_SHARED_COLUMNS]
    return table(header, list(map(line, rows)))


def _shared_cells(row: Row, meets_goal: bool) -> list[str]:
    misses = [*([] if meets_goal else ["goal"]), *program_misses(row)]
    return [_pair(row, "launches"), _pair(row, "temporary_bytes", 0, 1e6), ", ".join(misses)]


def _pair(row: Row, field: str, digits: int = 0, unit: float = 1) -> str:
    return " / ".join(number(row[by][field] / unit, digits) if field in row[by] else "-" for by in ("fusetrace", "xla"))


def _summary(rows: list[Row], contractions: list[Row]) -> list[str]:
    lines = []
    if speedups := list(everyday_speedups(rows).values()):
        lines.append(
            f"- Speed-up over {len(speedups)} of the {len(PROGRAM_SPEEDUPS) - len(MODEL_SPEEDUPS)} programs of "
            f"programs.py: {statistics.geometric_mean(speedups):.2f} in the geometric mean "
            f"(at least {PROGRAMS_MEAN_SPEEDUP}), and {statistics.median(speedups):.2f} in the median."
        )
    if contractions:
        mean = statistics.geometric_mean(map(speedup, contractions))
        lines.append(f"- Speed-up over {len(contractions)} contractions: {mean:.2f} in the geometric mean.")
    lines.append(
        f"- {sum(not program_misses(row) for row in rows)} of {len(rows)} are within their limits: the right result, "
        f"no fallback, a speed-up of {LEAST_SPEEDUP}, and at most {TEMPORARIES_RATIO} times jax.jit's temporaries "
        f"plus {TEMPORARIES_SLACK / 1e6:.0f} MB."
    )
    return lines


def slowest_kernels(row: Row, most: int = 12) -> str:
    """Both compilers' kernels and copies, side by side."""

    def cells(by: str) -> list[list[str]]:
        kernels = row.get(by, {}).get("kernels", [])[:most]
        return [[kernel["name"][:48], str(kernel["launches"]), number(kernel["us"], 0)] for kernel in kernels]

    pairs = itertools.zip_longest(cells("fusetrace"), cells("xla"), fillvalue=[""] * 3)
    lines = [ours + theirs for ours, theirs in pairs]
    return table([f"{row['name']}: fusetrace", "Launches", "µs", "jax.jit", "Launches", "µs"], lines) if lines else ""
