"""What the user gets when the compiler itself fails: their own lines, a script, and perhaps XLA's answer."""

import contextlib
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from fusetrace.compat import Jaxpr
from fusetrace.errors import CompileError, FusetraceError, KernelError, SetupError, UnsupportedError
from fusetrace.frontend.compilation.compiler import function_name
from fusetrace.frontend.options import Options
from fusetrace.frontend.repro import repro_script
from fusetrace.ir.nodes import Graph, Node, Source, upstream
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.target import Target
from fusetrace.runtime import bridge
from fusetrace.runtime.execute import execute

_MOST_LINES = 8


@contextlib.contextmanager
def failures_as_compile_errors(jaxpr: Jaxpr, options: Options, target: Target) -> Iterator[None]:
    """Turns a failure that is our own fault into a `CompileError` with the user's lines and the path of a script."""
    try:
        yield
    except (UnsupportedError, SetupError):
        raise
    except Exception as error:
        problem = error if isinstance(error, FusetraceError) else f"{type(error).__name__}: {error}"
        sources = (error.sources if isinstance(error, CompileError) else ()) or _line_in_hand(error)
        lines = [f"fusetrace failed to compile {function_name(jaxpr)}: {problem}".rstrip()]
        if sources:
            lines += ["It was compiling:", *(f"  {source}: {source.text}" for source in sources[:_MOST_LINES])]
            lines += [f"  and {len(sources) - _MOST_LINES} more lines"] * (len(sources) > _MOST_LINES)
        if options.pipeline is None:  # No script can hold the user's own passes, which are the likelier culprit.
            lines.append(_offer_script(jaxpr, options, target))
        raise CompileError("\n".join(lines), sources) from error


def report_failure(error: CompileError, options: Options) -> None:
    """Raises the error under fallback="error". Otherwise warns, and the caller must hand the work to XLA."""
    if options.fallback == "error" or options.pipeline is not None:
        raise error
    warnings.warn(f"{error}\nThis is a bug in fusetrace. XLA runs this code instead.", RuntimeWarning, stacklevel=2)


def execute_or_blame(plan: Plan, args: Sequence[Any], backend: str, complex_outputs: Sequence[int]) -> list[Any]:
    """`execute`. If a kernel cannot be compiled or loaded, the error has the user's lines that it computes."""
    try:
        return execute(plan, args, backend, complex_outputs)
    except (CompileError, KernelError):
        for launch in (step for step in plan.steps if isinstance(step, Launch)):
            try:
                bridge.prepare([launch.kernel], backend)
            except (CompileError, KernelError) as error:
                raise CompileError(str(error), lines_of(launch, plan.graph)) from error
        raise


def lines_of(launch: Launch, graph: Graph) -> tuple[Source, ...]:
    """Those of the nodes that the launch computes, in program order."""
    computed = upstream(graph.nodes, launch.outputs, set(launch.inputs))
    return tuple(dict.fromkeys(source for node_id in computed if (source := graph[node_id].source)))


def _line_in_hand(error: BaseException) -> tuple[Source, ...]:
    """For a pass over the whole graph: the line of the node that it was holding where it failed."""
    while error.__cause__ is not None:
        error = error.__cause__
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in list(frame.f_locals.values()):
            if isinstance(value, Node) and value.source:
                return (value.source,)
    return ()


def _offer_script(jaxpr: Jaxpr, options: Options, target: Target) -> str:
    try:
        script = repro_script(jaxpr, options, target)
        with tempfile.NamedTemporaryFile("w", prefix="fusetrace-repro-", suffix=".py", delete=False) as file:
            file.write(script)
    except Exception as error:  # It must not hide the failure that it is about.
        return f"No script could be written to reproduce it: {type(error).__name__}: {error}"
    return f"For a bug report, this script reproduces it without your data: {file.name}"
