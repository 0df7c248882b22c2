"""A key and its place are packed into one *word*, so that equal keys keep their order and the place comes along."""

import math
from collections.abc import Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32, F64, I32, NO_VALUE, U32, U64
from fusetrace.ir.index import ZERO, Guard, ceil_div, of
from fusetrace.ir.nodes import Gather, Node, Pad, Shape, coordinates, position_var
from fusetrace.ir.reducers import simple
from fusetrace.ir.whole_kernels import Sort
from fusetrace.tracer.equation import Equation, Inexpressible
from fusetrace.tracer.sorting.keys import (
    decoded,
    halves,
    key_of,
    key_with_ties,
    places,
    sortable_type,
    unique_code,
    value_of,
    with_number,
)

_LONGEST_ROW = 1 << 18
"""A sorting network's work for each element grows with the row, and that of XLA's radix sort does not."""
_LONGEST_NARROW_ROW = 1 << 15
_MOST_ELEMENTS = 1 << 30
"""A row's padding may double them."""
_LEAST_CHUNK = 4
_LONGEST_SORTED_WHOLE, _FEW_ELEMENTS = 512, 1 << 17
"""For a `top_k` within either limit, one sort is quicker than the three kernels that narrow it."""
_LONGEST_SORTED_ALONE = 2048


def sort(b: Builder, eq: Equation) -> Sequence[int]:
    axis, shape = int(eq.params["dimension"]), eq.shape
    if any(b[each].shape != eq.logical_shape for each in eq.operands):
        raise Inexpressible("it sorts PRNG keys")
    if shape[axis] <= 1 or 0 in shape:
        return eq.operands
    # XLA's radix sort of a lone row takes only one pass for each byte of the keys.
    is_lone_and_narrow = math.prod(shape) == shape[axis] and b[eq.operands[0]].dtype.bits <= 16
    if (
        shape[axis] > (_LONGEST_NARROW_ROW if is_lone_and_narrow else _LONGEST_ROW)
        or math.prod(shape) >= _MOST_ELEMENTS
    ):
        raise Inexpressible("it is a library call")
    rows = [_as_rows(b, each, axis) for each in eq.operands]
    if len(rows) == 1:
        results = [_sorted_alone(b, eq, rows[0])]
    else:
        keys = (key_with_ties(b, _sortable(b, each)) for each in rows[: int(eq.params["num_keys"])])
        order = _order(b, eq, [half for key in keys for half in halves(b, key)], shape[axis])
        results = [_take(b, each, order) for each in rows]
    return [_from_rows(b, each, shape, axis) for each in results]


def top_k(b: Builder, eq: Equation) -> Sequence[int]:
    (operand,), count, shape = eq.operands, int(eq.params["k"]), eq.shape
    axis, dtype = int(eq.params.get("axis", -1)) % len(shape), b[operand].dtype
    if 0 in shape:
        return [b.constant(0, shape, each) for each in (dtype, I32)]
    length = b[operand].shape[axis]
    is_too_long = length > _LONGEST_ROW and (
        dtype.bits == 64 or count * length > _LONGEST_ROW**2 // 4 or 16 * count > length
    )
    if is_too_long or b[operand].size >= (2**31 if 16 * count <= length else _MOST_ELEMENTS) or length == 1:
        raise Inexpressible("it is a library call")
    rows = _as_rows(b, operand, axis)
    key = b.map("not", key_of(b, _sortable(b, rows)))
    if dtype.bits == 64:
        order = _order(b, eq, halves(b, key), count)
        values = _take(b, rows, order)
    else:
        least, order = _least(b, eq, key, count)
        values = b.convert(value_of(b, b.map("not", least), sortable_type(dtype)), dtype)
    return [_from_rows(b, each, shape, axis) for each in (values, order)]


def _sortable(b: Builder, x: int) -> int:
    return b.convert(x, sortable_type(b[x].dtype))


def _sorted_alone(b: Builder, eq: Equation, x: int) -> int:
    """With nothing beside the values, no word needs room for a place."""
    dtype, length = b[x].dtype, b[x].shape[-1]
    if dtype.is_float:
        code = unique_code(b, b.convert(x, F64 if dtype == F64 else F32))
        return b.convert(decoded(b, _sort(b, eq, code, length)), dtype)
    key = key_of(b, _sortable(b, x))
    words = _sort(b, eq, b.convert(key, U64 if dtype.bits == 64 else U32), length)
    return b.convert(value_of(b, b.convert(words, b[key].dtype), sortable_type(dtype)), dtype)


