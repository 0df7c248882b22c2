"""Which values of a row wait on chip while its reductions finish, and which are made again afterwards."""

import math
from dataclasses import dataclass

from fusetrace.ir.ops import OPS
from fusetrace.ir.section import Apply, Folded, Load, Store, Value
from fusetrace.passes.broadcast import Broadcast
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.ir.schedule import held_axes

_REPEATABLE_COSTS = (30.0, 7.0, 1.0)
"""Keep the fewest bytes and repeat all but the dearest ops; or keep what `tanh`, `log` and the like give; or repeat
only the plainest ops."""


@dataclass(frozen=True)
class Keep:
    kept: tuple[int, ...]
    busiest: tuple[int, ...]
    """The most that are kept at one time."""
    repeated: tuple[int, ...]
    """Each value, once for every time that it is computed or loaded again."""


def instructions(value: Value) -> float:
    """About how many it takes to compute one element."""
    if not isinstance(value, Apply):
        return 0.0
    if value.op in ("convert", "neg", "abs"):
        return {4: 6.0, 8: 2.0}.get(value.dtype.bits, 0.0) if value.dtype.is_float else 1.0
    is_double = value.dtype.bits == 64 and value.op != "threefry"
    return OPS[value.op].cost * (2.0 if is_double else 1.0) + (value.dtype.bits < 32)


def row_values(broadcast: Broadcast) -> frozenset[int]:
    """The values that vary along a row, and so take room in proportion to its length."""
    held = held_axes(broadcast.section)
    values = enumerate(zip(broadcast.section.values, broadcast.varies, strict=True))
    return frozenset(number for number, (value, axes) in values if not isinstance(value, Folded) and held & set(axes))


def shared_loads(broadcast: Broadcast) -> frozenset[int]:
    """Those that vary over fewer axes than another, such as a weight, and so come back from the cache."""
    ranks = {value_id: len(broadcast.varies[value_id]) for value_id, _ in broadcast.section.of_kind(Load)}
    widest = max(ranks.values(), default=0)
    return frozenset(value_id for value_id, rank in ranks.items() if rank < widest)


def fold_depths(broadcast: Broadcast) -> list[int]:
    """For each value, how many folds in a row come before its own work can start."""
    values = broadcast.section.values
    depths: list[int] = []
    for value in values:
        depths.append(max((depths[each] + isinstance(values[each], Folded) for each in value.operands), default=0))
    return depths


def ways_to_keep(broadcast: Broadcast) -> list[Keep]:
    """Those worth trying. There are none if the section waits for no fold."""
    costs = _REPEATABLE_COSTS if held_axes(broadcast.section) else ()
    keeps = (choose_kept(broadcast, cost) for cost in costs)
    return list({keep.kept: keep for keep in keeps}.values())


def choose_kept(broadcast: Broadcast, dearest: float) -> Keep:
    """The fewest bytes to keep, such that no op of more than `dearest` instructions runs twice."""
    section, rows, depths = broadcast.section, row_values(broadcast), fold_depths(broadcast)
    held = held_axes(section)
    sinks = [value_id for value_id, value in enumerate(section.values) if isinstance(value, Store | Folded)]
    shared = shared_loads(broadcast)

    def price(value_id: int) -> int:
        row = math.prod(axis.extent for axis in broadcast.varies[value_id] if axis in held)
        return row * section.values[value_id].dtype.bits

    def can_repeat(value_id: int) -> bool:
        value = section.values[value_id]
        return value_id in shared if isinstance(value, Load) else instructions(value) <= dearest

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


def combine_cost(fold: Folded) -> float:
    """The instructions that one application of the reducer takes."""
    return max(1.0, sum(OPS[op].cost for node in fold.reducer.body.nodes if (op := getattr(node, "op", None))))
