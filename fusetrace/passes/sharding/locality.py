"""Decides from a node's index whether each shard of the node reads a single shard of its operand."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusetrace.ir.index import Index, Var, ceil_div, of, variables_of
from fusetrace.ir.nodes import Shape, axis_vars, coordinates
from fusetrace.passes.sharding.splits import WHOLE, Split, Splits, local_shape, split_of


@dataclass(frozen=True)
class LocalAccess:
    """With the node cut by `splits` and the operand by `operand_splits`, `index` relates the two shards."""

    splits: Splits
    operand_splits: Splits
    index: tuple[Index, ...]


def local_access(index: Sequence[Index], shape: Shape, splits: Splits, operand_shape: Shape) -> LocalAccess:
    """Keeps as many of `splits` as the index allows. An axis along which it reaches into other shards is made whole."""
    shard_vars = {Var(f"s{axis}", split.count): split for axis, split in enumerate(splits) if split}
    lengths = local_shape(shape, splits)
    in_shards = {
        var: of(Var(f"s{axis}", splits[axis].count)) * lengths[axis] + local
        for axis, (var, local) in enumerate(zip(axis_vars(shape), coordinates(lengths), strict=True))
    }
    operand_splits, local_index = [], []
    for component, extent in zip(index, operand_shape, strict=True):
        found = _local_component(component.substitute(in_shards), shard_vars, extent)
        if found is None:
            return local_access(index, shape, whole_along(component.variables, shape, splits), operand_shape)
        operand_splits.append(found[0])
        local_index.append(found[1])
    return LocalAccess(splits, tuple(operand_splits), tuple(local_index))


def whole_along(used: frozenset[Var], shape: Shape, splits: Splits) -> Splits:
    """`splits`, with the axes of the `used` variables whole."""
    return tuple(WHOLE if var in used else split for var, split in zip(axis_vars(shape), splits, strict=True))


def _local_component(index: Index, shard_vars: dict[Var, Split], extent: int) -> tuple[Split, Index] | None:
    """Writes `index` as the start of a shard plus a position inside it that is the same on every device."""
    if not index.variables & shard_vars.keys():
        return WHOLE, index
    start = Index(tuple(term for term in index.terms if variables_of(term[0]) <= shard_vars.keys()))
    inside = index - start
    if inside.variables & shard_vars.keys():
        return None
    points = zip(*(split.shard_of for split in shard_vars.values()), strict=True)
    starts = [start.evaluate(dict(zip(shard_vars, point, strict=True))) for point in points]
    count = len(set(starts))
    length = ceil_div(extent, count)
    if set(starts) != {shard * length for shard in range(count)} or inside.low < 0 or inside.high >= length:
        return None
    return split_of([first // length for first in starts]), inside
