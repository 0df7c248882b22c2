"""What XLA gets in place of the call primitive: the launches and library calls of the jaxpr's plan."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.errors import CompileError, SetupError
from fusetrace.frontend.compilation.account import Entry, entry_for, record
from fusetrace.frontend.compilation.compiler import (
    function_name,
    plan_for,
    report_fallback,
)
from fusetrace.frontend.compilation.failures import execute_or_blame, failures_as_compile_errors, report_failure
from fusetrace.frontend.compilation.limits import exceeded_limit
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.call import call_p, left_to_xla
from fusetrace.frontend.recursion import deeper_stack
from fusetrace.frontend.sharding.partition import Placement
from fusetrace.frontend.sharding.regions import run_sharded
from fusetrace.ir.pairs import complex_positions
from fusetrace.runtime.backends import backend_on, devices_in, resolve_backend, runnable_on, unsupported_gpu
from fusetrace.tracer.avals import as_physical


@deeper_stack
def lower_call(ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Jaxpr, options: Options, platform: str) -> Any:
    in_xla = mlir.lower_fun(core.jaxpr_as_fun(call_jaxpr))
    # `left_to_xla` gets here if the call was traced earlier, as the pullback of `jax.vjp` is.
    if left_to_xla.value or not _kernels_can_run(ctx.module_context):
        return in_xla(ctx, *args)
    if options.spares_host and platform == "cpu" and jax.default_backend() == "gpu":
        return in_xla(ctx, *args)
    axis_context, name, start = ctx.module_context.axis_context, function_name(call_jaxpr), time.perf_counter()
    devices = _devices_of(axis_context)
    if (too_old := unsupported_gpu(devices)) and options.backend == "cuda":
        raise SetupError(f'{too_old}. Move the arguments to a newer GPU, or use backend="auto".')
    if obstacle := too_old or exceeded_limit(call_jaxpr) or _obstacle_to_sharding(axis_context):
        report_fallback(name, obstacle, options)
        record(Entry(name, 0, note=f"XLA runs it: {obstacle}"))
        return in_xla(ctx, *args)
    backend = _backend_for(platform, options)
    if backend == "cuda" and devices:
        backend = backend_on(devices)
    target = runnable_on(backend, options.target)

    def run(*operands: Any) -> Sequence[Any]:
        with failures_as_compile_errors(call_jaxpr, options, target):
            if devices := _devices_to_shard_over(axis_context):
                record(Entry(name, 0, note=f"it is compiled shard by shard, for {len(devices)} devices"))
                return run_sharded(call_jaxpr, operands, Placement(options, backend, target, devices))
            plan = plan_for(call_jaxpr, options, target, platform)
            consts = map(jnp.asarray, compat.open_jaxpr(call_jaxpr)[1])
            arguments = [as_physical(value) for value in (*consts, *operands)]
            results = execute_or_blame(plan, arguments, backend, complex_positions(call_jaxpr.out_avals))
            record(entry_for(name, time.perf_counter() - start, plan))
            return results

    try:
        # A key and its words are the same to XLA, so the results need no wrapping.
        return mlir.lower_fun(run)(ctx, *args)
    except CompileError as error:
        report_failure(error, options)
    record(Entry(name, time.perf_counter() - start, note="XLA runs it, since fusetrace failed"))
    return in_xla(ctx, *args)


def _kernels_can_run(module: mlir.ModuleContext) -> bool:
    """A launch names a kernel that is loaded in this process, for fixed shapes, on this machine's CPU or GPU."""
    return (
        not module.lowering_parameters.for_export
        and not module.shape_poly_state.dim_vars
        and len(module.platforms) == 1
        and module.get_backend(optional=True) is not None
    )


def _devices_of(axis_context: Any) -> tuple[Any, ...]:
    """Those that the computation runs on, or none if JAX does not know them."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return devices_in(axis_context.mesh)
    return axis_context.device_assignment or ()


def _devices_to_shard_over(axis_context: Any) -> tuple[Any, ...]:
    """The devices over which XLA may spread an array here. There are none on one device, or inside `shard_map`."""
    if isinstance(axis_context, mlir.ShardingContext) and axis_context.num_devices > 1:
        return axis_context.device_assignment or ()
    return ()


def _obstacle_to_sharding(axis_context: Any) -> str | None:
    """Why a launch here could not run on shards, and would make XLA gather its operands."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        if any(size > 1 and name not in axis_context.manual_axes for name, size in axis_context.mesh.shape.items()):
            return "the `shard_map` around it leaves some mesh axes to XLA"
    elif axis_context.num_devices > 1 and not compat.uses_shardy():
        return "sharding kernels needs the Shardy partitioner, which is turned off"
    elif axis_context.num_devices > 1 and axis_context.device_assignment is None:
        return "sharding kernels needs real devices, and the mesh is abstract"
    return None


def _backend_for(platform: str, options: Options) -> str:
    """The backend that can run kernels on the devices that JAX has chosen."""
    backend = "cuda" if platform == "cuda" else "emulator"
    if options.backend not in ("auto", backend):
        resolve_backend(options.backend)  # If that backend is missing altogether, this says what to install.
        wanted = "gpu" if options.backend == "cuda" else "cpu"
        raise SetupError(
            f'backend="{options.backend}" cannot run in a computation that JAX has placed on {platform}. '
            f'Move the arguments with jax.device_put(x, jax.devices("{wanted}")[0]), or use backend="auto".'
        )
    return resolve_backend(backend)


@deeper_stack
def _lower_as_plain_jax(ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Jaxpr, options: Options) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(call_jaxpr))(ctx, *args)


def register_lowering() -> None:
    compat.require_devices_when_lowering(call_p)
    mlir.register_lowering(call_p, _lower_as_plain_jax)
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(call_p, functools.partial(lower_call, platform=platform), platform=platform)
