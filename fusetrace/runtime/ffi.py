"""XLA's foreign function interface, through ctypes, so that a handler needs no compiler.

The structures mirror the leading fields of those in jaxlib's `include/xla/ffi/api/c_api.h`. What each launch on a GPU
needs is read as plain words, at their offsets: between XLA's own work, ctypes' objects take twice as long.
"""

import array
import ctypes
import functools
import math
import re
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import jax

from fusetrace.errors import FusetraceError, KernelError, SetupError
from fusetrace.runtime import interrupts

_METADATA_EXTENSION = 1
_COMMAND_BUFFER_COMPATIBLE = 1
_INTERNAL_ERROR = 13

_HEADER = (("struct_size", c_size_t), ("extension_start", c_void_p))


class _Version(Structure):
    _fields_ = (*_HEADER, ("major_version", c_int), ("minor_version", c_int))


class _Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", _Version), ("traits", c_uint32))


class _Extension(Structure):
    """`metadata` exists only in the metadata extension."""

    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


class _Buffer(Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("data", c_size_t), ("rank", c_int64), ("dims", POINTER(c_int64)))


class _Buffers(Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("buffers", POINTER(POINTER(_Buffer))))


class _Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


class _Attributes(Structure):
    _fields_ = (
        *_HEADER,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("attrs", POINTER(POINTER(_Scalar))),
    )


class _ErrorArguments(Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("errc", c_int))


class _StreamArguments(Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("stream", c_size_t))


class _Api(Structure):
    # PYFUNCTYPE keeps the GIL: these return at once, and winning it back could take milliseconds.
    _fields_ = (
        *_HEADER,
        ("api_version", _Version),
        ("internal_api", c_void_p),
        ("error_create", ctypes.PYFUNCTYPE(c_void_p, POINTER(_ErrorArguments))),
        ("error_get_details", c_void_p),
        ("error_destroy", c_void_p),
        ("handler_register", c_void_p),
        ("stream_get", ctypes.PYFUNCTYPE(c_void_p, c_void_p)),
    )


class CallFrame(Structure):
    """One call from XLA. It is valid until the handler returns."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("extension_start", POINTER(_Extension)),
        ("api", POINTER(_Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", _Buffers),
        ("rets", _Buffers),
        ("attrs", _Attributes),
    )


# All of memory but its null word, so the word at an address is `_WORDS[address // 8 - 1]`.
_WORDS = memoryview((ctypes.c_char * (1 << 56)).from_address(8)).cast("B").cast("q")


def _word(*fields: Any) -> int:
    """What to add to a structure's `address // 8`, to index a field of it, or a field of that, in `_WORDS`."""
    return int(sum(field.offset for field in fields)) // 8 - 1


_EXTENSION, _API, _CONTEXT = _word(CallFrame.extension_start), _word(CallFrame.api), _word(CallFrame.ctx)
_ARGS, _RETS = (
    (_word(side, _Buffers.buffers), _word(side, _Buffers.size)) for side in (CallFrame.args, CallFrame.rets)
)
_ATTRIBUTES, _VALUE, _DATA = _word(CallFrame.attrs, _Attributes.attrs), _word(_Scalar.value), _word(_Buffer.data)
_STREAM_ARGUMENTS_BYTES = ctypes.sizeof(_StreamArguments)


