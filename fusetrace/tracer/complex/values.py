"""Nodes with Python's operators, so that a formula reads as one, and the two parts of a complex node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import I32, I64
from fusetrace.ir.index import constant
from fusetrace.ir.nodes import Concat, Graph, View, coordinates


@dataclass(frozen=True)
class Real:
    """A node of floats, or of the booleans that comparing them gives. A Python number stands for a constant."""

    builder: Builder
    node: int

    @property
    def limits(self) -> np.finfo[Any]:
        return np.finfo(self.builder[self.node].dtype.numpy)

    def like(self, value: Real | float) -> Real:
        return value if isinstance(value, Real) else Real(self.builder, self.builder.full_like(self.node, value))

    def apply(self, op: str, *others: Real | float) -> Real:
        """A row of the op table, with this as its first operand."""
        return Real(self.builder, self.builder.map(op, self.node, *(self.like(other).node for other in others)))

    def _compare(self, op: str, other: Real | float) -> Real:
        return Real(self.builder, self.builder.compare(op, self.node, self.like(other).node))

    def __add__(self, other: Real | float) -> Real:
        return self.apply("add", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __mul__(self, other: Real | float) -> Real:
        return self.apply("mul", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.apply("div", other)

    def __neg__(self) -> Real:
        return self.apply("neg")

    def __abs__(self) -> Real:
        return self.apply("abs")

    def __lt__(self, other: Real | float) -> Real:
        return self._compare("lt", other)

    def __gt__(self, other: Real | float) -> Real:
        return self._compare("gt", other)

    def __ge__(self, other: Real | float) -> Real:
        return self._compare("ge", other)

    def __and__(self, other: Real) -> Real:
        return self.apply("and", other)

    def __or__(self, other: Real) -> Real:
        return self.apply("or", other)

    def __invert__(self) -> Real:
        return self.apply("not")

    def equals(self, other: Real | float) -> Real:
        return self._compare("eq", other)

    def is_nan(self) -> Real:
        return self._compare("ne", self)

    def is_infinite(self) -> Real:
        return abs(self).equals(np.inf)

    def is_finite(self) -> Real:
        return abs(self) < np.inf

    def has_sign_bit(self) -> Real:
        """Unlike `x < 0`, this is true of -0.0."""
        integer = I64 if self.limits.bits == 64 else I32
        return Real(self.builder, self.builder.map("bitcast", self.node, dtype=integer)) < 0

    def negated_if(self, condition: Real) -> Real:
        return where(condition, -self, self)


def where(condition: Real, if_true: Real | float, if_false: Real) -> Real:
    return condition.apply("select", if_false.like(if_true), if_false)


class Complex(NamedTuple):
    real: Real
    imag: Real

    def swapped(self) -> Complex:
        return Complex(self.imag, self.real)

    def unless(self, condition: Real, real: Real | float, imag: Real | float) -> Complex:
        """This number, with other parts where the condition holds."""
        return Complex(where(condition, real, self.real), where(condition, imag, self.imag))


def from_nodes(b: Builder, parts: Sequence[int]) -> Complex:
    real, imag = parts
    return Complex(Real(b, real), Real(b, imag))


def join(b: Builder, parts: Sequence[int]) -> int:
    """The complex node that has this real and this imaginary part."""
    shape = b[parts[0]].shape
    return b.concat([b.broadcast(part, (*shape, 1), range(len(shape))) for part in parts], len(shape))


def joined_parts(b: Builder | Graph, pairs: int) -> list[int] | None:
    """The parts that `join` made this node from, if it did."""
    node = b[pairs]
    shape = node.shape[:-1]
    if not isinstance(node, Concat) or node.axis != len(shape):
        return None
    parts = [
        view.operands[0]
        for view in map(b.__getitem__, node.operands)
        if isinstance(view, View) and view.index == coordinates(shape) and b[view.operands[0]].shape == shape
    ]
    return parts if len(parts) == 2 else None


def split(b: Builder, pairs: int) -> list[int]:
    """The real and the imaginary part of a complex node."""
    shape = b[pairs].shape[:-1]
    if b[pairs].size == 0:
        return [b.constant(0, shape, b[pairs].dtype)] * 2
    return joined_parts(b, pairs) or [b.view(pairs, shape, (*coordinates(shape), constant(part))) for part in (0, 1)]
