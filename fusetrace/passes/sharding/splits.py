"""How an array is spread over devices, without reference to a mesh."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusetrace.ir.index import ceil_div
from fusetrace.ir.nodes import Shape


@dataclass(frozen=True)
class Split:
    """One axis, cut into equal shards. If they do not divide it, the last ones end in padding."""

    shard_of: tuple[int, ...] = ()
    """Each device's shard. It is empty for an axis that every device has whole."""

    def __bool__(self) -> bool:
        return bool(self.shard_of)

    @property
    def count(self) -> int:
        return max(self.shard_of, default=0) + 1

    def length(self, extent: int) -> int:
        return ceil_div(extent, self.count)

    def divides(self, extent: int) -> bool:
        return extent % self.count == 0

    def within(self, coarse: Split) -> Split | None:
        """Which part of its `coarse` shard each device's shard is; None if some shard lies in another."""
        if not coarse:
            return self
        parts, remainder = divmod(self.count, coarse.count)
        if remainder or tuple(shard // parts for shard in self.shard_of) != coarse.shard_of:
            return None
        return split_of([shard % parts for shard in self.shard_of])


WHOLE = Split()

Splits = tuple[Split, ...]
"""One for each axis of an array."""


def split_of(shard_of: Sequence[int]) -> Split:
    return Split(tuple(shard_of)) if any(shard_of) else WHOLE


def splits_of(sharding: Any, rank: int, devices: Sequence[Any]) -> Splits:
    # Every number of shards divides the number of devices, so this shape is cut evenly.
    slices = sharding.devices_indices_map((len(devices),) * rank)
    by_device = [[(cut.start or 0) // (cut.stop - cut.start) if cut.stop else 0 for cut in slices[d]] for d in devices]
    return tuple(map(split_of, zip(*by_device, strict=True)))


def local_shape(shape: Shape, splits: Splits) -> Shape:
    return tuple(split.length(extent) for extent, split in zip(shape, splits, strict=True))


def device_groups(across: Sequence[Split], fixed: Sequence[Split]) -> list[list[int]]:
    """Groups of devices that agree on their `fixed` shards and hold each `across` shard once, in shard order."""
    across, fixed = [split for split in across if split], [split for split in fixed if split]
    groups: dict[Any, dict[Any, int]] = defaultdict(dict)
    copies: Counter[Any] = Counter()
    for device in range(len(across[0].shard_of)):
        shared, own = (tuple(split.shard_of[device] for split in splits) for splits in (fixed, across))
        groups[shared, copies[shared, own]][own] = device
        copies[shared, own] += 1
    return [[group[shard] for shard in sorted(group)] for group in groups.values()]
