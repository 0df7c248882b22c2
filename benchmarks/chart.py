"""Results as SVG charts: one line for each workload or program, with a mark for each compiler."""

import math
import statistics
from html import escape

from benchmarks.harness.supervisor import Row
from benchmarks.report import LABELS, multiple
from benchmarks.whole_programs.report_programs import everyday_speedups

WIDTH, LEFT, RIGHT, TOP, LINE = 800, 200, 770, 92, 19
COLOURS = {"fusetrace": "#0b63ce", "xla": "#d9730d", "torch": "#6b7280"}
MARKS = {
    "fusetrace": '<circle r="5"/>',
    "xla": '<rect x="-4" y="-4" width="8" height="8"/>',
    "torch": '<path d="M0 -5.5L5.5 4.5H-5.5Z"/>',
}


def chart(results: Row) -> str:
    """Of the workloads or the programs."""
    device = results["machine"]["device"]
    if results["suite"] == "programs":
        speedups = sorted(everyday_speedups(results["rows"]).items(), key=lambda pair: -pair[1])
        lines = {name: {"fusetrace": speedup} for name, speedup in speedups}
        return _draw(lines, f"Speed-up over jax.jit in wall time on {device} (higher is better)", "jax.jit")
    lines = {
        row["name"]: {by: value for by in MARKS if (value := multiple(row, by))}
        for row in sorted(results["rows"], key=lambda row: -(multiple(row, "xla") or 0))
    }
    return _draw(lines, f"Device time as a multiple of the memory floor on {device} (lower is better)", "floor")


def _draw(lines: dict[str, dict[str, float]], title: str, unit: str) -> str:
    """`unit` names what the values are multiples of."""
    compilers = [by for by in LABELS if any(by in line for line in lines.values())]
    if not compilers:
        raise ValueError("the results have no times to draw")
    means = {by: statistics.geometric_mean(line[by] for line in lines.values() if by in line) for by in compilers}
    longest = math.ceil(max(value for line in lines.values() for value in line.values()))
    lines = lines | {"geometric mean": means}
    bottom = TOP + LINE * len(lines)

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / longest, 1)

    parts = [_text(16, 26, title, 'font-size="15" font-weight="600"')]
    for number, by in enumerate(compilers):
        parts += [_mark(by, LEFT + 5 + 130 * number, 48), _text(LEFT + 17 + 130 * number, 52, LABELS[by])]
    for tick in sorted({1, *range(0, longest + 1, math.ceil(longest / 12))}):
        stroke = "#374151" if tick == 1 else "#e5e7eb"
        parts.append(f'<path d="M{x(tick)} {TOP - 12}V{bottom - 6}" stroke="{stroke}"/>')
        parts.append(_text(x(tick), TOP - 18, unit if tick == 1 else str(tick), 'text-anchor="middle"'))
    for number, (name, line) in enumerate(lines.items()):
        y = TOP + LINE * number
        weight = 700 if line is means else 400
        parts.append(_text(LEFT - 10, y + 4, name, f'text-anchor="end" font-weight="{weight}"'))
        parts.append(f'<path d="M{LEFT} {y}H{x(max(line.values(), default=0))}" stroke="#d1d5db"/>')
        parts += [_mark(by, x(value), y) for by, value in reversed(line.items())]
    height = bottom + 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
            'font-family="system-ui, sans-serif" font-size="12" fill="#111827">',
            f"<title>{escape(title)}</title>",
            f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _mark(by: str, x: float, y: float) -> str:
    return f'<g transform="translate({x} {y})" fill="{COLOURS[by]}" stroke="#fff" stroke-width="0.7">{MARKS[by]}</g>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
