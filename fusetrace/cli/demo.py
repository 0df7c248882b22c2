"""Compile and run a few fusions, check them against JAX, and on a GPU time them."""

import argparse
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusetrace.frontend.jit import jit
from fusetrace.ir.words import counted
from fusetrace.runtime.backends import first_device, local_gpus, unsupported_gpu
from fusetrace.testing import check
from fusetrace.timing import TimingError, device_times

CHECKED_ROWS = 64
"""The check evaluates on the CPU in float64, so it gets few rows."""


def layer_norm_backward(dy: jax.Array, x: jax.Array, w: jax.Array, b: jax.Array) -> Any:
    def layer_norm(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
        h = x.astype(jnp.float32)
        h = (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
        return (h * w + b).astype(x.dtype)

    return jax.vjp(layer_norm, x, w, b)[1](dy)


@jax.value_and_grad
def cross_entropy_with_gradient(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def quantize_to_fp4(x: jax.Array) -> Any:
    blocks = x.reshape(x.shape[0], -1, 16)
    scale = jnp.abs(blocks).max(-1, keepdims=True) / 6
    return (blocks / scale).reshape(x.shape).astype(jnp.float4_e2m1fn), scale.astype(jnp.float8_e4m3fn)


@dataclass(frozen=True)
class Example:
    title: str
    fn: Callable[..., Any]
    rows: int
    arguments: Callable[[int], list[tuple[tuple[int, ...], Any]]]
    """The shapes and types, for a number of rows."""

    def specs(self, rows: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in self.arguments(rows)]


EXAMPLES = (
    Example(
        "Layer norm, backward",
        layer_norm_backward,
        16384,
        lambda rows: [((rows, 4096), jnp.bfloat16)] * 2 + [((4096,), jnp.bfloat16)] * 2,
    ),
    Example(
        "Cross-entropy and its gradient",
        cross_entropy_with_gradient,
        2048,
        lambda rows: [((rows, 32000), jnp.bfloat16), ((rows,), jnp.int32)],
    ),
    Example("Block-scaled fp4", quantize_to_fp4, 4096, lambda rows: [((rows, 8192), jnp.float32)]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--explain", action="store_true", help="also explain each kernel")
    parser.add_argument("--source", action="store_true", help="also print each kernel's CUDA")


def run(options: argparse.Namespace) -> int:
    device = first_device("auto")
    on_gpu = device.platform == "gpu"
    if on_gpu:
        print(f"On {device.device_kind}.")
    else:
        reason = unsupported_gpu(local_gpus()) or "JAX has no GPU here"
        print(f"{reason}. The kernels shown are an H100's, and the checks run CUDA on the CPU emulator.")
    with jax.default_device(device):
        for example in EXAMPLES:
            specs = example.specs(example.rows)
            print(f"\n{example.title}: {', '.join(f'{spec.dtype}{list(spec.shape)}' for spec in specs)}", flush=True)
            _show_kernels(example, options)
            check(example.fn, *map(_random, example.specs(CHECKED_ROWS)))
            print(f"  agrees with JAX, on {CHECKED_ROWS} rows", flush=True)
            if on_gpu:
                _show_times(example)
    return 0


def _show_kernels(example: Example, options: argparse.Namespace) -> None:
    specs = example.specs(example.rows)
    lowered = jit(example.fn, fallback="error").lower(*specs)
    for kernel in lowered.kernels:
        print(
            f"  kernel {kernel.name}: {counted(kernel.grid[0], 'block')} of {counted(kernel.block[0], 'thread')}, "
            f"reads {kernel.bytes_read / 1e6:.1f} MB, writes {kernel.bytes_written / 1e6:.1f} MB"
        )
        if options.source:
            print(textwrap.indent(kernel.source, "    "))
    moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in lowered.kernels)
    arrays = jax.tree.leaves((specs, jax.eval_shape(example.fn, *specs)))
    least = sum(array.size * jax.dtypes.itemsize_bits(array.dtype) for array in arrays) // 8
    print(f"  moves {moved / 1e6:.1f} MB; the inputs and outputs alone are {least / 1e6:.1f} MB")
    if options.explain:
        print(textwrap.indent(lowered.explain(), "    "))


def _show_times(example: Example) -> None:
    args = [jnp.asarray(_random(spec)) for spec in example.specs(example.rows)]
    ours, theirs = jit(example.fn, fallback="error"), jax.jit(example.fn)
    try:
        timings = device_times({"fusetrace.jit": lambda: ours(*args), "jax.jit": lambda: theirs(*args)})
    except TimingError as error:
        print(f"  not timed: {error}")
        return
    for name, timing in timings.items():
        print(f"  {name:13} {timing.us:7.1f} µs in {len(timing.kernels)} launch{'es' * (len(timing.kernels) != 1)}")
    print(f"  {timings['jax.jit'].us / timings['fusetrace.jit'].us:.2f} times as fast")


def _random(spec: jax.ShapeDtypeStruct) -> Any:
    rng = np.random.default_rng()
    if jnp.issubdtype(spec.dtype, jnp.integer):
        return rng.integers(32000, size=spec.shape, dtype=spec.dtype)
    return rng.standard_normal(spec.shape, np.float32).astype(spec.dtype)
