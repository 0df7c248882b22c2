"""A program or a plan from afar: its graph with each launch in a colour, or its steps where the graph is too big."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusetrace.display.drawing import Box, draw
from fusetrace.display.graphs import MOST_DRAWN, is_xlas, node_box, operation
from fusetrace.display.markup import Html, figure, folded, join, note, tag, tint
from fusetrace.ir.nodes import Call, Constant, Fold, Graph, Input, Map, Result, Scatter, Source, upstream
from fusetrace.ir.ops import OPS
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.program import Bundle, Evaluate, Program
from fusetrace.ir.words import counted, listed, shortened, size

_STEPS_PER_PAGE = 24
_CHART_WIDTH, _CHART_HEIGHT = 900.0, 70.0


@dataclass(frozen=True)
class Launched:
    """One launch, at any stage."""

    number: int
    step: Bundle[Any] | Launch
    kind: int
    """Launches that run the same code have one kind, and one colour."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    computed: frozenset[int]
    label: str
    source: Source | None
    """The line that most of its nodes come from."""
    nbytes: int
    """What its kernel moves; before there is one, the size of its arrays."""

    @property
    def chip(self) -> Html:
        return tag(f"span.chip.{tint(self.kind)}", f"launch {self.number}")


def launches_of(stage: Program[Any] | Plan) -> list[Launched]:
    graph = stage.graph
    given = dict.fromkeys(node_id for node_id, node in enumerate(graph.nodes) if isinstance(node, Input | Result))
    kinds: dict[object, int] = {}
    launches: list[Launched] = []
    for step in stage.steps:
        if isinstance(step, Evaluate):
            continue
        parts = step.segments if isinstance(step, Bundle) else (step,)
        inputs = tuple(dict.fromkeys(node_id for part in parts for node_id in part.inputs))
        outputs = tuple(dict.fromkeys(node_id for part in parts for node_id in part.outputs))
        # The outputs of a chain, a loop or a sort are the results of a call, which is the launch's own work.
        stops = inputs if outputs[0] in given else ChainMap(dict.fromkeys(inputs), given)
        computed = frozenset(upstream(graph.nodes, outputs, stops))
        if isinstance(step, Bundle):
            key: object = tuple((segment.work, segment.sources) for segment in step.segments)
            label, nbytes = _label(graph, computed), sum(graph[node_id].nbytes for node_id in (*inputs, *outputs))
        else:
            key = kernel = step.kernel
            label, nbytes = kernel.name.removeprefix("fusetrace_"), kernel.bytes_read + kernel.bytes_written
        kind = kinds.setdefault(key, len(kinds))
        sources = Counter(graph[node_id].source for node_id in sorted(computed) if graph[node_id].source)
        source = max(sources, key=sources.__getitem__, default=None)
        launches.append(Launched(len(launches), step, kind, inputs, outputs, computed, label, source, nbytes))
    return launches


def by_kind(launches: Sequence[Launched]) -> list[list[Launched]]:
    alike: dict[int, list[Launched]] = defaultdict(list)
    for launch in launches:
        alike[launch.kind].append(launch)
    return list(alike.values())


def _label(graph: Graph, computed: frozenset[int]) -> str:
    """Its folds and its costliest ops."""
    nodes = [graph[node_id] for node_id in sorted(computed)]
    maps = sorted((node for node in nodes if isinstance(node, Map)), key=lambda node: -OPS[node.op].cost)
    names = dict.fromkeys(map(operation, (*(node for node in nodes if isinstance(node, Fold | Scatter)), *maps)))
    return ", ".join(list(names)[:3]) or "copy"


