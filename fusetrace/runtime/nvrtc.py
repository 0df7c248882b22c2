"""CUDA text to a cubin, through NVRTC. This needs no GPU and no driver."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetrace.errors import CompileError, SetupError
from fusetrace.runtime import cache
from fusetrace.runtime.miscompiles import compares_a_rectified_extreme, has_rectified_extremes
from fusetrace.runtime.source import with_source_lines, without_comment_lines

SWITCH_TO_CUDA_12 = (
    '`pip uninstall -y nvidia-cuda-nvrtc && pip install "cuda-bindings>=12.9,<13" nvidia-cuda-nvrtc-cu12`'
)
"""NVRTC 13 has to go, or else any other library of the process may load it first."""

_OPTIONS = (
    "--std=c++17",
    # Where a multiply and an add are fused is decided in the graph, so that it does not depend on the kernel.
    "--fmad=false",
)
_UNOPTIMISED = "--ptxas-options=-O0"
_FILE_NAME = "kernel.cu"
_INSTALL = (
    "`pip install cuda-bindings nvidia-cuda-nvrtc` for CUDA 13, "
    'or `pip install "cuda-bindings<13" nvidia-cuda-nvrtc-cu12` for CUDA 12'
)


@dataclass(frozen=True)
class Resources:
    """What one thread of a compiled kernel uses."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    remarks: tuple[str, ...] = ()
    """Where ptxas has made `wgmma`s wait for each other, or has ignored a warpgroup's number of registers."""


def compile(source: str, arch: str) -> bytes:
    """The cubin for an architecture such as "sm_90", from the cache if it is there."""
    return cache.fetch(_cache_key("cubin", source, arch), lambda: _run(source, arch)[0])


def _cache_key(what: str, source: str, arch: str) -> tuple[object, ...]:
    guard = has_rectified_extremes(arch) and _UNOPTIMISED
    return what, installed_version(), arch, _OPTIONS, guard, without_comment_lines(source)


def resources(source: str, arch: str) -> dict[str, Resources]:
    """What ptxas reports for each kernel in the source, by name. Afterwards `compile` finds the cubin cached."""

    def build() -> bytes:
        cubin, log = _run(source, arch, "--ptxas-options=-v")
        cache.fetch(_cache_key("cubin", source, arch), lambda: cubin)
        return log

    log = cache.fetch(_cache_key("log", source, arch), build).decode(errors="replace")
    reports = re.findall(
        r"Compiling entry function '(\w+)'.*?Function properties for \1\s.*?"
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
        log,
        flags=re.DOTALL,
    )
    remarks = tuple(re.findall(r"\(C75\d\d\).*", log))
    return {
        name: Resources(int(registers), int(stack), int(stores), int(loads), remarks)
        for name, stack, stores, loads, registers in reports
    }


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    api = bindings("nvrtc")
    try:
        _load_the_copy_for_our_bindings()
        # The library is loaded by the first call, and what that raises varies with cuda-bindings' version.
        result = api.nvrtcVersion()
    except Exception as error:
        raise SetupError(f"NVRTC, the CUDA compiler library, was not found. Install it: {_INSTALL}.") from error
    major, minor = _checked("nvrtcVersion", result)
    return major, minor


@functools.cache
def installed_version() -> tuple[int, int]:
    """`version()`. Loading NVRTC takes longer than a warm first call, so that of pip's copy is kept in the cache."""
    libraries = _copies_from_pip()
    if len(libraries) != 1:
        return version()
    file = libraries[0].stat()
    major, minor = cache.fetch(("nvrtc", str(libraries[0]), file.st_size, file.st_mtime_ns), lambda: bytes(version()))
    return major, minor


def _copies_from_pip() -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or [] if package else []
    return [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]


def _load_the_copy_for_our_bindings() -> None:
    """cuda-bindings takes a copy that is already loaded, and otherwise the newest, even if that is of a later CUDA."""
    if len(libraries := _copies_from_pip()) > 1:
        major = importlib.metadata.version("cuda-bindings").partition(".")[0]
        if matching := [path for path in libraries if path.name == f"libnvrtc.so.{major}"]:
            ctypes.CDLL(str(matching[0]))


def bindings(name: str) -> Any:
    """A module of `cuda.bindings`, which is optional: the emulator works without it."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise SetupError(f"fusetrace needs cuda-bindings to use a GPU. Install it: {_INSTALL}.") from error


def _checked(function: str, result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise CompileError(f"{function} failed with {result[0].name}")
    return result[1:]


def _call(function: str, *arguments: object) -> tuple[Any, ...]:
    return _checked(function, getattr(bindings("nvrtc"), function)(*arguments))


def _output(program: object, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _require_supported(arch: str) -> None:
    loaded = version()  # This is the first use of the library, and says what to install if it is missing.
    (numbers,) = _call("nvrtcGetSupportedArchs")
    known = [f"sm_{number}" for number in numbers]
    if arch not in known:
        raise SetupError(
            "NVRTC {}.{} cannot compile for {}, only for {}. Install a newer one: {}.".format(
                *loaded, arch, ", ".join(known), _INSTALL.replace("pip install", "pip install --upgrade")
            )
        )


def _run(source: str, arch: str, *extra_options: str) -> tuple[bytes, bytes]:
    """The cubin and the log."""
    _require_supported(arch.removesuffix("a"))
    # A cubin is only ever loaded on its own architecture, so it may use the instructions that only Hopper has.
    variant = "sm_90a" if arch == "sm_90" else arch
    options = [option.encode() for option in (f"--gpu-architecture={variant}", *_OPTIONS, *extra_options)]
    if version() >= (12, 9):
        # NVRTC's own cache would double ours, start the driver, and leave the log empty on a hit.
        options.append(b"--no-cache")
    (program,) = _call("nvrtcCreateProgram", without_comment_lines(source).encode(), _FILE_NAME.encode(), 0, [], [])
    try:
        (status,) = bindings("nvrtc").nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").rstrip(b"\0")
        if status != 0:
            errors = with_source_lines(log.decode(errors="replace"), rf"{_FILE_NAME}\((\d+)\)", source)
            raise CompileError(f"NVRTC failed with {status.name} for {arch}:\n{errors}")
        is_at_risk = has_rectified_extremes(arch) and _UNOPTIMISED not in extra_options
        if is_at_risk and compares_a_rectified_extreme(_output(program, "PTX").decode()):
            return _run(source, arch, *extra_options, _UNOPTIMISED)
        return _output(program, "CUBIN"), log
    finally:
        _call("nvrtcDestroyProgram", program)
