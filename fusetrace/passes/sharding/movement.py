"""Nodes that move data between shards: taking a part, and the collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, I32, NO_VALUE, DType
from fusetrace.ir.index import of
from fusetrace.ir.nodes import Call, Gather, Result, Shape, coordinates, position_var
from fusetrace.passes.sharding.splits import WHOLE, Split, Splits, device_groups

DEVICE_AXIS = "fusetrace_devices"
"""The one mesh axis, over all devices, that the collectives name."""

_ALL_REDUCE: dict[str, Callable[..., Any]] = {"add": lax.psum, "max": lax.pmax, "min": lax.pmin}


class CrossesShards(Exception):
    """A shard needs other devices' data in a way that is better left to XLA."""


class ShardBuilder(Builder):
    """Builds the graph that each device runs."""

    def resplit(self, value: int, shape: Shape, have: Splits, want: Splits, may_gather: bool) -> int:
        """From one shard of an array of this shape to another, with an all-gather only if `may_gather`."""
        changes = [(axis, old, new) for axis, (old, new) in enumerate(zip(have, want, strict=True)) if old != new]
        if not all(old.divides(shape[axis]) and (not old or new.divides(shape[axis])) for axis, old, new in changes):
            raise CrossesShards
        if all(new.within(old) for _, old, new in changes):
            for axis, old, new in changes:
                value = self._take_part(value, axis, new.within(old) or WHOLE, new.length(shape[axis]))
            return value
        if all(old.count == new.count for _, old, new in changes):
            return self._permute(value, have, want)
        if may_gather and all(old.within(new) for _, old, new in changes):
            current = list(have)
            for axis, old, new in changes:
                current[axis] = new
                value = self._all_gather(value, axis, device_groups([old.within(new) or WHOLE], current))
            return value
        match sorted(changes, key=lambda change: change[1].count):
            case [(cut, Split(()), new), (joined, old, Split(()))] if old.count == new.count and new.divides(
                shape[cut]
            ):
                others = [split for axis, split in enumerate(have) if axis != joined]
                value = self._all_to_all(value, cut, joined, device_groups([old], others))
                return self.resplit(value, shape, (*want[:cut], old, *want[cut + 1 :]), want, may_gather=False)
        raise CrossesShards

    def _take_part(self, value: int, axis: int, parts: Split, length: int) -> int:
        """This device's `length` elements along an axis that it holds more of."""
        old = self[value].shape
        shape = (*old[:axis], length, *old[axis + 1 :])
        number = self._call("shard_number", "free", parts, functools.partial(_shard_number, parts), (), (), I32)
        position, index = self.broadcast(number, shape, ()), list(coordinates(shape))
        if parts.divides(old[axis]):
            limit = parts.count
            index[axis] += of(position_var(0, limit)) * length
        else:  # Positions are clamped, so the padding repeats the last element.
            limit = old[axis]
            position = self.map(
                "add", self.map("mul", position, self.full_like(position, length)), self.iota(shape, index[axis])
            )
            index[axis] = of(position_var(0, limit))
        operands = (value, position)
        return self.add(
            Gather(shape=shape, dtype=self[value].dtype, operands=operands, index=tuple(index), limits=(limit,))
        )

    def all_reduce(self, value: int, op: str, across: Sequence[Split], fixed: Sequence[Split]) -> int:
        """Combines the values of devices that differ in their `across` shards and agree on the `fixed` ones."""
        node = self[value]
        if node.dtype == BOOL:
            op = {"or": "max", "and": "min"}.get(op, op)
        if op not in _ALL_REDUCE:
            raise CrossesShards
        collective, groups = _ALL_REDUCE[op], device_groups(across, fixed)
        run = functools.partial(collective, axis_name=DEVICE_AXIS, axis_index_groups=groups)
        return self._call(collective.__name__, "library", groups, run, (value,), node.shape, node.dtype)

    def _all_gather(self, value: int, axis: int, groups: list[list[int]]) -> int:
        node = self[value]
        shape = (*node.shape[:axis], node.shape[axis] * len(groups[0]), *node.shape[axis + 1 :])
        run = functools.partial(lax.all_gather, axis_name=DEVICE_AXIS, axis_index_groups=groups, axis=axis, tiled=True)
        return self._call("all_gather", "library", (axis, groups), run, (value,), shape, node.dtype)

    def _all_to_all(self, value: int, cut: int, joined: int, groups: list[list[int]]) -> int:
        shape = list(self[value].shape)
        shape[cut] //= len(groups[0])
        shape[joined] *= len(groups[0])

        def run(shard: Any) -> Any:
            return lax.all_to_all(shard, DEVICE_AXIS, cut, joined, axis_index_groups=groups, tiled=True)

        return self._call(
            "all_to_all", "library", (cut, joined, groups), run, (value,), tuple(shape), self[value].dtype
        )

    def _permute(self, value: int, have: Splits, want: Splits) -> int:
        """The same shards, on other devices."""
        (senders, receivers) = (zip(*device_groups(splits, ()), strict=True) for splits in (have, want))
        pairs = [pair for both in zip(senders, receivers, strict=True) for pair in zip(*both, strict=True)]
        run = functools.partial(lax.ppermute, axis_name=DEVICE_AXIS, perm=pairs)
        return self._call("ppermute", "library", pairs, run, (value,), self[value].shape, self[value].dtype)

    def _call(
        self,
        name: str,
        role: Literal["library", "free"],
        params: Any,
        run: Callable[..., Any],
        operands: tuple[int, ...],
        shape: Shape,
        dtype: DType,
    ) -> int:
        """The one result of `run`. Calls with the same name, parameters and operands are one call."""
        call = Call(
            shape=(),
            dtype=NO_VALUE,
            operands=operands,
            primitive=name,
            role=role,
            params=str(params),
            serial=-1,
            bind=lambda *values: [run(*values)],
        )
        return self.add(Result(shape=shape, dtype=dtype, operands=(self.add(call),), position=0))


def _shard_number(split: Split) -> Any:
    return jnp.asarray(split.shard_of, jnp.int32)[lax.axis_index(DEVICE_AXIS)]
