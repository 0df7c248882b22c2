"""Results as Markdown that also reads well in a terminal, with the targets that they meet and miss."""

import math
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.calls.measure_first_calls import first_calls_report
from benchmarks.cost_model.regret import as_recorded, regret_report
from benchmarks.harness.markdown import number, table
from benchmarks.harness.supervisor import Row
from benchmarks.targets import (
    MATMUL_MARGIN,
    MODEL_FIRST_CALL_RATIO,
    MODEL_MEMORY_RATIO,
    MODEL_SPEEDUPS,
    PEER_MARGIN,
    SPEEDUPS,
    SWEEP_MARGIN,
    SWEEP_MARGIN_US,
    TARGETS,
)
from benchmarks.whole_programs.report_programs import programs_report, slowest_kernels

LABELS = {
    "forced": 'matmul="fusetrace"',
    "fusetrace": "fusetrace",
    "tuned": "autotuned",
    "fixed": "fixed sizes",
    "xla": "jax.jit",
    "torch": "torch.compile",
}


def report(results: Row, *, kernels: bool = False) -> str:
    details = _kernel_times(results) if kernels else []
    endings = (_problems(results["rows"]), _unfinished(results))
    return "\n\n".join(part for part in (*details, setting(results), *body(results), *endings) if part)


def body(results: Row) -> list[str]:
    """The suite's tables and summaries."""
    suites = {
        "workloads": _workloads,
        "sweep": _sweep,
        "sorts": _sweep,
        "models": _models,
        "programs": programs_report,
        "runtime": _runtime,
        "first_calls": first_calls_report,
        "candidates": _candidates,
        "matmuls": _matmuls,
        "tiles": _tiles,
        "chains": _chains,
    }
    return suites[results["suite"]](results)


def one_line(row: Row) -> str:
    """What to print as a row arrives."""
    times = [
        f"{LABELS[by]} {value:.1f} {unit}"
        for by in LABELS
        for field, unit in (("us", "µs"), ("step_ms", "ms"), ("wall_ms", "ms of wall time"))
        if (value := figure(row, by, field))
    ]
    counts = [f"{len(segment['candidates'])} candidates" for segment in row.get("segments", ())]
    return f"{row['name']}: " + ", ".join([*times, *counts, *["FAILED"] * bool(problems([row]))])


def figure(row: Row, by: str, field: str = "us") -> float | None:
    return row.get(by, {}).get(field)


def multiple(row: Row, by: str) -> float | None:
    """Device time over the floor."""
    us = figure(row, by)
    return us / row["floor_us"] if us else None


def workload_misses(row: Row, device: str) -> list[str]:
    """The targets that a workload misses. Its time is held to one only on an H100."""
    if not (ours := figure(row, "fusetrace")):
        return ["failed"]
    most_launches, most_multiple = TARGETS[row["name"]]
    fastest_peer = min((us for by in ("xla", "torch") if (us := figure(row, by))), default=math.inf)
    checks = {
        "wrong": row["fusetrace"]["wrong"],
        "launches": len(row["fusetrace"]["kernels"]) > most_launches,
        "time": "H100" in device and ours / row["floor_us"] > most_multiple,
        "peer": ours > PEER_MARGIN * fastest_peer,
    }
    return [name for name, missed in checks.items() if missed]


def is_behind(row: Row) -> bool:
    ours, xla = figure(row, "fusetrace"), figure(row, "xla")
    return ours > max(SWEEP_MARGIN * xla, xla + SWEEP_MARGIN_US)


def setting(results: Row) -> str:
    if not (machine := results.get("machine")):
        return ""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    timer = "by the wall clock" if machine["timer"] == "wall" or results["suite"] == "first_calls" else "from CUPTI"
    return f"`{results['command']}` on {machine['device']} ({machine['platform']}); {versions}. Times are {timer}."


def _workloads(results: Row) -> list[str]:
    rows, device = results["rows"], results.get("machine", {}).get("device", "")
    compilers = [by for by in LABELS if any(by in row for row in rows)]
    lines = [
        [
            row["name"],
            number(row.get("floor_us"), 0),
            number(figure(row, "fusetrace"), 0),
            *(number(multiple(row, by)) for by in compilers),
            number(TARGETS[row["name"]][1]),
            " / ".join(str(len(row[by]["kernels"])) if figure(row, by) else "-" for by in compilers),
            ", ".join(workload_misses(row, device)),
        ]
        for row in rows
    ]
    means = [number(_geometric_mean(multiple(row, by) for row in rows)) for by in compilers]
    header = ["Workload", "Floor µs", "Ours µs", *(LABELS[by] for by in compilers), "Target", "Launches", "Misses"]
    met = sum(not workload_misses(row, device) for row in rows)
    summary = [f"{met} of {len(rows)} workloads meet all their targets."]
    for peer, target in SPEEDUPS.items():
        if speedups := _speedups(rows, peer):
            mean = statistics.geometric_mean(speedups)
            summary.append(
                f"Speed-up over {LABELS[peer]}: {mean:.2f}, the geometric mean of {len(speedups)} "
                f"(target {target}: {'met' if mean >= target else 'missed'})."
            )
    for by, what in (("tuned", "autotuning"), ("fixed", "fixed sizes")):
        if gains := _speedups(rows, "fusetrace", by=by):
            mean = statistics.geometric_mean(gains)
            summary.append(f"Gain from {what}: {mean:.3f}, the geometric mean of {len(gains)}.")
    if timed := [row for row in rows if row.get("bytes") and figure(row, "fusetrace") and figure(row, "xla")]:
        bandwidth = timed[0]["bytes"] / timed[0]["floor_us"] / 1e6
        summary.append(f"The floor is inputs plus outputs at the speed of a large copy, {bandwidth:.2f} TB/s.")
    times = table(header, [*lines, ["Geometric mean", "", "", *means, "", "", ""]])
    return ["Device time as a multiple of the floor:", times, "\n".join(summary)]


