"""Runs a pipeline of pure passes, and keeps what each one made."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from fusetrace.errors import CompileError
from fusetrace.ir.kernel.ops import KernelOp, walk
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.nodes import Graph, Node
from fusetrace.ir.program import Program, Rejected
from fusetrace.ir.section import Section, Value
from fusetrace.ir.target import Target
from fusetrace.ir.verifier import VerificationError
from fusetrace.ir.verifier import verify as verify_graph

_Part = Node | Value | KernelOp


@dataclass(frozen=True)
class Pass:
    """One pure step of the compiler."""

    name: str
    run: Callable[[Any, Target], Any]
    """From the previous stage to this one."""
    verify: Callable[[Any, Target], object] | None = None
    """Raises if this stage breaks its own rules. By default they are those of the previous stage."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.run):
            raise TypeError(f"a pass takes a name and a function, not {self.name!r} and {self.run!r}")

    def __hash__(self) -> int:
        return hash(self.name)  # A user's callable need not be hashable.


def verify_is_graph(stage: object, target: Target) -> None:
    if not isinstance(stage, Graph):
        raise TypeError(f"this stage must be a Graph, not {type(stage).__name__}")
    verify_graph(stage)


TRACE = Pass("trace", lambda traced, _: traced, verify_is_graph)


def run_passes(passes: Iterable[Pass], graph: Graph, target: Target, *, verify: bool = False) -> Mapping[str, Any]:
    """Every stage by name, in order, from "trace" (the graph itself). A failure names its pass."""
    stages: dict[str, Any] = {}
    stage: Any = graph
    check: Callable[[Any, Target], object] = verify_is_graph
    for step in (TRACE, *passes):
        check = step.verify or check
        try:
            stage = stages[step.name] = step.run(stage, target)
            if verify:
                check(stage, target)
        except Exception as error:
            blamed = error if isinstance(error, CompileError) else _as_compile_error(error, ())
            raise CompileError(f"the pass {step.name!r} failed: {blamed}", blamed.sources) from error
    return MappingProxyType(stages)


def pass_on_segments(name: str, run: Callable[[Any, Target], Any], check: Callable[[Any, Target], None]) -> Pass:
    """A pass that treats each segment's work by itself."""
    return Pass(name, for_each_segment(run), for_each_segment(check))


def for_each_segment(step: Callable[[Any, Target], Any]) -> Callable[[Program[Any], Target], Program[Any]]:
    def on_one(work: Any, target: Target) -> Any:
        with blaming(_parts(work)):
            result = step(work, target)
            if isinstance(result, Rejected):
                raise VerificationError(result.reason)
        return result

    return lambda program, target: program.map(lambda work: on_one(work, target))


def _parts(work: Any) -> Iterable[_Part]:
    if isinstance(work, Routine):
        return walk(work.body)
    return work.nodes if isinstance(work, Graph) else (work if isinstance(work, Section) else work.section).values


@contextlib.contextmanager
def blaming(parts: Iterable[_Part]) -> Iterator[None]:
    """Turns a failure into a `CompileError` that has the user's lines of these nodes or values."""
    try:
        yield
    except Exception as error:
        raise _as_compile_error(error, parts) from error


def _as_compile_error(error: Exception, parts: Iterable[_Part]) -> CompileError:
    sources = dict.fromkeys(part.source for part in parts if part.source)
    return CompileError(f"{type(error).__name__}: {error}", tuple(sources))
