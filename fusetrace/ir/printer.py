"""Graphs as text, one line for each node: `%5 = f32[8,128] exp %4    # model.py:12`."""

from collections.abc import Iterable
from pathlib import PurePath
from textwrap import indent

from fusetrace.ir.nodes import (
    Branch,
    Call,
    Concat,
    Constant,
    Contract,
    ControlFlow,
    Fold,
    Gather,
    Graph,
    Input,
    Iota,
    Loop,
    Map,
    Node,
    Pad,
    Result,
    Scatter,
    Uninitialised,
    View,
)
from fusetrace.ir.words import array_type


def format_graph(graph: Graph) -> str:
    lines = []
    for node_id, node in enumerate(graph.nodes):
        lines.append(format_node(node_id, node))
        for number, body in enumerate(node.bodies if isinstance(node, ControlFlow) else ()):
            lines += [f"  body {number}:", indent(format_graph(body), "    ")]
    return "\n".join([*lines, f"return {_ids(graph.outputs)}".rstrip()])


def format_node(node_id: int, node: Node) -> str:
    """Always one line, whatever the user's file is called."""
    kind = "" if isinstance(node, Call) else f"{array_type(node)} "
    comment = f"    # {PurePath(node.source.file).name}:{node.source.line}" if node.source else ""
    line = f"%{node_id} = {kind}{_expression(node).rstrip()}{comment}"
    return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def _expression(node: Node) -> str:
    match node:
        case Input():
            return f"{'carry' if node.is_carry else 'input'} {node.position}"
        case Uninitialised():
            return "uninitialised"
        case Constant():
            return f"constant {node.value!s}"
        case Iota():
            return f"iota {node.index}"
        case Map():
            return f"{node.op}{_bracketed(node.attrs) if node.attrs else ''} {_ids(node.operands)}"
        case View():
            return f"view %{node.operands[0]}{_bracketed(node.index)}"
        case Gather():
            return f"gather %{node.operands[0]}{_bracketed(node.index)}{_positions(node.operands[1:], node.limits)}"
        case Pad():
            guards = " and ".join(map(str, node.guards)) or "True"
            return f"pad %{node.operands[0]}{_bracketed(node.index)} if {guards} else %{node.operands[1]}"
        case Concat():
            return f"concat {_ids(node.operands)} along {node.axis}"
        case Fold():
            part = f".{node.result}" if len(node.operands) > 1 else ""
            fold = f"{type(node).__name__.lower()} {node.reducer.name}{part}"
            return f"{fold} {_ids(node.operands)} over {_bracketed(node.axes)}"
        case Scatter():
            target, updates, valid, *positions = node.operands
            update = f"%{target}{_bracketed(node.index)} {_assignment(node.combiner)} %{updates} if %{valid}"
            return f"{'unique ' if node.unique else ''}scatter {update}{_positions(positions, node.limits)}"
        case Contract():
            factors = zip(node.operands, node.loops, strict=True)
            return "contract " + " * ".join(f"%{each}{_bracketed(f'i{loop}' for loop in own)}" for each, own in factors)
        case Loop():
            length = "while carry 0" if node.trips is None else f"{node.trips} times"
            carries, invariants = node.operands[: node.carry_count], node.operands[node.carry_count :]
            return f"loop {length}, carrying {_bracketed(f'%{each}' for each in carries)} {_ids(invariants)}"
        case Branch():
            return f"branch on %{node.operands[0]} {_ids(node.operands[1:])}"
        case Call():
            role = f"{'effectful ' if node.effectful else ''}{node.role}"
            params, reason = f"[{node.params}]" if node.params else "", f" ({node.reason})" if node.reason else ""
            return f"{role} {node.primitive}{params} {_ids(node.operands)}".rstrip() + reason
        case Result():
            return f"result {node.position} of %{node.operands[0]}"
    return f"{type(node).__name__.lower()} {_ids(node.operands)}"


def _ids(node_ids: Iterable[int]) -> str:
    return ", ".join(f"%{node_id}" for node_id in node_ids)


def _bracketed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _positions(operands: Iterable[int], limits: Iterable[int]) -> str:
    pairs = enumerate(zip(operands, limits, strict=False))
    return "".join(f", p{number} = clamp(%{operand}, 0, {limit - 1})" for number, (operand, limit) in pairs)


def _assignment(combiner: Graph | None) -> str:
    if combiner is None:
        return "="
    return "+".join(node.op for node in combiner.nodes if isinstance(node, Map)) + "="
