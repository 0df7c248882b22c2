"""Puts the fusion groups in the order in which they run, and writes them out as a program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.chain import Chain
from fusetrace.ir.nodes import Graph, Input, Node, Result, Scatter, carry_pairs, upstream
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment
from fusetrace.ir.target import MIB
from fusetrace.passes.segment.fusing import Fuser
from fusetrace.passes.segment.groups import Fusion, Group
from fusetrace.passes.segment.roles import Roles
from fusetrace.passes.segment.subgraphs import Subgraphs

_SMALL_BYTES = 8 * MIB
"""Kernels that read less run as late as they can, where they are likelier to share a launch."""


def ordered_program(graph: Graph, roles: Roles, fuser: Fuser) -> Program[Graph]:
    _order_readers_first(graph, fuser)
    subgraphs, copies = fuser.subgraphs, _copy_stored_evaluations(graph, roles, fuser)
    evaluated = {copies.get(node_id, node_id) for node_id in roles.evaluated}
    stored = (output for group in fuser.groups.kernels() for output in group.fusion.subgraph.outputs)
    results = {
        each: _results(each, node, subgraphs) for each, node in enumerate(graph.nodes) if isinstance(node, Chain)
    }
    chained = {result for own in results.values() for result in own}
    # The calls that kernels have replaced are left out, with the nodes that were only tried.
    live = upstream(subgraphs.nodes, [*graph.outputs, *evaluated, *stored, *chained])
    new_ids = {old: new for new, old in enumerate(sorted(live, key=subgraphs.order.__getitem__))}

    def renamed(node_ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new_ids[node_id] for node_id in node_ids)

    def operands(node_id: int) -> tuple[int, ...]:
        own = subgraphs.nodes[node_id].operands
        return tuple(copies.get(each, each) for each in own) if node_id in evaluated else own

    nodes = (subgraphs.nodes[old].changed(operands=renamed(operands(old))) for old in new_ids)
    steps: list[Bundle[Graph] | Evaluate] = []
    for group in fuser.groups.in_order(_priorities(graph, fuser).__getitem__):
        if isinstance(group.work, Evaluate) and group.work.node in results:
            chain, outputs = subgraphs.nodes[group.work.node], results[group.work.node]
            work = _alone(chain, [subgraphs.nodes[each] for each in (*chain.operands, *outputs)])
            segment = Segment(renamed(operands(group.work.node)), renamed(outputs), work, sources=work.sources)
            steps.append(Bundle((segment,)))
            continue
        if isinstance(group.work, Evaluate):
            if group.work.node not in chained:
                steps.append(replace(group.work, node=new_ids[copies.get(group.work.node, group.work.node)]))
            continue
        subgraph = group.work.subgraph
        segments = group.pieces or [
            Segment(subgraph.inputs, subgraph.outputs, subgraphs.graph(subgraph), group.boundaries)
        ]
        renumbered = (
            replace(each, inputs=renamed(each.inputs), outputs=renamed(each.outputs), sources=each.work.sources)
            for each in segments
        )
        steps.append(Bundle(tuple(renumbered)))
    return Program(Graph(tuple(nodes), renamed(graph.outputs)), tuple(steps))


def _results(chain_id: int, chain: Chain, subgraphs: Subgraphs) -> tuple[int, ...]:
    """A node for each, also if nothing reads it any more."""
    nodes = subgraphs.nodes
    known = {node.position: each for each in subgraphs.users[chain_id] if isinstance(node := nodes[each], Result)}
    for position, (shape, buffer) in enumerate(zip(chain.shapes, chain.section.outputs, strict=True)):
        if position not in known:
            result = Result(shape=shape, dtype=buffer.dtype, operands=(chain_id,), position=position)
            known[position] = subgraphs.append(result, chain_id + 0.5)
    return tuple(known[position] for position in sorted(known))


def _alone(chain: Node, edges: Sequence[Node]) -> Graph:
    """A graph of only the chain. `edges` has its operands and then its results."""
    count = len(chain.operands)
    inputs = (Input(shape=each.shape, dtype=each.dtype, position=number) for number, each in enumerate(edges[:count]))
    nodes = (
        *inputs,
        chain.changed(operands=tuple(range(count))),
        *(each.changed(operands=(count,)) for each in edges[count:]),
    )
    return Graph(nodes, tuple(range(count + 1, len(nodes))))


def _order_readers_first(graph: Graph, fuser: Fuser) -> None:
    """A kernel that may overwrite an array runs after the array's other readers, unless they need its result."""
    readers: dict[int, list[Group]] = defaultdict(list)
    for group in fuser.groups.alive:
        work = group.work
        for node_id in work.subgraph.inputs if isinstance(work, Fusion) else graph[work.node].operands:
            readers[node_id].append(group)
    pairs = [(each, node.operands[0]) for each, node in enumerate(graph.nodes) if isinstance(node, Scatter)]
    for output, old in (*pairs, *carry_pairs(graph)):
        writer = fuser.writer.get(output)
        for reader in readers[old] if writer and isinstance(writer.work, Fusion) else ():
            if writer and reader is not writer and not fuser.groups.leads_to([writer], [reader]):
                fuser.groups.connect(reader, writer)


def _copy_stored_evaluations(graph: Graph, roles: Roles, fuser: Fuser) -> dict[int, int]:
    """A view or cast that XLA folds into a call may be stored by a kernel too. XLA then gets a node of its own."""
    stored = (output for group in fuser.groups.kernels() for output in group.fusion.subgraph.outputs)
    return {
        node_id: fuser.subgraphs.append(graph[node_id], node_id) for node_id in stored if node_id in roles.evaluated
    }


def _priorities(graph: Graph, fuser: Fuser) -> dict[Group, float]:
    priorities: dict[Group, float] = {}
    for group in reversed(fuser.groups.in_order(lambda group: group.serial)):
        if isinstance(group.work, Evaluate):
            priorities[group] = group.work.node
            continue
        needed_at = min((priorities[consumer] for consumer in group.consumers), default=len(graph.nodes))
        is_small = sum(fuser.subgraphs.nodes[each].nbytes for each in group.work.subgraph.inputs) < _SMALL_BYTES
        written_at = fuser.subgraphs.order[group.work.subgraph.outputs[-1]]
        priorities[group] = (needed_at if is_small else min(needed_at, written_at)) - 1e-3
    return priorities
