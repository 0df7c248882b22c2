"""Decides where a loop's kernel keeps each node, and in which order it does the work of each region.

A *small* node is in every thread's registers. Any other is computed where it is read, unless it is *stored*: a worker's
threads then share out its elements in a *sweep*. A *phase* is all the work that need not wait for another sweep.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusetrace.ir.nodes import ControlFlow, Gather, Input, Map, Reduce, Result, Scatter, Shape, View
from fusetrace.ir.whole_kernels import Worker
from fusetrace.passes.loops.batch import Batch
from fusetrace.passes.loops.flat import Flat, Read, Region, parallel_axes
from fusetrace.passes.recomputation import op_instructions

SMALL_IN_A_TEAM = 8
"""Each thread of a block or a grid computes all of so small a node."""
_SMALL_IN_A_THREAD = 128
_SET_ALONE = 64
"""One thread does all of a scatter that sets so few elements, if their indices may repeat."""
_UNROLLED = 16
"""The most elements of a sweep's point, terms of a short reduction, and registers that an index may select among."""
_UNROLLED_TERMS_IN_A_THREAD = 1024
_LOAD = 2.0
"""In instructions, as are the next two."""
_WORTH_STORING = {Worker.THREAD: 12.0, Worker.BLOCK: 12.0, Worker.GRID: 80.0}
"""The repeated work for each element that costs as much as to store it and to wait for the other threads."""
_WORTH_KEEPING = 10.0
"""Likewise, where the threads wait anyway."""


@dataclass
class Phase:
    """Its parts run in this order."""

    small: list[int] = field(default_factory=list)
    swept: list[int] = field(default_factory=list)
    """Nodes that are stored, and long reductions."""
    control: int | None = None


def spread_axes(shape: Shape, axes: Iterable[int]) -> tuple[int, ...]:
    """Those of these axes that a sweep shares out. Each thread goes through all of the others, which are short."""
    spread = sorted((axis for axis in axes if shape[axis] != 1), key=shape.__getitem__)
    unrolled = 1
    while len(spread) > 1 and (unrolled := unrolled * shape[spread[0]]) <= min(
        _UNROLLED, shape[spread[-1]] // _UNROLLED
    ):
        del spread[0]
    return tuple(sorted(spread))


def local_axes(shape: Shape, in_batch: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(len(shape)) if axis not in in_batch)


