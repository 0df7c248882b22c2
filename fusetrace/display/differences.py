"""What changed from one stage to another."""

import bisect
import difflib
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fusetrace.display.code import cuda_line, expression, split_prelude
from fusetrace.display.graphs import MOST_DRAWN, draw_graph, operation, statement
from fusetrace.display.markup import Html, code_cell, join, note, table, tag
from fusetrace.display.places import cited
from fusetrace.display.stages import keyed_segments, stage_view
from fusetrace.ir.nodes import Graph, Node, Source
from fusetrace.ir.plan import Kernel, Launch, Plan
from fusetrace.ir.program import Bundle, Program, Segment
from fusetrace.ir.words import listed

Change = Literal["same", "removed", "added", "rewired"]
_SIGNS = {"same": " ", "removed": "-", "added": "+", "rewired": "~"}
_CONTEXT = 2
_MOST_USERS_TRIED = 32
_REACH = 64
"""How far past the last match to look for a node that shares no operand with its counterpart."""
_LOOKAHEAD = 8


@dataclass(frozen=True)
class Line:
    change: Change
    text: str
    source: Source | None = None

    def __str__(self) -> str:
        return f"{_SIGNS[self.change]} {self.text}"


def match_nodes(before: Graph, after: Graph) -> dict[int, int]:
    """From ids in `after` to those in `before` of the same operation, whatever the numbering."""

    def kind(node: Node) -> tuple[Node, Source | None]:
        return replace(node, operands=()), node.source

    unmatched: dict[object, list[int]] = defaultdict(list)
    for node_id, node in enumerate(before.nodes):
        unmatched[kind(node)].append(node_id)
    users = before.users()
    matches: dict[int, int] = {}
    last = -1
    for node_id, node in enumerate(after.nodes):
        alike, operands = unmatched[kind(node)], [matches.get(operand) for operand in node.operands]
        readers = (user for operand in operands if operand is not None for user in users[operand][:_MOST_USERS_TRIED])
        candidates = [user for user in readers if user in alike] or _next_nearby(alike, last)
        if candidates:
            shared = [sum(a == b for a, b in zip(before[each].operands, operands, strict=False)) for each in candidates]
            last = matches[node_id] = candidates[shared.index(max(shared))]
            alike.remove(last)
    return matches


def _next_nearby(alike: list[int], last: int) -> list[int]:
    """The only one, or else the first after `last`. A distant one would belong to another layer of a model."""
    start = bisect.bisect(alike, last)
    return alike if len(alike) == 1 else [each for each in alike[start : start + 1] if each <= last + _REACH]


def _graph_changes(before: Graph, after: Graph) -> tuple[dict[int, Change], dict[int, Change], list[Line]]:
    """What happened to each node of either graph, and both as one listing."""
    matches = match_nodes(before, after)
    kept = set(matches.values())
    removed = [node_id for node_id in reversed(range(len(before.nodes))) if node_id not in kept]
    old: dict[int, Change] = dict.fromkeys(removed, "removed")
    new: dict[int, Change] = {}
    lines: list[Line] = []

    def remove_up_to(limit: int) -> None:
        while removed and removed[-1] < limit:
            node_id = removed.pop()
            lines.append(Line("removed", statement(node_id, before[node_id]), before[node_id].source))

    upcoming = deque(matches.values())
    for node_id, node in enumerate(after.nodes):
        # One node that has moved far must not bring all the removed ones forward.
        remove_up_to(min(itertools.islice(upcoming, _LOOKAHEAD), default=len(before.nodes)))
        if node_id in matches:
            upcoming.popleft()
            is_same = tuple(map(matches.get, node.operands)) == before[matches[node_id]].operands
            new[node_id] = "same" if is_same else "rewired"
        else:
            new[node_id] = "added"
        lines.append(Line(new[node_id], statement(node_id, node), node.source))
    remove_up_to(len(before.nodes))
    returns_same = tuple(map(matches.get, after.outputs)) == before.outputs
    returned = ", ".join(f"%{output}" for output in after.outputs)
    return old, new, [*lines, Line("same" if returns_same else "rewired", f"return {returned}")]


