"""Vector accesses, proved from final addresses.

Accesses that lie side by side in one thread are joined into a `VectorAccess`. That is moved in the widest chunks to
which its start is provably aligned.
"""

import itertools
from collections.abc import Iterator, Sequence

from fusetrace.ir.addressed import VectorAccess
from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import ZERO, Guard, Index, Var, constant, of, open_guards, weighted_sum
from fusetrace.ir.section import Access, ScatterStore, Store

_LARGEST_GAP = 4
"""A load may skip elements, up to this stride."""
_LARGEST_ACCESS_BITS = 1024


def vectorise(accesses: dict[int, Access], elements: dict[int, tuple[Var, ...]]) -> list[VectorAccess]:
    """Puts each access into exactly one vector access.

    `elements` gives, for each access, the variables of a thread along which its vector may run.
    """
    alike: dict[object, list[int]] = {}
    for value_id, access in accesses.items():
        innermost = _by_stride(access.index, elements[value_id])[:1]
        steady = tuple(guard for guard in access.guards if guard.index.variables.isdisjoint(innermost))
        guards, positions = (
            (access.guards, access.operands[1:]) if isinstance(access, Store) else (steady, access.operands)
        )
        alike.setdefault(
            (type(access), access.buffer, access.index.terms, guards, elements[value_id], positions), []
        ).append(value_id)
    vectors = []
    for value_ids in alike.values():
        unrolled = elements[value_ids[0]]
        for members in _neighbourhoods({value_id: accesses[value_id] for value_id in value_ids}):
            together = _widest_vector(members, unrolled) if len(members) > 1 else None
            if together and together.width > 1:
                vectors.append(together)
            else:
                vectors += [_widest_vector({value_id: access}, unrolled) for value_id, access in members.items()]
    return vectors


def _by_stride(index: Index, unrolled: Sequence[Var]) -> list[Var]:
    return sorted((var for var in unrolled if index.stride(var)), key=lambda var: abs(index.stride(var) or 0))


def _neighbourhoods(accesses: dict[int, Access]) -> Iterator[dict[int, Access]]:
    members: dict[int, Access] = {}
    first = last = 0
    for value_id, access in sorted(accesses.items(), key=lambda item: item[1].index.constant):
        offset = access.index.constant
        if members and (offset - last > _LARGEST_GAP or (offset - first) * access.dtype.bits > 2 * VECTOR_BITS):
            yield members
            members = {}
        first, last = first if members else offset, offset
        members[value_id] = access
    yield members


def _widest_vector(members: dict[int, Access], unrolled: Sequence[Var]) -> VectorAccess:
    """Lets the vector run along more of a thread's variables, by rising stride, while that makes its chunks wider."""
    first = next(iter(members.values()))
    order = _by_stride(first.index, unrolled)
    best = _vector(members, ()) or _scalar_access(members)
    reach = 1
    for count, var in enumerate(order, start=1):
        stride = abs(first.index.stride(var) or 0)
        if stride > max(reach, _LARGEST_GAP) or stride * var.extent * first.dtype.bits > _LARGEST_ACCESS_BITS:
            break
        reach = stride * var.extent
        vector = _vector(members, tuple(order[:count]))
        if vector and (vector.width, not vector.realign) > (best.width, not best.realign):
            best = vector
        if best.width * first.dtype.bits == VECTOR_BITS:
            break
    return best


def _scalar_access(members: dict[int, Access]) -> VectorAccess:
    value_id, access = next(iter(members.items()))
    return VectorAccess(access.buffer, access.index, (), ((value_id, ZERO),), ((0, 1),), access.guards)


def _vector(members: dict[int, Access], elements: tuple[Var, ...]) -> VectorAccess | None:
    """None where nothing wider than one element can be proved."""
    first = next(iter(members.values()))
    is_store, bits = isinstance(first, Store), first.dtype.bits
    if isinstance(first, ScatterStore) and bits < 8:
        return None  # Another update may share the byte.
    within = weighted_sum((of(var), first.index.stride(var) or 0) for var in elements)
    start = Index((first.index - within).terms)
    points = [
        dict(zip(elements, point, strict=True)) for point in itertools.product(*(range(var.extent) for var in elements))
    ]
    touched = [within.evaluate(point) + access.index.constant for access in members.values() for point in points]

    width = VECTOR_BITS // bits
    while (residue := start.residue(width)) is None:
        width //= 2
    realign = 0
    wanted = min(VECTOR_BITS // bits, 1 << len(set(touched)).bit_length() - 1)
    # A load from a tile takes no more than it needs, since the rest may be unwritten padding.
    if not is_store and not first.buffer.is_tile and width * bits < 32 <= wanted * bits // 2 and bits >= 8:
        realign = width = wanted
        origin = min(touched)
    else:
        origin = min(touched) - (min(touched) + residue) % width
    offsets = {offset - origin for offset in touched}
    is_strict = is_store or first.buffer.is_tile
    chunks = _exact_chunks(offsets, width) if is_strict else _covering_chunks(offsets, width, shrink=not realign)
    if max(size for _, size in chunks) == 1 or (is_store and len(offsets) < len(touched)):
        return None

    shared = [guard for guard in first.guards if all(guard in access.guards for access in members.values())]
    steady = [guard for guard in shared if guard.index.variables.isdisjoint(elements)]
    is_exact = all(len(access.guards) == len(steady) for access in members.values()) and not realign
    if first.buffer.is_tile and not is_store and not is_exact:
        return None
    is_exact &= sum(size for _, size in chunks) == len(offsets) or first.buffer.size % width == 0
    guards = open_guards([*steady, *(weaker for guard in shared if (weaker := _for_some_element(guard, elements)))])
    placed = tuple((value_id, within + (access.index.constant - origin)) for value_id, access in members.items())
    return VectorAccess(first.buffer, start + origin, elements, placed, chunks, guards, is_exact, realign)


def _for_some_element(guard: Guard, elements: Sequence[Var]) -> Guard | None:
    """A guard on the whole vector, which holds wherever this one holds for any of its elements."""
    strides = [guard.index.stride(var) for var in elements]
    if None in strides:
        return None
    within = weighted_sum((of(var), stride or 0) for var, stride in zip(elements, strides, strict=True))
    return Guard(guard.index - within, guard.start - within.high, guard.stop - within.low)


def for_every_element(guards: Sequence[Guard], elements: Sequence[Var]) -> tuple[Guard, ...]:
    """Guards on the whole vector, which hold where these hold for all of its elements."""
    every = []
    for guard in guards:
        is_linear = all(guard.index.stride(var) is not None for var in elements)
        values = [(0, var.high) if is_linear else range(var.extent) for var in elements]
        for point in itertools.product(*values):
            every.append(guard.substitute({var: constant(value) for var, value in zip(elements, point, strict=True)}))
    return open_guards(every)


def _covering_chunks(offsets: set[int], width: int, *, shrink: bool) -> tuple[tuple[int, int], ...]:
    chunks = []
    for start in sorted({offset - offset % width for offset in offsets}):
        inside = [offset for offset in offsets if start <= offset < start + width]
        size = 1 << (min(inside) ^ max(inside)).bit_length() if shrink else width
        chunks.append((min(inside) - min(inside) % size, size))
    return tuple(chunks)


def _exact_chunks(offsets: set[int], width: int) -> tuple[tuple[int, int], ...]:
    chunks, remaining = [], set(offsets)
    while remaining:
        start, size = min(remaining), width
        while start % size or not remaining.issuperset(range(start, start + size)):
            size //= 2
        chunks.append((start, size))
        remaining.difference_update(range(start, start + size))
    return tuple(chunks)
