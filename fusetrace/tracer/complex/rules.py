"""The rule of each primitive, for an equation that has a complex operand or result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from jax.extend.core import Var

from fusetrace.ir.builder import Builder
from fusetrace.ir.pairs import is_complex
from fusetrace.tracer.complex import arithmetic, exponentials, folds, inverses, products, scatters
from fusetrace.tracer.complex.values import Complex, Real, from_nodes, join, joined_parts, split
from fusetrace.tracer.elementwise import stretch
from fusetrace.tracer.equation import Equation, Rule
from fusetrace.tracer.rules import ARRAY_RULES

_FORMULAS: dict[str, Callable[..., Complex | Real]] = {
    "abs": arithmetic.magnitude,
    "acos": inverses.acos,
    "acosh": inverses.acosh,
    "add": arithmetic.add,
    "add_any": arithmetic.add,
    "asin": inverses.asin,
    "asinh": inverses.asinh,
    "atan": inverses.atan,
    "atan2": exponentials.atan2,
    "atanh": inverses.atanh,
    "clamp": lambda low, z, high: arithmetic.minimum(arithmetic.maximum(low, z), high),
    "complex": lambda x, y: Complex(x.real, y.real),
    "conj": lambda z: Complex(z.real, -z.imag),
    "cos": exponentials.cos,
    "cosh": exponentials.cosh,
    "div": arithmetic.divide,
    "eq": arithmetic.equal,
    "eq_to": arithmetic.equal,
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "imag": lambda z: z.imag,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "log2": exponentials.log2,
    "logistic": exponentials.logistic,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "mul": arithmetic.multiply,
    "ne": lambda z, w: ~arithmetic.equal(z, w),
    "neg": arithmetic.negate,
    "one_minus_square": arithmetic.one_minus_square,
    "polynomial": lambda z, *coefficients: reduce(
        lambda total, coefficient: arithmetic.add(arithmetic.multiply(total, z), coefficient), reversed(coefficients)
    ),
    "pow": exponentials.power,
    "real": lambda z: z.real,
    "rsqrt": arithmetic.reciprocal_sqrt,
    "sign": arithmetic.sign,
    "sin": exponentials.sin,
    "sinh": exponentials.sinh,
    "sqrt": arithmetic.sqrt,
    "square": arithmetic.square,
    "sub": arithmetic.subtract,
    "tan": exponentials.tan,
    "tanh": exponentials.tanh,
}

_MOVES = """broadcast_in_dim concatenate dynamic_slice pad reshape rev slice split squeeze stack tile transpose
    unstack"""
_BY_PARTS = "cumsum fusetrace_strided gather psum psum_invariant reduce_sum reduce_window_sum select_n"
_ON_PAIRS = "bitcast_convert_type dynamic_update_slice empty empty2 scatter-add scatter-sub"
"""Their real rules take the last axis along, as they do a key's words. An update then stays in place."""


def _operand_parts(b: Builder, eq: Equation, position: int) -> list[int]:
    """A real operand gets an imaginary part of zero. If the result is complex, the parts get its precision."""
    operand = eq.operands[position]
    parts = split(b, operand) if is_complex(eq.operand_aval(position)) else [operand, b.full_like(operand, 0)]
    return [b.convert(part, eq.dtype) for part in parts] if is_complex(eq.eqn.outvars[0].aval) else parts


def _elementwise(formula: Callable[..., Complex | Real]) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        operands = (_operand_parts(b, eq, position) for position in range(len(eq.operands)))
        result = formula(*(from_nodes(b, [stretch(b, part, eq.logical_shape) for part in each]) for each in operands))
        return result.node if isinstance(result, Real) else join(b, [part.node for part in result])

    return rule


def _integer_pow(b: Builder, eq: Equation) -> int | Sequence[int]:
    return _elementwise(lambda z: arithmetic.integer_power(z, int(eq.params["y"])))(b, eq)


def _convert(b: Builder, eq: Equation) -> int:
    """As in JAX, a cast to any other kind of type drops the imaginary part first."""
    if not is_complex(eq.eqn.outvars[0].aval):
        return b.convert(split(b, eq.operands[0])[0], eq.dtype)
    if is_complex(eq.operand_aval(0)) and b[eq.operands[0]].dtype == eq.dtype:
        return eq.operands[0]
    return join(b, _operand_parts(b, eq, 0))


def _real_variable(atom: Any) -> Any:
    return Var(atom.aval.update(dtype=np.finfo(atom.aval.dtype).dtype)) if is_complex(atom.aval) else atom


def _real_results(b: Builder, eq: Equation, operands: Sequence[int], **fields: Any) -> Sequence[int]:
    """The results of the same equation on reals. `fields` replace those of the equation."""
    variables = {name: list(map(_real_variable, getattr(eq.eqn, name))) for name in ("invars", "outvars")}
    real = replace(eq, eqn=eq.eqn.replace(**variables | fields), operands=tuple(operands))
    results = ARRAY_RULES[eq.name](b, real)
    return [results] if isinstance(results, int) else results


def _by_parts(b: Builder, eq: Equation) -> list[int]:
    """For a primitive that treats the real parts and the imaginary parts alike, and apart."""
    operands = [
        split(b, operand) if is_complex(eq.operand_aval(position)) else [operand, operand]
        for position, operand in enumerate(eq.operands)
    ]
    results = []
    for number, part in enumerate((np.real, np.imag)):
        params = dict(eq.params)
        if params.get("fill_value") is not None:
            params["fill_value"] = part(params["fill_value"])
        results.append(_real_results(b, eq, [each[number] for each in operands], params=params))
    return [
        join(b, parts) if is_complex(var.aval) else parts[0]
        for var, parts in zip(eq.eqn.outvars, zip(*results, strict=True), strict=True)
    ]


def _move(b: Builder, eq: Equation) -> int | Sequence[int]:
    """Computed parts stay apart. Pairs that are in memory move whole, which a library call can often do for free."""
    operands = (operand for position, operand in enumerate(eq.operands) if is_complex(eq.operand_aval(position)))
    return _by_parts(b, eq) if any(joined_parts(b, operand) for operand in operands) else ARRAY_RULES[eq.name](b, eq)


def _iota(b: Builder, eq: Equation) -> int:
    (real,) = _real_results(b, eq, ())
    return join(b, [real, b.full_like(real, 0)])


def _general_fold(b: Builder, eq: Equation) -> list[int]:
    """A reduction by the user's function takes several operands, so each part becomes one."""
    operands = [
        part
        for position, operand in enumerate(eq.operands)
        for part in (split(b, operand) if is_complex(eq.operand_aval(position)) else [operand])
    ]
    results = iter(_real_results(b, eq, operands))
    return [
        join(b, [next(results), next(results)]) if is_complex(var.aval) else next(results) for var in eq.eqn.outvars
    ]


RULES: dict[str, Rule] = {
    **{name: _elementwise(formula) for name, formula in _FORMULAS.items()},
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(_BY_PARTS.split(), _by_parts),
    **{name: ARRAY_RULES[name] for name in _ON_PAIRS.split()},
    **dict.fromkeys(("scatter", "scatter-max", "scatter-min", "scatter-mul"), scatters.scatter),
    **dict.fromkeys(("reduce", "reduce_window"), _general_fold),
    **folds.RULES,
    "convert_element_type": _convert,
    "dot_general": products.dot_general,
    "integer_pow": _integer_pow,
    "iota": _iota,
}
"""These may assume what `ARRAY_RULES` may."""
