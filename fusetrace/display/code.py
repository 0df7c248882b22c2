"""Highlighted IR and CUDA, and CUDA beside the user's lines."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fusetrace.display.markup import Content, Html, code_cell, folded, join, lines, note, table, tag, tint
from fusetrace.ir.kernel.printer import format_ops
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.plan import PRELUDE_END
from fusetrace.ir.words import counted, place

_MOST_LINES = 600
_QUOTE = re.compile(r"( *)// (.*?):(\d+) `(.*)`")
_KEYWORDS = (
    "auto bool class const constexpr double else extern float for if int long return static struct template unsigned "
    "true false using void DEVICE __global__ __restrict__ __grid_constant__"
).replace(" ", "|")
_NUMBER = r"(?P<n>\b(?:0x[\da-f.]+(?:p[+-]?\d+)?|\d[\d.]*(?:e[+-]?\d+)?)[ulf]*\b)"
_CUDA = re.compile(rf"(?P<c>//.*|#pragma.*)|(?P<k>\b(?:{_KEYWORDS})\b)|(?P<f>\b[a-z_]\w*(?=\(|<\w))|{_NUMBER}")
_IR = re.compile(
    rf"(?P<v>%\w+|\bv\d+\b)|(?P<k>\b(?:and|if|else|over|along|return|loop|unrolled|while)\b)|(?P<f>\b[a-z_]\w*(?=\())|{_NUMBER}"
)


def _highlighted(pattern: re.Pattern[str], line: str) -> Html:
    parts: list[Content] = []
    done = 0
    for token in pattern.finditer(line):
        parts += [line[done : token.start()], tag(f"span.{token.lastgroup}", token[0])]
        done = token.end()
    return join(parts, line[done:])


def expression(text: object) -> Html:
    """One line of IR."""
    return tag("code", _highlighted(_IR, str(text)))


def cuda_line(text: str) -> Html:
    return _highlighted(_CUDA, text)


def preformatted(text: str) -> Html:
    return tag("pre", lines(text.split("\n")))


def split_prelude(source: str) -> tuple[str, str]:
    """The part of a kernel's source that all kernels share, and the rest."""
    prelude, marker, own = source.partition(PRELUDE_END)
    return (prelude, own.strip("\n")) if marker else ("", source)


def folded_prelude(prelude: str) -> Html:
    return folded(f"Prelude ({counted(prelude.count(chr(10)), 'line')})", preformatted(prelude))


@dataclass
class _Passage:
    """Statements that come from one line of the user's, or from none."""

    place: str = ""
    text: str = ""
    indent: str = ""
    statements: list[str] = field(default_factory=list)


def _passages(code: Iterable[str]) -> Iterator[_Passage]:
    """A quoted line stands for what follows it, up to the next quotation or the end of its block."""
    passage = _Passage()
    for line in code:
        if quote := _QUOTE.fullmatch(line):
            quoted = _Passage(place(quote[2], quote[3]), quote[4], quote[1])
            if (quoted.place, quoted.text) != (passage.place, passage.text):
                yield passage
                passage = quoted
            passage.indent = quoted.indent
            continue
        if not line.startswith(passage.indent):
            yield passage
            passage = _Passage()
        passage.statements.append(line)
    yield passage


def cuda_beside_source(code: str) -> Html:
    every_line = code.split("\n")
    rest = "print the kernel's source for all"
    return _beside_source(_passages(every_line[:_MOST_LINES]), "CUDA", cuda_line, len(every_line), rest)


def routine_view(routine: Routine) -> Html:
    """The kernel IR, with each op beside the line that it comes from."""
    every_line = list(format_ops(routine.body))
    passages = [_Passage(statements=list(routine.header()))]
    for source, alike in itertools.groupby(every_line[:_MOST_LINES], lambda pair: pair[1].source):
        passages.append(_Passage(place(source.file, source.line), source.text.strip()) if source else _Passage())
        passages[-1].statements += [line for line, _ in alike]
    return _beside_source(
        passages, "Kernel IR", functools.partial(_highlighted, _IR), len(every_line), "print it for all"
    )


def _beside_source(
    passages: Iterable[_Passage], heading: str, highlighted: Callable[[str], Html], line_count: int, advice: str
) -> Html:
    """Each of the user's lines has one colour, however often it appears."""
    colours: dict[tuple[str, str], int] = {}
    rows = []
    for passage in passages:
        if not passage.statements:
            continue
        statements = code_cell(tag("pre", lines(map(highlighted, passage.statements))))
        if passage.place:
            colour = tint(colours.setdefault((passage.place, passage.text), len(colours)))
            quotation = tag("td", tag("code.dim", passage.place), " ", tag("code", passage.text))
            rows.append(tag(f"tr.quoted.{colour}", quotation, statements))
        else:
            rows.append(tag("tr", tag("td"), statements))
    left_out = line_count - _MOST_LINES
    rest = note(f"{counted(left_out, 'more line')}: {advice}.") if left_out > 0 else None
    return join(table(["Your line", heading], rows, "beside", most=_MOST_LINES), rest)