def _order(b: Builder, eq: Equation, keys: Sequence[int], count: int) -> int:
    """The places of the first elements. Each key has a stable sort of its own, from the least significant on."""
    order = None
    for number, key in reversed(list(enumerate(keys))):
        key = key if order is None else _take(b, key, order)
        _, own = _sorted_with_places(
            b, eq, key, places(b, key, I32), b[key].shape[-1], b[key].shape[-1] if number else count
        )
        order = own if order is None else _take(b, order, own)
    assert order is not None
    return order


def _sorted_with_places(b: Builder, eq: Equation, key: int, place: int, length: int, count: int) -> tuple[int, int]:
    """The `count` least keys and their places, which are below `length`."""
    place_bits = (length - 1).bit_length()
    word, shift = (U32, place_bits) if b[key].dtype.bits + place_bits <= 32 else (U64, 32)
    words = b.map("or", with_number(b, "shift_left", b.convert(key, word), shift), b.convert(place, word))
    if count == 1:
        (least,) = b.reduce(simple("min", word), [words], [len(b[key].shape) - 1])
        words = b.reshape(least, (*b[least].shape, 1))
    else:
        words = _sort(b, eq, words, count)
    keys = b.convert(with_number(b, "shift_right_logical", words, shift), b[key].dtype)
    return keys, b.convert(with_number(b, "and", words, (1 << shift) - 1), I32)


def _least(b: Builder, eq: Equation, key: int, count: int) -> tuple[int, int]:
    """The `count` least keys of each row, and their places.

    They all lie in the `count` chunks that have the least minima. So one pass over a long row, fused with what makes
    it, leaves two short ones to choose from.
    """
    *batch, length = b[key].shape
    chunk = 1 << round(math.log2(length / count) / 2)
    is_short = length <= _LONGEST_SORTED_WHOLE or (length <= _LONGEST_SORTED_ALONE and b[key].size <= _FEW_ELEMENTS)
    if count == 1 or chunk < _LEAST_CHUNK or is_short:
        return _sorted_with_places(b, eq, key, places(b, key, I32), length, count)
    # Padding comes last, so it loses a tie with any element.
    whole = (*batch, ceil_div(length, chunk) * chunk)
    greatest, index = b.constant((1 << b[key].dtype.bits) - 1, whole, b[key].dtype), coordinates(whole)
    guards = (Guard(index[-1], 0, length),)
    padded = b.add(Pad(shape=whole, dtype=b[key].dtype, operands=(key, greatest), index=index, guards=guards))
    chunks = b.convert(b.reshape(padded, (*batch, whole[-1] // chunk, chunk)), U32)
    (minima,) = b.reduce(simple("min", U32), [chunks], [len(batch) + 1])
    _, chosen = _least(b, eq, b.convert(minima, b[key].dtype), count)

    shape = (*batch, count * chunk)
    *rows, column = coordinates(shape)
    starts = b.view(chosen, shape, (*rows, column // chunk))
    operands, limit = (padded, starts), whole[-1] // chunk
    index = (*rows, of(position_var(0, limit)) * chunk + column % chunk)
    candidates = b.add(Gather(shape=shape, dtype=b[key].dtype, operands=operands, index=index, limits=(limit,)))
    place = b.map("add", with_number(b, "mul", starts, chunk), b.iota(shape, column % chunk))
    return _sorted_with_places(b, eq, candidates, place, whole[-1], count)


def _sort(b: Builder, eq: Equation, words: int, count: int) -> int:
    call = Sort(
        shape=(), dtype=NO_VALUE, operands=(words,), primitive=eq.name, role="library", params="",
        serial=next(eq.importer.serials), count=count,
    )  # fmt: skip
    return b.result(b.add(call), 0, Node(shape=(*b[words].shape[:-1], count), dtype=b[words].dtype))


def _take(b: Builder, x: int, order: int) -> int:
    shape, length = b[order].shape, b[x].shape[-1]
    index = (*coordinates(shape)[:-1], of(position_var(0, length)))
    return b.add(Gather(shape=shape, dtype=b[x].dtype, operands=(x, order), index=index, limits=(length,)))


def _row_axes(shape: Shape, axis: int) -> list[int]:
    """The sorted axis goes last, and others of extent 1 are left out."""
    return [*(each for each, extent in enumerate(shape) if each != axis and extent > 1), axis]


def _as_rows(b: Builder, x: int, axis: int) -> int:
    axes = _row_axes(b[x].shape, axis)
    shape = [b[x].shape[each] for each in axes]
    at = dict(zip(axes, coordinates(shape), strict=True))
    return b.view(x, shape, [at.get(each, ZERO) for each in range(len(b[x].shape))])


def _from_rows(b: Builder, rows: int, shape: Shape, axis: int) -> int:
    return b.view(rows, shape, [coordinates(shape)[each] for each in _row_axes(shape, axis)])
