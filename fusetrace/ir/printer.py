"""Graphs as text, one line for each node: `%5 = f32[8,128] exp %4    # model.py:12`."""

from collections.abc import Iterable
from pathlib import PurePath
from textwrap import indent
from typing import Any, Protocol


class Printable(Protocol):
    """What the printer needs of a node."""

    @property
    def source(self) -> Any: ...

    def typed_expression(self) -> str: ...

    def body_texts(self) -> Iterable[str]: ...


def format_graph(nodes: Iterable[Printable], outputs: Iterable[int]) -> str:
    lines = []
    for node_id, node in enumerate(nodes):
        lines.append(format_node(node_id, node))
        for number, body in enumerate(node.body_texts()):
            lines += [f"  body {number}:", indent(body, "    ")]
    return "\n".join([*lines, f"return {id_list(outputs)}".rstrip()])


def format_node(node_id: int, node: Printable) -> str:
    """Always one line, whatever the user's file is called."""
    comment = f"    # {PurePath(node.source.file).name}:{node.source.line}" if node.source else ""
    line = f"%{node_id} = {node.typed_expression().rstrip()}{comment}"
    return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def id_list(node_ids: Iterable[int]) -> str:
    return ", ".join(f"%{node_id}" for node_id in node_ids)


def bracketed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def clamped(operands: Iterable[int], limits: Iterable[int]) -> str:
    pairs = enumerate(zip(operands, limits, strict=False))
    return "".join(f", p{number} = clamp(%{operand}, 0, {limit - 1})" for number, (operand, limit) in pairs)
