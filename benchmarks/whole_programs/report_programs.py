"""The results of `programs`, beside their limits and goals."""

import itertools
import statistics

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
_SHARED_COLUMNS = ["Launches", "Temporaries MB", "First call s", "Misses"]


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
    if whole:
        header = ["Program", "Wall ms", "Speed-up", "Goal", "Device ms", *_SHARED_COLUMNS]
        parts.append(table(header, [_whole_line(row) for row in whole]))
    if contractions:
        header = ["Contraction", "Device µs", "Speed-up", "Peer", "Times peer", "Goal", *_SHARED_COLUMNS]
        parts.append(table(header, [_contraction_line(row) for row in contractions]))
    return [*parts, "\n".join(_summary(results["rows"], whole, contractions))]


def _whole_line(row: Row) -> list[str]:
    goal = number(WALL_SPEEDUPS[row["name"]])
    wall, device = _pair(row, "wall_ms", 2), _pair(row, "us", 2, 1000)
    return [row["name"], wall, number(speedup(row)), goal, device, *_shared_cells(row)]


def _contraction_line(row: Row) -> list[str]:
    peer, goal = _PEER_GOALS[row["name"]]
    multiple = row["fusetrace"]["us"] / peer_us if (peer_us := row[peer].get("us")) else None
    times = [_pair(row, "us"), number(speedup(row)), peer, number(multiple), number(goal)]
    return [row["name"], *times, *_shared_cells(row)]


def _shared_cells(row: Row) -> list[str]:
    temporaries = _pair(row, "temporary_bytes", 0, 1e6)
    return [_pair(row, "launches"), temporaries, _pair(row, "first_call_s"), ", ".join(program_misses(row))]


def _pair(row: Row, field: str, digits: int = 0, unit: float = 1) -> str:
    return " / ".join(number(row[by][field] / unit, digits) if field in row[by] else "-" for by in ("fusetrace", "xla"))


def _summary(rows: list[Row], whole: list[Row], contractions: list[Row]) -> list[str]:
    lines = []
    if speedups := [speedup(row) for row in whole if row["name"] in PROGRAM_SPEEDUPS.keys() - MODEL_SPEEDUPS.keys()]:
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
