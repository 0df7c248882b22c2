"""Loads compiled kernels into this process and runs them."""

import ctypes
import functools
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence

from fusetrace.errors import KernelError
from fusetrace.ir.index import round_up
from fusetrace.ir.plan import Kernel
from fusetrace.ir.target import MOST_BLOCKS, Target
from fusetrace.ir.tensor_cores import LONGEST_BOX, MOST_DIMENSIONS, ROW_BYTES, TensorMap
from fusetrace.runtime import cache, gxx
from fusetrace.runtime.emulator import toolchain

MAX_LOADED = 256
"""Each loaded kernel holds several mappings, and Linux gives a process about 65,000."""

_MAX_CLUSTER = 16
_RESIDENT_BLOCKS = 3
"""Blocks that wait for each other run as one cluster, like on a GPU that has room for only so many."""
_FORMATS = ("bf16", "f16", "f32", "f8e4m3fn", "f8e5m2", "i8", "u8")
_MAP_ALIGNMENT = 64

_lock = threading.Lock()
"""The runtime's state is global, so launches take turns. This also guards `_loaded`."""
_loaded: OrderedDict[str, ctypes.CDLL] = OrderedDict()
"""By a hash of their code."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("module", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(ctypes.c_int64)),
        ("buffer_bytes", ctypes.POINTER(ctypes.c_size_t)),
        ("tensor_maps", ctypes.c_void_p),
        ("buffer_count", ctypes.c_uint),
        ("input_count", ctypes.c_uint),
        ("size_count", ctypes.c_uint),
        ("grid_size", ctypes.c_uint),
        ("block_size", ctypes.c_uint),
        ("cluster_size", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("checked", ctypes.c_bool),
        ("is_resident", ctypes.c_bool),
        ("rereads_outputs", ctypes.c_bool),
    )


class _Fault(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 400), ("place", ctypes.c_size_t), ("other_place", ctypes.c_size_t))


class EmulatedKernel:
    """A kernel compiled for the CPU. Any thread may run it."""

    def __init__(self, kernel: Kernel, checked: bool) -> None:
        _require_launchable(kernel)
        self.kernel = kernel
        self.checked = checked
        with _lock:
            _runtime()
        words = [word for each in kernel.tensor_maps for word in _as_words(each)]
        self._maps = ctypes.create_string_buffer(8 * len(words) + _MAP_ALIGNMENT)
        self._maps_address = round_up(ctypes.addressof(self._maps), _MAP_ALIGNMENT)
        ctypes.memmove(self._maps_address, (ctypes.c_int64 * len(words))(*words), 8 * len(words))
        self._code_key = cache.digest([toolchain.build_kernel(kernel, checked)])

    def run(self, inputs: Sequence[tuple[int, int]], outputs: Sequence[tuple[int, int]]) -> None:
        """Run on buffers given as (address, bytes). An output at an input's address is updated in place."""
        kernel, buffers, fault = self.kernel, [*inputs, *outputs], _Fault()
        if len(buffers) != kernel.buffer_count:
            raise KernelError(f"kernel {kernel.name} takes {kernel.buffer_count} buffers, and got {len(buffers)}")
        words = (*(address for address, _ in buffers), *kernel.sizes)
        blocks = min(kernel.grid[0], _RESIDENT_BLOCKS) if kernel.is_resident else kernel.grid[0]
        launch = _Launch(
            buffers=(ctypes.c_int64 * len(words))(*words),
            buffer_bytes=(ctypes.c_size_t * len(buffers))(*(size for _, size in buffers)),
            tensor_maps=self._maps_address,
            buffer_count=len(buffers),
            input_count=len(inputs),
            size_count=len(kernel.sizes),
            grid_size=blocks,
            block_size=kernel.block[0],
            cluster_size=blocks if kernel.is_resident else kernel.cluster,
            shared_bytes=kernel.shared_bytes,
            checked=self.checked,
            is_resident=kernel.is_resident,
            rereads_outputs=kernel.rereads_outputs,
        )
        with _lock:
            launch.module = ctypes.addressof(ctypes.c_char.in_dll(self._library(), "fusetrace_module"))
            _runtime().fusetrace_emulate(ctypes.byref(launch), ctypes.byref(fault))
        if fault.message:
            raise KernelError(self._describe(fault))

    def _library(self) -> ctypes.CDLL:
        key = self._code_key
        if key not in _loaded:
            code = toolchain.build_kernel(self.kernel, self.checked)
            _loaded[key] = gxx.load(code, os.RTLD_LOCAL, f"kernel {self.kernel.name}")
        _loaded.move_to_end(key)
        while len(_loaded) > MAX_LOADED:
            _, oldest = _loaded.popitem(last=False)
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(oldest._handle))
        return _loaded[key]

    def _describe(self, fault: _Fault) -> str:
        places = [place for place in (fault.place, fault.other_place) if place]
        lines = toolchain.source_lines(self.kernel, self.checked, places) if places else []
        report = f"kernel {self.kernel.name}: {fault.message.decode()}"
        for label, line in zip(("at", "the other thread at"), lines, strict=False):
            if line is not None:
                report += f"\n  {label} line {line[0]}: {line[1].strip()}"
        return report


def _as_words(tensor_map: TensorMap) -> list[int]:
    """As launch.h has it. Like the driver, this refuses a map that the copy engine could not follow."""
    size, rank = tensor_map.dtype.bits // 8, len(tensor_map.extents)
    is_aligned = all(each * size % 16 == 0 for each in (tensor_map.offset, *tensor_map.strides[1:]))
    has_rows = tensor_map.strides[0] == 1 and tensor_map.box[0] * size == ROW_BYTES
    if not (is_aligned and has_rows and 2 <= rank <= MOST_DIMENSIONS and tensor_map.box[1] <= LONGEST_BOX):
        raise KernelError(f"the copy engine cannot follow {tensor_map}")
    unused = [0] * (MOST_DIMENSIONS - rank)
    header = tensor_map.buffer, _FORMATS.index(tensor_map.dtype.short), rank, tensor_map.offset
    return [*header, *tensor_map.extents, *unused, *tensor_map.strides, *unused, *tensor_map.box]


def _require_launchable(kernel: Kernel) -> None:
    """Refuse what an H100 would refuse."""
    target = Target()
    limits = (
        ("blocks", kernel.grid[0], 1, MOST_BLOCKS),
        ("threads per block", kernel.block[0], 1, target.threads_per_block),
        ("blocks per cluster", kernel.cluster, 1, _MAX_CLUSTER),
        ("bytes of shared memory", kernel.shared_bytes, 0, target.shared_bytes_per_block),
    )
    for what, count, least, most in limits:
        if not least <= count <= most:
            raise KernelError(f"kernel {kernel.name} has {count} {what}; a launch takes {least} to {most}")
    if kernel.grid[0] % kernel.cluster:
        raise KernelError(f"kernel {kernel.name} has {kernel.grid[0]} blocks, not whole clusters of {kernel.cluster}")
    if (*kernel.grid[1:], *kernel.block[1:]) != (1, 1, 1, 1):
        raise KernelError(f"kernel {kernel.name} has a grid or block along y or z; the emulator has only x")


@functools.cache
def _runtime() -> ctypes.CDLL:
    # Global, so that kernels find its functions when they are loaded.
    runtime = gxx.load(toolchain.build_runtime(), os.RTLD_GLOBAL, "the emulator's runtime")
    runtime.fusetrace_emulate.restype = None
    logging.getLogger("fusetrace").warning("fusetrace: emulating CUDA kernels on the CPU, far slower than a GPU")
    return runtime
