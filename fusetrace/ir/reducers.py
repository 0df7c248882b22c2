"""The reducers that the tracer and the passes build reductions from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, DType
from fusetrace.ir.nodes import Constant, Reducer

Combine = Callable[[Builder, list[int], list[int]], Sequence[int]]


def make_reducer(
    name: str, identities: Sequence[tuple[Any, DType]], combine: Combine, *, accumulates: bool = False
) -> Reducer:
    """`combine(builder, left, right)` builds the body from the ids of the two tuples."""
    builder = Builder()
    left, right = ([builder.input((), dtype) for _, dtype in identities] for _ in range(2))
    constants = tuple(Constant(shape=(), dtype=dtype, bits=dtype.to_bits(value)) for value, dtype in identities)
    return Reducer(name, constants, builder.graph(combine(builder, left, right)), accumulates=accumulates)


def _extreme(dtype: DType, *, highest: bool) -> Any:
    if dtype == BOOL:
        return highest
    if dtype.is_float:
        return np.inf if highest else -np.inf
    limits = ml_dtypes.iinfo(dtype.numpy)
    return np.asarray(limits.max if highest else limits.min, dtype.numpy)


@cache
def simple(op: str, dtype: DType) -> Reducer:
    """The reducer of add, mul, max, min, and, or or xor. Widen floats to at least float32 first."""
    if op in ("max", "min"):
        identity = _extreme(dtype, highest=op == "min")
    else:
        identity = {"add": 0, "mul": 1, "and": -1, "or": 0, "xor": 0}[op]
    return make_reducer(
        op, [(identity, dtype)], lambda b, left, right: [b.map(op, left[0], right[0])], accumulates=op == "add"
    )


@cache
def arg_extreme(op: str, dtype: DType, index_dtype: DType) -> Reducer:
    """For "argmax" or "argmin", over (value, index): the first NaN, or else the first extreme.

    The indices must include 0 and none below, since that is the answer where no value beats the worst.
    """

    def beats(b: Builder, first: int, second: int) -> int:
        ahead = b.map("not", b.compare("le" if op == "argmax" else "ge", first, second))
        return b.map("and", ahead, b.compare("eq", second, second)) if dtype.is_float else ahead

    def combine(b: Builder, left: list[int], right: list[int], *, may_tie: bool = True) -> list[int]:
        (value, index), (other, other_index) = left, right
        wins = beats(b, other, value)
        if may_tie:
            first_of_equals = b.map("and", b.map("not", beats(b, value, other)), b.compare("lt", other_index, index))
            wins = b.map("or", wins, first_of_equals)
        return [b.where(wins, other, value), b.where(wins, other_index, index)]

    identities = [(_extreme(dtype, highest=op == "argmin"), dtype), (0, index_dtype)]
    ascending = make_reducer(op, identities, partial(combine, may_tie=False))
    return replace(make_reducer(op, identities, combine), ascending=ascending.body)


@cache
def moments(dtype: DType) -> Reducer:
    """Chan's merge of (count, mean, sum of squared deviations). An element is (1, x, 0)."""

    def combine(b: Builder, left: list[int], right: list[int]) -> list[int]:
        count = b.map("add", left[0], right[0])
        share = b.map("mul", right[0], b.map("fast_reciprocal", b.map("max", count, b.full_like(count, 1))))
        gap = b.map("sub", right[1], left[1])
        shift = b.map("mul", gap, share)
        squares = b.map("fma", b.map("mul", gap, left[0]), shift, b.map("add", left[2], right[2]))
        return [count, b.map("add", left[1], shift), squares]

    return make_reducer("moments", [(0, dtype)] * 3, combine, accumulates=True)


@cache
def max_and_sum_exp(dtype: DType, exp: str) -> Reducer:
    """Over (m, s), which stands for s * exp(m). An element is (x, 1)."""

    def combine(b: Builder, left: list[int], right: list[int]) -> list[int]:
        # Equal infinities would make the gap NaN.
        equal = b.compare("eq", left[0], right[0])
        gap = b.where(equal, b.full_like(left[0], 0), b.map("abs", b.map("sub", left[0], right[0])))
        right_leads = b.compare("gt", right[0], left[0])
        lead, trail = b.where(right_leads, right[1], left[1]), b.where(right_leads, left[1], right[1])
        return [b.map("max", left[0], right[0]), b.map("fma", trail, b.map(exp, b.map("neg", gap)), lead)]

    return make_reducer("max_and_sum_exp", [(-np.inf, dtype), (0, dtype)], combine, accumulates=True)