def size_along(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


class Plan:
    def __init__(self, flat: Flat, batch: Batch, worker: Worker) -> None:
        self.flat, self.batch, self.worker = flat, batch, worker
        nodes = range(len(flat.graph.nodes))
        self._readers: dict[int, list[tuple[int, Read]]] = defaultdict(list)
        for node_id in (each for each in nodes if not isinstance(flat[each], View)):
            for read in flat.reads[node_id]:
                self._readers[read.source].append((node_id, read))
        self._targets = {flat.read(node.operands[0]).source for node in flat.graph.nodes if isinstance(node, Scatter)}
        self.small = set(filter(self._is_small, nodes))
        self.swept = set(filter(self._needs_a_sweep, nodes))
        self.weights: dict[int, float] = {}
        """The instructions that it takes to compute one element of each node, or one term of a long reduction."""
        self._sees_a_target: set[int] = set()
        for node_id in nodes:
            self._weigh(node_id)
        self._levels: dict[int, int] = {}
        self.phases = {region: self._phases(region) for region in flat.regions}

    # Sizes

    def local_size(self, node_id: int) -> int:
        shape = self.flat[node_id].shape
        return size_along(shape, local_axes(shape, self.batch.of(node_id)))

    def access_size(self, node_id: int) -> int:
        shape = self.flat.access_shape(node_id)
        return size_along(shape, local_axes(shape, self.batch.of_access(node_id)))

    def spread(self, node_id: int) -> tuple[int, ...]:
        """The axes that a sweep which writes each element of the node shares out."""
        shape = self.flat[node_id].shape
        return spread_axes(shape, local_axes(shape, self.batch.of(node_id)))

    def access_spread(self, node_id: int) -> tuple[int, ...]:
        """Those of the access shape that the node's own sweep shares out."""
        node, shape = self.flat[node_id], self.flat.access_shape(node_id)
        axes = local_axes(shape, self.batch.of_access(node_id))
        if not isinstance(node, Reduce):
            spread = spread_axes(shape, axes)
            is_few_settings = (
                isinstance(node, Scatter) and not node.combiner and self.access_size(node_id) <= _SET_ALONE
            )
            return () if is_few_settings and self.may_collide(node_id, spread) else spread
        return spread_axes(shape, [axis for axis in axes if (axis in node.axes) == (node_id in self.small)])

    def may_collide(self, node_id: int, spread: Sequence[int]) -> bool:
        """Whether two threads might update one element, if a scatter's updates are shared out along these axes."""
        node = self.flat[node_id]
        assert isinstance(node, Scatter)
        apart = parallel_axes(node.index, node.shape, self.flat.access_shape(node_id)).values()
        return self.worker is not Worker.THREAD and not node.unique and not set(spread) <= set(apart)

    def _is_small(self, node_id: int) -> bool:
        node = self.flat[node_id]
        if self.flat.is_leaf(node_id) or isinstance(node, View | ControlFlow):
            return False
        size = max(self.local_size(node_id), self.access_size(node_id) * isinstance(node, Scatter))
        if self.worker is not Worker.THREAD:
            return size <= SMALL_IN_A_TEAM
        return size <= (_UNROLLED if self._is_indexed(node_id) else _SMALL_IN_A_THREAD)

    def _is_indexed(self, node_id: int) -> bool:
        """Whether the kernel computes which of its elements to take, and so wants it to have addresses."""
        flat, node_id = self.flat, self._carry_behind(node_id)
        is_gathered = any(
            isinstance(flat[each], Gather) and read is flat.reads[each][0] for each, read in self._readers[node_id]
        )
        return is_gathered or isinstance(flat[node_id], Scatter) or node_id in self._targets

    def _carry_behind(self, node_id: int) -> int:
        """For a loop's result, the carry. Otherwise the node itself."""
        node = self.flat[node_id]
        carries = self.flat.bodies[node.operands[0]][0].carries if isinstance(node, Result) else ()
        return carries[node.position] if isinstance(node, Result) and carries else node_id

    def is_updated_by_scatters(self, node_id: int) -> bool:
        return self._carry_behind(node_id) in self._targets

    def is_a_stack(self, node_id: int) -> bool:
        """Whether a loop only writes to it."""
        return self.is_updated_by_scatters(node_id) and not self._readers[self._carry_behind(node_id)]

    def _needs_a_sweep(self, node_id: int) -> bool:
        node, is_small, terms = self.flat[node_id], node_id in self.small, self.access_size(node_id)
        if not isinstance(node, Reduce):
            return isinstance(node, Scatter) and not is_small
        if is_small:
            return terms > (_UNROLLED_TERMS_IN_A_THREAD if self.worker is Worker.THREAD else SMALL_IN_A_TEAM)
        return terms > _UNROLLED * self.local_size(node_id)

    # What is stored

    def is_lazy(self, node_id: int) -> bool:
        """Whether it is computed by whoever reads it."""
        has_a_home = node_id in self.small or node_id in self.swept
        return not has_a_home and not isinstance(self.flat[node_id], Input | Result | ControlFlow)

    def _is_local(self, reader: int, read: Read) -> bool:
        """Whether each element is read by the thread that a sweep of the source would give it to."""
        is_by_rows = isinstance(self.flat[reader], Reduce) and reader in self.swept and reader not in self.small
        along = tuple(map(read.along.get, self.spread(read.source)))
        is_swept = reader in self.swept or reader not in self.small
        return is_swept and not is_by_rows and along == self.access_spread(reader)

    def _weigh(self, node_id: int) -> None:
        node, reads = self.flat[node_id], self.flat.reads[node_id]
        weight = op_instructions(node.op, node.dtype) if isinstance(node, Map) else 1.0 * bool(reads)
        for source in {read.path: read.source for read in reads}.values():
            weight += self.weights[source] if self.is_lazy(source) else _LOAD * (source not in self.small)
        is_short_fold = isinstance(node, Reduce) and node_id not in self.swept
        terms = self.access_size(node_id) // max(self.local_size(node_id), 1) if is_short_fold else 1
        self.weights[node_id] = min(weight * terms, 1e6)
        if self.is_lazy(node_id) and reads and not isinstance(node, View):
            if any(read.source in self._sees_a_target or self._is_updated(read.source) for read in reads):
                self._sees_a_target.add(node_id)
            if self._is_worth_storing(node_id):
                self.swept.add(node_id)
                self._sees_a_target.discard(node_id)

    def _is_updated(self, node_id: int) -> bool:
        return node_id in self._targets and not self.is_lazy(node_id) and not self.flat.is_leaf(node_id)

    def _is_worth_storing(self, node_id: int) -> bool:
        flat, sizes = self.flat, dict[Hashable, int]()
        for reader, read in self._readers[node_id]:
            is_streamed = isinstance(flat[reader], Gather) and flat.region_of[node_id] is flat.top
            if flat.region_of[reader] is not flat.region_of[node_id] and not is_streamed:
                return True
            is_local = self._is_local(reader, read)
            if not is_local and node_id in self._sees_a_target:
                return True  # Otherwise the scatter might overwrite what another thread has yet to read.
            sizes[is_local or read.path] = self.local_size(node_id) if is_local else self.access_size(reader)
        repeats = sum(sizes.values()) / self.local_size(node_id) - 1
        return repeats * (self.weights[node_id] - _LOAD) > _WORTH_STORING[self.worker]

    # The order

    def _phases(self, region: Region) -> list[Phase]:
        """Each node is in the earliest that it can be in, except for the scatters that only make outputs."""
        flat, levels, after_control = self.flat, self._levels, 0
        own = [each for each in region.nodes if not flat.is_leaf(each)]
        for node_id in own:
            node = flat[node_id]
            if isinstance(node, ControlFlow):
                needed = (self._level(each, region) for each in self._needed_by(node_id))
                levels[node_id] = max([after_control, *needed])
                after_control = levels[node_id] + 1
            elif isinstance(node, Result):
                levels[node_id] = levels[node.operands[0]] + 1
            else:
                levels[node_id] = max(self._waits_of(node_id, region), default=0)
        last = max([after_control, *(levels[each] for each in own)])
        phases = [Phase() for _ in range(last + 1)]
        for node_id in own:
            if isinstance(flat[node_id], ControlFlow):
                phases[levels[node_id]].control = node_id
            elif node_id in self.swept:
                is_final = isinstance(flat[node_id], Scatter) and self._only_makes_an_output(node_id, region)
                phases[last if is_final else levels[node_id]].swept.append(node_id)
            elif node_id in self.small and not isinstance(flat[node_id], Result):
                phases[levels[node_id]].small.append(node_id)
        self._keep_what_is_needed_again(region, phases)
        return phases

    def _level(self, node_id: int, region: Region) -> int:
        return self._levels.get(node_id, 0) if self.flat.region_of.get(node_id) is region else 0

    def _waits_of(self, node_id: int, region: Region) -> Iterator[int]:
        """The earliest phase that each of its operands allows."""
        flat, node = self.flat, self.flat[node_id]
        for read in flat.reads[node_id]:
            is_pending = read.source in self.swept and flat.region_of[read.source] is region
            is_at_hand = not self.has_own_sweep(read.source) and self._is_local(node_id, read)
            yield self._level(read.source, region) + (is_pending and not is_at_hand)
        if isinstance(node, Scatter):
            target = flat.read(node.operands[0]).source
            yield self._level(target, region) + (target in self.swept and flat.region_of[target] is region)
            yield from (self._level(reader, region) for reader, _ in self._readers[target] if reader < node_id)

    def has_own_sweep(self, node_id: int) -> bool:
        """Whether nothing else can compute it."""
        return node_id in self.swept and self._needs_a_sweep(node_id)

    def _inside(self, control: int) -> Iterator[Region]:
        for body in self.flat.bodies[control]:
            yield body
            yield from (inner for each in body.nodes if each in self.flat.bodies for inner in self._inside(each))

    def _needed_by(self, control: int) -> Iterator[int]:
        yield from self.flat[control].operands
        for body in self._inside(control):
            yield from body.outputs
            yield from (operand for each in body.nodes for operand in self.flat[each].operands)

    def _only_makes_an_output(self, node_id: int, region: Region) -> bool:
        is_handed_on = any(node_id in each.outputs for each in self.flat.regions if each is not region)
        return not self.flat.users[node_id] and not is_handed_on

    def _keep_what_is_needed_again(self, region: Region, phases: Sequence[Phase]) -> None:
        """Stores a dear node that a later phase would compute again, or could not once a scatter has run."""
        flat, first_needed = self.flat, dict[int, Phase]()
        for phase in phases:
            handed_on = flat[phase.control].operands if phase.control else region.outputs * (phase is phases[-1])
            pending = [*handed_on, *(operand for each in phase.swept for operand in flat[each].operands)]
            seen: set[int] = set()
            while pending:
                node_id = pending.pop()
                if node_id in seen or not self.is_lazy(node_id) or flat.region_of[node_id] is not region:
                    continue
                seen.add(node_id)
                earlier = first_needed.setdefault(node_id, phase)
                is_dear = self.weights[node_id] > _WORTH_KEEPING or node_id in self._sees_a_target
                if earlier is not phase and is_dear and not isinstance(flat[node_id], View):
                    self.swept.add(node_id)
                    earlier.swept.append(node_id)
                else:
                    pending += flat[node_id].operands
