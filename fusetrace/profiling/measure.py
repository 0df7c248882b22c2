"""Times a function under fusetrace and under `jax.jit`, and accounts for each kernel."""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusetrace.display.estimates import Item
from fusetrace.display.places import place_and_module
from fusetrace.errors import SetupError
from fusetrace.frontend.interop.libraries import library_of
from fusetrace.frontend.jit import Jitted, jit
from fusetrace.frontend.stages.lowered import Lowered
from fusetrace.frontend.switch import enabled
from fusetrace.ir.plan import Kernel
from fusetrace.ir.target import Target
from fusetrace.profiling.kernels import LABEL, occupancy, resources_of, unlabelled
from fusetrace.profiling.result import KernelProfile, Profile, XlaWork
from fusetrace.runtime.backends import backend_on, target_for, unsupported_gpu
from fusetrace.runtime.nvrtc import Resources
from fusetrace.timing import Activity, TimingError, device_times


class _Untimed(Exception):
    """Says why there are no times."""


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Each kernel's time, bandwidth, registers and occupancy in `fn(*args, **kwargs)`, beside `jax.jit`.

    `fn` is a plain function, or one from `fusetrace.jit`, whose options then hold for both compilers. On a GPU it is
    called about twenty times. Donated arguments are copied for each call, so they stay valid. Without a GPU, or with
    `jax.ShapeDtypeStruct`s as arguments, nothing runs, and the result has everything but the times.
    """
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Jitted):
        return profile(fn.__func__, fn.__self__, *args, **kwargs)
    given = fn if isinstance(fn, Jitted) else jit(fn)
    passes = given._options.passes
    options = replace(given._options, pipeline=passes.insert(LABEL, after=passes.names[-1]))
    ours = Jitted(given._fn, options, given._jax_options)
    lowered = ours._lower(args, kwargs)
    leaves = jax.tree.leaves(ours._static.blanked(args, kwargs))

    notes: list[str] = []
    target, device_name = lowered.target, f"the target {lowered.target.arch}"
    ran: Sequence[Activity] | None = None
    baseline: Sequence[Activity] | None = None
    try:
        device = _gpu_for(leaves, options.backend)
        target, device_name = target_for(backend_on([device])), device.device_kind
        with jax.default_device(device), enabled(None):
            ran, baseline = _activities(ours, args, kwargs)
    except (_Untimed, TimingError) as reason:
        notes.append(f"Nothing was timed: {str(reason).rstrip('.')}.")
    if any(activity.is_ours for activity in baseline or ()):
        notes.append("The function calls a `fusetrace.jit` function, so its time under jax.jit is not XLA's alone.")

    kernels = _kernel_profiles(lowered, ran, target, notes)
    known = {kernel.name for kernel in lowered.kernels}
    if strangers := [activity.us for activity in ran or () if activity.is_ours and activity.name not in known]:
        notes.append(f"fusetrace's kernels for a sharded part took {sum(strangers):.1f} µs, and are not listed.")
    results = jax.tree.leaves(ours.eval_shape(*args, **kwargs))
    return Profile(
        function=str(getattr(given._fn, "__name__", type(given._fn).__name__)),
        device=device_name,
        kernels=kernels,
        library_calls=tuple(lowered.library_calls),
        fallbacks=tuple(lowered.fallbacks),
        xla_work=_grouped(activity for activity in ran or () if not activity.is_ours),
        jax_jit_work=_grouped(baseline or ()),
        us=_total(ran),
        jax_jit_us=_total(baseline),
        floor_us=sum(map(_bytes, (*leaves, *results))) / target.bytes_per_us,
        notes=tuple(notes),
        by_kind=_by_kind(lowered, ran or ()),
    )


def _gpu_for(leaves: Sequence[Any], backend: str) -> Any:
    """The one on which a call with these arguments runs."""
    if backend == "emulator" or jax.default_backend() != "gpu":
        raise _Untimed("that needs a GPU, and the kernels here would run on the emulator")
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) or library_of(type(leaf)) for leaf in leaves):
        raise _Untimed("that needs JAX or NumPy arrays as arguments")
    devices = {device for leaf in leaves if isinstance(leaf, jax.Array) for device in leaf.devices()}
    device, *others = devices or jax.local_devices()[:1]
    if others or device.platform != "gpu":
        raise _Untimed("that needs all the arguments on one GPU")
    if obstacle := unsupported_gpu([device]):
        raise _Untimed(obstacle)
    return device


def _activities(ours: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[Activity]]:
    """What the GPU does in a typical call of ours, and in one under `jax.jit`."""
    arguments = originals = ours._static.map_others(functools.partial(jax.tree.map, _on_device), args, kwargs)

    def copy_arguments() -> Any:
        nonlocal arguments
        arguments = ours._static.map_others(functools.partial(jax.tree.map, _copied), *originals)
        return ours._static.blanked(*arguments)

    def call(jitted: Callable[..., Any]) -> Any:
        return jitted(*arguments[0], **arguments[1])

    # Without its donations, the function would be timed copying what it really updates in place.
    donates = any(ours._jax_options.get(name) is not None for name in ("donate_argnums", "donate_argnames"))
    jitted: dict[str, Callable[..., Any]] = {"ours": ours, "theirs": jax.jit(ours._fn, **ours._jax_options)}
    calls = {name: functools.partial(call, each) for name, each in jitted.items()}
    timings = device_times(calls, before_each=copy_arguments if donates else None)
    # Python's scalars and NumPy's strided views are sent to the GPU anew in each call.
    return [[each for each in timings[name].kernels if not each.name.startswith("MemcpyH2D")] for name in calls]


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) and leaf.flags.c_contiguous else leaf


def _copied(leaf: Any) -> Any:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.ref.Ref) else leaf


def _kernel_profiles(
    lowered: Lowered, ran: Sequence[Activity] | None, target: Target, notes: list[str]
) -> tuple[KernelProfile, ...]:
    numbers: dict[str, list[int]] = {}
    for number, kernel in enumerate(lowered.kernels):
        numbers.setdefault(kernel.name, []).append(number)
    kernels = [lowered.kernels[first] for first, *_ in numbers.values()]
    items = _kernel_items(lowered)
    resources: Sequence[Resources | None] = [None] * len(kernels)
    try:
        resources = resources_of(kernels, target)
    except SetupError as error:
        notes.append(f"There are no registers, spills or occupancy: {error}")

    def describe(kernel: Kernel, used: Resources | None) -> KernelProfile:
        own = None if ran is None else [activity for activity in ran if activity.name == kernel.name]
        launches, item = len(numbers[kernel.name] if own is None else own), items[numbers[kernel.name][0]]
        moved = kernel.bytes_read + kernel.bytes_written + item.bytes_read_again
        return KernelProfile(
            name=unlabelled(kernel.name),
            numbers=tuple(numbers[kernel.name]),
            launches=launches,
            bytes_per_launch=moved,
            floor_us=launches * moved / target.bytes_per_us,
            us=_total(own),
            registers=used.registers if used else None,
            spill_bytes=used.spill_store_bytes if used else None,
            occupancy=occupancy(kernel, used.registers, target) if used else None,
            place=place_and_module(item.source),
        )

    return tuple(map(describe, kernels, resources))


def _kernel_items(lowered: Lowered) -> list[Item]:
    return sorted((item for item in lowered._items if item.number is not None), key=lambda item: item.number or 0)


def _by_kind(lowered: Lowered, ran: Sequence[Activity]) -> tuple[tuple[str, float], ...]:
    kinds = {kernel.name: item.kind for kernel, item in zip(lowered.kernels, _kernel_items(lowered), strict=True)}
    times: dict[str, float] = defaultdict(float)
    for activity in ran:
        times[kinds.get(activity.name, "sharded parts" if activity.is_ours else "XLA's")] += activity.us
    return tuple(sorted(times.items(), key=lambda pair: -pair[1]))


def _total(activities: Sequence[Activity] | None) -> float | None:
    return None if activities is None else sum(activity.us for activity in activities)


def _grouped(activities: Iterable[Activity]) -> tuple[XlaWork, ...]:
    times: dict[str, list[float]] = {}
    for activity in activities:
        times.setdefault(activity.name, []).append(activity.us)
    return tuple(sorted((XlaWork(name, len(us), sum(us)) for name, us in times.items()), key=lambda work: -work.us))


def _bytes(leaf: Any) -> float:
    """A Python scalar counts for nothing."""
    if not hasattr(leaf, "dtype"):
        return 0
    is_packed = isinstance(leaf.dtype, np.dtype) and leaf.dtype.itemsize == 1
    return float(np.prod(leaf.shape) * (jax.dtypes.itemsize_bits(leaf.dtype) / 8 if is_packed else leaf.dtype.itemsize))
