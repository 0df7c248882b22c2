"""The CUDA driver: what a GPU is like, and loading and launching kernels on it. Every return code is checked."""

import array
import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusetrace.errors import CompileError, KernelError, SetupError
from fusetrace.ir.plan import Kernel
from fusetrace.ir.target import KIB, Target
from fusetrace.runtime import nvrtc
from fusetrace.runtime.tensor_maps import TensorMaps

EVENT_WITHOUT_TIMING = 2
OLDEST_ARCH = 80

_NOT_READY, _TOO_MANY_RESIDENT_BLOCKS = 600, 720
_OLDEST_CUDA = (12, 1)
"""The first release that lets a kernel have more than 4 KB of parameters."""
_PORTABLE_CLUSTER = 8
_DEFAULT_SHARED_BYTES = 48 * KIB
_COPY_EFFICIENCY = 0.907
"""The share of its memory's peak bandwidth that an H100 reaches in a large copy."""
_EMPTY_KERNEL = 'extern "C" __global__ void fusetrace_empty() {}'

_modules: dict[tuple[int, bytes], Any] = {}
"""By GPU and a hash of the cubin. They stay loaded, since a CUDA graph may refer to them at any time."""
_loading_lock = threading.Lock()

if os.path.exists("/dev/nvidiactl"):
    # This import takes as long as the rest of a warm first call, so where it will be wanted it is done with the others.
    with contextlib.suppress(SetupError):
        nvrtc.bindings("driver")


