"""Measure in a child process, so that a kernel which crashes or hangs the GPU loses only its own row."""

import json
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Row = dict[str, Any]

KERNEL_PATIENCE = 30
"""Seconds after which a case that is running, not compiling, counts as hung."""


@dataclass(frozen=True)
class Settings:
    timer: str = "auto"
    repeats: int = 9
    jobs: int = 1
    """Compilations at once. Only with 1 is a compile time that of a user's first call."""
    torch: bool = False
    autotune: bool = False
    fixed_sizes: bool = False
    tiny: bool = False
    steps: int = 50
    per_kind: int = 3
    """Candidates to time of each kind of schedule."""
    restarts: int = 2
    patience: float = 180
    """Seconds without progress after which the child counts as hung."""
    deadline: float = math.inf
    """Seconds after which the run ends, with what it has."""


@dataclass(frozen=True)
class Reporter:
    """The child's line to the supervisor."""

    send: Callable[[tuple[str, Any]], None]

    def progress(self, text: str) -> None:
        self.send(("progress", text))

    def running(self, name: str | None) -> None:
        """Until further notice, a crash is this case's fault."""
        self.send(("running", name))

    def machine(self, description: dict[str, Any]) -> None:
        self.send(("machine", description))

    def row(self, row: Row) -> None:
        """It replaces any earlier row of its name."""
        self.send(("row", row))


Measure = Callable[[Sequence[str], Settings, Reporter], None]


class _Ledger:
    """The results so far, on disk too. The file is always whole, however the run ends."""

    def __init__(self, names: Sequence[str], results: Row, path: Path | None) -> None:
        self._names, self._results, self._path = names, results, path
        self._rows: dict[str, Row] = {}
        self._lines: dict[str, str] = {}
        self.save()

    @property
    def unfinished(self) -> list[str]:
        return [name for name in self._names if name not in self._rows]

    def add(self, row: Row) -> None:
        self._rows[row["name"]], self._lines[row["name"]] = row, json.dumps(row)
        self.save()

    def save(self) -> None:
        done = [name for name in self._names if name in self._rows]
        self._results |= {"unfinished": self.unfinished, "rows": [self._rows[name] for name in done]}
        if self._path:
            head = json.dumps({field: value for field, value in self._results.items() if field != "rows"})
            rows = ",\n".join(self._lines[name] for name in done)
            partial = self._path.with_name(f".{self._path.name}.partial")
            partial.write_text(f'{head[:-1]}, "rows": [\n{rows}\n]}}\n')
            partial.replace(self._path)


def supervise(
    measure: Measure,
    names: Sequence[str],
    settings: Settings,
    results: Row,
    path: Path | None,
    summarise: Callable[[Row], str] = lambda row: row["name"],
) -> None:
    """Adds "machine" and "rows" to `results`, and saves it whenever it grows. Each row is printed as it arrives.

    Every name gets a row, except those that the deadline leaves "unfinished".
    """
    began, ledger = time.monotonic(), _Ledger(names, results, path)

    def show(text: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {text}", file=sys.stderr, flush=True)

    def seconds_left() -> float:
        return began + settings.deadline - time.monotonic()

    ending = "not run"
    for _ in range(1 + settings.restarts):
        if not ledger.unfinished:
            break
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_child, args=(measure, ledger.unfinished, settings, sender))
        child.start()
        sender.close()
        suspect, hung = None, False
        try:
            while seconds_left() > 0:
                if hung := not receiver.poll(min(KERNEL_PATIENCE if suspect else settings.patience, seconds_left())):
                    break
                kind, content = receiver.recv()
                if kind == "progress":
                    show(content)
                elif kind == "running":
                    suspect = content
                elif kind == "machine":
                    results["machine"] = content
                    ledger.save()
                else:
                    ledger.add(content)
                    show(summarise(content))
        except EOFError:
            child.join(5)
        finally:
            child.kill()
            child.join()
        if seconds_left() <= 0:
            return
        ending = "the process hung" if hung else f"the process ended with status {child.exitcode}"
        if suspect is None:
            break
        ledger.add({"name": suspect, "error": f"{ending} while running this"})
    for name in ledger.unfinished:
        ledger.add({"name": name, "error": f"not run: {ending}"})


def end_with_parent() -> None:
    """Ends this process when the one that started it ends, however that happens, so that none keeps the GPU."""

    def watch() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _child(measure: Measure, names: Sequence[str], settings: Settings, sender: Connection) -> None:
    end_with_parent()
    measure(names, settings, Reporter(sender.send))
    sys.stdout.flush()
    os._exit(0)  # Unloading hundreds of executables takes seconds.
