"""Finds a loop's *batch*: axes along which no element ever depends on another, such as those that `vmap` adds.

Each point of these axes is a *member*, and one worker can run all its trips without waiting for any other.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fusetrace.ir.nodes import Map, Reduce, Scatter, Shape
from fusetrace.ir.ops import OPS
from fusetrace.ir.target import WARP
from fusetrace.ir.whole_kernels import Exit
from fusetrace.passes.loops.flat import Flat, Read, parallel_axes, same_axes

_SHORT = 16
"""A thread can hold all of such an axis."""

_Axis = tuple[int, bool, int]
"""A node, whether this is an axis of its access shape and not of its own, and the axis."""
_MIXED: _Axis = (-1, False, -1)
"""The class of every axis along which elements do depend on each other. It sorts first, and so stays its name."""


@dataclass(frozen=True)
class Batch:
    extents: Shape = ()
    axes: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    """For each node, which of its axes runs along which of the batch's."""
    access_axes: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    """Likewise for the access shapes of reductions and scatters."""
    mixer: int | None = None
    """A node that mixes elements along the longest axis which is not in the batch."""

    @property
    def members(self) -> int:
        return math.prod(self.extents)

    def of(self, node_id: int) -> Mapping[int, int]:
        return self.axes.get(node_id, {})

    def of_access(self, node_id: int) -> Mapping[int, int]:
        return self.access_axes.get(node_id, self.of(node_id))


def find_batch(flat: Flat) -> Batch:
    return _Finder(flat).batch()


class _Finder:
    """Joins the axes that run along each other into classes."""

    def __init__(self, flat: Flat) -> None:
        self._flat = flat
        self._parents: dict[_Axis, _Axis] = {}
        self._mixers: dict[int, int] = {}
        """By the extent of the axis that each was the first to mix."""
        self._shapes: dict[tuple[int, bool], Shape] = {}
        for node_id, node in enumerate(flat.graph.nodes):
            self._shapes[node_id, False] = node.shape
            if isinstance(node, Reduce | Scatter):
                self._shapes[node_id, True] = flat.access_shape(node_id)
        for node_id in range(len(flat.graph.nodes)):
            self._join_operands(node_id)
        for value, name in (each for control in flat.bodies for each in flat.handovers(control)):
            self._join(name, False, flat.read(value), value)
        for vote, mask in flat.votes.items():
            self._join(vote, True, flat.read(mask), vote)

    def _class(self, axis: _Axis) -> _Axis:
        while axis in self._parents:
            parent = self._parents[axis]
            self._parents[axis], axis = self._parents.get(parent, parent), parent
        return axis

    def _merge(self, *axes: _Axis) -> None:
        first, second = sorted(map(self._class, axes))
        if first != second:
            self._parents[second] = first

    def _join(self, node_id: int, is_access: bool, read: Read, blamed: int) -> None:
        for axis in () if self._flat.is_leaf(read.source) else same_axes(self._flat[read.source].shape):
            if axis in read.along:
                self._merge((read.source, False, axis), (node_id, is_access, read.along[axis]))
            else:
                self._mix((read.source, False, axis), blamed)

    def _mix(self, axis: _Axis, blamed: int) -> None:
        self._merge(axis, _MIXED)
        self._mixers.setdefault(self._extent(axis), blamed)

    def _extent(self, axis: _Axis) -> int:
        return self._shapes[axis[:2]][axis[2]]

    def _join_operands(self, node_id: int) -> None:
        flat, node = self._flat, self._flat[node_id]
        for read in flat.reads[node_id]:
            self._join(node_id, isinstance(node, Reduce | Scatter), read, node_id)
        if not isinstance(node, Reduce | Scatter):
            return
        shape = flat.access_shape(node_id)
        if isinstance(node, Scatter):
            self._join(node_id, False, flat.read(node.operands[0]), node_id)
            along = parallel_axes(node.index, node.shape, shape)
        else:
            along = dict(enumerate(axis for axis in range(len(shape)) if axis not in node.axes))
        self._join(node_id, True, Read(node_id, along, None), node_id)
        for axis in () if self._is_a_vote(node_id) else same_axes(shape).keys() - along.values():
            self._mix((node_id, True, axis), node_id)

    def _is_a_vote(self, node_id: int) -> bool:
        """Whether it is an `any` for which each worker need only ask its own member."""
        node, users = self._flat[node_id], self._flat.users[node_id]
        is_any = isinstance(node, Reduce) and node.reducer.op == "or" and not node.shape
        is_output = any(node_id in region.outputs for region in self._flat.regions)
        only_exits = all(isinstance(self._flat[each], Exit) for each in users) and not is_output
        return node_id in self._flat.votes or (is_any and only_exits)

    def _free_classes(self, owner: tuple[int, bool]) -> dict[int, _Axis]:
        found = {axis: self._class((*owner, axis)) for axis in same_axes(self._shapes[owner])}
        return {axis: each for axis, each in found.items() if each != _MIXED}

    def batch(self) -> Batch:
        for owner in self._shapes:
            classes = list(self._free_classes(owner).values())
            for each in {each for each in classes if classes.count(each) > 1}:
                self._mix(each, owner[0])
        free = {owner: self._free_classes(owner) for owner in self._shapes}
        names = [name for control in self._flat.bodies for _, name in self._flat.handovers(control)]
        work: Counter[_Axis | None] = Counter()
        for node_id, node in enumerate(self._flat.graph.nodes):
            if isinstance(node, Map):
                work.update(dict.fromkeys((None, *free[node_id, False].values()), node.size * OPS[node.op].cost))
        leads = (self._worth_dividing(list(free[name, False].values()), work) for name in names)
        lead = max(leads, key=lambda classes: math.prod(map(self._extent, classes)), default=[])
        places = self._places(lead, [each.values() for each in free.values()])
        axes, access_axes = (
            {
                node_id: {axis: places[each] for axis, each in classes.items() if each in places}
                for (node_id, is_access), classes in free.items()
                if is_access == wanted
            }
            for wanted in (False, True)
        )
        mixer = self._mixers[max(self._mixers)] if self._mixers else None
        return Batch(tuple(map(self._extent, lead)), axes, access_axes, mixer)

    def _worth_dividing(self, classes: list[_Axis], work: Mapping[_Axis | None, int]) -> list[_Axis]:
        """Workers that differ only in one class each repeat the work that lacks it. `work` has all of it under None."""
        for each in sorted(classes, key=self._extent):
            extent, divided, repeated = self._extent(each), work[each], work[None] - work[each]
            has_others = math.prod(map(self._extent, classes)) >= extent * WARP
            if repeated > 2 * divided or (has_others and extent <= _SHORT and 2 * extent * repeated > divided):
                classes.remove(each)
        return classes

    def _places(self, lead: list[_Axis], together: Iterable[Iterable[_Axis]]) -> dict[_Axis, int]:
        """Each class's axis of the batch. Classes of one extent that never meet in an array can share one."""
        rivals: dict[_Axis, set[_Axis]] = defaultdict(set)
        for classes in map(list, together):
            for each in classes:
                rivals[each].update(classes)
        places = {each: place for place, each in enumerate(lead)}
        for each in (each for each in rivals if each not in lead):
            taken = {places[other] for other in rivals[each] if other in places}
            fitting = (at for at, own in enumerate(lead) if self._extent(own) == self._extent(each) and at not in taken)
            if (place := next(fitting, None)) is not None:
                places[each] = place
        return places