class CudaKernel:
    """A kernel compiled for some GPUs and loaded on them. Any thread may launch it."""

    def __init__(self, kernel: Kernel, ordinals: Sequence[int]) -> None:
        self._api = _api()
        self.name, self.buffer_count, self.sizes = kernel.name, kernel.buffer_count, kernel.sizes
        self.configuration = (*kernel.grid, *kernel.block, kernel.shared_bytes)
        self.is_resident = kernel.is_resident
        self._struct_bytes = 8 * (kernel.buffer_count + len(kernel.sizes))
        self._kernel = kernel
        self.functions: dict[int, Any] = {}
        """By the address of a GPU's context."""
        self.ordinals: set[int] = set()
        self.tensor_maps: TensorMaps | None = None
        self._bound: tuple[int, int, Any] = (0, 0, None)
        self.load_on(ordinals)

    def load_on(self, ordinals: Sequence[int]) -> None:
        """Each GPU gets a cubin for its own architecture."""
        try:
            _require_matching_versions()
            for ordinal in set(ordinals) - self.ordinals:
                self.functions[int(primary_context(ordinal))] = _load(self._kernel, ordinal)
                if self._kernel.tensor_maps and not self.tensor_maps:
                    with _loading_on(ordinal):
                        self.tensor_maps = TensorMaps(self._api, self._kernel.tensor_maps)
                if self.is_resident:
                    self._limit_blocks(device_target(ordinal).sm_count)
                self.ordinals.add(ordinal)
        except (CompileError, KernelError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """Enqueue the kernel in the current context. All of this is legal while the stream is being captured."""
        # The driver takes an array of pointers to parameters. Ours is kept behind the struct that is the first.
        maps, _maps_memory = self.tensor_maps.at(addresses) if self.tensor_maps else (0, None)
        parameters = array.array("q", [*addresses, *self.sizes, 0, maps])
        parameters[-2] = start = parameters.buffer_info()[0]
        gpu_count, last_stream, enqueue = self._bound
        if stream != last_stream or not gpu_count == len(self.functions) == 1:
            enqueue = self._bind(stream)
        (status,) = enqueue(start + self._struct_bytes)
        # The driver refuses a resident grid that does not fit, as where the process has only a share of the SMs.
        while status == _TOO_MANY_RESIDENT_BLOCKS and self.configuration[0] > 1:
            self._limit_blocks(self.configuration[0] // 2)
            (status,) = self._bind(stream)(start + self._struct_bytes)
        if status:
            raise KernelError(f"kernel {self.name}: {failure('cuLaunchKernel', status)}")

    def _limit_blocks(self, most: int) -> None:
        self.configuration, self._bound = (min(self.configuration[0], most), *self.configuration[1:]), (0, 0, None)

    def _bind(self, stream: int) -> Callable[[int], Any]:
        """`cuLaunchKernel` with all but the parameters. With one GPU, it serves the next launch on that stream."""
        functions = list(self.functions.values())
        function = functions[0] if len(functions) == 1 else self._current_function()
        # A cluster's size is compiled into the kernel, so it needs no launch attribute.
        launch = (
            self._api.cuLaunchCooperativeKernel
            if self.is_resident
            else functools.partial(self._api.cuLaunchKernel, extra=0)
        )
        bound = functools.partial(launch, function, *self.configuration, _stream_object(stream))
        self._bound = len(functions), stream, bound
        return bound

    def _current_function(self) -> Any:
        status, context = self._api.cuCtxGetCurrent()
        if status != 0:
            raise KernelError(f"kernel {self.name}: {failure('cuCtxGetCurrent', status)}")
        if int(context) not in self.functions:
            raise KernelError(f"kernel {self.name} is not loaded in the CUDA context that is current")
        return self.functions[int(context)]


@functools.lru_cache(maxsize=64)
def _stream_object(stream: int) -> Any:
    """cuda-bindings would make one at every launch."""
    return _api().CUstream(stream)


@functools.cache
def device_target(ordinal: int) -> Target:
    """A GPU, as the compiler sees it."""
    (device,) = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        which = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, device)[0])

    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if arch < OLDEST_ARCH:
        raise SetupError(f"{too_old(device_name(ordinal), arch)}.")
    threads, shared_bytes = attribute("MAX_THREADS_PER_BLOCK"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    # Clocks are in kHz, and memory transfers twice in a cycle.
    peak_bytes_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Target(
        arch=f"sm_{arch}",
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        threads_per_block=threads,
        registers_per_sm=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_bytes_per_block=shared_bytes,
        cluster_size=_largest_cluster(ordinal, arch, threads, shared_bytes) if attribute("CLUSTER_LAUNCH") else 1,
        l2_bytes=attribute("L2_CACHE_SIZE"),
        # A GPU that shares the CPU's memory may report no clock.
        bytes_per_us=round(_COPY_EFFICIENCY * peak_bytes_per_us, -4) or Target().bytes_per_us,
        cycles_per_us=attribute("CLOCK_RATE") / 1000,
    )


def too_old(name: str, arch: int) -> str:
    return f"fusetrace needs a GPU of sm_{OLDEST_ARCH} (Ampere) or later, and the {name} is sm_{arch}"


def _largest_cluster(ordinal: int, arch: int, threads: int, shared_bytes: int) -> int:
    """How many blocks of the largest size fit in a cluster. A small GPU or a MIG slice may hold fewer than 8."""
    _require_matching_versions()
    kernel = Kernel("fusetrace_empty", _EMPTY_KERNEL, (1, 1, 1), (threads, 1, 1), 0, shared_bytes=shared_bytes)
    cubin = nvrtc.compile(kernel.source, f"sm_{arch}")
    launch = _api().CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = _PORTABLE_CLUSTER, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = kernel.block
    launch.sharedMemBytes = shared_bytes
    with _loading_on(ordinal):
        (size,) = call("cuOccupancyMaxPotentialClusterSize", _function(kernel, ordinal, cubin), launch)
    return max(1, min(int(size), _PORTABLE_CLUSTER))


def device_name(ordinal: int) -> str:
    """Such as "NVIDIA H100 80GB HBM3"."""
    (device,) = call("cuDeviceGet", ordinal)
    name: bytes = call("cuDeviceGetName", 256, device)[0]
    return name.partition(b"\0")[0].decode(errors="replace")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    (number,) = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


@functools.cache
def _api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    api = nvrtc.bindings("driver")
    advice = "Install NVIDIA's driver (580 or later for CUDA 13), and check that `nvidia-smi` shows the GPU."
    try:
        # The library is loaded by the first call, and what that raises varies with cuda-bindings' version.
        (status,) = api.cuInit(0)
    except Exception as error:
        raise SetupError(f"the NVIDIA driver (libcuda.so.1) was not found. {advice}") from error
    if status != 0:
        raise SetupError(f"the NVIDIA driver did not start: {status.name}. {advice}")
    return api


def failure(function: str, status: int) -> str:
    result = _api().CUresult(status)
    found, text = _api().cuGetErrorString(result)
    return f"{function} failed with {result.name}" + (f" ({text.decode()})" if found == 0 else "")


def has_happened(event: Any) -> bool:
    (status,) = _api().cuEventQuery(event)
    if status not in (0, _NOT_READY):
        raise KernelError(failure("cuEventQuery", status))
    return bool(status == 0)


def is_capturing(stream: int) -> bool:
    """Whether the stream's work is being recorded into a CUDA graph."""
    return bool(call("cuStreamIsCapturing", stream)[0] != 0)


def call(function: str, *arguments: object) -> list[Any]:
    """The results of one of the driver's functions."""
    status, *results = getattr(_api(), function)(*arguments)
    if status != 0:
        raise KernelError(failure(function, status))
    return list(results)


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The GPU's primary context, which is the one that XLA uses."""
    (device,) = call("cuDeviceGet", ordinal)
    return call("cuDevicePrimaryCtxRetain", device)[0]


def _require_matching_versions() -> None:
    driver, compiler = version(), nvrtc.installed_version()
    if min(driver, compiler) < _OLDEST_CUDA or compiler[0] > driver[0]:
        raise SetupError(
            "the NVIDIA driver supports CUDA {}.{} and NVRTC is {}.{}. ".format(*driver, *compiler)
            + "Both must be {}.{} or later, and NVRTC's major version no newer than the driver's. ".format(
                *_OLDEST_CUDA
            )
            + f"Update the driver, or with a CUDA 12 driver run {nvrtc.SWITCH_TO_CUDA_12}."
        )


def _load(kernel: Kernel, ordinal: int) -> Any:
    """The kernel's function on one GPU, ready to launch."""
    cubin = nvrtc.compile(kernel.source, device_target(ordinal).arch)
    with _loading_on(ordinal):
        return _function(kernel, ordinal, cubin)


@contextlib.contextmanager
def _loading_on(ordinal: int) -> Iterator[None]:
    with _loading_lock:
        call("cuCtxPushCurrent", primary_context(ordinal))
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


def _function(kernel: Kernel, ordinal: int, cubin: bytes) -> Any:
    key = ordinal, hashlib.sha256(cubin).digest()
    if key not in _modules:
        (_modules[key],) = call("cuModuleLoadData", cubin)
    # This also loads the function's code, which would otherwise happen at its first launch.
    (function,) = call("cuModuleGetFunction", _modules[key], kernel.name.encode())

    attributes = _api().CUfunction_attribute
    if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
        # Launches with different needs can share the function, so its limit only ever rises.
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if kernel.shared_bytes > call("cuFuncGetAttribute", limit, function)[0]:
            call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
    if kernel.cluster > _PORTABLE_CLUSTER:
        call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return function
