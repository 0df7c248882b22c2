"""Casts between float32 and float64 that keep float32's subnormals, as kernels do and XLA on the CPU does not."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_FLOAT32 = np.finfo(np.float32)
_SIGN_BIT = np.uint32(1 << 31)
_STEP = float(_FLOAT32.smallest_subnormal)
"""A subnormal is this times its bits, the sign aside."""


def to_float64(x: Any) -> Any:
    """From a real float of any width."""
    if x.dtype == np.float64 or jnp.finfo(x.dtype).minexp > _FLOAT32.minexp:
        return lax.convert_element_type(x, np.float64)
    single = lax.convert_element_type(x, np.float32)
    bits = lax.bitcast_convert_type(single, np.uint32)
    steps = bits & ~_SIGN_BIT
    subnormal = steps.astype(np.float64) * jnp.where(bits >= _SIGN_BIT, -_STEP, _STEP)
    return jnp.where(steps < 1 << _FLOAT32.nmant, subnormal, single.astype(np.float64))


def to_float32(x: Any) -> Any:
    """From float64."""
    steps = jnp.round(jnp.abs(x) / _STEP).astype(np.uint32)
    subnormal = lax.bitcast_convert_type(steps | jnp.signbit(x) * _SIGN_BIT, np.float32)
    return jnp.where(jnp.abs(x) < float(_FLOAT32.smallest_normal), subnormal, x.astype(np.float32))
