"""Random NumPy arrays in any layout, made from a description that prints as the call that makes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from random import Random
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fusetrace.ir.dtypes import DTYPES

Values = Literal["normal", "positive", "ties", "integers", "special", "indices", "distinct"]

MOST_ELEMENTS = 40_000
_ANY_VALUES: tuple[Values, ...] = ("normal", "normal", "normal", "positive", "positive", "ties", "integers", "special")
_SHORT = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8)
_MEDIUM = (9, 12, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 64, 65, 96, 100, 128, 129, 197, 256)
_LONG = (257, 384, 512, 768, 1000, 1024, 1025, 2048, 3001, 4096, 4099, 8192, 16384, 20_011)


@dataclass(frozen=True)
class RandomArray:
    """Describes an array. `make()` gives the same one every time."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    values: Values = "normal"
    """Besides the obvious: "ties" has few different values; "integers" are whole numbers from -3 to 3, whose sums
    and products are exact; "special" has NaN, infinities, zeros or extreme integers among them; "indices" lie within
    `±limit` or just beyond; "distinct" is a permutation."""
    seed: int = 0
    limit: int = 0
    strides: tuple[int, ...] | None = None
    """In elements, and possibly negative or zero. None is row-major."""
    offset: int = 0
    """Elements between the start of the allocation and the array's lowest address."""

    def make(self) -> NDArray[Any]:
        if self.strides is None or 0 in self.shape:
            return self._draw(self.offset + math.prod(self.shape))[self.offset :].reshape(self.shape)
        reaches = [stride * (extent - 1) for extent, stride in zip(self.shape, self.strides, strict=True)]
        span = self._draw(self.offset + sum(map(abs, reaches)) + 1)
        first = self.offset - sum(reach for reach in reaches if reach < 0)
        strides = [stride * span.itemsize for stride in self.strides]
        return np.ndarray(self.shape, span.dtype, span.view(np.uint8), first * span.itemsize, strides)

    def __repr__(self) -> str:
        given = (field.name for field in fields(self)[2:] if getattr(self, field.name) != field.default)
        options = "".join(f", {name}={getattr(self, name)!r}" for name in given)
        return f"RandomArray({self.shape}, {self.dtype!r}{options})"

    def _draw(self, count: int) -> NDArray[Any]:
        rng, dtype = np.random.default_rng(self.seed), jnp.dtype(self.dtype)
        if self.values == "distinct":
            return rng.permutation(count).astype(dtype)
        if self.values == "indices":
            return rng.integers(-self.limit - 2, self.limit + 2, count).astype(dtype)
        if dtype == np.bool_:
            return rng.random(count) < (0.97 if self.values == "positive" else 0.5)
        if self.values == "ties":
            return rng.integers(-2, 4, count).astype(dtype)
        if self.values == "integers":
            real, imaginary = rng.integers(0 if self.dtype.startswith("uint") else -3, 4, (2, count))
            return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
        specials: list[float]
        values: NDArray[Any]
        if jnp.issubdtype(dtype, jnp.inexact):
            values = rng.uniform(0.5, 1.5, count) if self.values == "positive" else rng.standard_normal(count)
            values = values + 1j * values[::-1] if dtype.kind == "c" else values
            specials = [math.nan, math.inf, -math.inf, 0.0, -0.0]
        else:
            low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
            bounds = (1, min(high, 40)) if self.values == "positive" else (low, high)
            values = rng.integers(*bounds, count, dtype=np.int64 if low else np.uint64, endpoint=True)
            specials = [low, high, 0, -1 if low else 1]
        if self.values == "special":
            # Few enough that some rows have none, and some rows only one kind.
            spots = rng.integers(count, size=min(count, (1, 4, 1 + count // 20)[self.seed % 3]))
            values[spots] = rng.choice(np.array(specials, values.dtype), spots.size)
        return values.astype(dtype)


def random_array(rng: Random, shape: tuple[int, ...], dtype: str, kinds: Sequence[Values] = _ANY_VALUES) -> RandomArray:
    """Random values of one of these kinds, in a random layout: row-major half of the time."""
    values, seed = rng.choice(kinds), rng.randrange(100)
    if not shape or not rng.randrange(2):
        return RandomArray(shape, dtype, values, seed)
    order = list(range(len(shape)))
    if rng.randrange(2):
        rng.shuffle(order)
    strides, pitch = [0] * len(shape), 1
    for axis in reversed(order):
        step = rng.choice((1, 1, 1, 1, 1, 1, -1, 2, 0))
        strides[axis] = step * pitch
        if step:
            pitch = pitch * abs(step) * shape[axis] + rng.choice((0, 0, 0, 0, 1, 4))
    return RandomArray(shape, dtype, values, seed, strides=tuple(strides), offset=rng.choice((0, 0, 1, 3, 8)))


def random_shape(rng: Random) -> tuple[int, ...]:
    """Of rank 0 to 7, now and then empty, and with at most `MOST_ELEMENTS` elements."""
    rank = rng.choice((1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6, 7, 0))
    shape: list[int] = []
    for _ in range(rank):
        room = MOST_ELEMENTS // math.prod(shape)
        extents = rng.choice((_SHORT, _MEDIUM, _MEDIUM, _LONG)) if rank < 5 else _SHORT
        shape.append(rng.choice([e for e in extents if e <= room] or [e for e in _SHORT + _MEDIUM if e <= room]))
    rng.shuffle(shape)
    if shape and rng.randrange(40) == 39:
        shape[rng.randrange(rank)] = 0
    return tuple(shape)


def random_dtype(rng: Random, *, x64: bool = False) -> str:
    """Mostly the common types, and any other that kernels support a third of the time."""
    if rng.randrange(3) < 2:
        common = ("float32", "float32", "float32", "bfloat16", "bfloat16", "float16", "int32")
        return rng.choice(common + ("float64", "float64", "int64") * x64)
    kind = rng.choice(("bool", "int", "uint", "float"))
    return rng.choice([dtype.name for dtype in DTYPES if dtype.kind == kind and (x64 or dtype.bits < 64)])
