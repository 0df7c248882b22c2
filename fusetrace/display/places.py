"""Places in the user's program, as a reader wants them."""

from fusetrace.display.markup import Html, join, tag
from fusetrace.ir.nodes import Source
from fusetrace.ir.words import place, shortened


def place_and_module(source: Source | None) -> str:
    """With the named scope around it, or else the classes that were being called."""
    if source is None:
        return "an unknown line"
    within = source.scope or source.module
    return place(source.file, source.line) + f" in {'…' * (len(within) > 60)}{within[-60:]}" * bool(within)


def cited(source: Source | None) -> Html:
    """The user's line, with its place."""
    if source is None:
        return join()
    where = tag("code.dim", place(source.file, source.line), title=f"in {source.function}")
    return join(where, " ", tag("code", shortened(source.text, 72)))
