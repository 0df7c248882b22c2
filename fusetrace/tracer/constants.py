"""Literals and constant arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Call, Result
from fusetrace.ir.pairs import as_pairs, is_complex
from fusetrace.tracer.avals import FLOAT0, is_key, physical_dtype, physical_shape
from fusetrace.tracer.complex.values import join
from fusetrace.tracer.describe import describe_array
from fusetrace.tracer.equation import Importer


@dataclass(frozen=True, eq=False)
class ConstantArray:
    """The `bind` of a call that yields an array known at compile time."""

    value: np.ndarray[Any, Any]
    bodies: tuple[Any, ...] = ()

    def __call__(self) -> list[Any]:
        return [self.value]


def import_constant(importer: Importer, value: Any, aval: Any) -> int:
    """A `Constant` if all elements have the same bits, and else the result of a free call."""
    shape, dtype = physical_shape(aval), physical_dtype(aval)
    if is_key(aval):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    if is_complex(aval):
        value = as_pairs(np.asarray(value).astype(aval.dtype))
        if value.size and value.tobytes() == value.flat[:2].tobytes() * (value.size // 2):
            return join(importer.builder, [importer.builder.constant(x, shape[:-1], dtype) for x in value.flat[:2]])
    array = np.zeros(shape, aval.dtype) if dtype == FLOAT0 else np.asarray(value).astype(dtype.numpy, copy=False)
    if dtype.kind != "foreign":
        bits = array.view(f"u{array.itemsize}")
        if array.size <= 1 or (bits == bits.flat[0]).all():
            return importer.builder.constant(array.flat[0] if array.size else 0, shape, dtype)
    call = Call(
        shape=(),
        dtype=NO_VALUE,
        primitive="constant",
        role="free",
        params=describe_array(array),
        serial=next(importer.serials),
        bind=ConstantArray(array),
    )
    return importer.builder.add(Result(shape=shape, dtype=dtype, operands=(importer.builder.add(call),), position=0))
