"""Time fusetrace beside its peers, or turn saved results into Markdown and a chart."""

import argparse
import dataclasses
import fnmatch
import gzip
import importlib.util
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.calls import measure_first_calls, measure_runtime
from benchmarks.chart import chart
from benchmarks.cost_model import measure_candidates, measure_chains, measure_tiles
from benchmarks.cost_model.fit import fit_report
from benchmarks.cost_model.fit_chains import fit_chains_report
from benchmarks.cost_model.fit_tiles import fit_tiles_report
from benchmarks.cost_model.regret import recosted, regret_report
from benchmarks.harness.supervisor import Settings, supervise
from benchmarks.harness.timing import TIMERS
from benchmarks.kernels import measure_kernels
from benchmarks.kernels.matmuls import MATMULS
from benchmarks.kernels.sorts import SORTS
from benchmarks.kernels.sweep import SWEEP
from benchmarks.kernels.workloads import WORKLOADS
from benchmarks.manual import RESULTS_VERSION, publish
from benchmarks.report import one_line, problems, report
from benchmarks.targets import MODEL_SPEEDUPS, PROGRAM_SPEEDUPS
from benchmarks.whole_programs import measure_models, measure_programs

SUITES = {
    "workloads": (measure_kernels.measure, WORKLOADS, "device time of the workloads, beside the memory floor"),
    "sweep": (measure_kernels.measure, SWEEP, "six families over many shapes, named like softmax/bf16/8192x4096"),
    "matmuls": (measure_kernels.measure, MATMULS, "matrix products over many shapes, by default and forced to be ours"),
    "sorts": (measure_kernels.measure, SORTS, "sort, argsort and top_k over many shapes"),
    "models": (measure_models.measure, MODEL_SPEEDUPS, "whole training steps"),
    "programs": (measure_programs.measure, measure_programs.NAMES, "whole programs and contractions, beside jax.jit"),
    "runtime": (measure_runtime.measure, measure_runtime.PARTS, "warm and first calls, new sizes, and memory"),
    "first_calls": (measure_first_calls.measure, PROGRAM_SPEEDUPS, "each whole program's first call, in new processes"),
    "candidates": (measure_candidates.measure, WORKLOADS | SWEEP, "many schedules of each workload or point"),
    "tiles": (measure_tiles.measure, MATMULS, "many schedules of each matrix product"),
    "chains": (measure_chains.measure, measure_chains.NAMES, "many tiles for the kernels of attention"),
}
_OTHER_FITS = {"tiles": fit_tiles_report, "chains": fit_chains_report}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="suite", required=True)
    for suite, (_, _, description) in SUITES.items():
        command = commands.add_parser(suite, help=description)
        command.set_defaults(torch=False, autotune=False, fixed_sizes=False)
        command.set_defaults(steps=Settings.steps, per_kind=Settings.per_kind)
        add = command.add_argument
        add("patterns", nargs="*", metavar="NAME", help="names or patterns such as 'softmax*' (default: all)")
        add("--json", type=Path, help="save the results here, as they arrive")
        add("--kernels", action="store_true", help="also print the time of each kernel")
        add(
            "--timer",
            choices=TIMERS,
            default="auto",
            help="whose profiler to use (auto: JAX's, unless torch is timed)",
        )
        add("--repeats", type=positive, default=Settings.repeats, help="timed calls, of which the median counts")
        add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="compilations at once; "
            "1 gives true first-call times")  # fmt: skip
        add("--restarts", type=int, default=Settings.restarts, help="crashes to carry on after")
        add("--patience", type=float, default=Settings.patience, help="seconds without progress that mean a hang")
        add("--deadline", type=seconds, default=Settings.deadline, help="seconds after which to stop and report")
        add("--tiny", action="store_true", help="tiny models and a tiny copy for the floor, to try this on a CPU")
        if suite == "workloads":
            add("--torch", action="store_true", help="time torch.compile too")
            add("--autotune", action="store_true", help="time fusetrace with autotune=True too")
            add(
                "--fixed-sizes", action="store_true", help="time kernels that have the leading extent in their text too"
            )
        if suite in ("candidates", "tiles", "chains"):
            command.set_defaults(repeats=3)
            add("--per-kind", type=positive, help="candidates of each kind of schedule, beside the leading ones")
        if suite == "programs":
            command.set_defaults(jobs=min(measure_programs.JOBS, command.get_default("jobs")), patience=360)
        if suite == "first_calls":
            command.set_defaults(jobs=1, patience=540)
        if suite == "models":
            add("--steps", type=positive, help="training steps, at least 3")
    command = commands.add_parser("report", help="print saved results as Markdown")
    command.add_argument("file", type=Path)
    command.add_argument("--kernels", action="store_true", help="also print the time of each kernel")
    command.add_argument("--chart", type=Path, help="draw the workloads' or the programs' results in this SVG file")
    command = commands.add_parser(
        "publish", help="put saved results in docs/results.json, and write the manual's figures"
    )
    command.add_argument("files", nargs="*", type=Path)
    command = commands.add_parser("regret", help="judge today's cost model by saved candidates; needs no GPU")
    command.add_argument("file", type=Path)
    command.add_argument("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="processes")
    command = commands.add_parser("fit", help="fit the cost model's constants to saved candidates; needs no GPU")
    command.add_argument("file", type=Path)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def load(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    try:
        results = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not isinstance(results, dict) or "suite" not in results:
        parser.error(f"{path} does not hold a benchmark's results")
    if results.get("version", 1) != RESULTS_VERSION:
        parser.error(f"{path} has version {results['version']}, and this program reads version {RESULTS_VERSION}")
    return results


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.suite in ("regret", "fit"):
        results = load(options.file, parser)
        if options.suite == "fit" and results["suite"] in _OTHER_FITS:
            print("\n\n".join(_OTHER_FITS[results["suite"]](results)))
            return 0
        if results["suite"] != "candidates":
            parser.error(f"this needs the results of `candidates`, and {options.file} holds the {results['suite']}")
        parts = fit_report(results) if options.suite == "fit" else regret_report(recosted(results, options.jobs))
        print("\n\n".join(parts))
        return 0
    if options.suite == "publish":
        publish([load(file, parser) for file in options.files])
        return 0
    if options.suite == "report":
        results = load(options.file, parser)
        if options.chart and results["suite"] not in ("workloads", "programs"):
            parser.error(
                f"only the workloads and the programs have a chart, and {options.file} holds the {results['suite']}"
            )
        if options.chart:
            options.chart.write_text(chart(results))
        print(report(results, kernels=options.kernels))
        return 0

    measure, known, _ = SUITES[options.suite]
    for pattern in options.patterns:
        if not fnmatch.filter(known, pattern):
            parser.error(f"nothing matches {pattern!r}. The names are: {', '.join(known)}")
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch: pip install torch")
    if options.steps < 3:
        parser.error("--steps must be at least 3")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    names = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns or ["*"])]
    settings = Settings(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)})
    shown = [word.replace(str(options.json), options.json.name) if options.json else word for word in argv]
    results = {
        "version": RESULTS_VERSION,
        "suite": options.suite,
        "command": f"python -m benchmarks {shlex.join(shown)}",
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # Empty caches, unless the user names a warm one.
        os.environ.setdefault("FUSETRACE_CACHE_DIR", f"{scratch}/fusetrace")
        os.environ.setdefault("FUSETRACE_TUNING_FILE", f"{scratch}/tuning.json")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/torch"
        uses_torch = options.torch or options.suite == "runtime"
        if uses_torch or options.suite in ("models", "programs", "first_calls"):
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if uses_torch:
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
        for timer in _timers_to_try(settings.timer, uses_torch):
            supervise(measure, names, dataclasses.replace(settings, timer=timer), results, options.json, one_line)
            if "machine" in results or results["unfinished"]:
                break
            print(f"The measuring process did not start with --timer {timer}.", file=sys.stderr)
    print(report(results, kernels=options.kernels))
    return 1 if problems(results["rows"], ["fusetrace", "forced", "tuned"]) else 0


def _timers_to_try(chosen: str, uses_torch: bool) -> list[str]:
    if chosen != "auto" or not importlib.util.find_spec("torch"):
        return [chosen]
    return ["torch", "auto"] if uses_torch else ["auto", "torch"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
