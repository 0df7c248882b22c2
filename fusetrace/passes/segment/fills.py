"""A constant array that is then overwritten in place needs a buffer of its own for each writer."""

from dataclasses import replace

from fusetrace.ir.nodes import Constant, Graph, Loop, Node, Scatter, Uninitialised


def with_own_fills(graph: Graph) -> Graph:
    """Each scatter's constant target and each loop's constant first carry is its own node, just before its user.

    A shared one would be copied by XLA for all but one of them, and would take up its memory from the first on.
    """
    nodes: list[Node] = []
    new_ids: list[int] = []
    for node in graph.nodes:
        operands = [new_ids[operand] for operand in node.operands]
        overwritten = node.carry_count if isinstance(node, Loop) else int(isinstance(node, Scatter))
        for position in range(overwritten):
            fill = nodes[operands[position]]
            if isinstance(fill, Constant) and not isinstance(fill, Uninitialised) and fill.size > 1:
                operands[position] = len(nodes)
                nodes.append(replace(fill, source=node.source))
        new_ids.append(len(nodes))
        nodes.append(replace(node, operands=tuple(operands)))
    return Graph(tuple(nodes), tuple(new_ids[output] for output in graph.outputs))
