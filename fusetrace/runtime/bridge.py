"""Kernels as XLA custom calls.

A call carries a hash of its kernel, by which the handler finds it. So an executable from JAX's persistent cache,
made by another process, runs the right one. Kernels are compiled and loaded while tracing, never while XLA runs.
"""

import atexit
import threading
import traceback
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from fusetrace.errors import KernelError
from fusetrace.ir.plan import Kernel
from fusetrace.runtime import backends, cache, ffi, shortcut
from fusetrace.runtime.backends import Backend
from fusetrace.runtime.driver import CudaKernel
from fusetrace.runtime.emulator.machine import EmulatedKernel
from fusetrace.runtime.loading import load_all
from fusetrace.runtime.source import without_comment_lines

_loaded: dict[int, CudaKernel | EmulatedKernel] = {}
"""Never emptied, since XLA does not say when the last executable that uses a kernel is gone."""

_EMULATED, _ON_A_STREAM, _CAPTURABLE = "fusetrace_emulator", "fusetrace_cuda", "fusetrace_cuda_capturable"
"""The custom calls' targets. XLA may capture calls of the last into its CUDA graphs."""

_registered: set[Backend] = set()
_registration_lock = threading.Lock()


def launch(
    kernel: Kernel,
    operands: Sequence[jax.typing.ArrayLike],
    result_types: Sequence[jax.ShapeDtypeStruct],
    aliases: Sequence[tuple[int, int]],
    backend: str,
) -> list[jax.Array]:
    """Run a kernel on row-major arrays, inside or outside `jax.jit`.

    Each alias is (operand position, result position): that result starts as that operand, and is updated in place.
    A failure at run time arrives as JAX's runtime error, with a message that names the kernel.
    """
    if kernel.buffer_count != len(operands) + len(result_types):
        raise KernelError(
            f"kernel {kernel.name} takes {kernel.buffer_count} buffers, "
            f"and got {len(operands)} operands and {len(result_types)} results"
        )
    resolved, gpus = _resolve(backend)
    if not _is_loaded(key := _key(kernel, resolved), gpus):
        _load(key, kernel, resolved, gpus)
    if isinstance(loaded := _loaded[key], CudaKernel) and not kernel.is_resident:
        for ordinal in gpus:
            shortcut.add(key, ordinal, loaded)
    # Without a spare result, a launch that makes all of a loop's carries becomes the root of the loop's body. XLA takes
    # that root for a tuple, reads the launch's operands as the new carries, and concludes that nothing changes.
    spare = [jax.ShapeDtypeStruct((0,), np.uint8)] * (len(result_types) > 1)
    call = jax.ffi.ffi_call(
        _target_name(resolved), (*result_types, *spare), input_output_aliases=dict(aliases), vmap_method="sequential"
    )
    # The handler reads only the key. The bytes are for `cost_analysis`, and the name for people who read the HLO.
    moved_bytes = np.int64(kernel.bytes_read + kernel.bytes_written)
    return list(call(*operands, key=np.int64(key), moved_bytes=moved_bytes, name=kernel.name)[: len(result_types)])


def prepare(kernels: Iterable[Kernel], backend: str) -> None:
    """Compile and load kernels in parallel, so that `launch` finds them ready."""
    resolved, gpus = _resolve(backend)
    missing = {key: kernel for kernel in kernels if not _is_loaded(key := _key(kernel, resolved), gpus)}
    load_all(lambda key: _load(key, missing[key], resolved, gpus), list(missing))


def _resolve(backend: str) -> tuple[Backend, tuple[int, ...]]:
    """With the GPUs to load kernels on."""
    resolved = backends.resolve_backend(backend)
    return resolved, backends.ordinals_of(backend) if resolved == "cuda" else ()


def _target_name(backend: Backend) -> str:
    """Only the launches of a loop's body go into CUDA graphs.

    A graph holds its buffers' addresses. Those stay the same for all the trips of a loop, so a graph is the cheapest
    way to repeat its body. Between calls they move, and updating a launch in a graph costs more than making it.
    """
    if backend == "emulator":
        return _EMULATED
    return _CAPTURABLE if _is_in_a_loop() else _ON_A_STREAM


def _is_in_a_loop() -> bool:
    """Whether JAX is tracing or lowering the body of a `scan` or a `while`: a plan's, or one around the function.

    JAX has no way to ask, but it does both from inside the module that defines its loops.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return jax.lax.while_loop.__module__ in modules


def _key(kernel: Kernel, backend: Backend) -> int:
    """A hash of everything that decides what a launch does, in the 63 bits that a custom call's attribute holds.

    It leaves out the comments, which quote the user's lines, so that moving those still hits JAX's persistent cache.
    """
    checked = backend == "emulator" and backends.checking()
    configuration = (kernel.grid, kernel.block, kernel.cluster, kernel.shared_bytes, kernel.buffer_count, kernel.sizes)
    digest = cache.digest(
        (backend, checked, kernel.name, without_comment_lines(kernel.source), configuration, kernel.tensor_maps)
    )
    return int(digest[:16], 16) >> 1


def _is_loaded(key: int, gpus: Sequence[int]) -> bool:
    loaded = _loaded.get(key)
    return loaded.ordinals.issuperset(gpus) if isinstance(loaded, CudaKernel) else loaded is not None


def _load(key: int, kernel: Kernel, backend: Backend, gpus: Sequence[int]) -> None:
    loaded = CudaKernel(kernel, ()) if backend == "cuda" else EmulatedKernel(kernel, backends.checking())
    with _registration_lock:
        if backend not in _registered:
            _register(backend)
            _registered.add(backend)
    if isinstance(loaded := _loaded.setdefault(key, loaded), CudaKernel):
        loaded.load_on(gpus)


def _register(backend: Backend) -> None:
    handler = ffi.handler(_dispatch, capturable=False)
    if backend == "cuda":
        on_a_stream, capturable = shortcut.in_front_of(handler, ffi.handler(_dispatch, capturable=True))
        ffi.register(_ON_A_STREAM, "CUDA", on_a_stream)
        ffi.register(_CAPTURABLE, "CUDA", capturable)
    else:
        ffi.register(_EMULATED, "cpu", handler)
        atexit.register(_wait_for_cpu_devices)


def _dispatch(frame: int) -> None:
    loaded = _loaded.get(ffi.first_attribute(frame))
    if loaded is None:
        raise KernelError("this executable uses a kernel that another process made; trace its function here first")
    if isinstance(loaded, CudaKernel):
        loaded.launch(ffi.addresses(frame)[: loaded.buffer_count], ffi.stream(frame))
    else:
        operands, results = ffi.extents(frame)
        loaded.run(operands, results[: loaded.kernel.buffer_count - len(operands)])


def _wait_for_cpu_devices() -> None:
    """XLA's CPU threads may still have launches to make, and would hang or crash calling a Python that is exiting.

    XLA queues the computations of each device, and those that span devices, so one more at the end of each queue
    finishes after all the rest.
    """
    devices = jax.local_devices(backend="cpu")
    for group in (*([device] for device in devices), devices):
        # These override whatever mesh or flag the program has left set.
        with jax.set_mesh(jax.sharding.Mesh(group, ("devices",))), jax.disable_jit(False):
            jax.jit(lambda: 0, out_shardings=jax.P())().block_until_ready()
