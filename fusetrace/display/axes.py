"""How an array's axes split and merge into a section's.

Widths are logarithms of extents, so a split or a merge keeps its width.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusetrace.display.code import expression
from fusetrace.display.drawing import CHARACTER_WIDTH
from fusetrace.display.markup import Html, figure, join, note, tag, tint
from fusetrace.ir.index import Index, Quotient, Var, row_major_strides, unflatten
from fusetrace.ir.nodes import Shape
from fusetrace.ir.section import Access, Buffer, Section
from fusetrace.ir.words import listed

_MOST_CARDS = 6
_PIXELS_PER_BIT, _BAR, _DROP, _GAP = 11.0, 20.0, 44.0, 6.0


@dataclass(frozen=True)
class Digits:
    """The digits of `axis` with place values from `low` up to `high`, which land at `scale` times those."""

    axis: Var
    low: float
    high: float
    scale: float

    def landing_within(self, low: float, high: float) -> "Digits | None":
        part = replace(self, low=max(self.low, low / self.scale), high=min(self.high, high / self.scale))
        return part if part.high > 1.001 * part.low else None


def digits_of(index: Index) -> Iterator[Digits]:
    """Where each part of each variable lands in the index. Offsets and directions are left out."""
    for atom, factor in index.terms:
        if isinstance(atom, Var):
            yield Digits(atom, 1, atom.extent, abs(factor))
            continue
        low, high = (atom.divisor, math.inf) if isinstance(atom, Quotient) else (1, atom.divisor)
        for digits in digits_of(atom.operand):
            if part := digits.landing_within(low, high):
                yield replace(part, scale=part.scale / low * abs(factor))


@dataclass(frozen=True)
class _Bar:
    label: str
    extent: int
    left: float
    width: float

    def at(self, place_value: float) -> float:
        """The most significant digit is on the left."""
        return self.left + self.width * (1 - math.log(place_value) / math.log(self.extent))

    def drawn(self, top: float, style: str) -> Html:
        text = tag("text", self.label, x=self.left + self.width / 2, y=top + 14)
        return tag(f"g.{style}", tag("rect", x=self.left, y=top, width=self.width, height=_BAR, rx=3), text)


def _bars(labels: Sequence[str], extents: Sequence[int]) -> list[_Bar]:
    bars, left = [], 1.0
    for label, extent in zip(labels, extents, strict=True):
        width = max(_PIXELS_PER_BIT * math.log2(max(extent, 1)), CHARACTER_WIDTH * len(label) + 10)
        bars.append(_Bar(label, extent, left, width))
        left += width + _GAP
    return bars


def _diagram(axes: Sequence[Var], shape: Shape, index: Index) -> Html:
    upper = _bars([str(extent) for extent in shape], shape)
    lower = _bars([f"{axis}<{axis.extent}" for axis in axes], [axis.extent for axis in axes])
    top, bottom = 1 + _BAR, 1 + _BAR + _DROP
    middle = (top + bottom) / 2
    ribbons = []
    for digits in digits_of(index):
        for bar, stride in zip(upper, row_major_strides(shape), strict=True):
            if digits.axis in axes and (part := digits.landing_within(stride, stride * bar.extent)):
                number = axes.index(part.axis)
                a, b = (round(bar.at(value * part.scale / stride)) for value in (part.high, part.low))
                c, d = (round(lower[number].at(value)) for value in (part.high, part.low))
                down, up = f"C{a} {middle} {c} {middle} {c} {bottom}", f"C{d} {middle} {b} {middle} {b} {top}"
                ribbons.append(tag(f"path.ribbon.{tint(number)}", d=f"M{a} {top}{down}H{d}{up}z"))
    return figure(
        max(bar.left + bar.width for bar in (*upper, *lower)) + 1,
        bottom + _BAR + 1,
        "the array's axes, joined to the section's",
        ribbons,
        (bar.drawn(1.0, "given") for bar in upper),
        (
            bar.drawn(bottom, tint(number) if axis in index.variables else "stub")
            for number, (axis, bar) in enumerate(zip(axes, lower, strict=True))
        ),
    )


def axes_view(section: Section, shapes: Mapping[Buffer, Shape]) -> Html:
    """One diagram for each way of walking an array. A buffer that has no shape here is taken as flat."""
    if not section.axes:
        return note("There are no axes: one thread computes one point.")
    patterns: dict[tuple[Shape, Index], dict[str, None]] = {}
    for _, access in section.of_kind(Access):
        shape = shapes.get(access.buffer, (access.buffer.size,))
        if access.index.terms:
            patterns.setdefault((shape, access.index), {})[access.buffer.name] = None
    cards = []
    for (shape, index), names in list(patterns.items())[:_MOST_CARDS]:
        coordinates = expression(f"[{', '.join(map(str, unflatten(index, shape)))}]")
        caption = tag("p", tag("code", tag("b", listed(names, 4))), " ", coordinates)
        cards.append(tag("div", caption, _diagram(section.axes, shape, index)))
    rest = f" {len(patterns) - _MOST_CARDS} more are not drawn." if len(patterns) > _MOST_CARDS else ""
    legend = "Above, an array's axes; below, the section's. The array is broadcast along a dashed axis."
    return join(tag("div.row", cards), note(legend, rest))
