"""Merges a kernel with its neighbours for as long as that saves time."""

from collections import Counter, defaultdict

from fusetrace.ir.nodes import Fold, Scatter, View
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import Load
from fusetrace.passes.schedule.cost import LAUNCH_US
from fusetrace.passes.segment.fusing import Drafter
from fusetrace.passes.segment.groups import Draft, Unit

_NEAR_EPOCHS = 4
"""Merging across more library calls than this would keep buffers alive for too long."""
_MOST_NODES = 300
_LARGE_NODES = 80
_RECENT_READERS = 4
_SHARED_FRACTION = 8
_DWARFED = 256
_PRODUCER_WEIGHT = 4
_MOST_REFUSALS = 6
_MANY = 6
_TINY_BYTES = 1 << 16
_DOUBT = 1.02
"""Estimates are not exact, and a close call goes to the single kernel."""
_MOST_REFINEMENT = 1.3
"""A full search seldom finds a schedule that is more than this much faster than a quick one's."""


class Merger:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.units, self.nodes = drafter, drafter.units, drafter.costing.nodes
        self._readers: dict[int, list[Unit]] = defaultdict(list)
        self._postponed: list[Unit] = []
        self._refusals: Counter[Unit] = Counter()
        """How often the analysis of a merge with each large kernel came to nothing."""

    def grow(self, unit: Unit, *, may_postpone: bool = True) -> None:
        """Merge greedily, taking first the neighbours that share the most bytes, and then settle the result.

        Each merge analyses its whole kernel again. So a small kernel joins a large one only once it has grown to a
        like size, or in `finish`; otherwise the time would be quadratic in the size of a kernel.
        """
        refusals: dict[Unit, str] = {}
        is_postponed = False
        while not unit.is_final and len(refusals) < _MOST_REFUSALS + len(unit.producers):
            untried = [each for each in self._neighbours(unit) if each not in refusals]
            ready = [each for each in untried if _size(each) < max(_LARGE_NODES, 2 * _size(unit)) or not may_postpone]
            is_postponed = len(ready) < len(untried)
            if not ready:
                break
            other = ready[0]
            members = self._members(unit, other)
            merged = self._merged(members)
            if isinstance(merged, Rejected):
                refusals |= dict.fromkeys(
                    members[:-1] if len(members) > _MANY and members[-1] is unit else [other], merged.reason
                )
                continue
            epoch = max(member.epoch for member in members)
            unit = self.units.add(merged, epoch, self.drafter.producers(merged.cutout), members)
            self.drafter.register(unit)
        self._postponed += [unit] * is_postponed
        unit.boundaries = tuple(
            f"not fused with the kernel for {self._place(other)}: {reason}" for other, reason in refusals.items()
        )
        self.drafter.commit(unit)
        for node_id in unit.draft.cutout.inputs:
            readers = [reader for reader in self._readers[node_id] if reader in self.units.alive]
            self._readers[node_id] = [*readers[1 - _RECENT_READERS :], unit]

    def finish(self) -> None:
        """Make the merges that are still postponed. The latest go first, so that small kernels gather on their way."""
        while self._postponed:
            if (unit := self._postponed.pop()) in self.units.alive:
                self.grow(unit, may_postpone=False)

    def _place(self, unit: Unit) -> str:
        source = self.nodes[unit.draft.cutout.outputs[-1]].source
        return str(source) if source else "an earlier value"

    def _neighbours(self, unit: Unit) -> list[Unit]:
        cutout = unit.draft.cutout
        largest = max(self.nodes[node_id].nbytes for node_id in (*cutout.inputs, *cutout.outputs))
        shared: dict[Unit, int] = defaultdict(int)
        for node_id in cutout.inputs:
            size = self.nodes[node_id].nbytes
            source = self.drafter.writer.get(node_id) or self.drafter.home(node_id)
            siblings = self._readers[node_id] if size * _SHARED_FRACTION >= largest else []
            for other in (source, *siblings):
                if other is not None and other is not unit and abs(other.epoch - unit.epoch) <= _NEAR_EPOCHS:
                    # Joining a producer also saves a store and a launch.
                    shared[other] += size * (_PRODUCER_WEIGHT if other is source else 1)
        for consumer in list(unit.consumers)[:_RECENT_READERS]:
            shared[consumer] += 0
        usable = (
            other
            for other in shared
            if other in self.units.alive and isinstance(other.work, Draft) and not other.is_final
        )
        return sorted(usable, key=lambda other: (-shared[other], -other.serial))

    def _members(self, unit: Unit, other: Unit) -> list[Unit]:
        """These two, with the kernels that lie between them. Many small producers are taken all at once."""
        first, second = (other, unit) if other in unit.producers else (unit, other)
        small = [
            each for each in _kernels(second.producers) if self._bytes_read(each) <= _TINY_BYTES and not each.is_final
        ]
        if first in small and len(small) > _MANY:
            return [*small, second]
        between = self.units.between(first, second)
        can_follow = len(between) <= 2 and all(isinstance(each.work, Draft) and not each.is_final for each in between)
        return [first, *between, second] if can_follow else [first, second]

    def _bytes_read(self, unit: Unit) -> int:
        return sum(self.nodes[node_id].nbytes for node_id in unit.draft.cutout.inputs)

    def _is_dwarfed_reduction(self, small: Unit, large: Unit) -> bool:
        """Joining such a sibling saves next to nothing, and it would then have to wait for the whole of it."""
        users = self.drafter.costing.users
        is_awaited = any(isinstance(self.nodes[each], Fold) and users[each] for each in small.draft.cutout.outputs)
        return is_awaited and self._bytes_read(large) > _DWARFED * self._bytes_read(small)

    def _is_widely_read(self, producer: Unit, consumer: Unit) -> bool:
        """Whether the two share little, and many more kernels are going to wait for the producer."""
        users, cutout = self.drafter.costing.users, consumer.draft.cutout
        passed = set(producer.draft.cutout.outputs).intersection(cutout.inputs)
        shared = passed | set(producer.draft.cutout.inputs).intersection(cutout.inputs)
        if sum(self.nodes[node_id].nbytes for node_id in shared) * _SHARED_FRACTION >= self._bytes_read(consumer):
            return False
        direct = [user for node_id in passed for user in users[node_id]]
        readers = {each for user in direct for each in (users[user] if isinstance(self.nodes[user], View) else [user])}
        return len(readers.difference(cutout.body, producer.draft.cutout.body)) > _MANY

    def _uses_a_scatters_target(self, draft: Draft) -> bool:
        cutout = draft.cutout
        targets = [self.nodes[each].operands[0] for each in cutout.body if isinstance(self.nodes[each], Scatter)]
        used = {*cutout.body, *(operand for each in cutout.body for operand in self.drafter.costing.reads(each))}
        return len(set(targets)) < len(targets) or not used.isdisjoint(targets)

    def _merged(self, members: list[Unit]) -> Draft | Rejected:
        """The last member is the one that may wait for the others."""
        *firsts, last = members
        limit = _MOST_NODES * (4 if len(firsts) > _MANY else 1)
        if sum(map(_size, members)) > limit:
            return Rejected(f"together they have more than {limit} operations")
        apart = sum(member.draft.microseconds for member in members)
        if firsts[0] in last.producers:
            # A launch is saved only once the other producers, or the other consumers, have gone the same way.
            rivals = max(len(_kernels(last.producers)) / len(firsts), len(_kernels(firsts[0].consumers)))
            if rivals > _MANY or self._is_widely_read(firsts[0], last):
                return Rejected("many kernels feed the later one or wait for the earlier one")
            apart = apart * _DOUBT + LAUNCH_US / rivals
        elif self._is_dwarfed_reduction(firsts[0], last) or self._is_dwarfed_reduction(last, firsts[0]):
            return Rejected("one is a tiny reduction, which later work of the other may need")
        elif _would_delay(firsts[0], last) or _would_delay(last, firsts[0]):
            return Rejected("one is tiny, and waits for a kernel that the other need not wait for")
        largest = max(members, key=_size)
        if self._refusals[largest] >= _MOST_REFUSALS:
            return Rejected("the larger of them has already refused many others")
        merged = self.drafter.draft(frozenset().union(*(member.draft.anchors for member in members)), members)
        if isinstance(merged, Draft) and self._uses_a_scatters_target(merged):
            return Rejected("one updates an array in place, and the other reads or makes that array")
        self._refusals[largest] += isinstance(merged, Rejected) and _size(largest) >= _LARGE_NODES
        if isinstance(merged, Draft) and firsts[0] not in last.producers and not _reads_less(merged, members):
            return Rejected("they read different parts of what they share")
        if isinstance(merged, Draft) and apart <= merged.microseconds < apart * _MOST_REFINEMENT:
            merged = self.drafter.refined(merged)
        if isinstance(merged, Draft) and merged.microseconds >= apart:
            return Rejected(f"one kernel would take about {merged.microseconds:.1f} us, and two take {apart:.1f}")
        return merged


def _size(unit: Unit) -> int:
    return len(unit.draft.cutout.body)


def _would_delay(small: Unit, large: Unit) -> bool:
    """The large one could then no longer join what the small one waits for, as a sibling."""
    small_bytes, large_bytes = (each.draft.scheduled.contiguity.footprint(Load) for each in (small, large))
    return large_bytes > _DWARFED * small_bytes and any(
        each not in large.producers for each in _kernels(small.producers)
    )


def _reads_less(merged: Draft, members: list[Unit]) -> bool:
    apart = [member.draft.scheduled.contiguity.footprint(Load) for member in members]
    return (sum(apart) - merged.scheduled.contiguity.footprint(Load)) * 2 * _SHARED_FRACTION >= min(apart)


def _kernels(units: dict[Unit, None]) -> list[Unit]:
    return [unit for unit in units if isinstance(unit.work, Draft)]
