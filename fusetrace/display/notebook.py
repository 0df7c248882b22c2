"""Makes stages show themselves in IPython and Jupyter, although their classes know nothing of either."""

import sys
from typing import Any

from fusetrace.display.markup import styled
from fusetrace.display.stages import SHOWN_TYPES, stage_view
from fusetrace.ir.plan import Kernel, Launch, Plan

_MOST_LINES = 60


def plain_text(stage: object) -> str:
    """What is printed where HTML cannot be shown: the start of the stage's own text."""
    if isinstance(stage, Plan):
        return clipped([repr(step.kernel) for step in stage.steps if isinstance(step, Launch)])
    return repr(stage) if isinstance(stage, Kernel) else clipped(str(stage).split("\n"))


def clipped(lines: list[str]) -> str:
    rest = [f"... and {len(lines) - _MOST_LINES:,} more lines"] if len(lines) > _MOST_LINES else []
    return "\n".join([*lines[:_MOST_LINES], *rest])


def register_formatters() -> None:
    """Does nothing, and imports nothing, unless this process is running an IPython shell."""
    ipython: Any = sys.modules.get("IPython")
    shell = ipython.get_ipython() if hasattr(ipython, "get_ipython") else None
    if shell is None:
        return
    formatters = shell.display_formatter.formatters
    for kind in SHOWN_TYPES:
        formatters["text/html"].for_type(kind, lambda stage: str(styled(stage_view(stage))))
        formatters["text/plain"].for_type(kind, lambda stage, printer, _: printer.text(plain_text(stage)))
