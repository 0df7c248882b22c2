"""Small solves, decompositions and stencils as plain arithmetic, for the bodies of loops.

As library calls they would cost a filter or an implicit solver its one kernel. Each entry of a matrix is an array of
the batch's shape here, so a thread keeps a whole matrix in its registers.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from fusetrace.ir.dtypes import F32, F64
from fusetrace.tracer.equation import Equation

_MOST_ROWS = 6
_MOST_TAPS = 27

Entries = list[list[Any]]


def written_out(eq: Equation) -> Sequence[int] | None:
    """None unless it is such a call."""
    if eq.name not in _DEFINITIONS or eq.dtype not in (F32, F64):
        return None
    avals = [atom.aval for atom in eq.eqn.invars]
    if any(aval.dtype != eq.dtype.numpy or 0 in aval.shape for aval in avals) or 0 in eq.shape:
        return None
    is_small = _is_a_stencil(eq) if eq.name == "conv_general_dilated" else max(avals[0].shape[-2:]) <= _MOST_ROWS
    return eq.decompose(functools.partial(_DEFINITIONS[eq.name], **eq.params), eq.operands) if is_small else None


def _entries(matrix: Any) -> Entries:
    *_, rows, columns = matrix.shape
    return [[matrix[..., row, column] for column in range(columns)] for row in range(rows)]


def _matrix(entries: Entries) -> Any:
    return jnp.stack([jnp.stack(row, -1) for row in entries], -2)


def _minus_products(value: Any, left: Sequence[Any], right: Sequence[Any]) -> Any:
    return functools.reduce(operator.sub, map(operator.mul, left, right), value)


def _cholesky(matrix: Any) -> Any:
    """As in JAX, all of it is NaN unless the matrix is positive definite."""
    given = _entries(matrix)
    factor = [[jnp.zeros_like(entry) for entry in row] for row in given]
    for row in range(len(given)):
        for column in range(row + 1):
            rest = _minus_products(given[row][column], factor[row][:column], factor[column][:column])
            factor[row][column] = jnp.sqrt(rest) if row == column else rest / factor[column][column]
    is_definite = functools.reduce(operator.and_, (row[at] > 0 for at, row in enumerate(factor)))
    return jnp.where(is_definite[..., None, None], _matrix(factor), jnp.nan)


def _lu(matrix: Any) -> tuple[Any, Any, Any]:
    """With partial pivoting. Each row has its first place as one more entry, which becomes the permutation."""
    *batch, height, width = matrix.shape
    rows = [[*row, jnp.full(batch, place, jnp.int32)] for place, row in enumerate(_entries(matrix))]
    pivots = []
    for step in range(min(height, width)):
        below = range(step + 1, height)
        pivot, largest = jnp.full(batch, step, jnp.int32), abs(rows[step][step])
        for row in below:
            is_larger = abs(rows[row][step]) > largest
            pivot, largest = jnp.where(is_larger, row, pivot), jnp.where(is_larger, abs(rows[row][step]), largest)
        pivots.append(pivot)
        for row in below:
            choose, pair = functools.partial(lax.select, pivot == row), (rows[row], rows[step])
            rows[step], rows[row] = list(map(choose, *pair)), list(map(choose, *reversed(pair)))
        divisor = jnp.where(rows[step][step] == 0, 1, rows[step][step])  # A column of zeros stays as it is.
        for row in below:
            rows[row][step] /= divisor
            for column in range(step + 1, width):
                rows[row][column] -= rows[row][step] * rows[step][column]
    return _matrix([row[:-1] for row in rows]), jnp.stack(pivots, -1), jnp.stack([row[-1] for row in rows], -1)


def _triangular_solve(
    matrix: Any, wanted: Any, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Any:
    # `x @ a = b` is `a.T @ x.T = b.T`.
    is_transposed, axis = transpose_a == left_side, -2 if left_side else -1
    entries, lines = _entries(matrix.mT if is_transposed else matrix), jnp.unstack(wanted, axis=axis)
    solved: dict[int, Any] = {}
    for row in range(len(lines))[:: 1 if lower != is_transposed else -1]:
        rest = _minus_products(lines[row], [entries[row][each][..., None] for each in solved], list(solved.values()))
        solved[row] = rest if unit_diagonal else rest / entries[row][row][..., None]
    return jnp.stack([solved[row] for row in range(len(lines))], axis)


def _is_a_stencil(eq: Equation) -> bool:
    """Whether it is a convolution of one channel with a few taps."""
    taps, (outputs, inputs, *_) = eq.operand_aval(1).shape, eq.params["dimension_numbers"].rhs_spec
    return bool(taps[outputs] == taps[inputs] == 1 and math.prod(taps) <= _MOST_TAPS)


def _stencil(x: Any, taps: Any, *, window_strides: Any, padding: Any, dimension_numbers: Any, **params: Any) -> Any:
    x, taps = x.transpose(dimension_numbers.lhs_spec), taps.transpose(dimension_numbers.rhs_spec)[0, 0]
    margins = ((*sides, apart - 1) for sides, apart in zip(padding, params["lhs_dilation"], strict=True))
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *margins])
    axes = list(zip(x.shape[2:], taps.shape, params["rhs_dilation"], window_strides, strict=True))

    def term(tap: tuple[int, ...]) -> Any:
        window = (
            slice(at * apart, extent - (count - 1 - at) * apart, stride)
            for at, (extent, count, apart, stride) in zip(tap, axes, strict=True)
        )
        return x[:, :, *window] * taps[tap]

    total = functools.reduce(operator.add, map(term, itertools.product(*map(range, taps.shape))))
    return jnp.moveaxis(total, range(total.ndim), dimension_numbers.out_spec)


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
    "conv_general_dilated": _stencil,
}
