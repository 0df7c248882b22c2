"""Lends another library's memory to JAX, and JAX's to it, through DLPack and in the order of the caller's stream."""

import collections
import ctypes
import math
import threading
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusetrace.frontend.interop.devices import HOST_ORDINAL, Device
from fusetrace.frontend.interop.libraries import Library
from fusetrace.runtime import driver

_CPU, _CUDA = 1, 2
_LEGACY_STREAM = 1
"""DLPack's name for stream 0."""
_PER_THREAD_STREAM = 2
"""CUDA's handle for the default stream of whichever thread uses it, which CuPy can be set to work on."""
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
"""For the types that NumPy does not export."""


class _Tensor(ctypes.Structure):
    """The leading fields of dlpack.h's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exchange:
    """One call's traffic, inside `with device`.

    JAX reads nothing before the stream's earlier work is done. The stream's later work waits for each result, and so
    for the whole computation: after that, the caller may free or overwrite the arguments.
    """

    def __init__(self, library: Library, device: Device) -> None:
        self._library, self._device = library, device
        self._stream = None
        if device.ordinal != HOST_ORDINAL:
            self._stream = _Stream(library.stream(device.ordinal), library.stream_owner(device.ordinal))
            _returns[device.ordinal].release_unused()

    def to_jax(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: Any) -> Any:
        """A JAX array on the row-major memory that `owner` holds."""
        if 0 in shape:
            return np.empty(shape, dtype)
        return jnp.from_dlpack(_Loan(_Span(address, shape, dtype, owner), self._device.ordinal, self._stream))

    def from_jax(self, result: Any, dtype: np.dtype[Any]) -> Any:
        """The library's array on the memory of a result that nothing else in JAX refers to."""
        capsule = result.__dlpack__(stream=self._stream and (self._stream.handle or _LEGACY_STREAM))
        if result.size == 0:
            return self._library.allocator(result.shape, dtype, self._device)()[0]
        owner = _Lease(capsule, self._stream, _returns[self._device.ordinal]) if self._stream else capsule
        size = math.prod(result.shape) * dtype.itemsize
        span = _Span(_tensor_in(capsule).data, (size,), np.dtype(np.uint8), owner)
        return self._library.adopt(span.capsule(self._device.ordinal), result.shape, dtype)


@dataclass(frozen=True)
class _Stream:
    handle: int
    owner: object


class _Span:
    """Memory that NumPy takes for the host's, and never reads."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: Any) -> None:
        self._owner, self._type_code = owner, _TYPE_CODES.get(dtype.name)
        typestr = dtype.str if self._type_code is None else f"<u{dtype.itemsize}"
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}

    def capsule(self, ordinal: int) -> Any:
        """NumPy's own, corrected. Its deleter is C code that any thread may call, even while Python exits."""
        capsule = np.asarray(self).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = _dlpack_device(ordinal)
        if self._type_code is not None:
            tensor.type_code = self._type_code
        return capsule


@dataclass(frozen=True)
class _Loan:
    """What `jnp.from_dlpack` takes."""

    span: _Span
    ordinal: int
    ready_on: _Stream | None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack_device(self.ordinal)

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        if self.ready_on and stream is None:
            driver.call("cuStreamSynchronize", self.ready_on.handle)
        elif self.ready_on:
            event = _record(self.ready_on)
            driver.call("cuStreamWaitEvent", stream, event, 0)
            driver.call("cuEventDestroy", event)
        return self.span.capsule(self.ordinal)


class _Returns:
    """One GPU's results that the caller has dropped, but that its stream may still have to read.

    XLA knows nothing of that stream and would use the memory again at once, so it is held until the stream gets there.
    """

    def __init__(self) -> None:
        self.dropped: collections.deque[tuple[Any, _Stream]] = collections.deque()
        self._waiting: list[tuple[Any, Any]] = []
        self._lock = threading.Lock()

    def release_unused(self) -> None:
        with self._lock:
            while self.dropped:
                memory, stream = self.dropped.popleft()
                if stream.handle == _PER_THREAD_STREAM:
                    # The result may be another thread's. The legacy stream waits for the default streams of all.
                    stream = _Stream(_LEGACY_STREAM, None)
                self._waiting.append((memory, _record(stream)))
            waiting, self._waiting = self._waiting, []
            for memory, event in waiting:
                if driver.has_happened(event):
                    driver.call("cuEventDestroy", event)
                else:
                    self._waiting.append((memory, event))


_returns: dict[int, _Returns] = collections.defaultdict(_Returns)


@dataclass(frozen=True)
class _Lease:
    memory: Any
    stream: _Stream
    returns: _Returns

    def __del__(self) -> None:
        # No CUDA call is safe here: this runs on any thread at any time, perhaps while a graph is being captured.
        self.returns.dropped.append((self.memory, self.stream))


def _record(stream: _Stream) -> Any:
    """An event that happens when the stream's work so far is done."""
    (event,) = driver.call("cuEventCreate", driver.EVENT_WITHOUT_TIMING)
    driver.call("cuEventRecord", event, stream.handle)
    return event


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _dlpack_device(ordinal: int) -> tuple[int, int]:
    return (_CPU, 0) if ordinal == HOST_ORDINAL else (_CUDA, ordinal)
