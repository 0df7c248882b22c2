"""Where kernels run: on some of JAX's GPUs, or on the emulator.

Users choose "auto", "cuda" or "emulator". Once a computation's devices are known, `backend_on` names its GPUs too,
by CUDA's numbers, as in "cuda:1" or "cuda:0,2". Plain "cuda" is every GPU of the process that can run our kernels.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax

from fusetrace.errors import SetupError
from fusetrace.ir.target import Target, arch_number, has_wgmma
from fusetrace.runtime import driver

Backend = Literal["cuda", "emulator"]


def resolve_backend(backend: str) -> Backend:
    """The backend that a choice means here. "auto" is "cuda" where JAX has a GPU that can run our kernels."""
    if backend == "emulator":
        return "emulator"
    if backend.startswith("cuda:"):
        return "cuda"
    if backend not in ("auto", "cuda"):
        raise ValueError(f"unknown backend {backend!r}: use 'auto', 'cuda' or 'emulator'")
    if gpu_ordinals():
        return "cuda"
    if backend == "auto":
        return "emulator"
    if obstacle := unsupported_gpu(local_gpus()):
        raise SetupError(f'{obstacle}. Use backend="auto" or backend="emulator".')
    if shutil.which("nvidia-smi"):
        advice = 'Install its CUDA plugin with `pip install "jax[cuda13]"`, and check that JAX_PLATFORMS allows cuda'
    else:
        advice = 'It needs an NVIDIA GPU and driver, and `pip install "jax[cuda13]"`'
    raise SetupError(f'backend="cuda" was asked for, but JAX sees no GPU. {advice}; or use backend="emulator".')


def backend_on(devices: Iterable[Any]) -> str:
    """The backend for those of JAX's devices that are this process's GPUs and can run our kernels, or the emulator."""
    given = set(devices)
    ordinals = [str(gpu.local_hardware_id) for gpu in local_gpus() if gpu in given and _is_supported(gpu)]
    return f"cuda:{','.join(ordinals)}" if ordinals else "emulator"


def unsupported_gpu(devices: Iterable[Any]) -> str | None:
    """Why our kernels cannot run on one of these devices of JAX's, if that is a GPU that is too old."""
    given = set(devices)
    for gpu in local_gpus():
        if gpu in given and not _is_supported(gpu):
            return driver.too_old(gpu.device_kind, _arch_of(gpu))
    return None


def target_for(backend: str) -> Target:
    """What to compile for. For several GPUs it is the oldest, within the limits of all; for the emulator, an H100."""
    if resolve_backend(backend) == "emulator":
        return Target()
    targets = [driver.device_target(ordinal) for ordinal in ordinals_of(backend)]
    return replace(
        min(targets, key=lambda target: arch_number(target.arch)),
        shared_bytes_per_block=min(target.shared_bytes_per_block for target in targets),
        cluster_size=min(target.cluster_size for target in targets),
        warpgroup_products=len({target.arch for target in targets}) == 1,
    )


def restricted_to(gpu: Target, wanted: Target | None) -> Target:
    if wanted is None:
        return gpu
    return replace(wanted, warpgroup_products=False) if has_wgmma(wanted) and not has_wgmma(gpu) else wanted


def runnable_on(backend: str, wanted: Target | None) -> Target:
    """The target that the user has asked for, if any, without the instructions that these GPUs lack."""
    return restricted_to(target_for(backend), wanted)


def ordinals_of(backend: str) -> tuple[int, ...]:
    """The GPUs that a CUDA backend's kernels are loaded on."""
    _, _, named = backend.partition(":")
    return tuple(map(int, named.split(","))) if named else gpu_ordinals()


def gpu_ordinals() -> tuple[int, ...]:
    """CUDA's numbers for the GPUs that JAX uses in this process, and that can run our kernels."""
    return tuple(gpu.local_hardware_id for gpu in local_gpus() if _is_supported(gpu))


def local_gpus() -> Sequence[Any]:
    """JAX's devices for the NVIDIA GPUs of this process, of any age."""
    # A backend that fails to start is JAX's error to raise; only the absence of CUDA is an answer.
    jax.devices()
    try:
        return tuple(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return ()


def first_device(backend: str) -> Any:
    """The first of JAX's devices on which a backend runs kernels."""
    if resolve_backend(backend) == "emulator":
        return jax.local_devices(backend="cpu")[0]
    return next(gpu for gpu in local_gpus() if gpu.local_hardware_id in ordinals_of(backend))


def devices_of(arguments: Iterable[Any]) -> set[Any]:
    """Where JAX places a computation on these arrays or `jax.ShapeDtypeStruct`s."""
    devices: set[Any] = set()
    for argument in arguments:
        is_placed = isinstance(argument, jax.ShapeDtypeStruct) or (
            isinstance(argument, jax.Array) and not isinstance(argument, jax.core.Tracer) and argument.committed
        )
        if is_placed and (sharding := argument.sharding) is not None:
            devices |= set(devices_in(sharding.mesh)) if hasattr(sharding, "mesh") else sharding.device_set
    return devices or {default_device()}


def devices_in(mesh: Any) -> tuple[Any, ...]:
    """An abstract mesh has none."""
    return tuple(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else ()


def default_device() -> Any:
    """Where JAX places a computation whose arguments do not say."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def checking() -> bool:
    """Whether FUSETRACE_CHECK asks for the checked emulator, and for verification after each pass."""
    return os.environ.get("FUSETRACE_CHECK", "").lower() not in ("", "0", "false", "no", "off")


def _arch_of(gpu: Any) -> int:
    return int(gpu.compute_capability.replace(".", ""))


def _is_supported(gpu: Any) -> bool:
    return _arch_of(gpu) >= driver.OLDEST_ARCH
