"""In a graph, a complex array is an array of reals with a last axis of 2. The bytes in memory are the same.

XLA cannot reinterpret one as the other, so the JAX value of such a node may have either type. A kernel takes both as
they are. Anything else converts, which is a copy, so `runtime/complex_buffers.py` chooses types that need none.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusetrace.ir.nodes import Node, Shape, View, axis_vars, coordinates


def is_complex(value: Any) -> bool:
    """True for an array, or an abstract value, of complex64 or complex128."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.type in (np.complex64, np.complex128)


def as_pairs(value: Any) -> Any:
    """A complex array as pairs of reals, and any other value as it is."""
    if not is_complex(value):
        return value
    stack = np.stack if isinstance(value, np.ndarray | np.generic) else jnp.stack
    return stack([value.real, value.imag], axis=-1)


def as_complex(value: Any) -> Any:
    """Pairs of reals as a complex array, and a complex array as it is."""
    return value if is_complex(value) else lax.complex(value[..., 0], value[..., 1])


def complex_positions(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(position for position, value in enumerate(values) if is_complex(value))


def view_of_whole_pairs(view: Node, source_shape: Shape) -> View | None:
    """The same view without the last axis, if the node is a view that leaves each pair whole and in order."""
    if not isinstance(view, View) or view.shape[-1:] != (2,) or source_shape[-1:] != (2,):
        return None
    *outer, last = view.index
    if last != coordinates(view.shape)[-1] or any(axis_vars(view.shape)[-1] in index.variables for index in outer):
        return None
    return replace(view, shape=view.shape[:-1], index=tuple(outer))
