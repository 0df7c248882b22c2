"""The first call of each whole program, in a new process: under `jax.jit`, with an empty cache, and with a warm one."""

import functools
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.calls.runtime_jobs import run_job
from benchmarks.harness.compiling import attempt, describe_machine
from benchmarks.harness.markdown import number, table
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.targets import FIRST_CALL_RATIO, FIRST_CALL_SLACK_S, WARM_FIRST_CALL_SLACK_S


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    reporter.machine(describe_machine(settings))

    def first_calls(name: str) -> Row:
        with tempfile.TemporaryDirectory() as cache:
            # Each process autotunes XLA's library calls anew, so only fusetrace's own cache is warm in the last.
            runs = {"xla_s": "xla", "cold_s": "fusetrace", "warm_s": "fusetrace"}
            job = functools.partial(run_job, "first_call_of_program", name, cache=cache)
            outcome = attempt(lambda: {field: job(by, settings.tiny) for field, by in runs.items()})
        return {"name": name} | (outcome.value or {"error": outcome.error})

    with ThreadPoolExecutor(settings.jobs) as pool:
        for job in as_completed([pool.submit(first_calls, name) for name in names]):
            reporter.row(job.result())


def first_call_misses(row: Row) -> list[str]:
    xla = row["xla_s"]
    limits = {"cold": max(FIRST_CALL_RATIO * xla, xla + FIRST_CALL_SLACK_S), "warm": xla + WARM_FIRST_CALL_SLACK_S}
    return [cache for cache, limit in limits.items() if row[f"{cache}_s"] > limit]


def first_calls_report(results: Row) -> list[str]:
    rows = [row for row in results["rows"] if "error" not in row]
    lines = [
        [
            row["name"],
            *(number(row[field], 1) for field in ("xla_s", "cold_s", "warm_s")),
            ", ".join(first_call_misses(row)),
        ]
        for row in rows
    ]
    return [table(["Program", "jax.jit s", "Empty cache s", "Warm cache s", "Misses"], lines)]
