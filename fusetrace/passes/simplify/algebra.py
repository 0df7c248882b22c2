"""Exact identities of elementwise ops, and constants folded where NumPy agrees with a kernel bit for bit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, BOOL, F16, F32, F64, DType
from fusetrace.ir.nodes import Constant, Iota, Map, Node
from fusetrace.ir.ops import OPS

_Table = Mapping[str, Callable[..., Any]]

_COMPARISONS: _Table = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_ARITHMETIC: _Table = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
}
_ON_FLOATS: _Table = {**_COMPARISONS, **_ARITHMETIC, "div": np.divide}
_ON_INTEGERS: _Table = {
    **_COMPARISONS, **_ARITHMETIC, "max": np.maximum, "min": np.minimum,
    "clamp": lambda low, value, high: np.minimum(np.maximum(low, value), high),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
_STANDARD_FLOATS = (F16, BF16, F32, F64)


def simplify_map(builder: Builder, node: Map) -> int | None:
    operands = [builder[operand] for operand in node.operands]
    constants = [operand for operand in operands if isinstance(operand, Constant)]
    if len(constants) == len(operands):
        value = folded(node.op, [each.value for each in constants], constants[0].dtype, node.dtype)
        if value is not None:
            return builder.constant(value, node.shape, node.dtype)
    if OPS[node.op].commutative and len(operands) == 2:
        # Constants go last, so the rules below need look only there.
        left, right = [
            (isinstance(each, Constant), number) for each, number in zip(operands, node.operands, strict=True)
        ]
        if right < left:
            return builder.add(node.changed(operands=node.operands[::-1]))
    first = node.operands[0]
    match node.op, operands:
        case "select", [Constant(value=condition), _, _]:
            return node.operands[1 if condition else 2]
        case "select", _ if node.operands[1] == node.operands[2]:
            return node.operands[1]
        case "select", [_, Constant(bits=1), Constant(bits=0)] if node.dtype == BOOL:
            return first
        case "convert", [operand]:
            return _simplify_convert(builder, node, operand)
        case "square" | "integer_pow", _ if node.attrs in ((), (2,)):
            return builder.map("mul", first, first)
        case "integer_pow", _ if node.attrs == (1,):
            return first
        case op, [Iota(index=index), Constant(value=value)] if op in ("lt", "le", "gt", "ge"):
            outcomes = {bool(_COMPARISONS[op](end, int(value))) for end in (index.low, index.high)}
            return builder.constant(outcomes.pop(), node.shape, BOOL) if len(outcomes) == 1 else None
        case op, [Iota(index=index), Constant(value=value)] if op in ("add", "sub", "mul"):
            moved = index * int(value) if op == "mul" else index + int(value) * (1 if op == "add" else -1)
            fits = node.dtype.kind == "int" and max(-moved.low, moved.high) < 2 ** (node.dtype.bits - 1)
            return builder.add(Iota(shape=node.shape, dtype=node.dtype, index=moved)) if fits else None
        case _, [_, Constant(value=value)]:
            return _with_constant(builder, node, value)
    return None


def _with_constant(builder: Builder, node: Map, value: Any) -> int | None:
    variable, fixed = node.operands
    if node.op in ("mul", "div") and value == 1:
        return variable
    if node.op in ("add", "sub") and node.dtype.is_integer and value == 0:
        return variable
    if node.op in ("and", "or") and node.dtype == BOOL:
        return variable if bool(value) == (node.op == "and") else fixed
    if node.op in ("max", "min") and node.dtype.is_float and value == (-np.inf if node.op == "max" else np.inf):
        return variable
    if node.op == "div" and node.dtype in (F32, F64):
        fraction, exponent = np.frexp(value)
        if abs(fraction) == 0.5 and abs(exponent) < 120:
            return builder.map("mul", variable, builder.full_like(fixed, 1 / value))
    return None


def _simplify_convert(builder: Builder, node: Map, operand: Node) -> int | None:
    if operand.dtype == node.dtype:
        return node.operands[0]
    if isinstance(operand, Map) and operand.op == "convert":
        original = operand.operands[0]
        if builder[original].dtype == node.dtype and _widens(node.dtype, operand.dtype):
            return original
    return None


def _widens(narrow: DType, wide: DType) -> bool:
    """Whether every value survives the trip to `wide` and back."""
    return narrow.kind == wide.kind and narrow.bits < wide.bits and (narrow in _STANDARD_FLOATS or narrow.is_integer)


def folded(op: str, operands: Sequence[Any], dtype: DType, result: DType) -> Any:
    """The op's value for constants of this dtype, or None if only a kernel can say."""
    values = list(map(np.asarray, operands))
    with np.errstate(all="ignore"):
        if op == "convert":
            return _converted(values[0], dtype, result)
        if dtype in (F32, F64):
            table = _ON_FLOATS
        elif (dtype.is_integer and dtype.bits >= 8) or (dtype == BOOL and op not in _ARITHMETIC):
            table = _ON_INTEGERS
        else:
            return None
        return table[op](*values) if op in table else None


def _converted(value: Any, old: DType, new: DType) -> Any:
    """The converted value, where that needs a single rounding or none."""
    if any(dtype.bits < 8 or (dtype.is_float and dtype not in _STANDARD_FLOATS) for dtype in (old, new)):
        return None
    if old == F32 and new.is_float:
        return value.astype(new.numpy)
    result = value.astype(new.numpy)
    return result if result.item() == value.item() else None
