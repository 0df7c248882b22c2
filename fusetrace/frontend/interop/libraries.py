"""What fusetrace needs of PyTorch and of CuPy. It imports neither: whoever passes their arrays has done so."""

import abc
import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend import source_info_util

from fusetrace.frontend.interop.devices import ALIGNMENT, HOST_ORDINAL, Device
from fusetrace.ir.dtypes import DTYPES, dtype_of

Allocate = Callable[[], tuple[Any, int]]
"""Makes a row-major array on the current device and stream, and gives it with its address."""

_DTYPES: tuple[np.dtype[Any], ...] = (*map(np.dtype, ("complex64", "complex128")), *(dtype.numpy for dtype in DTYPES))


@dataclass(frozen=True)
class Placement:
    """How an array lies in memory."""

    ordinal: int
    """Of its GPU, or `HOST_ORDINAL`."""
    address: int
    """Of its first element."""
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Library(abc.ABC):
    name: str
    out_of_memory: type[BaseException]
    permute: Callable[[Any, Sequence[int]], Any] | None = None
    """Views an array's axes in another order. None if the library's own elementwise results are always row-major."""

    @abc.abstractmethod
    def identify(self, array: Any) -> tuple[int, Hashable]:
        """Its address, and a key that decides the rest of `place`, the address's alignment included. It is quick."""

    @abc.abstractmethod
    def place(self, array: Any) -> Placement:
        """Raises TypeError or ValueError if kernels cannot read it, with words that follow the array's name."""

    @abc.abstractmethod
    def holds(self, dtype: Any) -> bool:
        """Whether its arrays can have this dtype of JAX's."""

    @abc.abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Allocate: ...

    @abc.abstractmethod
    def adopt(self, capsule: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array on the memory of a DLPack capsule of bytes."""

    @abc.abstractmethod
    def stream(self, ordinal: int) -> int:
        """The calling thread's current stream on a GPU."""

    def wants_gradient(self, array: Any) -> bool:
        """Whether the library is recording what is done to it. `identify` tells such arrays apart."""
        return False

    def stream_owner(self, ordinal: int) -> object:
        """What keeps that stream from being destroyed."""
        return None


class _Torch(Library):
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch, self._forward_ad = torch, torch.autograd.forward_ad
        self._is_tracing, self._own_types = torch._C._is_tracing, (torch.Tensor, torch.nn.Parameter)
        self._functorch = torch._C._functorch
        self.out_of_memory = torch.cuda.OutOfMemoryError
        self.permute = lambda array, axes: array.permute(axes).detach()  # To autograd, it is then not a view.

    def identify(self, array: Any) -> tuple[int, Hashable]:
        try:
            address = array.data_ptr()
            flags = self.wants_gradient(array), array.is_conj(), array.is_neg(), self._has_tangent(array)
            shape, strides = array.shape, array.stride()
            if self._is_tracing() or array.is_nested or _outgrows_storage(array, shape, strides):
                return 0, None
            return address, (shape, strides, array.dtype, array.device, _alignment(address), flags)
        except RuntimeError:  # It is not strided, and `place` says so.
            return 0, None

    def wants_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad and self._torch.is_grad_enabled())

    def _has_tangent(self, array: Any) -> bool:
        # The level is negative outside `dual_level`, and far quicker to read than a tensor is to unpack.
        return bool(self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None)

    def place(self, array: Any) -> Placement:
        if self._is_tracing():
            raise ValueError("is being traced by `torch.jit.trace`, which cannot record fusetrace's kernels")
        if self._functorch.is_functorch_wrapped_tensor(array) or self._functorch.is_legacy_batchedtensor(array):
            raise ValueError(
                "is inside a transformation of `torch.func`, which cannot enter fusetrace. "
                "Use `jax.vmap` or `jax.grad` inside the function"
            )
        if self._has_tangent(array):
            raise ValueError(
                "has a forward-mode tangent, which PyTorch cannot carry through fusetrace. "
                "Use `jax.jvp` inside the function"
            )
        if array.is_conj() or array.is_neg():
            bit, method = ("conjugate", "resolve_conj") if array.is_conj() else ("negative", "resolve_neg")
            raise ValueError(f"has its {bit} bit set, so its memory does not hold its values. Pass `tensor.{method}()`")
        if array.layout != self._torch.strided or array.is_nested:
            raise TypeError(f"is {'nested' if array.is_nested else array.layout}, and only dense tensors are supported")
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"is on the device {array.device}, and only CUDA and the CPU are supported")
        dtype = _torch_dtypes(self._torch).get(array.dtype)
        if dtype is None:
            raise TypeError(f"has the unsupported dtype {array.dtype}")
        address, _ = self.identify(array)
        if not address and type(array) in self._own_types and _outgrows_storage(array, array.shape, array.stride()):
            raise ValueError("reaches past the end of its storage, which has been freed or shrunk")
        if not address and array.numel():
            raise ValueError(f"is a {type(array).__name__} that has no memory of its own")
        ordinal = HOST_ORDINAL if array.device.type == "cpu" else array.device.index
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return Placement(ordinal, address, tuple(array.shape), strides, dtype)

    def holds(self, dtype: Any) -> bool:
        return any(dtype == held for held in _torch_dtypes(self._torch).values())

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Allocate:
        empty, torch_dtype = self._torch.empty, getattr(self._torch, dtype.name)
        where = self._torch.device("cpu" if device.ordinal == HOST_ORDINAL else f"cuda:{device.ordinal}")

        def allocate() -> tuple[Any, int]:
            array = empty(shape, dtype=torch_dtype, device=where)
            return array, array.data_ptr()

        return allocate

    def adopt(self, capsule: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._torch.from_dlpack(capsule).view(getattr(self._torch, dtype.name)).view(shape)

    def stream(self, ordinal: int) -> int:
        # What torch.compile's code calls. `torch.cuda.current_stream` builds an object, which takes microseconds.
        stream: int = self._torch._C._cuda_getCurrentRawStream(ordinal)
        return stream


def _outgrows_storage(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """As after `untyped_storage().resize_(0)`, with which FSDP frees parameters. A view then still has an address."""
    reach = _reach(shape, strides)
    return bool(reach and (tensor.storage_offset() + reach) * tensor.itemsize > tensor.untyped_storage().nbytes())


@functools.lru_cache(maxsize=4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def unseen_by_torch_compile(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`. Inside `torch.compile` it breaks the graph, since JAX's own Python must not be compiled."""
    if "torch._dynamo" not in sys.modules:
        return fn(*args)
    return _without_dynamo()(fn, *args)


def _without_dynamo() -> Callable[..., Any]:
    if not _CALLERS:  # Dynamo warns of `functools.cache`, which it does not respect.
        # JAX's messages then point at the user's line, and not at the wrapper's.
        source_info_util.register_exclusion(sys.modules["torch._dynamo"].eval_frame.__file__)
        _CALLERS.append(sys.modules["torch"].compiler.disable(_call))
    return _CALLERS[0]


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


_CALLERS: list[Callable[..., Any]] = []


@functools.cache
def _torch_dtypes(torch: Any) -> dict[Any, np.dtype[Any]]:
    """PyTorch uses NumPy's names. Its 4-bit types are left out, as they are placeholders or pairs."""
    wanted = [dtype for dtype in _DTYPES if dtype_of(dtype).bits >= 8]
    return {getattr(torch, dtype.name): dtype for dtype in wanted if hasattr(torch, dtype.name)}


class _CuPy(Library):
    """Like NumPy, it holds the types of ml_dtypes, and gives a 4-bit element a byte."""

    name = "CuPy"
    out_of_memory = MemoryError

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def identify(self, array: Any) -> tuple[int, Hashable]:
        data = array.data
        return data.ptr, (array.shape, array.strides, array.dtype, data.device_id, _alignment(data.ptr))

    def place(self, array: Any) -> Placement:
        if not self.holds(array.dtype):
            raise TypeError(f"has the unsupported dtype {array.dtype}")
        return Placement(array.data.device_id, array.data.ptr, array.shape, array.strides, array.dtype)

    def holds(self, dtype: Any) -> bool:
        return any(dtype == held for held in _DTYPES)

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Allocate:
        ndarray, alloc, size = self._cupy.ndarray, self._cupy.cuda.alloc, math.prod(shape) * dtype.itemsize

        def allocate() -> tuple[Any, int]:
            # Given the memory, CuPy also takes the dtypes that it cannot compute with.
            memory = alloc(size)
            return ndarray(shape, dtype, memory), memory.ptr

        return allocate

    def adopt(self, capsule: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.ndarray(shape, dtype, self._cupy.from_dlpack(capsule).data)

    def stream(self, ordinal: int) -> int:
        stream: int = self._cupy.cuda.get_current_stream(ordinal).ptr
        return stream

    def stream_owner(self, ordinal: int) -> object:
        return self._cupy.cuda.get_current_stream(ordinal)


_ARRAY_CLASSES: dict[tuple[str, str], Callable[[Any], Library]] = {
    ("torch", "Tensor"): functools.cache(_Torch),
    ("cupy", "ndarray"): functools.cache(_CuPy),
}


def _find_library(kind: type) -> Library | None:
    for base in kind.__mro__:
        if adapt := _ARRAY_CLASSES.get((base.__module__, base.__name__)):
            return adapt(sys.modules[base.__module__])
    return None


library_of: Callable[[type], Library | None] = functools.lru_cache(maxsize=256)(_find_library)
"""The library whose arrays have a class, if it is PyTorch or CuPy."""


def _alignment(address: int) -> int | None:
    return address % ALIGNMENT if address else None
