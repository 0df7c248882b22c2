"""Check on the device that a full-size result agrees with XLA's. The tests hold smaller ones to the finer promise."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from fusetrace.tuning.agreement import FLOAT32_TOLERANCE, compare, difference, epsilon

PROGRAM_TOLERANCE = 0.01
"""For a float32 program. On a GPU, XLA's products round their operands to tf32."""
NARROW_PROGRAM_TOLERANCE = 0.05
UNEQUAL_INTEGERS = 0.02
"""The share of an integer result that may differ, as when two nearly equal distances swap places in an argmin."""


def disagreement(results: Any, expected: Any, inputs: Any) -> str | None:
    """What is wrong, or None. The relative L2 distance may be the epsilon of the narrowest float involved."""
    results, expected = jax.tree.leaves(results), jax.tree.leaves(expected)
    types, expected_types = (list(map(_type, arrays)) for arrays in (results, expected))
    if types != expected_types:
        return f"the results are {', '.join(types)}, and XLA's are {', '.join(expected_types)}"
    coarsest = max(FLOAT32_TOLERANCE, *(epsilon(array.dtype) for array in jax.tree.leaves(inputs)))
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        tolerance = max(coarsest, epsilon(got.dtype)) if jnp.issubdtype(got.dtype, jnp.floating) else 0
        if problem := difference(got, wanted, tolerance):
            return f"beside XLA's, result {number} {problem}"
    return None


def program_tolerance(jaxpr: Any) -> float:
    """The relative L2 distance that two correct compilers may show after a whole program's rounding errors."""
    return NARROW_PROGRAM_TOLERANCE if _uses_narrow_floats(jaxpr) else PROGRAM_TOLERANCE


def _uses_narrow_floats(jaxpr: Any) -> bool:
    dtypes = (getattr(var.aval, "dtype", bool) for eqn in jaxpr.eqns for var in eqn.outvars)
    return any(epsilon(dtype) > FLOAT32_TOLERANCE for dtype in dtypes) or any(
        map(_uses_narrow_floats, subjaxprs(jaxpr))
    )


def program_disagreement(results: Any, expected: Any, tolerance: float) -> tuple[str | None, float]:
    """What is wrong with a whole program's results, or None; and the largest distance of a float result."""
    if jax.tree.map(_type, results) != jax.tree.map(_type, expected):
        return "the results' shapes or dtypes are not XLA's", math.inf
    problems, largest = [], 0.0
    for (path, got), wanted in zip(jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True):
        found, name = compare(got, wanted, tolerance), f"result{jax.tree_util.keystr(path)}"
        if not jnp.issubdtype(got.dtype, jnp.floating):
            if found.unequal > UNEQUAL_INTEGERS:
                problems.append(f"{found.unequal:.2%} of {name} differs from XLA's")
            continue
        distance = math.inf if math.isnan(found.distance) else found.distance
        largest = max(largest, distance)
        if distance > tolerance:
            problems.append(f"{name} is {distance:.2g} away from XLA's in relative L2")
    return "; ".join(problems[:3]) or None, largest


def _type(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
