"""`top_k` of long rows, narrowed by our kernels to a few candidates before XLA sorts them.

The `k` largest elements all lie in the `k` chunks that have the largest maxima. So one pass over a row, fused with what
makes it, leaves two short sorts. They compare integer keys, and so order NaNs and zeros as JAX does on the CPU.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, F16, F32, I32
from fusetrace.tracer.equation import Equation, Inexpressible

_SHORTEST_FLOAT_ROW = 1024
"""From this length on, XLA's GPU kernel for a small `k` ranks a NaN by its own rules."""
_SHORTEST_INTEGER_ROW = 8192
_LEAST_CHUNK = 8


def top_k(b: Builder, eq: Equation) -> Sequence[int]:
    operand, k = b[eq.operands[0]], int(eq.params["k"])
    axis = int(eq.params.get("axis", -1)) % len(operand.shape)
    length, shortest = operand.shape[axis], _SHORTEST_INTEGER_ROW if operand.dtype == I32 else _SHORTEST_FLOAT_ROW
    # Both sorts are then about as long, and a chunk is a whole number of vectors.
    chunk = 1 << round(math.log2(max(length, 1) / max(k, 1)) / 2)
    if operand.dtype not in (F32, BF16, F16, I32) or length < shortest or chunk < _LEAST_CHUNK or not k * operand.size:
        raise Inexpressible("it is a library call")
    return eq.decompose(functools.partial(_by_chunks, k=k, axis=axis, chunk=chunk), eq.operands)


def _by_chunks(x: Any, *, k: int, axis: int, chunk: int) -> tuple[Any, Any]:
    x = jnp.moveaxis(x, axis, -1)
    *batch, length = x.shape
    # Padding comes last, so it loses a tie with any element.
    padding = [(0, 0)] * len(batch) + [(0, -length % chunk)]
    keys = jnp.pad(_keys(x), padding, constant_values=jnp.iinfo(jnp.int32).min).reshape(*batch, -1, chunk)
    # In their order in the row, so that equal elements keep theirs.
    chosen = jnp.sort(lax.top_k(keys.max(-1), k)[1])
    candidates = _take(keys, chosen[..., None], -2).reshape(*batch, k * chunk)
    places = lax.top_k(candidates, k)[1]
    indices = _take(chosen, lax.div(places, jnp.int32(chunk)), -1) * chunk + lax.rem(places, jnp.int32(chunk))
    return jnp.moveaxis(_take(x, indices, -1), -1, axis), jnp.moveaxis(indices, -1, axis)


def _take(x: Any, indices: Any, axis: int) -> Any:
    return jnp.take_along_axis(x, indices, axis, mode="clip")


def _keys(x: Any) -> Any:
    """Integers in the total order of the floats, from a NaN with its sign bit set to one without."""
    if x.dtype == jnp.int32:
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}").astype(jnp.int32)
    return jnp.where(bits < 0, bits ^ jnp.int32(2**31 - 1), bits)
