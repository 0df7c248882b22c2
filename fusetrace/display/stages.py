"""The view of a whole stage. What is repeated is shown once, and what is left out can be asked for."""

import itertools
from collections.abc import Sequence
from typing import Any

from fusetrace.display.launches import Launched, by_kind, launches_of, overview
from fusetrace.display.markup import Html, folded, join, note, tag, tint
from fusetrace.display.threads import schedule_view
from fusetrace.display.works import WORKS, buffer_shapes, kernel_view, work_view
from fusetrace.ir.nodes import Graph, array_type
from fusetrace.ir.plan import Kernel, Launch, Plan
from fusetrace.ir.program import Bundle, Program, Segment
from fusetrace.ir.schedule import Schedule
from fusetrace.ir.words import counted, listed, size

SHOWN_TYPES = (Program, Plan, Segment, Kernel, Schedule, *WORKS)
_MOST_KINDS, _MOST_OPEN, _MOST_SEGMENTS = 8, 3, 4


def stage_view(stage: object) -> Html:
    match stage:
        case Program() | Plan():
            return _program_view(stage)
        case Segment():
            return work_view(stage.work, {})
        case Kernel():
            return kernel_view(stage)
        case Schedule():
            return schedule_view(stage)
    return work_view(stage, {})


def launch_heading(alike: Sequence[Launched]) -> Html:
    first, *others = alike
    again = f"; also {'launches' if others[1:] else 'launch'} {listed(each.number for each in others)}"
    return join(first.chip, " ", first.label, tag("span.dim", f" · {size(first.nbytes)}", again if others else None))


def distinct_segments(bundle: Bundle[Any]) -> list[list[Segment[Any]]]:
    alike: dict[object, list[Segment[Any]]] = {}
    for segment in bundle.segments:
        alike.setdefault(segment.work, []).append(segment)
    return list(alike.values())


def keyed_segments(program: Program[Any]) -> dict[object, Segment[Any]]:
    """Each segment, under a key that it has at every stage. The pieces of a concatenation share their outputs."""
    return {
        (outputs, number): segment
        for outputs, pieces in itertools.groupby(program.segments(), lambda segment: segment.outputs)
        for number, segment in enumerate(pieces)
    }


def signature(graph: Graph, alike: Sequence[Segment[Any]]) -> Html:
    """Which arrays of the graph a segment's buffers hold."""

    def arrays(prefix: str, node_ids: Sequence[int]) -> Html:
        names = (f"{prefix}{number} = %{each} {array_type(graph[each])}" for number, each in enumerate(node_ids))
        return tag("code", listed(names, 4) or "nothing")

    repeats = f", and likewise for {counted(len(alike) - 1, 'more set')} of buffers" * (len(alike) > 1)
    return note("Reads ", arrays("in", alike[0].inputs), "; writes ", arrays("out", alike[0].outputs), repeats, ".")


def launch_view(graph: Graph, launch: Launched, *, in_brief: bool = False) -> Html:
    if isinstance(launch.step, Launch):
        return kernel_view(launch.step.kernel, with_prelude=not in_brief)
    groups = distinct_segments(launch.step)
    shown = groups[:_MOST_SEGMENTS] if in_brief else groups
    parts = []
    for alike in shown:
        first = alike[0]
        parts += [
            signature(graph, alike),
            work_view(first.work, buffer_shapes(graph, first, first.work), tint(launch.kind)),
        ]
    left_out = len(groups) - len(shown)
    return join(parts, ask_for(counted(left_out, "more segment"), launch.number) if left_out else None)


def ask_for(what: str, launch: int | str) -> Html:
    return note(f"Not shown: {what}. Ask with ", tag("code", f"show(stage, launch={launch})"), ".")


def _program_view(stage: Program[Any] | Plan) -> Html:
    launches = launches_of(stage)
    kinds = by_kind(launches)
    is_cut = isinstance(stage, Program) and all(isinstance(each.work, Graph) for each in stage.segments())
    parts = []
    if is_cut or not launches:
        parts.append(overview(stage, launches, most_pages=2))
    elif len(launches) > 1:
        parts.append(folded(f"{counted(len(launches), 'launch')}, drawn", overview(stage, launches, most_pages=2)))
    heaviest = sorted(kinds, key=lambda alike: -sum(launch.nbytes for launch in alike))
    for alike in sorted(heaviest[:_MOST_KINDS], key=lambda alike: alike[0].number):
        is_open = not is_cut and (len(kinds) <= _MOST_OPEN or alike is heaviest[0])
        content = launch_view(stage.graph, alike[0], in_brief=True)
        parts.append(folded(launch_heading(alike), content, is_open=is_open))
    if rest := sorted(launch.number for alike in heaviest[_MOST_KINDS:] for launch in alike):
        parts.append(ask_for(f"the launches that move the fewest bytes ({listed(rest)})", "n"))
    return join(parts)
