"""As much of CuPy as fusetrace uses, on the host's memory. With `device_id` at -1, its kernels run on the emulator."""

import ctypes
import types
import weakref

import numpy as np

from tests.runtime.handwritten import aligned

state = types.SimpleNamespace(device_id=-1, stream=0, free_bytes=1 << 40)


class MemoryPointer:
    def __init__(self, owner):
        self.owner, self.ptr, self.device_id = owner, owner.ctypes.data, state.device_id


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype, memptr):
        self._hold(np.ndarray(shape, dtype, memptr.owner))

    def _hold(self, view):
        self.numpy, self.data = view, MemoryPointer(view)
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype

    def get(self):
        return self.numpy.copy()


def view_of(array):
    """A stand-in array on the memory of a NumPy array."""
    view = object.__new__(ndarray)
    view._hold(array)
    return view


def _alloc(size):
    if size > state.free_bytes:
        raise MemoryError(f"Out of memory allocating {size} bytes")
    memory = aligned(np.full(size, 0xFF, np.uint8))
    state.free_bytes -= size
    weakref.finalize(memory.base, _free, size)
    return MemoryPointer(memory)


def _free(size):
    state.free_bytes += size


def from_dlpack(capsule):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    device = (ctypes.c_int32 * 2).from_address(pointer(capsule, b"dltensor") + 8)
    assert list(device) == ([1, 0] if state.device_id < 0 else [2, state.device_id])
    device[:] = 1, 0
    read_only = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))
    interface = read_only.__array_interface__ | {"data": (read_only.ctypes.data, False)}
    return view_of(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=read_only)))


cuda = types.SimpleNamespace(alloc=_alloc, get_current_stream=lambda device_id: types.SimpleNamespace(ptr=state.stream))
