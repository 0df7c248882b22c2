"""The elementwise work before and after a call that can go into its kernel, where the segmenter cannot put it."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeVar

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Call, Constant, Graph, Input, Iota, Node, Result, View
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.shapes import behind_reshape

_MOST_NODES = 400

CallT = TypeVar("CallT", bound=Call)


class Cutout(NamedTuple):
    work: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """As nodes of the whole graph."""
    later: frozenset[int]
    """The results and the work on them, of which only the outputs are needed outside."""


def fused_with_neighbours(
    graph: Graph,
    kind: type[CallT],
    cut: Callable[[Graph, Sequence[Sequence[int]], int, Container[int]], Cutout],
    add: Callable[[Builder, CallT, Cutout, Sequence[int]], Sequence[int] | str],
) -> Graph:
    """The graph with kernels in place of the calls of this kind that have no reason yet.

    `cut` calls `with_neighbours`. `add` builds a cutout's outputs from its inputs, or gives the reason why it does not.
    """
    if not any(isinstance(node, kind) for node in graph.nodes):
        return graph
    users, new_ids, made = graph.users(), list[int](), dict[int, int]()

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if isinstance(node, kind) and not node.reason:
            cutout = cut(graph, users, old_id, made)
            outcome = add(builder, node, cutout, [new_ids[each] for each in cutout.inputs])
            if isinstance(outcome, str):
                node = node.changed(reason=outcome)
            else:  # Nothing that is left reads the others.
                made.update(
                    dict.fromkeys((old_id, *cutout.later), -1) | dict(zip(cutout.outputs, outcome, strict=True))
                )
        new_ids.append(made[old_id] if old_id in made else builder.add(node))
        return new_ids[-1]

    return rewrite(graph, rule)


def with_neighbours(
    graph: Graph,
    users: Sequence[Sequence[int]],
    call: int,
    stored: Container[int],
    may_precede: Callable[[int], bool],
    may_follow: Callable[[int], bool],
    may_repeat: Callable[[int], bool] = lambda _: False,
) -> Cutout:
    """`stored` has what other kernels make. No work is done twice, except views, constants and what `may_repeat`."""
    later = _epilogue(graph, users, call, may_follow)
    exclusive, inside, inputs = {call, *later}, {call, *later}, set()
    pending = {operand for each in inside for operand in graph[each].operands} - inside
    while pending:
        pending.remove(node_id := max(pending))
        node = graph[node_id]
        is_exclusive = exclusive.issuperset(users[node_id]) and node_id not in graph.outputs
        fits = len(inside) < _MOST_NODES and ((is_exclusive and may_precede(node_id)) or may_repeat(node_id))
        if node_id not in stored and (fits or isinstance(node, Constant | Iota | View)):
            inside.add(node_id)
            exclusive.update([node_id] * is_exclusive)
            pending.update(node.operands)
        else:
            inputs.add(node_id)
    outputs = [each for each in sorted(later) if each in graph.outputs or not later.issuperset(users[each])]
    return Cutout(cut_out(graph, sorted(inputs), sorted(inside), outputs), tuple(sorted(inputs)), tuple(outputs), later)


def cut_out(graph: Graph, inputs: Sequence[int], body: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Some nodes, as a graph of their own."""
    own = {node_id: number for number, node_id in enumerate((*inputs, *body))}
    nodes: list[Node] = [Input(shape=graph[each].shape, dtype=graph[each].dtype, position=own[each]) for each in inputs]
    nodes += (graph[each].changed(operands=tuple(own[operand] for operand in graph[each].operands)) for each in body)
    return Graph(tuple(nodes), tuple(own[each] for each in outputs))


def _epilogue(
    graph: Graph, users: Sequence[Sequence[int]], call: int, may_follow: Callable[[int], bool]
) -> frozenset[int]:
    """The results, and the maps of them that would otherwise need a kernel of their own."""

    def is_ready(node_id: int) -> bool:
        node = graph[node_id]
        return node_id < call or (isinstance(node, Constant | Iota | View) and all(map(is_ready, node.operands)))

    def must_be_stored(node_id: int) -> bool:
        reshapes = (each for each in users[node_id] if behind_reshape(graph.nodes, each) == node_id)
        is_for_xla = any(isinstance(graph[each], Call) for each in users[node_id])
        return is_for_xla or node_id in graph.outputs or any(map(must_be_stored, reshapes))

    results = {each for each in users[call] if isinstance(graph[each], Result)}
    found, pending = set(results), {user for each in results for user in users[each]}
    while pending and len(found) < _MOST_NODES:
        pending.remove(node_id := min(pending))
        node = graph[node_id]
        if may_follow(node_id) and all(each in found or is_ready(each) for each in node.operands):
            found.add(node_id)
            pending.update(users[node_id])
    for node_id in sorted(found - results, reverse=True):
        if found.isdisjoint(users[node_id]) and not must_be_stored(node_id):
            found.remove(node_id)
    return frozenset(found)