def first_attribute(frame: int) -> int:
    """The attribute whose name sorts first, which must be an int64. `frame` is a `CallFrame`'s address."""
    scalar = _WORDS[_WORDS[frame // 8 + _ATTRIBUTES] // 8 - 1]
    return _WORDS[_WORDS[scalar // 8 + _VALUE] // 8 - 1]


def addresses(frame: int) -> list[int]:
    """Where each operand is, and then each result."""
    start = frame // 8
    sides = ((_WORDS[start + buffers] // 8 - 1, _WORDS[start + count]) for buffers, count in (_ARGS, _RETS))
    return [_WORDS[buffer // 8 + _DATA] for first, count in sides for buffer in _WORDS[first : first + count]]


def stream(frame: int) -> int:
    """The CUDA stream to launch on."""
    arguments = array.array("q", (_STREAM_ARGUMENTS_BYTES, 0, _WORDS[frame // 8 + _CONTEXT], 0))
    if _stream_getter(_WORDS[frame // 8 + _API])(arguments.buffer_info()[0]):
        raise KernelError("XLA gave no CUDA stream")
    return arguments[-1]


@functools.cache
def _stream_getter(api: int) -> Any:
    return _Api.from_address(api).stream_get


def extents(frame: int) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The address and the size in bytes of each operand, and of each result."""
    call = CallFrame.from_address(frame)
    return _extents_of(call.args), _extents_of(call.rets)


def _extents_of(side: _Buffers) -> list[tuple[int, int]]:
    buffers = [pointer[0] for pointer in side.buffers[: side.size]]
    bits = (math.prod(buffer.dims[: buffer.rank]) * _dtype_bits()[buffer.dtype] for buffer in buffers)
    return [(buffer.data, (count + 7) // 8) for buffer, count in zip(buffers, bits, strict=True)]


_callbacks: list[object] = []
"""Their addresses are kept for the life of the process."""


def callback(run: Callable[..., None], *other_types: Any) -> Any:
    """A C function that calls `run(frame, ...)`. It returns null, or for an exception XLA's error with its message."""
    function = CFUNCTYPE(c_void_p, c_void_p, *other_types)(interrupts.shielded(run, _report))
    _callbacks.append(function)
    return function


def handler(run: Callable[[int], None], *, capturable: bool) -> Any:
    """A C function for `register`, which calls `run(frame)`. An exception fails the computation with its message.

    If `capturable`, XLA may record the call into a CUDA graph, and then replay that without calling `run`.
    """
    version = _api_version()

    def handle(frame: int) -> None:
        extension = _WORDS[frame // 8 + _EXTENSION]
        if extension and _Extension.from_address(extension).type == _METADATA_EXTENSION:
            metadata = _Extension.from_address(extension).metadata[0]
            metadata.api_version = _Version(ctypes.sizeof(_Version), None, *version)
            metadata.traits = _COMMAND_BUFFER_COMPATIBLE if capturable else 0
        else:
            run(frame)

    return callback(handle)


def register(target: str, platform: str, function: Any) -> None:
    """Have XLA call a handler for the custom call `target`."""
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform=platform)


def _report(failure: BaseException, frame: int, *others: object) -> int:
    """A new error of XLA's. An exception that is not ours comes with its traceback."""
    is_ours = isinstance(failure, FusetraceError)
    message = f"{type(failure).__name__}: {failure}" if is_ours else "".join(traceback.format_exception(failure))
    text, api = message.encode(errors="replace"), CallFrame.from_address(frame).api[0]
    error: int = api.error_create(_ErrorArguments(ctypes.sizeof(_ErrorArguments), None, text, _INTERNAL_ERROR))
    return error


@functools.cache
def header() -> str:
    """The text of jaxlib's `c_api.h`."""
    path = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise SetupError(f"jaxlib's header {path} is missing. Run `pip install --force-reinstall jaxlib`.") from error


def _api_version() -> tuple[int, int]:
    """XLA refuses to start a backend if a handler reports a version that it does not know."""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header()))
    if found.get("MAJOR") != "0" or "MINOR" not in found:
        raise SetupError(f"fusetrace does not know the FFI of jax {jax.__version__}. Install jax 0.10.2 to 0.12.")
    return 0, int(found["MINOR"])


@functools.cache
def _dtype_bits() -> dict[int, int]:
    """The width of each of XLA's types, which is the first number in its name. PRED is a byte."""
    types = re.findall(r"XLA_FFI_DataType_(?:PRED|[A-Z]+(\d+)\w*) = (\d+)", header())
    return {int(code): int(bits or 8) for bits, code in types}
