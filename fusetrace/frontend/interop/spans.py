"""A PyTorch or CuPy argument as the compiler sees it: an aligned span of memory, and a layout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fusetrace.frontend.arguments import Arguments, StaticArguments
from fusetrace.frontend.interop.devices import ALIGNMENT, device_name
from fusetrace.frontend.interop.libraries import Library, Placement, library_of
from fusetrace.frontend.primitives.strided import Layout, StridedTree
from fusetrace.ir.dtypes import dtype_of

_SCALARS = (bool, int, float, complex, np.generic)


@dataclass(frozen=True)
class Span:
    shift: int
    """The bytes from the array's first element to the span's."""
    type: jax.ShapeDtypeStruct
    layout: Layout | None
    """None if the span is the array."""


@dataclass(frozen=True)
class Description:
    """A call's arguments, without their data."""

    library: Library
    ordinal: int
    """Of the device that the arrays are on."""
    spans: tuple[Span | None, ...]
    """For each leaf, in the order of `jax.tree.leaves((args, kwargs))`. A scalar has None."""
    abstract: Arguments
    """What to trace the function with."""


def describe(static: StaticArguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Description | None:
    """None if no array is PyTorch's or CuPy's. An argument that cannot be passed raises an error that names it."""
    dynamic = static.blanked(args, kwargs)
    if not any(library_of(type(leaf)) for leaf in jax.tree.leaves(dynamic)):
        return None
    named = [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(dynamic)]
    first, library = next((name, library) for name, leaf in named if (library := library_of(type(leaf))))
    placements = [None if isinstance(leaf, _SCALARS) else _place(name, leaf, library, first) for name, leaf in named]
    ordinal = next(placement.ordinal for placement in placements if placement)
    for (name, _), placement in zip(named, placements, strict=True):
        if placement and placement.ordinal != ordinal:
            raise ValueError(
                f"{first} is on {device_name(ordinal)} and {name} is on {device_name(placement.ordinal)}. "
                "The arrays of one call must be on one device."
            )
    spans = tuple(_span(placement) if placement else None for placement in placements)
    remaining = iter(spans)

    def abstract(argument: Any) -> StridedTree:
        leaves, structure = jax.tree.flatten(argument)
        own = [next(remaining) for _ in leaves]
        types = (span.type if span else leaf for span, leaf in zip(own, leaves, strict=True))
        return StridedTree(tuple(types), tuple(span.layout if span else None for span in own), structure)

    # Keywords are flattened in the order of their names.
    return Description(library, ordinal, spans, static.map_others(abstract, args, dict(sorted(kwargs.items()))))


def _name(path: Any) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])


def _place(name: str, leaf: Any, library: Library, first: str) -> Placement:
    if library_of(type(leaf)) is not library:
        kind = "JAX array" if isinstance(leaf, jax.Array) else f"{type(leaf).__module__}.{type(leaf).__name__}"
        raise TypeError(
            f"{first} is a {library.name} array and {name} is a {kind}. "
            "The other arguments of such a call must be the same library's arrays, scalars, or marked as static."
        )
    try:
        return library.place(leaf)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} {error}.") from None


def _span(array: Placement) -> Span:
    dtype, narrowed = array.dtype, jax.dtypes.canonicalize_dtype(array.dtype)
    if 0 in array.shape:
        return Span(0, jax.ShapeDtypeStruct(array.shape, narrowed), None)
    if dtype.kind in "iu":
        dtype = narrowed  # An integer's low half comes first, and is all that JAX keeps of it without x64.
    strides = [stride if extent > 1 else 0 for extent, stride in zip(array.shape, array.byte_strides, strict=True)]
    reaches = [stride * (extent - 1) for extent, stride in zip(array.shape, strides, strict=True)]
    start = array.address + sum(reach for reach in reaches if reach < 0)
    start -= start % ALIGNMENT
    end = array.address + sum(reach for reach in reaches if reach > 0) + dtype.itemsize

    word = math.gcd(dtype.itemsize if dtype == narrowed else 4, array.address, *strides)
    is_whole = word == dtype.itemsize and dtype_of(dtype).bits >= 8
    if is_whole and start == array.address and _is_row_major(array.shape, strides, word):
        return Span(0, jax.ShapeDtypeStruct(array.shape, dtype), None)
    steps, offset = tuple(stride // word for stride in strides), (array.address - start) // word
    span = jax.ShapeDtypeStruct(((end - start) // word,), dtype if is_whole else np.dtype(f"u{word}"))
    return Span(start - array.address, span, Layout(array.shape, steps, offset, None if is_whole else dtype))


def _is_row_major(shape: tuple[int, ...], strides: list[int], itemsize: int) -> bool:
    return all(
        extent == 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True))
    )
