"""Builds the emulator's runtime and its kernels with g++, and finds the source line of an address in them."""

import platform
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fusetrace.errors import CompileError
from fusetrace.ir.plan import Kernel
from fusetrace.runtime import cache, gxx
from fusetrace.runtime.source import code_lines, with_source_lines, without_comment_lines

_HERE = Path(__file__).parent
_RUNTIME_SOURCES = ("scheduler.cc", "checker.cc", "atomics.cc", "mbarriers.cc", "tensor_cores.cc")
_RUNTIME_HEADERS = ("interface.h", "launch.h", "fiber.h")
_KERNEL_HEADERS = ("interface.h", "shim.h", "cuda_math.h")

_RUNTIME_FLAGS = (
    *gxx.SHARED_OBJECT_FLAGS,
    "-O2",
    "-fvisibility=hidden",
    # Switching stacks is what these protections exist to stop.
    "-mbranch-protection=none" if platform.machine() == "aarch64" else "-fcf-protection=none",
)
_KERNEL_FLAGS = (
    *gxx.SHARED_OBJECT_FLAGS,
    # Arithmetic as NVRTC does it.
    "-ffp-contract=off",
    "-fsigned-char",
    "-fwrapv",
    "-fno-math-errno",
    # A unique symbol would stop the object from ever being unloaded.
    "-fno-gnu-unique",
    # Three quarters of a thread's stack in scheduler.cc.
    "-Werror=frame-larger-than=393216",
    # Less to write and to link.
    "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector",
    "-nostdlib",
)
_CHECK_FLAGS = (
    "-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
)
_OPTIMISE_ABOVE_BYTES = 1 << 20
"""Below this much traffic, optimising a kernel takes longer than it saves."""


def build_runtime() -> bytes:
    """The shared object that schedules and checks threads."""
    arguments = [*_RUNTIME_FLAGS, *(str(_HERE / name) for name in _RUNTIME_SOURCES)]
    parts = (*gxx.identity(_HERE, *_RUNTIME_SOURCES, *_RUNTIME_HEADERS), _RUNTIME_FLAGS)
    return cache.fetch(parts, lambda: gxx.compile(arguments, "", "the emulator's runtime"))


def build_kernel(kernel: Kernel, checked: bool) -> bytes:
    """A shared object that exports the kernel as `fusetrace_module`."""
    flags = _flags(kernel, checked)
    parts = (*gxx.identity(_HERE, *_KERNEL_HEADERS), flags, _translation_unit(kernel))
    return cache.fetch(parts, lambda: _compile_kernel(kernel, flags))


def source_lines(kernel: Kernel, checked: bool, return_addresses: Sequence[int]) -> list[tuple[int, str] | None]:
    """For calls in `build_kernel`'s object, the number and text of the outermost line of `kernel.source`."""
    addr2line = shutil.which("addr2line")
    if addr2line is None:
        return [None] * len(return_addresses)
    lines = code_lines(kernel.source)
    found: list[tuple[int, str] | None] = []
    # Debug information changes no address, so only a kernel that has failed pays for it.
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(_compile_kernel(kernel, (*_flags(kernel, checked), "-g")))
        for address in return_addresses:
            frames = gxx.output_of([addr2line, "--inlines", "-e", file.name, hex(address - 1)], "addr2line failed")
            numbers = re.findall(r"<stdin>:([1-9]\d*)", frames)
            found.append(lines[int(numbers[-1]) - 1] if numbers else None)
    return found


def _flags(kernel: Kernel, checked: bool) -> tuple[str, ...]:
    # Each thread costs about as much as a few bytes of traffic, even if it moves none.
    work = max(kernel.bytes_read + kernel.bytes_written, 8 * kernel.grid[0] * kernel.block[0])
    return (*_KERNEL_FLAGS, "-O1" if work > _OPTIMISE_ABOVE_BYTES else "-O0", *(_CHECK_FLAGS if checked else ()))


def _translation_unit(kernel: Kernel) -> str:
    words = kernel.buffer_count + len(kernel.sizes)
    return f"{without_comment_lines(kernel.source)}\nFUSETRACE_EXPORT({kernel.name}, {words})\n"


def _compile_kernel(kernel: Kernel, flags: Sequence[str]) -> bytes:
    includes = [word for name in _KERNEL_HEADERS for word in ("-include", str(_HERE / name))]
    arguments = [*flags, *includes, "-xc++", "-", "-lm", "-lgcc"]
    try:
        return gxx.compile(arguments, _translation_unit(kernel), f"kernel {kernel.name}")
    except CompileError as error:
        raise CompileError(with_source_lines(str(error), r"<stdin>:(\d+)(?::\d+)?", kernel.source)) from None