def overview(stage: Program[Any] | Plan, launches: Sequence[Launched], most_pages: int) -> Html:
    if len(stage.graph.nodes) <= MOST_DRAWN:
        return _coloured_graph(stage, launches)
    boxes = _step_boxes(stage, launches)
    starts = range(0, len(boxes), _STEPS_PER_PAGE)
    legend = note(
        f"The graph has {len(stage.graph.nodes):,} nodes, so a box is a whole launch or, in grey, XLA's call."
    )
    if len(starts) <= 1:
        return join(draw(boxes, boxes.keys(), "the launches and calls"), legend)
    pages = []
    for start in starts[:most_pages]:
        shown = range(start, min(start + _STEPS_PER_PAGE, len(boxes)))
        title = f"From {boxes[shown[0]].name} to {boxes[shown[-1]].name}"
        pages.append(folded(title, draw(boxes, shown, "some launches and calls"), is_open=not start))
    rest = note("The report draws the later steps.") if len(starts) > most_pages else None
    return join(_chart(launches), folded(f"The {len(boxes):,} steps, drawn", legend, pages, rest))


def _coloured_graph(stage: Program[Any] | Plan, launches: Sequence[Launched]) -> Html:
    graph = stage.graph
    boxes = {}
    for node_id, node in enumerate(graph.nodes):
        homes = [launch for launch in launches if node_id in launch.computed]
        writers = [launch for launch in homes if node_id in launch.outputs]
        colour = tint((writers or homes)[0].kind) if homes else ""
        box = node_box(graph, node_id, colour + ".stored" * bool(writers))
        if len(homes) > 1 and not isinstance(node, Constant):
            again = f"computed in launches {listed(launch.number for launch in homes)}"
            box = replace(box, tabs=tuple(tint(launch.kind) for launch in homes[:4]), tooltip=(*box.tooltip, again))
        boxes[node_id] = box
    legend = note(
        (join(launch.chip, " ") for launch in launches),
        "A heavy outline is a value that a kernel writes to memory.",
        " A node with stripes is computed in several launches." * any(box.tabs for box in boxes.values()),
        " XLA runs what is grey." * any(map(is_xlas, graph.nodes)),
    )
    return join(draw(boxes, boxes.keys(), "the graph, coloured by launch"), legend)


def _step_boxes(stage: Program[Any] | Plan, launches: Sequence[Launched]) -> dict[int, Box]:
    """Launches and calls, in order. An edge passes through whatever XLA merely folds into a call."""
    graph, remaining = stage.graph, iter(launches)
    makers: dict[int, tuple[int, ...]] = {}
    boxes: dict[int, Box] = {}

    def made_by(node_ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(maker for node_id in node_ids for maker in makers.get(node_id, ())))

    for step in stage.steps:
        key = len(boxes)
        if not isinstance(step, Evaluate):
            launch = next(remaining)
            name, label = f"launch {launch.number}", shortened(launch.label, 28)
            boxes[key] = Box(name, label, size(launch.nbytes), made_by(launch.inputs), tint(launch.kind))
            makers |= dict.fromkeys(launch.outputs, (key,))
        elif isinstance(node := graph[step.node], Call) and node.role != "free":
            boxes[key] = replace(node_box(graph, step.node), operands=made_by(node.operands))
            makers[step.node] = (key,)
        else:
            makers[step.node] = made_by(graph[step.node].operands)
    return boxes


def _chart(launches: Sequence[Launched]) -> Html:
    if not launches:
        return join()
    largest = max(launch.nbytes for launch in launches) or 1
    width = min(_CHART_WIDTH / len(launches), 24.0)
    bars = []
    for launch in launches:
        height = max(1.0, _CHART_HEIGHT * launch.nbytes / largest)
        title = tag("title", f"launch {launch.number}: {launch.label}, {size(launch.nbytes)}")
        place = {"x": launch.number * width, "y": _CHART_HEIGHT - height, "width": 0.85 * width, "height": height}
        bars.append(tag(f"rect.solid.{tint(launch.kind)}", title, **place))
    legend = f"The bytes of each of {counted(len(launches), 'launch')}, in order. The tallest is {size(largest)}."
    return join(figure(width * len(launches), _CHART_HEIGHT, "bytes by launch", bars), note(legend))
