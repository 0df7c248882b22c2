"""`sort`, `argsort` and `top_k` over row lengths and row counts."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec
from jax import lax

from benchmarks.kernels.sweep import DTYPES

FAMILIES: dict[str, Callable] = {
    "sort": jnp.sort,
    "argsort": jnp.argsort,
    "top_4": functools.partial(lax.top_k, k=4),
    "top_64": functools.partial(lax.top_k, k=64),
}
SHAPES = (
    (524_288, 8), (100_000, 40), (16_384, 256), (4096, 1000), (1024, 4097), (256, 32_768), (64, 50_257), (32, 140_000),
    (32, 262_144), (1, 8), (64, 128), (1, 1024), (8, 5000), (1, 32_768), (1, 140_000), (1, 262_144),
)  # fmt: skip


def _point(family: str, dtype: str, rows: int, length: int) -> tuple[Callable, tuple[Spec, ...]]:
    return FAMILIES[family], (Spec((rows, length), DTYPES[dtype]),)


SORTS: dict[str, Callable] = {
    f"{family}/{dtype}/{rows}x{length}": functools.partial(_point, family, dtype, rows, length)
    for rows, length in SHAPES
    for family, fn in FAMILIES.items()
    for dtype in DTYPES
    if getattr(fn, "keywords", {}).get("k", 0) <= length
}
