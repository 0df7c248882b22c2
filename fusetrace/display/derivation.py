"""How the `chains` pass derives a chain's sums, rule by rule."""

from collections.abc import Sequence

from fusetrace.ir.nodes import Graph
from fusetrace.ir.section import Load, format_value
from fusetrace.passes.chains.form import RULES, lifted_region
from fusetrace.passes.chains.regions import Finder, roots
from fusetrace.passes.chains.values import Values


def derivation(graph: Graph) -> dict[str, str]:
    """The largest region of a graph that the pass has yet to see: as "lifted", and after each rule by its name.

    A star marks the values of the square. Loads show only the axes that they vary along.
    """
    finder = Finder(graph)
    if not (found := roots(finder)):
        raise ValueError("the graph has no shallow product that leads to another")
    _, lifted = lifted_region(finder, found[0], set())
    results = [each.value for each in lifted.exports]
    steps = {"lifted": _listing(lifted.values, results)}
    for rule in RULES:
        results = rule(lifted.values, results)
        steps[rule.__name__] = _listing(lifted.values, results)
    return steps


def _listing(values: Values, results: Sequence[int]) -> str:
    own, new_ids = Values(), dict[int, int]()
    own.sides = values.sides
    for value_id in values.upstream(results):
        new_ids[value_id] = own.like(values[value_id], values, [new_ids[each] for each in values[value_id].operands])
    lines = []
    for value_id, value in enumerate(own.items):
        text = format_value(value_id, value)
        if isinstance(value, Load):
            text = f"{text.partition('[')[0]}[{', '.join(sorted(map(str, own.varies[value_id])))}]"
        is_result = value_id in map(new_ids.__getitem__, results)
        lines.append(f"{'*' if own.is_square(value_id) else ' '} {text}" + "    # a result" * is_result)
    return "\n".join(lines)
