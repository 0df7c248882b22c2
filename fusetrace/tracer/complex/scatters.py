"""Complex scatters that replace an element, or combine both of its parts at once.

Where indices may repeat, an element must not end with the real part of one update and the imaginary part of another.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from fusetrace import compat
from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32, U32, U64
from fusetrace.ir.nodes import Graph
from fusetrace.ir.reducers import simple
from fusetrace.tracer.complex.values import join, split
from fusetrace.tracer.equation import Equation, Inexpressible
from fusetrace.tracer.indexing import Access, read, scatter_access, write
from fusetrace.tracer.reductions import position_along


def scatter(b: Builder, eq: Equation) -> int:
    array, _, updates = eq.operands
    if b[updates].size == 0:
        return array
    combiner = _combiner(eq)
    old, new = split(b, array), split(b, updates)
    elements, valid, unique = scatter_access(b, eq, old[0], new[0])
    if combiner and not unique:
        if eq.dtype == F32:
            return _combine_as_words(b, old, new, valid, elements, combiner)
        return _combine_in_rounds(b, eq, read(b, _positions(b, old[0]), elements), valid)
    if combiner:
        updates = join(b, b.inline(combiner, [*(read(b, part, elements) for part in old), *new]))
    elif not unique:
        valid = _last_updates(b, b[old[0]].shape, valid, elements)
    pairs, _, _ = scatter_access(b, eq, array, updates)
    return write(b, array, updates, b.broadcast(valid, pairs.shape, range(len(elements.shape))), pairs, None, True)


def _combiner(eq: Equation) -> Graph | None:
    """From the parts of the old element and of the update to those of the new one. None if the update replaces it."""
    if eq.params["update_jaxpr"] is None:
        return None
    if eq.params["update_consts"]:
        raise Inexpressible("its combining function closes over arrays")
    graph = eq.importer.scalar_graph(eq.params["update_jaxpr"], [eq.dtype] * 4)
    return None if graph.outputs == (2, 3) else graph


def _positions(b: Builder, like: int) -> int:
    return position_along(b, like, range(len(b[like].shape)))


def _last_updates(b: Builder, shape: Sequence[int], valid: int, access: Access) -> int:
    """Whether each update is the last valid one of its element."""
    numbers = _positions(b, valid)
    dtype = b[numbers].dtype
    last = write(b, b.constant(-1, shape, dtype), numbers, valid, access, simple("max", dtype).body, False)
    return b.compare("eq", read(b, last, access), numbers)


def _combine_as_words(
    b: Builder, old: Sequence[int], new: Sequence[int], valid: int, access: Access, combiner: Graph
) -> int:
    """A complex64 fits in the 64-bit word that one atomic operation updates."""
    body = Builder()
    words = body.input((), U64), body.input((), U64)
    combined = body.inline(combiner, [part for word in words for part in _unpack(body, word)])
    on_words = body.graph([_pack(body, combined)])
    return join(b, _unpack(b, write(b, _pack(b, old), _pack(b, new), valid, access, on_words, False)))


def _pack(b: Builder, parts: Sequence[int]) -> int:
    low, high = (b.convert(b.map("bitcast", part, dtype=U32), U64) for part in parts)
    return b.map("or", low, b.map("shift_left", high, b.full_like(high, 32)))


def _unpack(b: Builder, word: int) -> list[int]:
    halves = word, b.map("shift_right_logical", word, b.full_like(word, 32))
    return [b.map("bitcast", b.convert(half, U32), dtype=F32) for half in halves]


def _combine_in_rounds(b: Builder, eq: Equation, addresses: int, valid: int) -> int:
    """No atomic operation updates a complex128, so each round applies the first waiting update of every element."""
    combine = jax.vmap(jaxpr_as_fun(compat.close_jaxpr(eq.params["update_jaxpr"])))
    size, count = math.prod(eq.logical_shape), b[valid].size

    def in_rounds(array: Any, updates: Any, addresses: Any, valid: Any) -> Any:
        updates, addresses = updates.ravel(), addresses.ravel()

        def one_round(state: tuple[Any, Any]) -> tuple[Any, Any]:
            flat, waiting = state
            numbers = jnp.arange(count)
            first = jnp.full(size, count, numbers.dtype).at[addresses].min(jnp.where(waiting, numbers, count))
            chosen = first[addresses] == numbers
            (combined,) = combine(flat[addresses], updates)
            flat = flat.at[jnp.where(chosen, addresses, size)].set(combined, mode="drop", unique_indices=True)
            return flat, waiting & ~chosen

        flat, _ = lax.while_loop(lambda state: state[1].any(), one_round, (array.ravel(), valid.ravel()))
        return flat.reshape(array.shape)

    types = [jax.ShapeDtypeStruct(b[node].shape, b[node].dtype.numpy) for node in (addresses, valid)]
    with eq.eqn.ctx.manager, jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(in_rounds)(eq.operand_aval(0), eq.operand_aval(2), *types)
    return eq.importer.inline(jaxpr, [eq.operands[0], eq.operands[2], addresses, valid])[0]
