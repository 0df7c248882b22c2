"""Launches from XLA that do not enter Python, which would add a quarter to a small call's time and need the GIL.

`shortcut.cc` stands in front of the handler in Python. Where it cannot be built, that handler makes every launch.
"""

import ctypes
import functools
import os
import threading
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import jax

from fusetrace.errors import FusetraceError, KernelError
from fusetrace.runtime import cache, driver, ffi, gxx

_SOURCE = Path(__file__).with_suffix(".cc")
_FLAGS = (*gxx.SHARED_OBJECT_FLAGS, "-O1", "-nostdlib", "-fno-stack-protector")


class _Call(Structure):
    _fields_ = (
        ("key", c_uint64),
        ("context", c_void_p),
        ("name", c_char_p),
        ("function", c_void_p),
        ("configuration", c_uint * 7),
        ("buffer_count", c_uint),
        ("size_count", c_uint),
        ("map_count", c_uint),
        ("sizes", POINTER(c_int64)),
        ("encoded_maps", c_char_p),
        ("map_places", POINTER(c_int64)),
        ("next", c_void_p),
    )


class _Links(Structure):
    _fields_ = tuple(
        (name, c_void_p)
        for name in (
            "current_context",
            "launch_kernel",
            "replace_address",
            "in_python",
            "capturable_in_python",
            "report_failure",
        )
    )


_calls: dict[tuple[int, int], _Call] = {}
"""By key and GPU. The library keeps their addresses."""
_adding_lock = threading.Lock()


def load() -> ctypes.CDLL:
    """A new copy of the library. Raises if it cannot be built or loaded."""
    parts = (*gxx.identity(_SOURCE.parent, _SOURCE.name), _FLAGS, ffi.header())
    arguments = [*_FLAGS, "-isystem", jax.ffi.include_dir(), str(_SOURCE)]
    code = cache.fetch(parts, lambda: gxx.compile(arguments, "", _SOURCE.name))
    return gxx.load(code, os.RTLD_LOCAL, _SOURCE.name)


def in_front_of(in_python: Any, capturable_in_python: Any) -> tuple[Any, Any]:
    """The handlers to give XLA for these two, which get only the calls that `add` was not told of. Needs the driver."""
    if (library := _library()) is None:
        return in_python, capturable_in_python
    cuda = ctypes.CDLL("libcuda.so.1")  # The one that cuda-bindings has loaded.
    report_failure = ffi.callback(_report_failure, c_char_p, c_int)
    functions = (
        cuda.cuCtxGetCurrent,
        cuda.cuLaunchKernel,
        cuda.cuTensorMapReplaceAddress,
        in_python,
        capturable_in_python,
        report_failure,
    )
    library.fusetrace_link(ctypes.byref(_Links(*(ctypes.cast(function, c_void_p) for function in functions))))
    return library.fusetrace_handle, library.fusetrace_handle_capturable


def add(key: int, ordinal: int, kernel: driver.CudaKernel) -> None:
    """Take over one GPU's calls with this key."""
    if (library := _library()) is None:
        return
    context = int(driver.primary_context(ordinal))
    maps = kernel.tensor_maps
    places = [word for place in maps.places for word in place] if maps else []
    with _adding_lock:
        if (key, ordinal) not in _calls:
            call = _calls[key, ordinal] = _Call(
                key=key,
                context=context,
                name=kernel.name.encode(),
                function=int(kernel.functions[context]),
                configuration=kernel.configuration,
                buffer_count=kernel.buffer_count,
                size_count=len(kernel.sizes),
                sizes=(c_int64 * len(kernel.sizes))(*kernel.sizes),
                map_count=len(places) // 2,
                encoded_maps=maps.encoded if maps else None,
                map_places=(c_int64 * len(places))(*places),
            )
            library.fusetrace_add(ctypes.byref(call))


def _report_failure(frame: int, name: bytes, status: int) -> None:
    raise KernelError(f"kernel {name.decode()}: {driver.failure('cuLaunchKernel', status)}")


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return load()
    except (FusetraceError, OSError):
        return None  # `python -m fusetrace doctor` says why.
