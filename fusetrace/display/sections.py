"""Tables of a section: its values, the axes that each varies over, and the strides of each access."""

import math
from collections.abc import Mapping

from fusetrace.display.axes import axes_view
from fusetrace.display.code import expression
from fusetrace.display.markup import Html, code_cell, join, note, table, tag, tint
from fusetrace.display.places import cited
from fusetrace.ir.analyses import AccessPattern, Broadcast, Contiguity
from fusetrace.ir.nodes import Shape
from fusetrace.ir.section import Buffer, Section, Store, format_value
from fusetrace.ir.words import shortened, size


def _axis_headings(section: Section) -> list[Html]:
    return [tag("code", f"{axis}<{axis.extent}") for axis in section.axes]


def _value(section: Section, value_id: int) -> Html:
    return code_cell(expression(shortened(format_value(value_id, section.values[value_id]), 200)))


def access_name(is_store: bool, buffer: str) -> Html:
    return tag("span.number", "store " if is_store else "load ", tag("code", tag("b", buffer)))


def domain_view(section: Section, shapes: Mapping[Buffer, Shape]) -> Html:
    rows, previous = [], None
    for value_id, value in enumerate(section.values):
        source = cited(value.source if value.source != previous else None)
        rows.append(tag("tr", _value(section, value_id), tag("td", source)))
        previous = value.source or previous
    return join(axes_view(section, shapes), table([], rows, "listing"))


def broadcast_view(broadcast: Broadcast) -> Html:
    section = broadcast.section
    rows = []
    for value_id, varies in enumerate(broadcast.varies):
        marks = (
            tag(f"td.mark.lit.{tint(number)}", "●") if axis in varies else tag("td.mark.dim", "·")
            for number, axis in enumerate(section.axes)
        )
        points = tag("td.number", f"{math.prod(axis.extent for axis in varies):,}")
        rows.append(tag("tr", _value(section, value_id), marks, points))
    legend = note("A value varies over the marked axes, and is broadcast along the others.")
    return join(table(["Value", *_axis_headings(section), "Points"], rows), legend)


def contiguity_view(contiguity: Contiguity) -> Html:
    headings = ["Access", "Value", "Type", *_axis_headings(contiguity.section), "Run", "Aligned to", "Touches"]
    legend = note(
        "Strides are in elements, and 0 is a broadcast. The coloured one is the access's fastest axis. "
        "A run is how many elements follow at that step."
    )
    return join(table(headings, [_walk_row(contiguity, pattern) for pattern in contiguity.patterns]), legend)


def _walk_row(contiguity: Contiguity, pattern: AccessPattern) -> Html:
    access = contiguity.access(pattern)
    strides = []
    for number, (axis, stride) in enumerate(zip(contiguity.section.axes, pattern.strides, strict=True)):
        style = f"lit.{tint(number)}" if axis == pattern.fastest else "dim" if stride == 0 else ""
        strides.append(tag(f"td.number.{style}", "varies" if stride is None else f"{stride:,}"))
    return tag(
        "tr",
        tag("td", access_name(isinstance(access, Store), access.buffer.name)),
        tag("td", expression(f"v{pattern.value}")),
        tag("td", tag("code", str(access.dtype))),
        strides,
        tag("td.number", f"{pattern.run:,}" if pattern.fastest else "none"),
        tag("td.number", pattern.alignment),
        tag("td.number", size(pattern.footprint)),
    )
