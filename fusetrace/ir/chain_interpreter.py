"""What a chain means, in JAX. Each value is an array with all the section's axes, of extent 1 where it is broadcast."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusetrace.ir.chain import Chain, ChainSection
from fusetrace.ir.dtypes import F32, DType
from fusetrace.ir.index import Var
from fusetrace.ir.nodes import position_var
from fusetrace.ir.ops import OPS
from fusetrace.ir.section import Coordinate, DotValue, Literal, Load, MapValue, Position, ReduceValue, Store, Value

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
    "and": jnp.all,
    "or": jnp.any,
}


def evaluate_chain(chain: Chain, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Its results. Like the kernel, it leaves out the columns outside the span, and rounds the products' operands."""
    interpreter = _Interpreter(chain.section, operands)
    return tuple(
        interpreter.stored(store).reshape(shape)
        for (_, store), shape in zip(chain.section.of_kind(Store), chain.shapes, strict=True)
    )


def _rounded(operand: Any, dtype: DType) -> Any:
    """As tensor cores take it in this format, and a float32 again."""
    if dtype == F32:
        return OPS["round_to_tf32"].reference(operand.astype(F32.numpy), dtype=F32.numpy, attrs=())
    return operand.astype(dtype.numpy).astype(F32.numpy)


class _Interpreter:
    def __init__(self, section: ChainSection, operands: Sequence[Any]) -> None:
        self._section, self._rank = section, len(section.axes)
        self._buffers = {buffer: jnp.ravel(each) for buffer, each in zip(section.inputs, operands, strict=True)}
        self._point: dict[Var, Any] = {
            axis: np.arange(axis.extent).reshape([-1 if each == axis else 1 for each in section.axes])
            for axis in section.axes
        }
        self._known: dict[int, Any] = {}

    def stored(self, store: Store) -> Any:
        axes = self._section.axes
        whole = jnp.broadcast_to(
            self._value(store.operands[0]), [each.extent if each in store.axes else 1 for each in axes]
        )
        return whole.transpose(
            [axes.index(each) for each in (*store.axes, *(each for each in axes if each not in store.axes))]
        )

    def _value(self, value_id: int) -> Any:
        if value_id not in self._known:
            value = self._section.values[value_id]
            result = jnp.asarray(self._computed(value, list(map(self._value, value.operands))))
            self._known[value_id] = result.reshape(result.shape or (1,) * self._rank).astype(value.dtype.numpy)
            if isinstance(value, Position):
                self._point[position_var(value_id, value.limit)] = self._known[value_id]
        return self._known[value_id]

    def _computed(self, value: Value, operands: list[Any]) -> Any:
        match value:
            case Literal():
                return np.asarray(value.dtype.from_bits(value.bits))
            case Coordinate():
                return value.index.evaluate(self._point)
            case Position():
                return jnp.clip(operands[0], 0, value.limit - 1)
            case Load():
                return self._buffers[value.buffer][value.index.evaluate(self._point)]
            case MapValue():
                return OPS[value.op].reference(
                    *jnp.broadcast_arrays(*operands), dtype=value.dtype.numpy, attrs=value.attrs
                )
            case ReduceValue():
                terms = self._in_span(operands[0], value.axes, value.reducer.identities[0].value)
                return _REDUCTIONS[str(value.reducer.op)](terms, self._numbers(value.axes), keepdims=True)
        assert isinstance(value, DotValue)
        left, right = map(_rounded, (self._in_span(operands[0], value.axes, 0), operands[1]), value.formats)
        every = list(range(self._rank))
        kept = [number for number in every if number not in self._numbers(value.axes)]
        product = jnp.einsum(left, every, right, every, kept, precision=lax.Precision.HIGHEST)
        return jnp.expand_dims(product, self._numbers(value.axes))

    def _numbers(self, axes: Sequence[Var]) -> tuple[int, ...]:
        return tuple(map(self._section.axes.index, axes))

    def _in_span(self, terms: Any, axes: Sequence[Var], identity: Any) -> Any:
        section = self._section
        if section.span is None or section.columns not in axes:
            return terms
        tile = self._point[section.columns] // section.tile[1] - self._value(section.span.first)
        return jnp.where((tile >= 0) & (tile < self._value(section.span.length)), terms, identity)
