"""Blocks and conditions of C, as lines."""

from collections.abc import Iterable


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(body), "}"]


def when(condition: str, body: list[str]) -> list[str]:
    """The body, under a condition unless that is empty."""
    if not condition:
        return body
    return [f"if ({condition}) {body[0]}"] if len(body) == 1 else block(f"if ({condition})", body)
