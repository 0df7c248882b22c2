"""What `lower` returns: a compiled function to look inside."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import partial_eval

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.display.explain import explain
from fusetrace.display.notebook import register_formatters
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
        self._bodies: list[tuple[str, Stages]] = []
        limit = exceeded_limit(jaxpr)
        if limit:
            report_fallback(function_name(jaxpr), limit, options)
        if limit or has_symbolic_shapes(jaxpr):
            self.stages = compile_graph(Graph((), ()), options, target)
            self.fallbacks = [eqn.primitive.name for eqn in jaxpr.eqns]
            return
        with failures_as_compile_errors(jaxpr, options, target):
            self.stages = compile_jaxpr(jaxpr, options, target)
            self._collect(self.stages)

    def _collect(self, stages: Stages) -> None:
        plan = plan_of(stages)
        for step in plan.steps:
            if isinstance(step, Launch):
                self.kernels.append(step.kernel)
                continue
            self.delegated.extend(step.delegated)
            call = plan.graph[step.node]
            if not isinstance(call, Call) or call.role == "free":
                continue
            (self.library_calls if call.role == "library" else self.fallbacks).append(call.primitive)
            jaxprs = getattr(call.bind, "bodies", ())
            bodies = stages.bodies.get(step.node) or [
                compile_jaxpr(each, self._body_options, self.target) for each in jaxprs
            ]
            for number, body_stages in enumerate(bodies, 1):
                title = f"Body {number} of {len(bodies)} of {describe(call.primitive, call.source)}:"
                self._bodies.append((title, body_stages))
                self._collect(body_stages)

    def _require_stages(self, *names: str) -> None:
        for name in names:
            if name not in self.stages:
                raise ValueError(f"this reads the stage {name!r}, and the pipeline has no pass of that name")

    def explain(self) -> str:
        """The bytes moved, what XLA runs, and each kernel with its lines, its arrays and why it ends where it does."""
        self._require_stages("schedule", "index")
        names = compat.open_jaxpr(self._jaxpr)[0].debug_info.arg_names or ()
        bodies = (f"{title}\n{explain(stages)}" for title, stages in self._bodies)
        return "\n\n".join([explain(self.stages, names), *bodies])

    def repro(self) -> str:
        """A script for a bug report: the program with its shapes, dtypes and strides, and none of its arrays."""
        return repro_script(self._jaxpr, self._options, self.target)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Writes every stage as one HTML page that needs no other file, and returns the path."""
        return write_report(path, self._compilation(), self.explain())

    def _repr_html_(self) -> str:
        return str(summary(self._compilation()))

    def _compilation(self) -> Compilation:
        return Compilation(function_name(self._jaxpr).partition(" at ")[0], self.target, self.stages, self._bodies)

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