def _sweep(results: Row) -> list[str]:
    timed = [row for row in results["rows"] if figure(row, "fusetrace") and figure(row, "xla")]
    cells: dict[str, dict[str, str]] = {}
    for row in timed:
        column, shape = row["name"].rsplit("/", 1)
        speedup = number(figure(row, "xla") / figure(row, "fusetrace"))
        cells.setdefault(shape, {})[column] = f"**{speedup}**" if is_behind(row) else speedup
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    header = ["Rows x length", *(column.replace("layer_norm", "ln").replace("/", " ") for column in columns)]
    lines = [[shape, *(line.get(column, "-") for column in columns)] for shape, line in cells.items()]
    behind = sorted(filter(is_behind, timed), key=lambda row: figure(row, "xla") / figure(row, "fusetrace"))
    losses = [[row["name"], *(number(figure(row, by), 1) for by in ("fusetrace", "xla"))] for row in behind]
    families = {
        column: _speedups((row for row in timed if row["name"].startswith(f"{column}/")), "xla") for column in columns
    }
    ranges = [
        [name, *(number(of(each)) for of in (statistics.geometric_mean, min, max))] for name, each in families.items()
    ]
    return [
        f"Speed-up over jax.jit, in bold where it is behind:\n\n{table(header, lines)}",
        table(["Speed-up of", "Geometric mean", "Least", "Most"], ranges),
        table(["Behind", "Ours µs", "jax.jit µs"], losses) if losses else "",
        f"{len(timed)} of {len(results['rows'])} points ran, with a geometric mean of "
        f"{number(_geometric_mean(_speedups(timed, 'xla')))}. {len(behind)} are behind "
        f"by more than both {SWEEP_MARGIN - 1:.0%} and {SWEEP_MARGIN_US} µs.",
    ]


def _matmuls(results: Row) -> list[str]:
    timed = [row for row in results["rows"] if all(figure(row, by) for by in ("fusetrace", "forced", "xla"))]

    def lags(row: Row, by: str) -> bool:
        xla = figure(row, "xla")
        return figure(row, by) > max(MATMUL_MARGIN * xla, xla + SWEEP_MARGIN_US)

    def cell(row: Row, by: str) -> str:
        speedup = number(figure(row, "xla") / figure(row, by))
        return f"**{speedup}**" if lags(row, by) else speedup

    lines = [[row["name"], number(figure(row, "xla"), 1), cell(row, "fusetrace"), cell(row, "forced")] for row in timed]
    default, forced = (sum(lags(row, by) for row in timed) for by in ("fusetrace", "forced"))
    return [
        table(["Product", "jax.jit µs", "Speed-up", "Forced to be ours"], lines),
        f"{len(timed)} of {len(results['rows'])} points ran. By default {default} are behind by more than both "
        f"{MATMUL_MARGIN - 1:.0%} and {SWEEP_MARGIN_US} µs, and forced to be ours {forced}. Those are in bold.",
    ]


def _tiles(results: Row) -> list[str]:
    lines = []
    for row in (row for row in results["rows"] if "us" in row.get("candidates", [{}])[0]):
        chosen, best = row["candidates"][0], min(each.get("us", math.inf) for each in row["candidates"])
        times = (figure(row, "xla"), chosen["estimate_us"], chosen["us"], best)
        lines.append([row["name"], str(len(row["candidates"])), *(number(each, 1) for each in times)])
    return [table(["Product", "Candidates", "jax.jit µs", "Estimate", "Chosen", "Best"], lines)]


def _chains(results: Row) -> list[str]:
    lines = []
    for row in (row for row in results["rows"] if "candidates" in row):
        chosen, best = row["candidates"][0], min(row["candidates"], key=lambda each: each["us"])
        tiles = (", ".join("x".join(map(str, chain["tile"])) for chain in each["chains"]) for each in (chosen, best))
        lines.append([row["name"], number(chosen["us"], 1), number(best["us"], 1), *tiles])
    return [table(["Program", "Chosen µs", "Best µs", "Chosen rows x columns x parts", "Best"], lines)]


