"""Which values of a row wait on chip while its reductions finish, and which are made again afterwards."""

import math
from typing import NamedTuple

from fusetrace.ir.analyses import Broadcast
from fusetrace.ir.ops import OPS
from fusetrace.ir.section import FoldValue, Load, Store
from fusetrace.ir.target import Target
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.recomputation import budgets_on_chip, instructions


class Keep(NamedTuple):
    kept: tuple[int, ...]
    busiest: tuple[int, ...]
    """The most that are kept at one time."""
    repeated: tuple[int, ...]
    """Each value, once for every time that it is computed or loaded again."""


def row_values(broadcast: Broadcast) -> frozenset[int]:
    """The values that vary along a row, and so take room in proportion to its length."""
    persistent = broadcast.section.persistent_axes
    values = enumerate(zip(broadcast.section.values, broadcast.varies, strict=True))
    return frozenset(
        number for number, (value, axes) in values if not isinstance(value, FoldValue) and persistent & set(axes)
    )


def shared_loads(broadcast: Broadcast) -> frozenset[int]:
    """Those that vary over fewer axes than another, such as a weight, and so come back from the cache."""
    ranks = {value_id: len(broadcast.varies[value_id]) for value_id, _ in broadcast.section.of_kind(Load)}
    widest = max(ranks.values(), default=0)
    return frozenset(value_id for value_id, rank in ranks.items() if rank < widest)


def ways_to_keep(broadcast: Broadcast, target: Target) -> list[Keep]:
    """Those worth trying. There are none if the section has no persistent fold."""
    if not broadcast.section.persistent_axes:
        return []
    costs = {instructions(broadcast.section.values[value_id]) for value_id in row_values(broadcast)}
    # Budgets that allow the same ops give the same choice.
    most_instructions = (max((cost for cost in costs if cost <= most), default=0) for most in budgets_on_chip(target))
    keeps = (choose_kept(broadcast, cost) for cost in dict.fromkeys(most_instructions))
    return list({keep.kept: keep for keep in keeps}.values())


def choose_kept(broadcast: Broadcast, most_instructions: float) -> Keep:
    """The fewest bytes to keep, such that no op of more than `most_instructions` instructions runs twice."""
    section, rows, depths = broadcast.section, row_values(broadcast), broadcast.section.fold_depths()
    persistent = section.persistent_axes
    sinks = [value_id for value_id, value in enumerate(section.values) if isinstance(value, Store | FoldValue)]
    shared = shared_loads(broadcast)

    def price(value_id: int) -> int:
        row = math.prod(axis.extent for axis in broadcast.varies[value_id] if axis in persistent)
        return row * section.values[value_id].dtype.bits

    def can_repeat(value_id: int) -> bool:
        value = section.values[value_id]
        return value_id in shared if isinstance(value, Load) else instructions(value) <= most_instructions

    def needed(depth_range: range, stop: set[int]) -> list[int]:
        roots = [each for sink in sinks if depths[sink] in depth_range for each in section.values[sink].operands]
        return section.upstream(roots, lambda value_id: value_id not in rows or value_id in stop)

    last = max(depths[sink] for sink in sinks)
    kept: set[int] = set()
    waiting: set[int] = set()
    busiest: set[int] = set()
    seen: set[int] = set()
    repeated: list[int] = []
    for depth in range(last + 1):
        computed = needed(range(depth, depth + 1), waiting)
        repeated += [value_id for value_id in computed if value_id in seen]
        seen.update(computed)
        at_hand = waiting.union(computed)
        later = needed(range(depth + 1, last + 1), set())
        operands = {
            value_id: [each for each in section.values[value_id].operands if each in rows]
            for value_id in later
            if value_id not in seen or can_repeat(value_id)
        }
        prices = {value_id: price(value_id) for value_id in later if value_id in at_hand}
        wanted = {each for sink in sinks if depths[sink] > depth for each in section.values[sink].operands} & rows
        waiting = cheapest_cut(operands, prices, wanted)
        kept |= waiting
        busiest = max(busiest, waiting, key=lambda values: sum(map(price, values)))
    return Keep(tuple(sorted(kept)), tuple(sorted(busiest)), tuple(repeated))


def combine_cost(fold: FoldValue) -> float:
    """The instructions that one application of the reducer takes."""
    return max(1.0, sum(OPS[op].cost for node in fold.reducer.body.nodes if (op := getattr(node, "op", None))))
