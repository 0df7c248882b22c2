"""`show` and `diff`, and what they return."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetrace.display.differences import changes, difference_view, near_changes, tally
from fusetrace.display.graphs import neighbourhood_view
from fusetrace.display.launches import launches_of
from fusetrace.display.markup import Html, join, styled, tag, write_page
from fusetrace.display.notebook import clipped, plain_text
from fusetrace.display.stages import SHOWN_TYPES, launch_heading, launch_view, stage_view
from fusetrace.ir.nodes import Graph
from fusetrace.ir.plan import Plan
from fusetrace.ir.printer import format_node
from fusetrace.ir.program import Bundle, Program


@dataclass(frozen=True, repr=False)
class View:
    """Shows itself in a notebook, and prints as text elsewhere."""

    _content: Html
    _text: str

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes it as an HTML page that needs no other file, and returns the path."""
        return write_page(path, "fusetrace", self._content)

    def _repr_html_(self) -> str:
        return str(styled(self._content))

    def __repr__(self) -> str:
        return self._text


def show(stage: Any, *, launch: int | None = None, node: int | None = None) -> View:
    """A view of a stage, a segment, its work, a schedule or a kernel.

    Args:
        stage: What to show.
        launch: Show only this launch of a stage from "segment" on, with all its segments.
        node: Draw only the surroundings of this node of the stage's graph.
    """
    _require_stage(stage)
    if launch is not None and node is not None:
        raise TypeError("pass either `launch` or `node`, not both")
    if launch is not None:
        if not isinstance(stage, Program | Plan):
            raise TypeError(f'a {type(stage).__name__} has no launches: pass a whole stage, from "segment" on')
        launches = launches_of(stage)
        chosen = launches[_within(launch, len(launches), "launch")]
        parts = chosen.step.segments if isinstance(chosen.step, Bundle) else [chosen.step.kernel]
        content = join(tag("p", launch_heading([chosen])), launch_view(stage.graph, chosen))
        return View(content, "\n".join(map(plain_text, parts)))
    if node is not None:
        graph = stage.graph if isinstance(stage, Program | Plan) else stage
        if not isinstance(graph, Graph):
            raise TypeError(f"a {type(stage).__name__} has no nodes: pass a whole stage")
        node = _within(node, len(graph.nodes), "node")
        return View(neighbourhood_view(graph, node), format_node(node, graph[node]))
    return View(stage_view(stage), plain_text(stage))


def diff(before: Any, after: Any) -> View:
    """What changed between two stages, or two of anything else that `show` takes.

    Graphs are compared node by node, whatever their numbering, and others of one kind line by line. Two of
    different kinds are shown side by side.
    """
    _require_stage(before)
    _require_stage(after)
    lines = changes(before, after)
    if lines is None:
        text = f"before:\n{plain_text(before)}\nafter:\n{plain_text(after)}"
    else:
        text = clipped([tally(lines), *map(str, near_changes(lines))])
    return View(difference_view(before, after), text)


def _require_stage(stage: object) -> None:
    if not isinstance(stage, SHOWN_TYPES):
        raise TypeError(
            f"a {type(stage).__name__} cannot be shown: pass a stage, such as low.stages['domain'], "
            "a segment, its work, a schedule or a kernel"
        )


def _within(number: int, count: int, noun: str) -> int:
    if not 0 <= operator.index(number) < count:
        raise IndexError(f"there is no {noun} {number}: this stage has {count}, numbered from 0")
    return operator.index(number)