def _models(results: Row) -> list[str]:
    lines, summary = [], []
    for row in results["rows"]:
        trained = {by: row[by] for by in LABELS if figure(row, by, "step_ms")}
        for by, run in trained.items():
            kernels = run["kernels"] or []
            split = [sum(k["us"] for k in kernels if k["library"] == library) / 1000 for library in (True, False)]
            figures = [run["step_ms"], *split, run["peak_bytes"] / 2**30, run["first_call_s"]]
            losses = f"{run['losses'][0]:.3f} to {run['losses'][-1]:.3f}"
            lines.append([row["name"], LABELS[by], *(number(value, 1) for value in figures), losses])
        if len(trained) == 2:
            ours, xla = trained["fusetrace"], trained["xla"]
            speedup, target = xla["step_ms"] / ours["step_ms"], MODEL_SPEEDUPS[row["name"]]
            gaps = [abs(a - b) for a, b in zip(ours["losses"], xla["losses"], strict=True)]
            gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
            summary.append(
                f"- {row['name']}: {speedup:.2f} times as fast "
                f"(target {target}: {'met' if speedup >= target else 'missed'}), "
                f"with {ours['peak_bytes'] / xla['peak_bytes']:.2f} times the memory (at most {MODEL_MEMORY_RATIO}) "
                f"and {ours['first_call_s'] / xla['first_call_s']:.2f} times the first call "
                f"(at most {MODEL_FIRST_CALL_RATIO}{_contention(results)}). "
                f"Over {len(gaps)} steps the losses differ by at most {gap:.3g}."
            )
    header = ["Model", "Compiler", "Step ms", "Library ms", "Other ms", "Peak GiB", "First call s", "Loss"]
    return [table(header, lines), "\n".join(summary)]


def _candidates(results: Row) -> list[str]:
    return regret_report(as_recorded(results))


def _kernel_times(results: Row) -> list[str]:
    if results["suite"] == "programs":
        return [slowest_kernels(row) for row in results["rows"]]
    if results["suite"] == "models":
        return [
            table(
                [f"{row['name']}, {LABELS[by]}: the slowest kernels outside libraries", "Launches", "µs"],
                [[k["name"][:60], str(k["launches"]), number(k["us"], 0)] for k in kernels if not k["library"]][:12],
            )
            for row in results["rows"]
            for by in LABELS
            if (kernels := figure(row, by, "kernels"))
        ]
    return [
        "\n".join(
            f"- {row['name']}: " + ", ".join(f"{name} {us:.1f} µs" for name, us in kernels[:8])
            for row in results["rows"]
            if (kernels := figure(row, "fusetrace", "kernels"))
        )
    ]


def _runtime(results: Row) -> list[str]:
    lines = []
    for each in (each for row in results["rows"] for each in row.get("figures", ())):
        ours, most, (peer, theirs) = each["ours"], each["most"], each["peer"] or ("", None)
        cells = [
            each["what"],
            f"{ours:.4g}",
            f"{theirs:.4g} ({peer})" if peer else "",
            number(ours / theirs) if theirs else "",
        ]
        if most is None:
            lines.append([*cells, "", ""])
        else:
            lines.append([*cells, f"{most:g}", "yes" if ours <= most * (theirs if peer else 1) else "NO"])
    skipped = [f"- {row['name']} was skipped: {row['skipped']}" for row in results["rows"] if "skipped" in row]
    return [table(["Figure", "fusetrace", "Peer", "Ratio", "At most", "Met"], lines), "\n".join(skipped)]


def problems(rows: Iterable[Row], compilers: Iterable[str] = LABELS) -> list[str]:
    found = []
    for row in rows:
        if "error" in row:
            found.append(f"{row['name']}: {row['error']}")
        for by in compilers:
            if problem := figure(row, by, "error") or figure(row, by, "wrong"):
                found.append(f"{row['name']}, {LABELS[by]}: {problem}")
        candidates = (candidate for each in (row, *row.get("segments", ())) for candidate in each.get("candidates", ()))
        found += [f"{row['name']}: {each['error']}, under {each['schedule']}" for each in candidates if "error" in each]
    return found


def _problems(rows: Sequence[Row], most: int = 12) -> str:
    found = problems(rows)
    lines = [f"- {' '.join(problem.split())[:200]}" for problem in found[:most]]
    return "\n".join([f"Failed or wrong ({len(found)}):", *lines]) if found else ""


def _unfinished(results: Row) -> str:
    names = results.get("unfinished")
    return f"The run ended before {len(names)} more, from {names[0]}." if names else ""


def _contention(results: Row) -> str:
    jobs = results["machine"]["jobs"]
    return f"; compiled {jobs} at a time" if jobs > 1 else ""


def _speedups(rows: Iterable[Row], peer: str, by: str = "fusetrace") -> list[float]:
    pairs = ((figure(row, peer), figure(row, by)) for row in rows)
    return [theirs / ours for theirs, ours in pairs if theirs and ours]


def _geometric_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None
