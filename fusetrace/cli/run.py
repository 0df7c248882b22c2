"""Run a Python script with every `jax.jit` compiled by fusetrace, and then say what was compiled."""

import argparse
import atexit
import contextlib
import os
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import fusetrace
from fusetrace.errors import SetupError
from fusetrace.ir.nodes import Matmul
from fusetrace.ir.words import counted, listed

if TYPE_CHECKING:
    from fusetrace.frontend.compilation.account import Entry

_MOST_FUNCTIONS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fallback", choices=("allow", "error"), default="allow", help="as for fusetrace.jit")
    parser.add_argument("--matmul", choices=get_args(Matmul), default="auto", help="as for fusetrace.jit")
    parser.add_argument("--autotune", action="store_true", help="as for fusetrace.jit")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(options: argparse.Namespace) -> int:
    from fusetrace.frontend.compilation.account import keeping_account

    if not options.script.is_file():
        raise SetupError(f"there is no file {options.script}")
    script = options.script.absolute()
    sys.argv, sys.path[0] = [os.fspath(options.script), *options.arguments], os.fspath(script.resolve().parent)
    fusetrace.enable(fallback=options.fallback, matmul=options.matmul, autotune=options.autotune)
    # The script's threads and exit handlers may still compile, and may need its module, which `runpy` would take away.
    until_exit = contextlib.ExitStack()
    until_exit.callback(_print, until_exit.enter_context(keeping_account()))
    atexit.register(until_exit.close)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.fspath(script)
    try:
        exec(compile(script.read_bytes(), script, "exec"), vars(main))
    except Exception as error:  # Even one of ours is the script's, and needs its traceback.
        traceback.print_exception(error)
        return 1
    return 0


def _print(account: Sequence["Entry"]) -> None:
    sys.stdout.flush()
    print(*_lines(account), sep="\n", file=sys.stderr)


def _lines(account: Sequence["Entry"]) -> Iterator[str]:
    if not account:
        yield "fusetrace compiled nothing: the script ran no `jax.jit` function."
        return
    by_function: dict[str, list[Entry]] = {}
    for entry in account:
        by_function.setdefault(entry.function, []).append(entry)
    yield (
        f"fusetrace compiled {counted(len(by_function), 'function')} to "
        f"{counted(sum(each.kernels for each in account), 'kernel')} in {sum(each.seconds for each in account):.1f} s."
    )
    # What XLA had to take over comes first, so that it is never cut off.
    order = sorted(by_function.values(), key=lambda own: (not (own[-1].note or own[-1].fallbacks), -own[-1].kernels))
    for *earlier, last in order[:_MOST_FUNCTIONS]:
        times = f" (the last of {len(earlier) + 1} compilations)" * bool(earlier)
        yield f"  {last.function}: {last.note or _counts(last)}{times}"
    if len(order) > _MOST_FUNCTIONS:
        yield f"  and {len(order) - _MOST_FUNCTIONS:,} more"


def _counts(entry: "Entry") -> str:
    by_xla = [counted(entry.library_calls, "library call")] * bool(entry.library_calls)
    by_xla += [f"{entry.loops:,} of its loops and branches"] * bool(entry.loops)
    by_xla += [f"{listed(dict.fromkeys(entry.fallbacks))} as a fallback"] * bool(entry.fallbacks)
    return counted(entry.kernels, "kernel") + f"; XLA runs {', '.join(by_xla)}" * bool(by_xla)
