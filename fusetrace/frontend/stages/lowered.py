"""What `lower` returns: a compiled function to look inside."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import partial_eval

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.display.estimates import Item, Part, estimated
from fusetrace.display.explain import explain
from fusetrace.display.notebook import register_formatters
from fusetrace.display.overview import overview
from fusetrace.display.report import Compilation, summary, write_report
from fusetrace.errors import CompileError, ScheduleError
from fusetrace.frontend.compilation.compiler import (
    Stages,
    compile_graph,
    compile_jaxpr,
    describe,
    function_name,
    plan_of,
    report_fallback,
)
from fusetrace.frontend.compilation.failures import failures_as_compile_errors
from fusetrace.frontend.compilation.limits import exceeded_limit, has_symbolic_shapes
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.call import call_p
from fusetrace.frontend.recursion import deeper_stack
from fusetrace.frontend.repro import repro_script
from fusetrace.frontend.stages.aot import LoweredInJax
from fusetrace.frontend.stages.resuming import refusal_behind, resumed
from fusetrace.ir.nodes import Call, Graph
from fusetrace.ir.plan import Kernel, Launch
from fusetrace.ir.schedule import Schedule
from fusetrace.ir.target import Target
from fusetrace.passes.schedule.edit import reschedule
from fusetrace.pipeline import Pipeline

register_formatters()

_MOST_DETAILED = 12
"""With more kernels and calls, `explain` leaves the details out unless it is asked."""


class Lowered(LoweredInJax):
    """A function after every pass, for one signature and one target. Making one runs no CUDA or C++ compiler.

    The lists are in program order. They take in the bodies of loops, branches and `shard_map`, each once.
    """

    stages: Stages
    """From each pass's name to its output, in order. Bodies are compiled separately, and are not in it."""
    target: Target
    kernels: list[Kernel]
    """One for each launch."""
    library_calls: list[str]
    """The primitive's name for each call that XLA runs by design."""
    delegated: list[str]
    """The primitives of the views, casts and bias adds that are left for XLA to fold into a library call."""
    fallbacks: list[str]
    """The primitives of everything else that XLA runs."""

    @deeper_stack
    def __init__(
        self,
        jaxpr: Jaxpr,
        options: Options,
        target: Target,
        lower_in_jax: Callable[[Options], jax.stages.Lowered],
        body_options: Options | None = None,
    ) -> None:
        super().__init__(functools.partial(lower_in_jax, options))
        self.target = target
        self.kernels, self.library_calls, self.delegated, self.fallbacks = [], [], [], []
        self._jaxpr, self._options, self._body_options = jaxpr, options, body_options or options
        self._lower_in_jax = lower_in_jax
        self._parts: list[Part] = []
        limit = exceeded_limit(jaxpr)
        if limit:
            report_fallback(function_name(jaxpr), limit, options)
        if limit or has_symbolic_shapes(jaxpr):
            self.stages = compile_graph(Graph((), ()), options, target)
            self._parts.append(Part("", self.stages))
            self.fallbacks = [eqn.primitive.name for eqn in jaxpr.eqns]
            return
        with failures_as_compile_errors(jaxpr, options, target):
            self.stages = compile_jaxpr(jaxpr, options, target)
            self._collect(Part("", self.stages))

    def _collect(self, part: Part) -> None:
        plan = plan_of(part.stages)
        self._parts.append(part)
        for step in plan.steps:
            if isinstance(step, Launch):
                part.numbers.append(len(self.kernels))
                self.kernels.append(step.kernel)
                continue
            self.delegated.extend(step.delegated)
            call = plan.graph[step.node]
            if not isinstance(call, Call) or call.role == "free":
                continue
            (self.library_calls if call.role == "library" else self.fallbacks).append(call.primitive)
            bodies = self._bodies_of(part.stages, step.node)
            for number, body_stages in enumerate(bodies, 1):
                title = f"Body {number} of {len(bodies)} of {describe(call.primitive, call.source)}:"
                self._collect(Part(title, body_stages, (*part.around, (call, len(bodies)))))

    def _bodies_of(self, stages: Stages, node: int) -> Sequence[Stages]:
        call = plan_of(stages).graph[node]
        assert isinstance(call, Call)
        jaxprs = getattr(call.bind, "bodies", ())
        return stages.bodies.get(node) or [compile_jaxpr(each, self._body_options, self.target) for each in jaxprs]

    @functools.cached_property
    def _items(self) -> list[Item]:
        self._require_stages("schedule", "index")
        with deeper_stack:
            return estimated(self._parts, self.target)

    def _require_stages(self, *names: str) -> None:
        for name in names:
            if name not in self.stages:
                raise ValueError(f"this reads the stage {name!r}, and the pipeline has no pass of that name")

    def explain(self, details: bool | int | Iterable[int] | None = None) -> str:
        """What was done and why. For a large function it is one screen: where the time should go, by kind and by line.

        The details are the bytes moved, what XLA runs, and each kernel with its lines, its arrays and why it ends where
        it does. A small function has them by default. `details` is True, False, or the numbers of some kernels.
        """
        is_small = len(self._items) <= _MOST_DETAILED
        if details is not None and not isinstance(details, bool):
            return self._details(self._kernel_numbers(details))
        parts = [overview(self._items, self.target)] if details is False or self._parts[1:] or not is_small else []
        if details or (details is None and is_small):
            return "\n\n".join([*parts, self._details()])
        return f"{parts[0]}\n\n`explain(details=True)` tells of every kernel, and `explain(n)` of kernel n."

    def _kernel_numbers(self, given: int | Iterable[int]) -> set[int]:
        numbers = set(map(operator.index, given if isinstance(given, Iterable) else [given]))
        if unknown := numbers.difference(range(len(self.kernels))):
            raise ValueError(f"there is no kernel {min(unknown)}; the function has {len(self.kernels)}, from 0 on")
        return numbers

    def _details(self, only: set[int] | None = None) -> str:
        names = compat.open_jaxpr(self._jaxpr)[0].debug_info.arg_names or ()
        heading = "Outside its loops and branches:" * bool(self._parts[1:] and only is None)
        texts = (
            (part.title or heading, explain(part.stages, () if part.around else names, part.numbers, only))
            for part in self._parts
        )
        return "\n\n".join(f"{title}\n{text}".lstrip() for title, text in texts if text)

    def repro(self) -> str:
        """A script for a bug report: the program with its shapes, dtypes and strides, and none of its arrays."""
        return repro_script(self._jaxpr, self._options, self.target)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Writes every stage as one HTML page that needs no other file, and returns the path."""
        return write_report(path, self._compilation(), overview(self._items, self.target), self._details())

    def _repr_html_(self) -> str:
        return str(summary(self._compilation()))

    def _compilation(self) -> Compilation:
        bodies = [(part.title, part.stages) for part in self._parts[1:]]
        return Compilation(function_name(self._jaxpr).partition(" at ")[0], self.target, self.stages, bodies)

    @property
    def pipeline(self) -> Pipeline:
        """The passes that made these stages, edits included. `fusetrace.jit` takes it as `pipeline`."""
        return self._options.passes

    @property
    def schedules(self) -> list[Schedule]:
        """That of each segment, in the order of the "schedule" stage."""
        self._require_stages("schedule")
        return [segment.work.schedule for segment in self.stages["schedule"].segments()]

    def resume(self, name: str, stage: Any) -> Lowered:
        """The function with `stage` as the output of that pass, and the later passes run again.

        The edit is verified, and holds for these shapes and this target only.
        """
        options = replace(self._options, pipeline=resumed(self.pipeline, self.stages, self.target, name, stage))
        return Lowered(self._jaxpr, options, self.target, self._lower_in_jax, self._body_options)

    def reschedule(self, schedules: Mapping[int, Schedule]) -> Lowered:
        """The function with some of `schedules` replaced, by number. An illegal one raises `ScheduleError`."""
        if not isinstance(schedules, Mapping):
            raise TypeError(f"give schedules by number, as in {{0: schedule}}, not as a {type(schedules).__name__}")
        self._require_stages("schedule")
        edited = reschedule(self.stages["schedule"], schedules, self.target)
        try:
            return self.resume("schedule", edited)
        except CompileError as error:
            if reason := refusal_behind(error):
                raise ScheduleError(f"the schedule is illegal: {reason}") from None
            raise

    def __repr__(self) -> str:
        return (
            f"<Lowered for {self.target.arch}: {len(self.kernels)} kernels, "
            f"{len(self.library_calls)} library calls, {len(self.fallbacks)} fallbacks>"
        )


def called_jaxpr(traced: jax.stages.Traced) -> Jaxpr:
    """The body of the one call in a traced `fusetrace.jit` function, as its lowering rule will receive it."""
    live = live_jaxpr(traced)
    return next((eqn.params["call_jaxpr"] for eqn in live.eqns if eqn.primitive is call_p), live)


def sole_call(live: Jaxpr) -> Any:
    """The equation of a `live_jaxpr` that is just one call, within the limits and without effects. Otherwise None."""
    if live.effects or [(eqn.primitive, eqn.outvars) for eqn in live.eqns] != [(call_p, live.outvars)]:
        return None
    return None if exceeded_limit(live.eqns[0].params["call_jaxpr"]) else live.eqns[0]


def live_jaxpr(traced: jax.stages.Traced) -> Jaxpr:
    """A traced function without its dead code. Its inputs are its constants and then all of its arguments."""
    whole, _ = compat.open_jaxpr(traced.lojax.jaxpr)
    live, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    # In the order of `jax.jit`, so that an edited stage fits the graph that is compiled.
    return compat.open_jaxpr(compat.without_refs(compat.close_jaxpr(live)))[0] if live.effects else live
