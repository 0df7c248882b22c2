"""Places in the user's program, as a reader wants them."""

import re

from fusetrace.display.markup import Html, join, tag
from fusetrace.ir.nodes import Source
from fusetrace.ir.words import shortened

_NOTEBOOK_CELL = re.compile(r"\d{5,}\.py|<ipython-input-.*>")


def place(file: str, line: int | str) -> str:
    """Without the directory. A notebook's cells have meaningless names."""
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{'cell' if _NOTEBOOK_CELL.fullmatch(name) else name}:{line}"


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
