"""Changes what JAX records about an array besides its elements: weakness, sharding and varying mesh axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir


def retyped(value: Any, aval: Any) -> Any:
    """The same buffer, as this type."""
    return value if jax.typeof(value) == aval else _retype_p.bind(value, aval=aval)


def plain(value: Any) -> Any:
    """The array with only its shape and dtype, which is all that a graph knows of it."""
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    return retyped(array, jax.core.ShapedArray(array.shape, array.dtype))


_retype_p = Primitive("fusetrace_retype")
_retype_p.def_impl(lambda value, *, aval: value)
_retype_p.def_abstract_eval(lambda value, *, aval: aval)
mlir.register_lowering(_retype_p, lambda context, value, *, aval: [value])