def _text_changes(before: str, after: str) -> Iterator[Line]:
    old, new = before.split("\n") if before else [], after.split("\n") if after else []
    for verb, old_start, old_stop, new_start, new_stop in difflib.SequenceMatcher(None, old, new).get_opcodes():
        yield from (Line("same" if verb == "equal" else "removed", text) for text in old[old_start:old_stop])
        if verb != "equal":
            yield from (Line("added", text) for text in new[new_start:new_stop])


def _texts(stage: object) -> dict[object, str]:
    """A stage in parts, each under a key that its counterpart has too. Preludes are left out."""
    match stage:
        case Program():
            texts: dict[object, str] = {key: str(segment) for key, segment in keyed_segments(stage).items()}
            return texts | {"launches": "\n".join(_launch_lines(stage))}
        case Plan():
            return {step.outputs: _texts(step.kernel)[None] for step in stage.steps if isinstance(step, Launch)}
        case Kernel():
            return {None: split_prelude(stage.source)[1]}
    return {None: str(stage)}


def _launch_lines(program: Program[Any]) -> Iterator[str]:
    for step in program.steps:
        if isinstance(step, Bundle):
            yield "a launch writes " + ", ".join(f"%{output}" for each in step.segments for output in each.outputs)


def _type_of(stage: object) -> object:
    if isinstance(stage, Program):
        return Program, frozenset(type(segment.work) for segment in stage.segments())
    return (Segment, type(stage.work)) if isinstance(stage, Segment) else type(stage)


def changes(before: object, after: object) -> list[Line] | None:
    """Both stages as one listing; or None if they are of different kinds, and have no lines in common."""
    if _type_of(before) != _type_of(after):
        return None
    if isinstance(before, Graph) and isinstance(after, Graph):
        return _graph_changes(before, after)[2]
    old, new = _texts(before), _texts(after)
    return [line for key in old | new for line in _text_changes(old.get(key, ""), new.get(key, ""))]


def near_changes(lines: Sequence[Line]) -> list[Line]:
    """The changed lines and their neighbours, with an ellipsis for each gap."""
    changed = [number for number, line in enumerate(lines) if line.change != "same"]
    if not changed:
        return []
    wanted = {number + offset for number in changed for offset in range(-_CONTEXT, _CONTEXT + 1)}
    runs = itertools.groupby(enumerate(lines), lambda pair: pair[0] in wanted)
    return [line for is_wanted, run in runs for _, line in (run if is_wanted else [(0, Line("same", "…"))])]


def tally(lines: Sequence[Line]) -> str:
    counts = {change: sum(line.change == change for line in lines) for change in ("removed", "added", "rewired")}
    words = {"removed": "removed", "added": "added", "rewired": "with other operands"}
    return ", ".join(f"{count:,} {words[change]}" for change, count in counts.items() if count) or "no change"


def _graphs_overall(before: Graph, after: Graph) -> Html:
    """Both drawn, or else how the number of each operation has changed."""
    if max(len(before.nodes), len(after.nodes)) <= MOST_DRAWN:
        old, new, _ = _graph_changes(before, after)
        return _beside(draw_graph(before, old), draw_graph(after, new))
    counts = Counter(map(operation, after.nodes))
    counts.subtract(map(operation, before.nodes))
    largest = sorted((item for item in counts.items() if item[1]), key=lambda item: -abs(item[1]))
    return note("In all: ", listed((f"{count:+,} {name}" for name, count in largest), 12) or "the same operations", ".")


def _beside(before: Html, after: Html) -> Html:
    halves = (("Before", before), ("After", after))
    return tag("div.row.pair", (tag("div", tag("p.title", title), view) for title, view in halves))


def difference_view(before: object, after: object) -> Html:
    lines = changes(before, after)
    if lines is None:
        return _beside(stage_view(before), stage_view(after))
    if not near_changes(lines):
        return note("No change.")
    overall = _graphs_overall(before, after) if isinstance(before, Graph) and isinstance(after, Graph) else None
    highlighted = cuda_line if isinstance(after, Kernel | Plan) else expression
    rows = []
    for previous, line in itertools.pairwise([Line("same", ""), *near_changes(lines)]):
        text = tag("pre", _SIGNS[line.change], " ", highlighted(line.text))
        rows.append(
            tag(
                f"tr.{line.change}",
                code_cell(text),
                tag("td", cited(line.source if line.source != previous.source else None)),
            )
        )
    return join(overall, tag("p", tally(lines).capitalize(), "."), table([], rows, "changes"))
