"""How JAX's abstract values are held in a graph.

A PRNG key is its uint32 words, along trailing axes. A complex number is its two parts, along a last axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import AbstractToken

from fusetrace.compat import key_implementation
from fusetrace.ir.dtypes import U32, DType, dtype_of
from fusetrace.ir.nodes import Shape
from fusetrace.ir.pairs import as_complex, as_pairs, is_complex
from fusetrace.ir.retype import retyped

FLOAT0 = DType("float0", 0, "foreign", "float0")
"""The tangent of an integer. It holds no data."""
TOKEN = DType("token", 0, "foreign", "token")
HANDLE = DType("handle", 0, "foreign", "handle")
"""Any other value that is not an array of numbers, such as a mutable reference."""


def is_key(aval: Any) -> bool:
    is_extended = isinstance(aval, jax.core.ShapedArray) and not isinstance(aval.dtype, np.dtype)
    return is_extended and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def physical_shape(aval: Any) -> Shape:
    if not isinstance(aval, jax.core.ShapedArray):
        return ()
    words = key_implementation(aval).key_shape if is_key(aval) else (2,) if is_complex(aval) else ()
    return tuple(int(extent) for extent in (*aval.shape, *words))


def physical_dtype(aval: Any) -> DType:
    if not isinstance(aval, jax.core.ShapedArray):
        return TOKEN if isinstance(aval, AbstractToken) else HANDLE
    if not isinstance(aval.dtype, np.dtype):
        return U32 if is_key(aval) else HANDLE
    if is_complex(aval):
        return dtype_of(jnp.finfo(aval.dtype).dtype)
    return FLOAT0 if aval.dtype == jax.dtypes.float0 else dtype_of(aval.dtype)


def as_physical(value: Any) -> Any:
    """A PRNG key's words; any other value as it is."""
    return jax.random.key_data(value) if is_key(jax.typeof(value)) else value


def as_logical(value: Any, aval: Any) -> Any:
    """A value of a graph, with all that a graph forgets of JAX's type: keys, weakness, sharding and varying axes."""
    return retyped(as_complex(value) if is_complex(aval) else as_pairs(value), aval)
