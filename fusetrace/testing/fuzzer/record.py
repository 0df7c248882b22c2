"""The record of a long run: a JSON line for each trial, so that a run resumes and shards join with `cat`."""

import collections
import contextlib
import hashlib
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import jax

from fusetrace.ir.dtypes import DTYPES
from fusetrace.ir.ops import OPS
from fusetrace.runtime.backends import checking, resolve_backend
from fusetrace.testing.fuzzer.trial import Trial

VERSION = 1
_START = '{"version": '


def build() -> str:
    """Tells apart the compilers and the backends that a record's trials ran on."""
    package = Path(__file__).parents[2]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cuh", ".h", ".cc"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    return f"{digest}, jax {jax.__version__}, {resolve_backend('auto')}, {'checked' if checking() else 'unchecked'}"


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Callable[[Trial], object]]:
    """A function that adds a trial to the file."""
    is_cut_short = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", buffering=1) as file:
        file.write("\n" * is_cut_short)
        yield lambda trial: file.write(
            json.dumps({"version": VERSION, **asdict(trial), "reached": sorted(trial.reached)}) + "\n"
        )


def read_record(path: Path) -> dict[int, Trial]:
    """Each seed's latest trial. A line that an interruption cut short is passed over."""
    trials = {}
    for number, line in enumerate(path.read_text(errors="replace").splitlines() if path.exists() else (), 1):
        if _START.startswith(line[: len(_START)]) and not line.endswith("}"):
            continue
        try:
            row = json.loads(line)
            if (version := row.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}, and this fusetrace reads version {VERSION}")
            trials[row["seed"]] = Trial(**row | {"reached": frozenset(row["reached"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number} of {path} is not the record of a random program: {error}") from None
    return trials


def totals(trials: Sequence[Trial]) -> str:
    """How many programs reached each feature, the ops and types that none did once those are few, and the verdicts."""
    reached = collections.Counter(feature for trial in trials for feature in trial.reached)
    reached.update(f"build: {trial.build}" for trial in trials)
    families = collections.defaultdict(list)
    for feature, count in sorted(reached.items()):
        family, _, name = feature.partition(": ")
        families[family].append(f"{name} ({count})")
    wanted = [*(f"op: {name}" for name in OPS), *(f"dtype: {dtype.name}" for dtype in DTYPES)]
    missed = [feature.partition(": ")[2] for feature in wanted if feature not in reached]
    if 0 < len(missed) < len(wanted) / 4:
        families["not reached"] = missed
    lines = [f"{family}: {', '.join(names)}" for family, names in families.items()]
    verdicts = collections.Counter(trial.verdict for trial in trials)
    return "\n".join([
        "Programs that reached each feature:",
        *(textwrap.fill(line, 120, subsequent_indent="    ") for line in lines),
        f"{verdicts['passed']} passed, {verdicts['failed']} failed, {verdicts['refused']} refused by JAX itself",
    ])  # fmt: skip
