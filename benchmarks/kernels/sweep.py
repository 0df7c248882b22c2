"""Six families of programs over row lengths and row counts, to show any shape at which we fall behind XLA."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

from benchmarks.kernels.workloads import backward, layer_norm, softmax

FAMILIES: dict[str, Callable] = {
    "softmax": lambda x, w: (softmax, (x,)),
    "layer_norm_fwd": lambda x, w: (layer_norm, (x, w, w)),
    "layer_norm_bwd": lambda x, w: (backward(layer_norm), (x, x, w, w)),
    "row_sum": lambda x, w: (lambda x: x.sum(1, dtype=jnp.float32), (x,)),
    "column_sum": lambda x, w: (lambda x: x.sum(0, dtype=jnp.float32), (x,)),
    "transpose": lambda x, w: (lambda x: x.T, (x,)),
}
DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}

# (rows, row length)
_FILLING_THE_GPU = (
    (4_194_304, 8), (2_500_009, 13), (1_048_576, 32), (262_144, 128), (170_000, 197), (43_690, 768), (32_768, 1024),
    (16_381, 2049), (8192, 4096), (2731, 12_288), (1024, 32_768), (668, 50_257), (128, 262_144), (129, 262_143),
)  # fmt: skip
_SMALL = ((1, 8), (1, 4096), (1, 262_144), (7, 131_071), (32, 32_768), (64, 1000), (512, 512), (2048, 4096), (8191, 64))
SHAPES = _FILLING_THE_GPU + _SMALL


def _point(family: str, dtype: str, rows: int, length: int) -> tuple[Callable, tuple[Spec, ...]]:
    return FAMILIES[family](Spec((rows, length), DTYPES[dtype]), Spec((length,), DTYPES[dtype]))


SWEEP: dict[str, Callable] = {
    f"{family}/{dtype}/{rows}x{length}": functools.partial(_point, family, dtype, rows, length)
    for rows, length in SHAPES
    for family in FAMILIES
    for dtype in DTYPES
}
