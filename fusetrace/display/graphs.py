"""A tensor graph: drawn whole if it is small, and summed up by source line if it is not."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fusetrace.display.code import expression
from fusetrace.display.drawing import Box, draw
from fusetrace.display.markup import MOST_ROWS, Html, code_cell, folded, join, note, table, tag
from fusetrace.display.places import cited
from fusetrace.ir.nodes import Call, Constant, Fold, Graph, Input, Map, Node, Result, Source, array_type
from fusetrace.ir.printer import format_node
from fusetrace.ir.words import counted, listed, place, shortened, size

MOST_DRAWN = 100
_NEIGHBOURS = 20
_BUSIEST_LINES = 15


def operation(node: Node) -> str:
    match node:
        case Map():
            return node.op
        case Call():
            return node.primitive
        case Fold():
            return f"{type(node).__name__.lower()} {node.reducer.name}"
    return type(node).__name__.lower()


def statement(node_id: int, node: Node) -> str:
    """The printer's line, without its comment or a call's parameters."""
    brief = replace(node, params="") if isinstance(node, Call) else node
    return shortened(format_node(node_id, replace(brief, source=None)), 140)


def is_xlas(node: Node) -> bool:
    return isinstance(node, Call) and node.role != "kernel"


def node_box(graph: Graph, node_id: int, style: str = "") -> Box:
    node = graph[node_id]
    label = shortened(str(node.value), 12) if type(node) is Constant else operation(node)
    detail = "" if isinstance(node, Call | Constant) else array_type(node)
    kind = "call" if is_xlas(node) else "given" if isinstance(node, Input | Result | Constant) else ""
    where = [f"{place(node.source.file, node.source.line)} {node.source.text}"] if node.source else []
    tooltip = (statement(node_id, node), *where)
    return Box(f"%{node_id}", label, detail, node.operands, f"{kind}.{style}", tooltip=tooltip)


def draw_graph(graph: Graph, styles: Mapping[int, str]) -> Html:
    """All of it, with its results in heavy outline."""
    boxes = {
        node_id: node_box(graph, node_id, styles.get(node_id, "") + ".stored" * (node_id in graph.outputs))
        for node_id in range(len(graph.nodes))
    }
    return draw(boxes, boxes.keys(), f"a graph of {counted(len(boxes), 'node')}")


def listing(graph: Graph, node_ids: list[int]) -> Html:
    """A source line is written once for each run of nodes that it made."""
    rows, previous = [], None
    for node_id in node_ids[:MOST_ROWS]:
        node = graph[node_id]
        source = cited(node.source if node.source != previous else None)
        rows.append(tag("tr", code_cell(expression(statement(node_id, node))), tag("td", source)))
        previous = node.source
    rest = note(f"{len(node_ids) - MOST_ROWS:,} more nodes: print it for all.") if len(node_ids) > MOST_ROWS else None
    return join(table([], rows, "listing"), rest)


def graph_view(graph: Graph, style: str = "t0") -> Html:
    count = len(graph.nodes)
    returned = listed(f"%{output}" for output in graph.outputs) or "nothing"
    text = folded(f"{counted(count, 'node')} as text; returns {returned}", listing(graph, list(range(count))))
    if count <= MOST_DRAWN:
        computed = (node_id for node_id, node in enumerate(graph.nodes) if not is_xlas(node))
        return join(draw_graph(graph, dict.fromkeys(computed, style)), text)
    hint = note(f"{count:,} nodes are too many to draw. ", tag("code", "show(graph, node=n)"), " draws those near one.")
    return join(hint, _by_line(graph), text)


def _by_line(graph: Graph) -> Html:
    made: dict[Source | None, list[int]] = defaultdict(list)
    for node_id, node in enumerate(graph.nodes):
        made[node.source].append(node_id)
    rows = []
    for source, node_ids in sorted(made.items(), key=lambda item: -len(item[1])):
        operations = Counter(operation(graph[node_id]) for node_id in node_ids)
        cells = (
            tag("td.number", f"{len(node_ids):,}"),
            tag("td", expression(f"%{node_ids[0]}")),
            tag("td.number", size(max(graph[node_id].nbytes for node_id in node_ids))),
            tag("td", listed((name for name, _ in operations.most_common()), 3)),
            tag("td", cited(source) or "no line"),
        )
        rows.append(tag("tr", cells))
    return table(["Nodes", "First", "Largest", "Operations", "Your line"], rows, most=_BUSIEST_LINES)


def neighbourhood_view(graph: Graph, centre: int) -> Html:
    """The nodes that the fewest edges part from this one."""
    users = graph.users()
    near = [centre]
    for node_id in near:
        # Everything is near a constant, or a weight that every layer shares.
        is_constant = all(isinstance(graph[each], Constant) for each in graph[node_id].operands)
        is_everywhere = (is_constant and not isinstance(graph[node_id], Input)) or len(users[node_id]) > _NEIGHBOURS
        onward = users[node_id] if node_id == centre or not is_everywhere else []
        fresh = [other for other in dict.fromkeys((*graph[node_id].operands, *onward)) if other not in near]
        near += fresh[: _NEIGHBOURS - len(near)]
    wanted = {*near, *(operand for node_id in near for operand in graph[node_id].operands)}
    styles = {node_id: "t0" for node_id in near if not is_xlas(graph[node_id])} | {centre: "t1.stored"}
    boxes = {node_id: node_box(graph, node_id, styles.get(node_id, "")) for node_id in wanted}
    description = f"{counted(len(near), 'node')} around %{centre}"
    return join(draw(boxes, near, description), folded(f"{description}, as text", listing(graph, sorted(near))))
