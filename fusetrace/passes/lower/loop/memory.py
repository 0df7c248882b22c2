"""Gives the arrays of a loop's kernel their memory.

A value goes straight into the memory of its *heir*: the scatter that updates it, or the carry or result it becomes.
That may overwrite a value which is read afterwards. Such a read is noticed as the kernel is written, and the kernel is
then written again with that value *protected*: it gets memory of its own, or two copies if it is a carry.
"""

from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import ZERO, Guard, Index, Var, row_major_strides
from fusetrace.ir.kernel.routine import aligned
from fusetrace.ir.kernel.values import Space, Value, flat_layout
from fusetrace.ir.nodes import Input, Loop, Node, Result, Scatter, Shape, View
from fusetrace.ir.target import KIB, Target
from fusetrace.ir.whole_kernels import Worker
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.loops.phases import Plan, local_axes, size_along
from fusetrace.passes.lower.emitter import Unfusable
from fusetrace.passes.lower.homes import InMemory, parameter

_ROOM_FOR_FOLDS = 2 * KIB
"""Of shared memory."""


class Side(NamedTuple):
    """Which of two copies is the first in the present trip of a loop."""

    loop: Var
    number: Index


class Memory:
    def __init__(self, plan: Plan, member: Index, in_batch: Coordinates, protected: Set[int], target: Target) -> None:
        """`member` is the number of the worker's member, and `in_batch` are its coordinates."""
        self._plan, self._flat, self._member, self._in_batch = plan, plan.flat, member, in_batch
        self.protected = protected
        self.overwritten: set[int] = set()
        """The values that were read too late."""
        self.scratch: list[Value] = []
        """The arrays in global memory that it needs besides its outputs."""
        self.outputs = [self._output(number, each) for number, each in enumerate(plan.flat.top.outputs)]
        self.nexts: dict[int, InMemory] = {}
        """Where the next value of each carry goes."""
        self.holders: dict[Hashable, int] = {}
        """For each copy of each array, the node that it has now."""
        self._room = (target.shared_bytes_per_block - _ROOM_FOR_FOLDS) * (plan.worker is Worker.BLOCK)
        self._heirs = dict(reversed(list(self._inheritances())))
        self._homes: dict[int, InMemory] = {}
        self._count = 0

    def _inheritances(self) -> Iterable[tuple[int, int]]:
        """(value, heir). A body never inherits from outside its loop, since the next trip would miss the value."""
        flat, loop_of = self._flat, {each: region.loop for each, region in self._flat.region_of.items()}
        for node_id, node in enumerate(flat.graph.nodes):
            pairs = flat.handovers(node_id) if node_id in flat.bodies else ()
            for value, heir in [(node.operands[0], node_id)] if isinstance(node, Scatter) else pairs:
                if flat.is_leaf(value) or isinstance(flat[value], View) or heir in self._plan.small:
                    continue
                if isinstance(flat[value], Input):
                    is_allowed = loop_of[value] == node_id and isinstance(flat[heir], Result)
                elif isinstance(node, Loop):
                    firsts = zip(node.operands, flat.bodies[node_id][0].carries, strict=True)
                    is_allowed = loop_of[value] == (loop_of[node_id] if (value, heir) in firsts else node_id)
                else:
                    is_allowed = loop_of[value] == loop_of[node_id]
                if is_allowed:
                    yield value, heir

    # Allocation

    def _output(self, number: int, node_id: int) -> InMemory:
        """Workers that differ only along axes which it lacks have the same values, and the first writes them."""
        own = self._plan.batch.of(node_id).values()
        writer = tuple(Guard(at, 0, 1) for place, at in enumerate(self._in_batch) if place not in own)
        return replace(parameter(f"out{number}", self._flat[node_id], is_phased=True), writer=writer)

    def home(self, node_id: int) -> InMemory:
        """Where a node that is stored goes. For a carry, that is where its first value does."""
        chain = [node_id]
        while chain[-1] not in self._homes and chain[-1] not in self.protected and chain[-1] in self._heirs:
            heir = self._heirs[chain[-1]]
            if heir in self.nexts:
                return self.nexts[heir]
            chain.append(heir)
        if chain[-1] not in self._homes:
            self._homes[chain[-1]] = self._output_for(chain[-1]) or self._own(chain[-1])
        return self._homes[chain[-1]]

    def _output_for(self, node_id: int) -> InMemory | None:
        """An array that is read again is better off in shared memory, or with its members side by side."""
        plan, outputs = self._plan, self._flat.top.outputs
        if node_id not in outputs or node_id in self.protected:
            return None
        nbytes = plan.local_size(node_id) * self._flat[node_id].dtype.bits // 8
        has_a_better_place = nbytes <= self._room or (plan.worker is Worker.THREAD and nbytes <= 4 * KIB)
        return self.outputs[outputs.index(node_id)] if plan.is_a_stack(node_id) or not has_a_better_place else None

    def _own(self, node_id: int) -> InMemory:
        node, spread = self._flat[node_id], self._plan.spread(node_id)
        # Neighbouring threads then touch neighbouring elements.
        order = sorted(local_axes(node.shape, self._plan.batch.of(node_id)), key=spread.__contains__)
        return self.allocate(node.shape, node.dtype, order, 1 + (isinstance(node, Input) and node_id in self.protected))

    def allocate(self, shape: Shape, dtype: DType, order: Iterable[int], copies: int) -> InMemory:
        """Room for each member's elements along these axes, the first outermost. It is the first copy."""
        order, members, self._count = list(order), self._plan.batch.members, self._count + 1
        size, nbytes = copies * size_along(shape, order), aligned(copies * size_along(shape, order) * dtype.bits // 8)
        strides: Mapping[int, int] = dict(zip(order, row_major_strides([shape[axis] for axis in order]), strict=True))
        if nbytes <= self._room:
            self._room -= nbytes
            array, start, step = Value(f"kept{self._count}", dtype, flat_layout(size), Space.SHARED), ZERO, 1
        elif size * members >= 2**31:
            raise Unfusable("it would need an array of 2^31 elements or more")
        else:
            array = Value(f"scratch{self._count}", dtype, flat_layout(size * members), Space.GLOBAL)
            start, step = (self._member, members) if self._plan.worker is Worker.THREAD else (self._member * size, 1)
        array = replace(array, is_phased=True)
        self.scratch += [array] * (array.space is Space.GLOBAL)
        return InMemory(array, shape, tuple(step * strides.get(axis, 0) for axis in range(len(shape))), start)

    # What each place holds

    def note_write(self, home: InMemory, node_id: int) -> None:
        self.holders |= {(home.array, copy): node_id for copy in home.copies}

    def require(self, home: InMemory, node_id: int, blamed: int) -> None:
        """The home should still hold the node."""
        if self.holders.get((home.array, home.copies[0])) != node_id:
            self.overwritten.add(blamed)

    def note_read(self, home: InMemory, node_id: int) -> None:
        self.require(home, node_id, node_id)
        if home.writer:  # Another worker may be the one that writes it.
            self.overwritten.add(self._flat.top.outputs[[each.array for each in self.outputs].index(home.array)])


def on_side(first: InMemory, side: Side, copy: int) -> InMemory:
    """Copy 0 or 1 of an array that `allocate` has made two of."""
    apart = max((stride * extent for stride, extent in zip(first.strides, first.shape, strict=True)), default=1)
    number = 1 - side.number if copy else side.number
    return replace(first, start=first.start + number * apart, copies=(copy,), loop=side.loop)


def type_of(array: Value) -> Node:
    return Node(shape=(array.layout.digits[0].var.extent,), dtype=array.dtype)
