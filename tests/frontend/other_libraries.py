"""NumPy arrays rebuilt in other libraries, with the same strides and the same alignment."""

import sys
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from fusetrace.frontend.interop.libraries import library_of
from tests.frontend import standin_cupy
from tests.runtime.handwritten import aligned

with mock.patch.dict(sys.modules, cupy=standin_cupy):
    library_of(standin_cupy.ndarray)


def span_and_offset(array):
    """A copy of the bytes around the array, from a 16-byte boundary, and where its first element is in them."""
    low, high = byte_bounds(array)
    span = aligned(np.full(low % 16 + high - low + 16, 0xFF, np.uint8))
    offset = array.ctypes.data - low + low % 16
    np.ndarray(array.shape, array.dtype, span, offset, array.strides)[...] = array
    return span, offset


class StandIn:
    array_type = standin_cupy.ndarray

    def rebuild(self, array):
        return standin_cupy.view_of(np.ndarray(array.shape, array.dtype, *span_and_offset(array), array.strides))

    def to_numpy(self, array):
        return array.get()


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.array_type = self.cupy.ndarray

    def rebuild(self, array):
        span, offset = span_and_offset(array)
        return self.cupy.ndarray(array.shape, array.dtype, self.cupy.asarray(span).data + offset, array.strides)

    def to_numpy(self, array):
        assert array.flags.c_contiguous
        return self.cupy.ndarray(array.nbytes, np.uint8, array.data).get().view(array.dtype).reshape(array.shape)


class Torch:
    def __init__(self, device):
        self.torch, self.device = pytest.importorskip("torch"), device
        self.array_type = self.torch.Tensor

    def rebuild(self, array):
        span, offset = span_and_offset(array)
        if any(step < 0 or step % array.itemsize for step in (offset, *array.strides)):
            pytest.skip("PyTorch has no such layout")
        if jax.dtypes.itemsize_bits(array.dtype) < 8:
            pytest.skip("PyTorch has no such dtype")
        elements = self.torch.from_numpy(span).to(self.device).view(getattr(self.torch, array.dtype.name))
        strides = [stride // array.itemsize for stride in array.strides]
        return elements.as_strided(array.shape, strides, offset // array.itemsize)

    def to_numpy(self, array):
        assert array.device.type == self.device
        data = array.cpu().contiguous().reshape(-1).view(self.torch.uint8).numpy() if array.numel() else b""
        return np.frombuffer(data, str(array.dtype).removeprefix("torch.")).reshape(array.shape)


def call_with(library, f, *args, **kwargs):
    """`f` on the NumPy arrays among its arguments rebuilt in the library, with its results as NumPy arrays."""
    args, kwargs = jax.tree.map(lambda x: library.rebuild(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
    results = f(*args, **kwargs)
    assert all(type(result) is library.array_type for result in jax.tree.leaves(results))
    return jax.tree.map(library.to_numpy, results)
