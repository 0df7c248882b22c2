"""Where another library's arrays are: a GPU, or the host, whose kernels run on the emulator. Both do the same jobs."""

import collections
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fusetrace.errors import SetupError
from fusetrace.ir.plan import Kernel
from fusetrace.ir.target import Target
from fusetrace.runtime import backends, driver
from fusetrace.runtime.emulator.machine import EmulatedKernel

ALIGNMENT = 16
"""Of every buffer that a kernel gets."""
HOST_ORDINAL = -1

Enqueue = Callable[[Sequence[int], int], None]
"""Launches a kernel, given its buffers' addresses and a stream."""


@dataclass(frozen=True)
class Memory:
    """Bytes that stay at `address` for as long as this object lives."""

    address: int
    owner: Any = None


class Host:
    """Its work is done at once, so it has no use for streams."""

    ordinal = HOST_ORDINAL

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def target(self) -> Target:
        return Target()

    def in_jax(self) -> Any:
        return jax.local_devices(backend="cpu")[0]

    def load(self, kernel: Kernel, input_bytes: Sequence[int], output_bytes: Sequence[int]) -> Enqueue:
        emulated, count = EmulatedKernel(kernel, backends.checking()), len(input_bytes)

        def run(addresses: Sequence[int], stream: int) -> None:
            buffers = list(zip(addresses, (*input_bytes, *output_bytes), strict=True))
            emulated.run(buffers[:count], buffers[count:])

        return run

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(destination, source, size)

    def write_scalar(self, destination: int, data: bytes, stream: int) -> None:
        ctypes.memmove(destination, data, len(data))

    def upload(self, data: bytes, stream: int) -> Memory:
        space = np.empty(len(data) + ALIGNMENT, np.uint8)
        address = space.ctypes.data + -space.ctypes.data % ALIGNMENT
        ctypes.memmove(address, data, len(data))
        return Memory(address, space)

    def keep_if_captured(self, constants: Sequence[Memory], stream: int) -> None:
        pass

    def free_dropped(self, stream: int) -> None:
        pass


class Gpu:
    """Inside `with`, it is the thread's current device, which the methods that take a stream rely on."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._context = driver.primary_context(ordinal)
        self._captured: dict[int, Memory] = {}
        self._dropped: collections.deque[int] = collections.deque()

    def __enter__(self) -> None:
        driver.call("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        driver.call("cuCtxPopCurrent")

    def target(self) -> Target:
        return driver.device_target(self.ordinal)

    def in_jax(self) -> Any:
        gpus = {gpu.local_hardware_id: gpu for gpu in backends.local_gpus()}
        if self.ordinal not in gpus:
            raise SetupError(
                f"XLA has to run part of this function, and JAX does not see GPU {self.ordinal}. "
                'Install its CUDA plugin with `pip install "jax[cuda13]"`, and check that JAX_PLATFORMS allows cuda.'
            )
        return gpus[self.ordinal]

    def load(self, kernel: Kernel, input_bytes: Sequence[int], output_bytes: Sequence[int]) -> Enqueue:
        return driver.CudaKernel(kernel, [self.ordinal]).launch

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        driver.call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def write_scalar(self, destination: int, data: bytes, stream: int) -> None:
        """Whole 32-bit words are written. Unlike a copy, this refers to no host memory, so it can be captured."""
        for start in range(0, len(data), 4):
            driver.call(
                "cuMemsetD32Async", destination + start, int.from_bytes(data[start : start + 4], "little"), 1, stream
            )

    def upload(self, data: bytes, stream: int) -> Memory:
        """Any stream may read it at once. It is the driver's memory, since freeing that waits for its readers."""
        memory = Memory(int(driver.call("cuMemAlloc", len(data))[0]))
        # No CUDA call is safe in a finaliser, which runs on any thread at any time, perhaps during a graph's capture.
        weakref.finalize(memory, self._dropped.append, memory.address).atexit = False
        driver.call("cuMemcpyHtoDAsync", memory.address, data, len(data), stream)
        driver.call("cuStreamSynchronize", stream)
        return memory

    def keep_if_captured(self, constants: Sequence[Memory], stream: int) -> None:
        """A CUDA graph holds only addresses, and may be replayed at any time, so what it reads is never freed."""
        if driver.is_capturing(stream):
            self._captured.update((memory.address, memory) for memory in constants)

    def free_dropped(self, stream: int) -> None:
        """Frees the uploads that nothing refers to any more. That waits for the GPU, so warm calls do not do it."""
        if self._dropped and not driver.is_capturing(stream):
            with contextlib.suppress(IndexError):  # Another thread may be emptying the queue too.
                while True:
                    driver.call("cuMemFree", self._dropped.popleft())


Device = Host | Gpu


def device_name(ordinal: int) -> str:
    return "the CPU" if ordinal == HOST_ORDINAL else f"GPU {ordinal}"


@functools.cache
def device_at(ordinal: int) -> Device:
    return Host() if ordinal == HOST_ORDINAL else Gpu(ordinal)
