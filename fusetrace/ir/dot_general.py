"""A contraction as XLA runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax import lax

from fusetrace.ir.dtypes import DType
from fusetrace.ir.nodes import Contract
from fusetrace.ir.retype import plain


@dataclass(frozen=True)
class DotGeneral:
    """The `bind` of a library call for a `Contract`. It is plain data, so it can be stored with a plan."""

    dimension_numbers: Any
    precision: Any
    dtype: DType
    result_loops: tuple[int, ...]
    """The loop of each axis of XLA's result: the batch axes, then the left operand's own, then the right's."""

    @classmethod
    def of(cls, node: Contract) -> DotGeneral:
        left, right = node.loops
        batch = [loop for loop in left if loop in right and loop < len(node.shape)]
        summed = [loop for loop in left if loop >= len(node.shape)]
        own = [loop for loop in (*left, *right) if (loop in left) != (loop in right)]
        numbers = tuple((tuple(map(left.index, loops)), tuple(map(right.index, loops))) for loops in (summed, batch))
        return cls(numbers, node.precision, node.dtype, (*batch, *own))

    @property
    def permutation(self) -> tuple[int, ...]:
        """The transpose that takes XLA's result to the contraction's."""
        return tuple(map(self.result_loops.index, range(len(self.result_loops))))

    def __call__(self, left: Any, right: Any) -> list[Any]:
        return [lax.dot_general(plain(left), plain(right), self.dimension_numbers, self.precision, self.dtype.numpy)]

    def in_order(self, left: Any, right: Any) -> Any:
        """The value of the contraction itself."""
        return lax.transpose(self(left, right)[0], self.permutation)

    def __str__(self) -> str:
        precision = f", precision={self.precision}" if self.precision else ""
        return f"dimension_numbers={self.dimension_numbers}{precision}, preferred_element_type={self.dtype.name}"
