"""Arguments that are not row-major are read as they lie: a flat span of memory, and a layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from fusetrace.ir.dtypes import dtype_of
from fusetrace.ir.target import MIB

# Past both of these, copying the view on the host is cheaper than sending its gaps to the device.
LARGEST_SPAN_RATIO = 16
LARGEST_SPARSE_SPAN_BYTES = MIB


@dataclass(frozen=True)
class Layout:
    """Element `i` of the array is `span[offset + sum(i * strides)]`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype[Any] | None = None
    """If given, the span holds unsigned words, and each element has this type and is made of those from there on."""


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class StridedTree:
    """An argument with spans in place of its strided leaves. To `jax.jit`, the layouts are static."""

    leaves: tuple[Any, ...]
    layouts: tuple[Layout | None, ...]
    structure: Any

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return self.leaves, (self.layouts, self.structure)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> StridedTree:
        return cls(tuple(leaves), *static)


def pack(argument: Any) -> Any:
    """A `StridedTree` if the pytree has a NumPy array that is not row-major; otherwise the pytree itself."""
    leaves, structure = jax.tree.flatten(argument)
    if not any(map(_needs_packing, leaves)):
        return argument
    spans, layouts = zip(*(_split(leaf) if _needs_packing(leaf) else (leaf, None) for leaf in leaves), strict=True)
    return StridedTree(spans, layouts, structure)


def unpack(argument: Any) -> Any:
    """The inverse of `pack`, for use while tracing."""
    if not isinstance(argument, StridedTree):
        return argument
    return argument.structure.unflatten(
        leaf if layout is None else _view(leaf, layout)
        for leaf, layout in zip(argument.leaves, argument.layouts, strict=True)
    )


def _view(span: Any, layout: Layout) -> Any:
    dtype = layout.dtype
    if dtype is None:
        return strided_p.bind(span, shape=layout.shape, strides=layout.strides, offset=layout.offset)
    if dtype_of(dtype).bits == 4:
        return jax.lax.bitcast_convert_type(_view(span, replace(layout, dtype=None)).astype(jnp.uint4), dtype)
    words = dtype.itemsize // span.dtype.itemsize
    if dtype.kind == "c":
        real = replace(layout, dtype=np.finfo(dtype).dtype)
        return jax.lax.complex(_view(span, real), _view(span, replace(real, offset=real.offset + words // 2)))
    axis = (words,) if words > 1 else ()
    pieces = _view(span, Layout(layout.shape + axis, layout.strides + (1,) * len(axis), layout.offset))
    narrowed = jax.dtypes.canonicalize_dtype(dtype)
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(pieces, dtype).astype(narrowed)


def _needs_packing(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray) or (leaf.flags.c_contiguous and leaf.dtype.isnative):
        return False
    # JAX refuses these, and its error should describe the user's array.
    return not (leaf.dtype.hasobject or isinstance(leaf, np.ma.MaskedArray))


def _split(array: np.ndarray[Any, Any]) -> tuple[np.ndarray[Any, Any], Layout | None]:
    """The span and the layout; or a row-major copy and None, where no span will do."""
    array = np.asarray(array)
    byte_strides = [stride if extent > 1 else 0 for extent, stride in zip(array.shape, array.strides, strict=True)]
    reaches = [stride * (extent - 1) for extent, stride in zip(array.shape, byte_strides, strict=True)]
    span_bytes = sum(map(abs, reaches)) + array.itemsize
    is_sparse = span_bytes > max(LARGEST_SPAN_RATIO * array.nbytes, LARGEST_SPARSE_SPAN_BYTES)
    if is_sparse or not array.dtype.isnative or any(stride % array.itemsize for stride in byte_strides):
        return array.astype(array.dtype.newbyteorder("="), order="C"), None
    ascending = np.flip(array, tuple(axis for axis, reach in enumerate(reaches) if reach < 0))
    span = np.lib.stride_tricks.as_strided(
        ascending.view(f"V{array.itemsize}"), (span_bytes // array.itemsize,), (array.itemsize,), writeable=False
    )
    strides = tuple(stride // array.itemsize for stride in byte_strides)
    offset = -sum(reach for reach in reaches if reach < 0) // array.itemsize
    return span.view(array.dtype), Layout(array.shape, strides, offset)


def _view_type(span: Any, *, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    return span.update(shape=shape, sharding=span.sharding.update(spec=jax.P()))


def _view_in_jax(span: Any, *, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> jax.Array:
    steps = (stride * jax.lax.broadcasted_iota(int, shape, axis) for axis, stride in enumerate(strides))
    return jnp.asarray(span)[offset + sum(steps)]


strided_p = core.Primitive("fusetrace_strided")
strided_p.def_abstract_eval(_view_type)
strided_p.def_impl(_view_in_jax)
mlir.register_lowering(strided_p, mlir.lower_fun(_view_in_jax, multiple_results=False))
