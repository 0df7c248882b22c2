"""Reductions and cumulative ops. Floats narrower than float32 accumulate in float32."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, F32, I32, I64, U8, DType
from fusetrace.ir.index import flatten
from fusetrace.ir.nodes import Constant, Graph, Reducer, coordinates, plain_monoid
from fusetrace.ir.reducers import arg_extreme, make_reducer, simple
from fusetrace.tracer.equation import Equation, Inexpressible, Rule
from fusetrace.tracer.views import flip

_ON_BOOLEANS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def op_for(op: str, dtype: DType) -> str:
    """XLA's arithmetic on booleans is logic."""
    return _ON_BOOLEANS.get(op, op) if dtype == BOOL else op


def widen(b: Builder, operand: int) -> int:
    dtype = b[operand].dtype
    return b.convert(operand, F32) if dtype.is_float and dtype.bits < 32 else operand


def monoid(op: str, dtype: DType) -> Reducer:
    return _log_add_exp(dtype) if op == "logaddexp" else simple(op_for(op, dtype), dtype)


def fold(b: Builder, op: str, operand: int, axes: Iterable[int]) -> int:
    """The reduction by a monoid, in the operand's dtype."""
    axes = [int(axis) for axis in axes]
    if not axes:
        return operand
    wide = widen(b, operand)
    return b.convert(b.reduce(monoid(op, b[wide].dtype), [wide], axes)[0], b[operand].dtype)


def position_along(b: Builder, like: int, axes: Sequence[int]) -> int:
    """Each element's row-major position among those that share its other coordinates."""
    shape = b[like].shape
    own = coordinates(shape)
    position = flatten([own[axis] for axis in axes], [shape[axis] for axis in axes])
    return b.iota(shape, position, I32 if position.high < 2**31 else I64)


def arg_fold(b: Builder, op: str, operand: int, axes: Sequence[int]) -> int:
    """The `position_along` the axes of the first extreme, for "argmax" or "argmin"."""
    values = b.convert(operand, U8) if b[operand].dtype == BOOL else widen(b, operand)
    positions = position_along(b, values, axes)
    return b.reduce(arg_extreme(op, b[values].dtype, b[positions].dtype), [values, positions], axes)[1]


def fold_from(b: Builder, op: str, init: int, operand: int, axes: Sequence[int]) -> int:
    """The reduction by a monoid that starts from any scalar."""
    start, wide = widen(b, init), widen(b, operand)
    total = fold(b, op, wide, axes)
    identity, known = monoid(op, b[wide].dtype).identities[0], b[init]
    if not (isinstance(known, Constant) and identity.dtype.to_bits(known.value) == identity.bits):
        total = b.map(op_for(op, b[wide].dtype), b.broadcast(start, b[total].shape, ()), total)
    return b.convert(total, b[operand].dtype)


def fold_by(
    b: Builder, body: Graph, inits: Sequence[int], operands: Sequence[int], present: int, axes: Sequence[int]
) -> list[int]:
    """The reduction by any function, over the elements where `present` is true.

    The function's identity is unknown, so each tuple carries a flag that says whether it holds anything.
    """

    def combine(inner: Builder, left: list[int], right: list[int]) -> list[int]:
        (*lefts, has_left), (*rights, has_right) = left, right
        merged = inner.inline(body, [*lefts, *rights])
        values = [
            inner.where(has_left, inner.where(has_right, both, first), second)
            for both, first, second in zip(merged, lefts, rights, strict=True)
        ]
        return [*values, inner.map("or", has_left, has_right)]

    reducer = make_reducer("custom", [*((0, b[operand].dtype) for operand in operands), (False, BOOL)], combine)
    *totals, found = b.reduce(reducer, [*operands, present], axes) if axes else [*operands, present]
    starts = [b.broadcast(init, b[found].shape, ()) for init in inits]
    merged = b.inline(body, [*starts, *totals])
    return [b.where(found, both, start) for both, start in zip(merged, starts, strict=True)]


def general_reduce(b: Builder, eq: Equation) -> Sequence[int]:
    count, axes = len(eq.operands) // 2, [int(axis) for axis in eq.params["dimensions"]]
    operands, inits = eq.operands[:count], eq.operands[count:]
    body = eq.importer.scalar_graph(eq.params["jaxpr"], [b[operand].dtype for operand in operands] * 2)
    if op := plain_monoid(body):
        return [fold_from(b, op, inits[0], operands[0], axes)]
    return fold_by(b, body, inits, operands, b.constant(True, b[operands[0]].shape, BOOL), axes)


def reduction(op: str) -> Rule:
    return lambda b, eq: fold(b, op, b.convert(eq.operands[0], eq.dtype), eq.params["axes"])


def arg_reduction(b: Builder, eq: Equation) -> int:
    return b.convert(arg_fold(b, eq.name, eq.operands[0], [int(axis) for axis in eq.params["axes"]]), eq.dtype)


def positional_collective(op: str) -> Rule:
    """`vmap` turns a collective over its own axis into one over positional axes, which is a plain reduction."""

    def rule(b: Builder, eq: Equation) -> list[int]:
        if not all(isinstance(axis, int) for axis in eq.params["axes"]):
            raise Inexpressible("it crosses devices")
        return [fold(b, op, operand, eq.params["axes"]) for operand in eq.operands]

    return rule


def cumulative(op: str) -> Rule:
    def rule(b: Builder, eq: Equation) -> int:
        axis = int(eq.params["axis"])
        flipped = [axis] if eq.params["reverse"] else []
        operand = flip(b, widen(b, eq.operands[0]), flipped)
        return b.convert(flip(b, b.scan(monoid(op, b[operand].dtype), [operand], axis)[0], flipped), eq.dtype)

    return rule


@cache
def _log_add_exp(dtype: DType) -> Reducer:
    def combine(b: Builder, left: list[int], right: list[int]) -> list[int]:
        gap = b.map("sub", left[0], right[0])
        excess = b.map("log1p", b.map("exp", b.map("neg", b.map("abs", gap))))
        # The gap is NaN for a NaN or for equal infinities, and then the plain sum is the answer.
        usual, special = b.map("add", b.map("max", left[0], right[0]), excess), b.map("add", left[0], right[0])
        return [b.where(b.compare("ne", gap, gap), special, usual)]

    return make_reducer("logaddexp", [(-np.inf, dtype)], combine)


RULES: dict[str, Rule] = {
    "reduce": general_reduce,
    "reduce_sum": reduction("add"),
    "reduce_prod": reduction("mul"),
    **{f"reduce_{op}": reduction(op) for op in ("max", "min", "and", "or", "xor")},
    **dict.fromkeys(("argmax", "argmin"), arg_reduction),
    **dict.fromkeys(("psum", "psum_invariant"), positional_collective("add")),
    "pmax": positional_collective("max"),
    "pmin": positional_collective("min"),
    "cumsum": cumulative("add"),
    "cumprod": cumulative("mul"),
    "cummax": cumulative("max"),
    "cummin": cumulative("min"),
    "cumlogsumexp": cumulative("logaddexp"),
}
