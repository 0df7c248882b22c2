"""A whole compilation: in brief for a notebook, and in full as one page."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetrace.display.code import cuda_beside_source, folded_prelude, preformatted, split_prelude
from fusetrace.display.differences import changes, difference_view, tally
from fusetrace.display.graphs import graph_view
from fusetrace.display.launches import Launched, by_kind, launches_of, overview
from fusetrace.display.markup import Html, folded, join, note, styled, table, tag, tint, write_page
from fusetrace.display.places import cited
from fusetrace.display.stages import ask_for, distinct_segments, keyed_segments, launch_heading, signature
from fusetrace.display.works import buffer_shapes, launch_facts, work_view
from fusetrace.ir.nodes import Call, Graph, Source
from fusetrace.ir.plan import Kernel, Launch, Plan
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment
from fusetrace.ir.target import Target
from fusetrace.ir.words import counted, place, size

Stages = Mapping[str, Any]
_KINDS_IN_BRIEF, _MOST_KINDS, _MOST_SEGMENTS, _MOST_PAGES = 12, 300, 4, 100
_KINDS_IN_FULL = 32
"""Of the kernels that move fewer bytes than these, the report has only the CUDA."""


@dataclass(frozen=True)
class Compilation:
    """What is shown of a lowered function."""

    name: str
    target: Target
    stages: Stages
    bodies: Sequence[tuple[str, Stages]]
    """Those of its loops and branches, each with a title."""


def _kernel(launch: Launched) -> Kernel:
    assert isinstance(launch.step, Launch)
    return launch.step.kernel


def _totals(plan: Plan, launches: Sequence[Launched]) -> str:
    calls = [plan.graph[step.node] for step in plan.steps if isinstance(step, Evaluate)]
    roles = [call.role for call in calls if isinstance(call, Call)]
    read, written = (sum(getattr(_kernel(each), way) for each in launches) for way in ("bytes_read", "bytes_written"))
    return (
        f"{counted(len(launches), 'launch')}, {counted(roles.count('library'), 'library call')} and "
        f"{counted(roles.count('fallback'), 'fallback')}. The kernels read {size(read)} and write {size(written)}."
    )


def _heaviest(launches: Sequence[Launched], most: int) -> list[list[Launched]]:
    """The launches of each kernel, by the bytes that they move together."""
    return sorted(by_kind(launches), key=lambda alike: -len(alike) * alike[0].nbytes)[:most]


def _kernel_table(launches: Sequence[Launched], most: int, anchor: str | None = None) -> Html:
    kinds = by_kind(launches)
    rows = []
    for alike in kinds if len(kinds) <= _KINDS_IN_BRIEF else _heaviest(launches, len(kinds)):
        kernel, name, source = _kernel(alike[0]), tag("code", alike[0].label), alike[0].source
        numbers = (
            f"{len(alike):,}",
            f"{kernel.grid[0]:,}",
            kernel.block[0],
            size(kernel.bytes_read),
            size(kernel.bytes_written),
        )
        linked = name if anchor is None else tag("a", name, href=f"#{anchor}{alike[0].number}")
        cells = (tag("td", alike[0].chip), tag("td", linked), (tag("td.number", each) for each in numbers))
        rows.append(
            tag(
                "tr",
                cells,
                tag("td", tag("code", place(source.file, source.line), title=source.text) if source else None),
            )
        )
    headings = ["First", "Kernel", "Launches", "Blocks", "Threads", "Reads", "Writes", "Most from"]
    return table(headings, rows, most=most) if rows else join()


def _call_table(plan: Plan) -> Html:
    counts: dict[tuple[str, str, Source | None], int] = {}
    for step in plan.steps:
        if isinstance(step, Evaluate) and isinstance(call := plan.graph[step.node], Call) and call.role != "free":
            key = call.primitive, f"fallback: {call.reason}" if call.role == "fallback" else "library call", call.source
            counts[key] = counts.get(key, 0) + 1
    rows = [
        tag("tr", tag("td", tag("code", name)), tag("td.number", count), tag("td", why), tag("td", cited(source)))
        for (name, why, source), count in counts.items()
    ]
    return table(["XLA runs", "Calls", "As", "Your line"], rows) if rows else join()


def summary(compilation: Compilation) -> Html:
    """Its graph, its kernels, and what XLA runs."""
    plan = compilation.stages["emit"]
    launches = launches_of(plan)
    bodies = [
        folded(title, _kernel_table(launches_of(stages["emit"]), _KINDS_IN_BRIEF), _call_table(stages["emit"]))
        for title, stages in compilation.bodies
    ]
    return styled(
        tag("p", tag("code", tag("b", compilation.name)), f" for {compilation.target.arch}: ", _totals(plan, launches)),
        overview(plan, launches, most_pages=2),
        _kernel_table(launches, _KINDS_IN_BRIEF),
        _call_table(plan),
        bodies,
    )


def write_report(path: str | os.PathLike[str], compilation: Compilation, in_brief: str, explanation: str) -> Path:
    parts = [
        tag("h1", compilation.name),
        note(f"Compiled by fusetrace for {compilation.target.arch}. A line that starts with a triangle opens."),
        preformatted(in_brief),
        _Chapter(compilation.stages, "launch").written(),
    ]
    for number, (title, stages) in enumerate(compilation.bodies):
        parts += [tag("h1", title.removesuffix(":")), _Chapter(stages, f"body{number}-launch").written()]
    parts += [tag("h2", "In words"), folded(tag("code", "explain(details=True)"), preformatted(explanation))]
    return write_page(path, f"{compilation.name}: fusetrace report", parts)


class _Chapter:
    """The report on one function or body."""

    def __init__(self, stages: Stages, anchor: str) -> None:
        self.stages, self.anchor = stages, anchor
        self.plan: Plan = stages["emit"]
        self.launches = launches_of(self.plan)
        self.programs = {name: stage for name, stage in stages.items() if isinstance(stage, Program)}
        self.segments = {name: keyed_segments(program) for name, program in self.programs.items()}
        self.last = list(self.programs.values())[-1]
        self.keys = {id(segment): key for key, segment in keyed_segments(self.last).items()}
        self.in_full = {alike[0].kind for alike in _heaviest(self.launches, _KINDS_IN_FULL)}
        self.preludes: dict[str, int] = {}

    def written(self) -> Html:
        kinds = sorted(_heaviest(self.launches, _MOST_KINDS), key=lambda alike: alike[0].number)
        left_out = len(by_kind(self.launches)) - len(kinds)
        return join(
            tag("p", _totals(self.plan, self.launches)),
            overview(self.plan, self.launches, _MOST_PAGES),
            _kernel_table(self.launches, _KINDS_IN_FULL, self.anchor),
            _call_table(self.plan),
            tag("h2", "The graph, pass by pass"),
            self._graph_passes(),
            tag("h2", "The kernels, pass by pass") if kinds else None,
            [self._launch(alike, is_open=len(kinds) <= 2) for alike in kinds],
            note(f"{counted(left_out, 'kernel')} that move the fewest bytes are not shown.") if left_out else None,
        )

    def _graph_passes(self) -> list[Html]:
        graphs = [(name, stage) for name, stage in self.stages.items() if isinstance(stage, Graph)]
        name, traced = graphs[0]
        parts = [folded(_pass_title(name, counted(len(traced.nodes), "node")), graph_view(traced))]
        for (_, before), (name, after) in itertools.pairwise(graphs):
            parts.append(folded(_pass_title(name, tally(changes(before, after) or ())), difference_view(before, after)))
        return parts

    def _launch(self, alike: Sequence[Launched], *, is_open: bool) -> Html:
        launch, kernel = alike[0], _kernel(alike[0])
        groups = distinct_segments([step for step in self.last.steps if isinstance(step, Bundle)][launch.number])
        parts = [tag("p", launch_facts(kernel), ".", id=f"{self.anchor}{launch.number}")]
        shown = groups[: _MOST_SEGMENTS if launch.kind in self.in_full else 0]
        for segments in shown:
            parts += [signature(self.last.graph, segments), *self._passes(segments[0], tint(launch.kind), is_open)]
        if len(groups) > len(shown):
            parts.append(ask_for(f"the passes of {counted(len(groups) - len(shown), 'segment')}", launch.number))
        prelude, own = split_prelude(kernel.source)
        first = self.preludes.setdefault(prelude, launch.number)
        shared = folded_prelude(prelude) if first == launch.number else note(f"The prelude is launch {first}'s.")
        parts.append(folded(_pass_title("emit", "CUDA C"), shared, cuda_beside_source(own), is_open=True))
        return folded(launch_heading(alike), parts, is_open=is_open)

    def _passes(self, segment: Segment[Any], colour: str, is_open: bool) -> list[Html]:
        """The segment after each pass that changed it. The CUDA stands for the statements of "lower"."""
        parts, previous = [], None
        for name, program in self.programs.items():
            then = self.segments[name].get(self.keys[id(segment)])
            if then is not None and then.work is not previous and name != "lower":
                view = work_view(then.work, buffer_shapes(program.graph, then, then.work), colour)
                is_drawn_above = isinstance(then.work, Graph)
                parts.append(
                    folded(_pass_title(name, _SUBJECTS.get(name, "")), view, is_open=is_open and not is_drawn_above)
                )
                previous = then.work
        return parts


_SUBJECTS = {
    "segment": "the nodes that it computes",
    "domain": "its axes, and the values at each point",
    "broadcast": "what each value varies over",
    "contiguity": "the strides of each access",
    "schedule": "blocks, threads and registers",
    "bundle": "its schedule in the shared launch",
    "index": "addresses and vector widths",
}


def _pass_title(name: str, subject: str) -> Html:
    return join(tag("b", name), " ", tag("span.dim", subject))
