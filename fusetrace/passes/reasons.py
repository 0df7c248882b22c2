"""Says which of the user's operations has stopped a pass, for `explain()`."""

from fusetrace.ir.nodes import Call, Contract, Node, View
from fusetrace.ir.words import place


def describe(node: Node, problem: str, *, briefly: bool = False) -> str:
    """With the node's line, or `briefly` with only its number and its file's name."""
    if isinstance(node, Call):
        what = node.primitive
    elif isinstance(node, View):
        what = "shift, slice or transpose"
    else:
        what = "product" if isinstance(node, Contract) else getattr(node, "op", type(node).__name__.lower())
    if (source := node.source) is None:
        return f"the {what} {problem}"
    where = place(source.file, source.line) if briefly else f"{source} (`{source.text.strip()}`)"
    return f"the {what} at {where} {problem}"
