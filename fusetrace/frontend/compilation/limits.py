"""The largest functions that we compile. docs/limits.md states these, and what lies behind each."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.errors import UnsupportedError
from fusetrace.tracer.opaque import BODY_PARAMS
from fusetrace.tracer.sources import SourceFinder

MOST_ARGUMENTS = 50_000
MOST_RESULTS = 50_000
MOST_RANK = 64
MOST_ELEMENTS = 2**48
MOST_EQUATIONS = 500_000
MOST_NESTED_CALLS = 400
MOST_NESTED_BODIES = 140
MOST_NESTED_LOOPS = 64


def exceeded_limit(jaxpr: Jaxpr) -> str | None:
    """The first limit that the function is past, as a clause. It reads each jaxpr once, however often it is called."""
    try:
        _require(len(jaxpr.invars), MOST_ARGUMENTS, "it takes {} arrays")
        _require(len(jaxpr.outvars), MOST_RESULTS, "it returns {} arrays")
        _Measurer().measure(jaxpr, 0)
    except _Exceeded as reason:
        return str(reason)
    return None


def has_symbolic_shapes(jaxpr: Jaxpr) -> bool:
    """Whether an argument has an extent from `jax.export.symbolic_shape`. Kernels need fixed ones."""
    extents = (extent for var in jaxpr.invars for extent in getattr(var.aval, "shape", ()))
    return any(map(jax.export.is_symbolic_dim, extents))


class _Exceeded(Exception):
    pass


@dataclass(frozen=True)
class _Size:
    equations: int = 0
    """With calls inlined, and each body counted once."""
    nested_calls: int = 0
    nested_bodies: int = 0
    nested_loops: int = 0


class _Measurer:
    def __init__(self) -> None:
        self._known: dict[Jaxpr, _Size] = {}

    def measure(self, jaxpr: Jaxpr, depth: int) -> _Size:
        if jaxpr in self._known:
            return self._known[jaxpr]
        _require_arrays(jaxpr.invars, None)
        equations = calls = bodies = loops = 0
        for eqn in jaxpr.eqns:
            _require_arrays(eqn.outvars, eqn)
            equations += 1
            for inner in compat.inner_jaxprs(eqn):
                size = self.measure(inner, depth + 1) if depth < MOST_NESTED_CALLS else _Size()
                equations += size.equations
                calls = max(calls, size.nested_calls + 1)
                bodies = max(bodies, size.nested_bodies + (eqn.primitive.name in BODY_PARAMS))
                loops = max(loops, size.nested_loops + (eqn.primitive.name in ("scan", "while")))
                _require_depth(loops, MOST_NESTED_LOOPS, "loops", eqn)
                _require_depth(depth + calls, MOST_NESTED_CALLS, "calls", eqn)
                _require_depth(bodies, MOST_NESTED_BODIES, "loops and branches", eqn)
            _require(equations, MOST_EQUATIONS, "with its calls inlined it has at least {} equations")
        self._known[jaxpr] = _Size(equations, calls, bodies, loops)
        return self._known[jaxpr]


def _require_arrays(variables: list[Any], eqn: Any) -> None:
    for var in variables:
        shape = getattr(var.aval, "shape", ())
        _require(len(shape), MOST_RANK, "an array has {} axes", eqn)
        if isinstance(count := math.prod(shape), int):  # It is symbolic under `jax.export`.
            _require(count, MOST_ELEMENTS, "an array has {} elements", eqn)


def _require_depth(depth: int, most: int, what: str, eqn: Any) -> None:
    """XLA cannot take over here. It overflows its own stack, from which a `RecursionError` saves it under `jax.jit`."""
    try:
        _require(depth, most, f"its {what} are nested at least {{}} deep", eqn)
    except _Exceeded as reason:
        raise UnsupportedError(f"fusetrace cannot compile this function: {reason}.") from None


def _require(count: int, most: int, problem: str, eqn: Any = None) -> None:
    if count > most:
        source = SourceFinder().find(eqn) if eqn else None
        raise _Exceeded(f"{problem.format(f'{count:,}')}{f' at {source}' if source else ''}, and the limit is {most:,}")
