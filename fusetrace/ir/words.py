"""Counts, sizes and places, as a reader wants them."""

import re
from collections.abc import Iterable

_NOTEBOOK_CELL = re.compile(r"\d{5,}\.py|<ipython-input-.*>")


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def size(count: float) -> str:
    for unit, bytes_in_unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= bytes_in_unit:
            return f"{count / bytes_in_unit:.1f} {unit}"
    return f"{count:g} B"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(items: Iterable[object], most: int = 6) -> str:
    words = list(map(str, items))
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def place(file: str, line: int | str) -> str:
    """Without the directory. A notebook's cells have meaningless names."""
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{'cell' if _NOTEBOOK_CELL.fullmatch(name) else name}:{line}"
