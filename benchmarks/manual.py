"""Writes the manual's tables and charts from `docs/results.json`, which has the latest run of each suite.

A page marks the place of each with a line `<!-- figures: NAME -->`, and a line `<!-- end -->` after it.
"""

import functools
import json
import re
import statistics
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.harness.supervisor import Row
from benchmarks.report import body, multiple, setting
from benchmarks.targets import ATTENTION_TIMES, LOOP_SPEEDUPS, MATMUL_TIMES, PROGRAM_SPEEDUPS
from benchmarks.whole_programs.report_programs import (
    contraction_table,
    everyday_speedups,
    speedup,
    times_peer,
    whole_table,
)

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results.json"
RESULTS_VERSION = 1
"""Of that file, and of each run's."""
_PAGES = ("README.md", "docs/performance.md", "docs/runtime.md")
_CHARTED = ("programs", "workloads")
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)

Runs = Mapping[str, Row]
"""By suite."""


def saved_runs() -> Runs:
    saved = json.loads(RESULTS.read_text(encoding="utf-8"))
    if saved["version"] != RESULTS_VERSION:
        raise ValueError(f"{RESULTS} has version {saved['version']}, and this program reads version {RESULTS_VERSION}")
    return {run["suite"]: run for run in saved["runs"]}


def publish(new_runs: Iterable[Row]) -> None:
    """Puts these runs in the place of their suites' earlier ones, and writes all figures again."""
    runs = {**saved_runs(), **{run["suite"]: run for run in new_runs}}
    files = generated_files(runs)
    lines = ",\n".join(json.dumps(runs[suite], separators=(",", ":")) for suite in sorted(runs))
    files[RESULTS] = f'{{"version": {RESULTS_VERSION}, "runs": [\n{lines}\n]}}\n'
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")


def generated_files(runs: Runs) -> dict[Path, str]:
    def filled(place: re.Match[str]) -> str:
        return place[1] + "\n\n".join(filter(None, _FIGURES[place[2]](runs))) + "\n"

    pages = {ROOT / page: _PLACE.sub(filled, (ROOT / page).read_text(encoding="utf-8")) for page in _PAGES}
    return pages | {ROOT / f"docs/{suite}.svg": chart(runs[suite]) for suite in _CHARTED}


def _rows(runs: Runs, names: Container[str]) -> dict[str, Row]:
    return {row["name"]: row for row in runs["programs"]["rows"] if row["name"] in names and "error" not in row}


def _headline(runs: Runs) -> list[str]:
    everyday, rows = everyday_speedups(runs["programs"]["rows"]), _rows(runs, PROGRAM_SPEEDUPS | ATTENTION_TIMES)
    causal = [times_peer(rows[name]) or 0 for name in rows if name.startswith(("causal", "grouped"))]
    workloads = runs["workloads"]["rows"]
    ours, xla = (statistics.geometric_mean(multiple(row, by) or 0 for row in workloads) for by in ("fusetrace", "xla"))
    return [
        f"On {len(everyday)} everyday programs, from LLM training and decoding to ODE solvers and Monte Carlo, "
        f"fusetrace is **{statistics.geometric_mean(everyday.values()):.1f} times as fast as `jax.jit`** "
        f"(the geometric mean of wall times on one {runs['programs']['machine']['device']}).",
        f"- A training step of GPT-2 gains {speedup(rows['gpt2']):.2f} times, "
        f"and one of ResNet-50 {speedup(rows['resnet50']):.2f}.\n"
        f"- Causal attention takes {min(causal):.2f} to {max(causal):.2f} times as long as cuDNN's, "
        "with its gradient too.\n"
        f"- On one {runs['workloads']['machine']['device']}, {len(workloads)} memory-bound workloads are "
        f"{xla / ours:.2f} times as fast, "
        f"and take {ours:.2f} times as long as copying their inputs and outputs would.",
    ]


def _programs(runs: Runs) -> list[str]:
    speedups = everyday_speedups(runs["programs"]["rows"]).values()
    return [
        f"Over the {len(speedups)} programs of `programs.py`, fusetrace is "
        f"**{statistics.geometric_mean(speedups):.2f} times as fast as `jax.jit`** in the geometric mean of wall "
        f"times, and {statistics.median(speedups):.2f} times in the median.",
        whole_table(_rows(runs, PROGRAM_SPEEDUPS).values()),
        setting(runs["programs"]),
    ]


def _suite(suite: str, runs: Runs, *, first_part: int = 0) -> list[str]:
    return [*body(runs[suite])[first_part:], setting(runs[suite])]


_FIGURES: dict[str, Callable[[Runs], list[str]]] = {
    "headline": _headline,
    "programs": _programs,
    "contractions": lambda runs: [contraction_table(_rows(runs, MATMUL_TIMES).values())],
    "attention": lambda runs: [contraction_table(_rows(runs, ATTENTION_TIMES).values())],
    "loops": lambda runs: [whole_table(_rows(runs, LOOP_SPEEDUPS).values())],
    **{suite: functools.partial(_suite, suite) for suite in ("workloads", "matmuls", "first_calls", "runtime")},
    # Their first part has every point.
    **{suite: functools.partial(_suite, suite, first_part=1) for suite in ("sweep", "sorts")},
}
