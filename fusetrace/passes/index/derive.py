"""Derive every address and guard from the loop variables of a schedule, by substitution."""

from collections.abc import Mapping
from dataclasses import replace

from fusetrace.ir.addressed import Addressed, StagedCopy
from fusetrace.ir.index import Guard, Index, Var, of, open_guards
from fusetrace.ir.loops import Loops, number_of
from fusetrace.ir.schedule import Scheduled, folded_by
from fusetrace.ir.section import (
    Access,
    Buffer,
    FoldValue,
    Indexed,
    Load,
    ReduceValue,
    ScanValue,
    ScatterStore,
    Section,
    Store,
    StoreParts,
    Value,
    substituted,
)
from fusetrace.passes.index.loops import make_loops
from fusetrace.passes.index.staging import stage
from fusetrace.passes.index.vectorise import vectorise

_LARGEST_INT = 2**31 - 1


def derive_indices(scheduled: Scheduled) -> Addressed:
    return address(scheduled, make_loops(scheduled.section, scheduled.schedule), {})


def address(scheduled: Scheduled, loops: Loops, in_tiles: Mapping[int, tuple[Buffer, Index]]) -> Addressed:
    """`in_tiles` has the accesses, by value id, that go to a place in a tile. All its elements exist."""
    section, schedule = scheduled.section, scheduled.schedule
    axes, nesting = loops.axis_values(), loops.serial + loops.unrolled
    values: list[Value] = []
    levels: list[tuple[Var, ...]] = []
    copies: list[StagedCopy] = []
    for value_id, original in enumerate(section.values):
        value = substituted(original, axes) if isinstance(original, Indexed) else original
        if isinstance(value, Access) and value_id in in_tiles:
            value = replace(value, buffer=in_tiles[value_id][0], index=in_tiles[value_id][1])
        elif isinstance(value, Access) and isinstance(original, Access):
            value = replace(value, guards=open_guards([*value.guards, *_within_tilings(original, loops)]))
            if value_id in schedule.staged:
                tile, value = stage(original, loops, f"tile{len(copies)}")
                copies.append(tile)
        varying = {var for operand in value.operands for var in levels[operand]}
        if value_id in in_tiles:
            varying.update(loops.serial)  # At the same address, the next step may find another tile.
        if isinstance(original, ScatterStore):
            # Each repeat counts, also one of the same value at the same address.
            varying |= {var for axis in original.axes for var in axes[axis].variables}
        if isinstance(value, Store) and isinstance(original, Store) and value_id not in in_tiles:
            value = _written_once(value, original, section, loops, varying)
        if isinstance(value, Indexed):
            varying |= value.variables
        if isinstance(value, FoldValue):
            folded = {
                var for piece in ("step", "rep", "lane") for var in loops.of_piece(piece, folded_by(schedule, value))
            }
            masks = {var for number in folded_by(schedule, value) for var in loops.positions[number].variables}
            # A shifted row's mask varies with the row, even where its elements do not.
            varying = varying | masks if isinstance(value, ScanValue) else (varying | masks) - folded
        values.append(value)
        levels.append(tuple(var for var in nesting if var in varying))

    accesses = {value_id: value for value_id, value in enumerate(values) if isinstance(value, Access)}
    # A run-time position or a scatter's mask that differs among a vector's elements breaks the vector up.
    scattered = {
        value_id: {var for operand in access.operands[isinstance(access, Store) :] for var in levels[operand]}
        for value_id, access in accesses.items()
    }
    elements = {
        value_id: tuple(var for var in loops.unrolled if var not in scattered[value_id]) for value_id in accesses
    }
    vectors = vectorise(accesses, elements)
    indices = [*loops.positions, *(tile.outside.base for tile in copies)]
    indices += [guard.index for tile in copies for guard in tile.guards]
    indices += [loops.size.overlap.regular] if loops.size and loops.size.overlap else []
    indices += [loops.has_step(step, 1).index for step in loops.serial]
    for value in values:
        if isinstance(value, Indexed):
            indices += [value.index, *(guard.index for guard in value.guards)]
    is_wide = any(map(_needs_64_bits, indices)) or any(
        each.buffer.size > _LARGEST_INT - 256 for each in accesses.values()
    )
    indexed = replace(section, values=tuple(values))
    return Addressed(scheduled, loops, indexed, tuple(levels), tuple(vectors), tuple(copies), is_wide)


def _within_tilings(access: Access, loops: Loops) -> list[Guard]:
    """Only a tiling's outermost axis overshoots, so a load that does not use it is always in bounds."""
    tilings = enumerate(loops.schedule.tilings)
    if isinstance(access, Load):
        numbers = [number for number, tiling in tilings if tiling.axes[0] in access.variables]
    else:
        numbers = [
            number for number, tiling in tilings if isinstance(access, Store) and set(tiling.axes) & set(access.axes)
        ]
    return [guard for number in numbers for guard in loops.inside(number)]


def _written_once(store: Store, original: Store, section: Section, loops: Loops, varying: set[Var]) -> Store:
    """Of all the threads that hold an element, let only the first write it."""
    schedule, axes = loops.schedule, loops.axis_values()
    total = section.values[store.operands[0]]
    shared_out = (
        folded_by(schedule, total)
        if isinstance(store, StoreParts) and store.parts and isinstance(total, ReduceValue)
        else []
    )
    zeros: list[Index] = []
    for number, tiling in enumerate(schedule.tilings):
        missing = [axis for axis in tiling.axes if axis not in original.axes]
        if len(missing) < len(tiling.axes):
            zeros += [axes[axis] for axis in missing]
        else:
            zeros += [of(loops.var(number, piece)) for piece in ("step", "rank", "rep", "thread", "lane")]
            zeros += [] if number in shared_out else [of(loops.var(number, "block"))]
    guards = [guard for index in zeros for guard in _is_zero(index)]
    # If the store does not otherwise vary over a loop, it is placed outside that loop, and needs no guard for it.
    used = (
        varying
        | store.variables
        | {var for guard in guards if not guard.index.is_linear for var in guard.index.variables}
    )
    unneeded = {Guard(of(var), 0, 1) for var in (*loops.serial, *loops.unrolled) if var not in used}
    index = store.index
    if isinstance(store, StoreParts) and store.parts:
        index += number_of(loops.of_piece("block", shared_out)) * (store.buffer.size // store.parts)
    return replace(
        store, index=index, guards=open_guards([*store.guards, *(each for each in guards if each not in unneeded)])
    )


def _is_zero(index: Index) -> list[Guard]:
    if index.constant == 0 and all(factor > 0 for _, factor in index.terms):
        return [Guard(Index(((atom, 1),)), 0, 1) for atom, _ in index.terms]
    return [Guard(index, 0, 1)]


def _needs_64_bits(index: Index) -> bool:
    """Whether any partial sum might overflow, here or under a division."""
    terms = [factor * max(atom.high, 1) for atom, factor in index.terms]
    reach = abs(index.constant) + max(sum(each for each in terms if each > 0), -sum(each for each in terms if each < 0))
    operands = (atom.operand for atom, _ in index.terms if not isinstance(atom, Var))
    return reach > _LARGEST_INT - 256 or any(map(_needs_64_bits, operands))
