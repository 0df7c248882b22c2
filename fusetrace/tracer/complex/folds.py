"""Complex products, extremes and the like along axes, over windows and as prefixes. Their state is the two parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import DType
from fusetrace.ir.nodes import Call, Graph, Reducer, upstream
from fusetrace.ir.pairs import is_complex
from fusetrace.ir.reducers import make_reducer
from fusetrace.tracer.complex import arithmetic, exponentials
from fusetrace.tracer.complex.values import Complex, from_nodes, join, split
from fusetrace.tracer.equation import Equation, Importer, Rule
from fusetrace.tracer.views import flip
from fusetrace.tracer.windows import Windows

_MONOIDS: dict[str, tuple[Callable[[Complex, Complex], Complex], tuple[float, float]]] = {
    "prod": (arithmetic.multiply, (1, 0)),
    "max": (arithmetic.maximum, (-math.inf, 0)),
    "min": (arithmetic.minimum, (math.inf, 0)),
    "logsumexp": (exponentials.log_add_exp, (-math.inf, 0)),
}
"""Each one's function and identity."""


@cache
def _reducer(monoid: str, dtype: DType) -> Reducer:
    function, identity = _MONOIDS[monoid]

    def combine(b: Builder, left: list[int], right: list[int]) -> list[int]:
        return [part.node for part in function(from_nodes(b, left), from_nodes(b, right))]

    return make_reducer(f"complex_{monoid}", [(part, dtype) for part in identity], combine)


def _reduced(b: Builder, reducer: Reducer, parts: Sequence[int], axes: Sequence[int]) -> int:
    return join(b, b.reduce(reducer, parts, axes) if axes else parts)


def reduction(monoid: str) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        axes = [int(axis) for axis in eq.params["axes"]]
        return _reduced(b, _reducer(monoid, eq.dtype), split(b, eq.operands[0]), axes)

    return rule


def cumulative(monoid: str) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        axis = int(eq.params["axis"])
        flipped = [axis] if eq.params["reverse"] else []
        parts = [flip(b, part, flipped) for part in split(b, eq.operands[0])]
        return join(b, [flip(b, part, flipped) for part in b.scan(_reducer(monoid, eq.dtype), parts, axis)])

    return rule


def window_reduction(monoid: str) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        windows = Windows.of(eq, eq.operand_aval(0).shape, eq.logical_shape)
        padded = zip(split(b, eq.operands[0]), _MONOIDS[monoid][1], strict=True)
        parts = [windows.read(b, part, identity) for part, identity in padded]
        return _reduced(b, _reducer(monoid, eq.dtype), parts, windows.inner_axes)

    return rule


def graph_of_parts(importer: "Importer", jaxpr: Any, inputs: Sequence[int]) -> Graph:
    """The graph of a combining function, in which each complex argument or result is two reals."""
    b, remaining, inner = importer.builder, iter(inputs), getattr(jaxpr, "jaxpr", jaxpr)
    arguments = [
        join(b, [next(remaining), next(remaining)]) if is_complex(var.aval) else next(remaining) for var in inner.invars
    ]
    results = zip(importer.inline(jaxpr, arguments), inner.outvars, strict=True)
    outputs = [part for result, var in results for part in (split(b, result) if is_complex(var.aval) else [result])]
    # The joins were only taken apart again, and must go. An effect stays, so that the function is refused for it.
    effects = [node_id for node_id, node in enumerate(b.nodes) if isinstance(node, Call) and node.effectful]
    new_ids = {old: new for new, old in enumerate(upstream(b.nodes, [*inputs, *outputs, *effects]))}
    nodes = (replace(b[old], operands=tuple(new_ids[operand] for operand in b[old].operands)) for old in new_ids)
    return Graph(tuple(nodes), tuple(new_ids[output] for output in outputs))


RULES: dict[str, Rule] = {
    **{f"reduce_{monoid}": reduction(monoid) for monoid in ("prod", "max", "min")},
    **{f"cum{monoid}": cumulative(monoid) for monoid in _MONOIDS},
    **{f"reduce_window_{monoid}": window_reduction(monoid) for monoid in ("max", "min")},
}
