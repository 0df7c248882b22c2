"""Tiles in shared memory, through which an access is copied in its own order and used in the threads' order."""

import math
from dataclasses import replace

from fusetrace.ir.addressed import StagedCopy
from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import (
    ZERO,
    Guard,
    Index,
    Quotient,
    Var,
    ceil_div,
    of,
    open_guards,
    round_up,
    unflatten,
    variable,
    weighted_sum,
)
from fusetrace.ir.loops import Loops, axes_at, number_of
from fusetrace.ir.schedule import tile_side
from fusetrace.ir.section import Access, Buffer, Store
from fusetrace.passes.index.vectorise import vectorise

_BANK_BITS = 32


def stage(access: Access, loops: Loops, name: str) -> tuple[StagedCopy, Access]:
    """The copy, and the access as the threads make it: to the tile, all of which is written."""
    tilings = loops.schedule.tilings
    order = sorted(range(len(tilings)), key=lambda number: -abs(access.index.stride(tilings[number].axes[-1]) or 1))
    extents = [tile_side(tilings[number]) for number in order]
    own = [number_of([loops.var(number, piece) for piece in ("rep", "thread", "lane")]) for number in order]
    corners = [loops.positions[number] - local for number, local in zip(order, own, strict=True)]

    def copy(width: int) -> tuple[StagedCopy, Access] | None:
        if math.prod(extents) % width:
            return None
        threads = loops.schedule.threads
        rep, element = Var("copy_rep", ceil_div(math.prod(extents), width * threads)), Var("copy_element", width)
        number = (of(rep) * threads + variable("thread", threads)) * width + of(element)
        local = unflatten(number, extents)
        positions = [corner + index for corner, index in zip(corners, local, strict=True)]
        in_tile = Guard(number, 0, math.prod(extents))
        exists = (guard for each, at in zip(order, positions, strict=True) for guard in loops.inside(each, at))
        guards = open_guards([in_tile, *map(_without_quotient, exists)])
        values = {
            axis: index
            for each, position in zip(order, positions, strict=True)
            for axis, index in axes_at(tilings[each], position).items()
        }
        layout = _TileLayout(extents, order, loops, access.dtype.bits, width)
        buffer = Buffer(name, access.dtype, layout.size, is_tile=True)
        outside = replace(access, index=access.index.substitute(values), guards=guards)
        inside = replace(access, buffer=buffer, index=layout.address(local), guards=open_guards([in_tile]))
        vectors = [vectorise({0: each}, {0: (element,)})[0] for each in (outside, inside)]
        if any(
            vector.chunks != ((0, width),) or vector.members[0][1] != of(element) or vector.realign
            for vector in vectors
        ):
            return None
        reps = (rep,) if rep.extent > 1 else ()
        within = open_guards(Guard(index, 0, extent) for index, extent in zip(own, extents, strict=True))
        used = replace(access, buffer=buffer, index=layout.address(tuple(own)), guards=within)
        return StagedCopy(isinstance(access, Store), reps, vectors[0], vectors[1], guards), used

    width = VECTOR_BITS // access.dtype.bits
    while (found := copy(width)) is None:
        width //= 2
    return found


def _without_quotient(guard: Guard) -> Guard:
    """`a <= e // k + r < b` is `k*a <= e + k*r < k*b`, which can be decided for a whole vector at once."""
    for atom, factor in guard.index.terms:
        if isinstance(atom, Quotient) and factor == 1:
            rest = guard.index - Index(((atom, 1),))
            return Guard(atom.operand + rest * atom.divisor, guard.start * atom.divisor, guard.stop * atom.divisor)
    return guard


class _TileLayout:
    """Row-major in the access's order. A transposed tile is padded, so that its columns spread over the banks."""

    def __init__(self, extents: list[int], order: list[int], loops: Loops, bits: int, width: int) -> None:
        self.extents = extents
        self.across = order.index(0) if order and order[-1] != 0 else None
        self.rows_per_pad = loops.schedule.tilings[0].lane if order else 1
        self.pad = max(width, _BANK_BITS // bits, loops.schedule.tilings[order[-1]].lane)
        self.strides = [1] * len(extents)
        size = 1
        for place in reversed(range(len(extents))):
            self.strides[place] = size
            size *= extents[place]
            if place == self.across:
                size += self.pad * ceil_div(extents[place], self.rows_per_pad)
        self.size = round_up(size * bits, VECTOR_BITS) // bits

    def address(self, local: tuple[Index, ...]) -> Index:
        padding = ZERO if self.across is None else local[self.across] // self.rows_per_pad * self.pad
        return weighted_sum(zip(local, self.strides, strict=True)) + padding
