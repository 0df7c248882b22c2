"""Merges a kernel with its neighbours for as long as that saves time."""

from collections import Counter, defaultdict

from fusetrace.ir.nodes import Fold, Scatter, View
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import Load
from fusetrace.passes.segment.fusing import Fuser
from fusetrace.passes.segment.groups import Fusion, Group
from fusetrace.passes.segment.limits import (
    LEAST_SHARE,
    MOST_CALLS_BETWEEN,
    MOST_FAN,
    MOST_NODES,
    MOST_REFUSALS,
    MOST_SIZE_RATIO,
)

_LARGE_NODES = 80
"""A kernel of this size takes long enough to analyse that merges with it are postponed."""
_RECENT_READERS = 4
"""How many of an array's readers count as siblings."""
_PRODUCER_WEIGHT = 4
"""Joining a producer also saves a store and a launch, so it is tried before a sibling that shares as many bytes."""
_TINY_BYTES = 1 << 16
_DOUBT = 1.02
"""Estimates are not exact, and a close call goes to the single kernel."""
_MOST_REFINEMENT = 1.3
"""A full search seldom finds a schedule that is more than this much faster than a quick one's."""


class Merger:
    def __init__(self, fuser: Fuser) -> None:
        self.fuser, self.groups, self.nodes = fuser, fuser.groups, fuser.subgraphs.nodes
        self._readers: dict[int, list[Group]] = defaultdict(list)
        self._postponed: list[Group] = []
        self._refusals: Counter[Group] = Counter()
        """For each large kernel, how many merges with it turned out to be impossible."""

    def grow(self, group: Group, *, may_postpone: bool = True) -> None:
        """Merge greedily, taking first the neighbours that share the most bytes, and then settle the result.

        Each merge analyses its whole kernel again. So a small kernel joins a large one only once it has grown to a
        like size, or in `finish`; otherwise the time would be quadratic in the size of a kernel.
        """
        refusals: dict[Group, str] = {}
        is_postponed = False
        while not group.is_final and len(refusals) < MOST_REFUSALS + len(group.producers):
            untried = [each for each in self._neighbours(group) if each not in refusals]
            ready = [each for each in untried if _size(each) < max(_LARGE_NODES, 2 * _size(group)) or not may_postpone]
            is_postponed = len(ready) < len(untried)
            if not ready:
                break
            other = ready[0]
            members = self._members(group, other)
            # A kernel that it could not join alone is no better a partner with others around it.
            in_the_way = [refusals[each] for each in members[1:-1] if each in refusals and len(members) <= MOST_FAN]
            merged = Rejected(in_the_way[0]) if in_the_way else self._merged(members)
            if isinstance(merged, Rejected):
                refusals |= dict.fromkeys(
                    members[:-1] if len(members) > MOST_FAN and members[-1] is group else [other], merged.reason
                )
                continue
            epoch = max(member.epoch for member in members)
            group = self.groups.add(merged, epoch, self.fuser.producers(merged.subgraph), members)
            self.fuser.register(group)
        self._postponed += [group] * is_postponed
        group.boundaries = tuple(
            f"not fused with the kernel for {self._place(other)}: {reason}" for other, reason in refusals.items()
        )
        self.fuser.commit(group)
        for node_id in group.fusion.subgraph.inputs:
            readers = [reader for reader in self._readers[node_id] if reader in self.groups.alive]
            self._readers[node_id] = [*readers[1 - _RECENT_READERS :], group]

    def finish(self) -> None:
        """Makes the postponed merges, the latest first, so that small kernels join each other before a large one."""
        while self._postponed:
            if (group := self._postponed.pop()) in self.groups.alive:
                self.grow(group, may_postpone=False)

    def _place(self, group: Group) -> str:
        source = self.nodes[group.fusion.subgraph.outputs[-1]].source
        return str(source) if source else "an earlier value"

    def _neighbours(self, group: Group) -> list[Group]:
        subgraph = group.fusion.subgraph
        largest = max(self.nodes[node_id].nbytes for node_id in (*subgraph.inputs, *subgraph.outputs))
        shared: dict[Group, int] = defaultdict(int)
        for node_id in subgraph.inputs:
            size = self.nodes[node_id].nbytes
            source = self.fuser.writer.get(node_id) or self.fuser.producer_of(node_id)
            siblings = self._readers[node_id] if size >= LEAST_SHARE * largest else []
            for other in (source, *siblings):
                if other is not None and other is not group and abs(other.epoch - group.epoch) <= MOST_CALLS_BETWEEN:
                    shared[other] += size * (_PRODUCER_WEIGHT if other is source else 1)
        for consumer in list(group.consumers)[:_RECENT_READERS]:
            shared[consumer] += 0
        usable = (
            other
            for other in shared
            if other in self.groups.alive and isinstance(other.work, Fusion) and not other.is_final
        )
        return sorted(usable, key=lambda other: (-shared[other], -other.serial))

    def _members(self, group: Group, other: Group) -> list[Group]:
        """These two, with the kernels that lie between them. Many small producers are taken all at once."""
        first, second = (other, group) if other in group.producers else (group, other)
        small = [
            each for each in _kernels(second.producers) if self._bytes_read(each) <= _TINY_BYTES and not each.is_final
        ]
        if first in small and len(small) > MOST_FAN:
            return [*small, second]
        between = self.groups.between(first, second)
        can_follow = len(between) <= 2 and all(isinstance(each.work, Fusion) and not each.is_final for each in between)
        return [first, *between, second] if can_follow else [first, second]

    def _bytes_read(self, group: Group) -> int:
        return sum(self.nodes[node_id].nbytes for node_id in group.fusion.subgraph.inputs)

    def _is_dwarfed_reduction(self, small: Group, large: Group) -> bool:
        """Whether later work needs a reduction of the small kernel, which joining the large one would delay."""
        users = self.fuser.subgraphs.users
        is_awaited = any(isinstance(self.nodes[each], Fold) and users[each] for each in small.fusion.subgraph.outputs)
        return is_awaited and self._bytes_read(large) > MOST_SIZE_RATIO * self._bytes_read(small)

    def _is_widely_read(self, producer: Group, consumer: Group) -> bool:
        """Whether the two share little, and many more kernels are going to wait for the producer."""
        users, subgraph = self.fuser.subgraphs.users, consumer.fusion.subgraph
        passed = set(producer.fusion.subgraph.outputs).intersection(subgraph.inputs)
        shared = passed | set(producer.fusion.subgraph.inputs).intersection(subgraph.inputs)
        if sum(self.nodes[node_id].nbytes for node_id in shared) >= LEAST_SHARE * self._bytes_read(consumer):
            return False
        direct = [user for node_id in passed for user in users[node_id]]
        readers = {each for user in direct for each in (users[user] if isinstance(self.nodes[user], View) else [user])}
        return len(readers.difference(subgraph.body, producer.fusion.subgraph.body)) > MOST_FAN

    def _uses_a_scatters_target(self, fusion: Fusion) -> bool:
        subgraph = fusion.subgraph
        targets = [self.nodes[each].operands[0] for each in subgraph.body if isinstance(self.nodes[each], Scatter)]
        used = {*subgraph.body, *(operand for each in subgraph.body for operand in self.fuser.subgraphs.reads(each))}
        return len(set(targets)) < len(targets) or not used.isdisjoint(targets)

    def _merged(self, members: list[Group]) -> Fusion | Rejected:
        """The last member is the one that may wait for the others."""
        *firsts, last = members
        if reason := self._exceeded_limit(members):
            return Rejected(reason)
        merged = self.fuser.fusion(frozenset().union(*(member.fusion.anchors for member in members)), members)
        if isinstance(merged, Rejected):
            largest = max(members, key=_size)
            self._refusals[largest] += _size(largest) >= _LARGE_NODES
            return merged
        if self._uses_a_scatters_target(merged):
            return Rejected("one updates an array in place, and the other reads or makes that array")
        apart = sum(member.fusion.microseconds for member in members)
        if firsts[0] in last.producers:
            # A launch is saved only once the other producers, or the other consumers, have gone the same way.
            apart = apart * _DOUBT + self.fuser.subgraphs.target.costs.launch_us / _fan(members)
        elif not _reads_less(merged, members):
            return Rejected("they read different parts of what they share")
        if apart <= merged.microseconds < apart * _MOST_REFINEMENT:
            merged = self.fuser.refined(merged)
        if merged.microseconds >= apart:
            return Rejected(f"one kernel would take about {merged.microseconds:.1f} us, and two take {apart:.1f}")
        return merged

    def _exceeded_limit(self, members: list[Group]) -> str | None:
        first, *_, last = members
        most = MOST_NODES * (4 if len(members) - 1 > MOST_FAN else 1)  # A hub's many producers are each tiny.
        if sum(map(_size, members)) > most:
            return f"together they have more than {most} operations"
        if first in last.producers:
            if _fan(members) > MOST_FAN or self._is_widely_read(first, last):
                return "many kernels feed the later one or wait for the earlier one"
        elif self._is_dwarfed_reduction(first, last) or self._is_dwarfed_reduction(last, first):
            return "one is a tiny reduction, which later work of the other may need"
        elif _would_delay(first, last) or _would_delay(last, first):
            return "one is tiny, and waits for a kernel that the other need not wait for"
        if self._refusals[max(members, key=_size)] >= MOST_REFUSALS:
            return f"the larger one is not tried again after {MOST_REFUSALS} merges with it have failed"
        return None


def _fan(members: list[Group]) -> float:
    """How many such merges would join the last member to all its producers, or the first to all its users."""
    *firsts, last = members
    return max(len(_kernels(last.producers)) / len(firsts), len(_kernels(firsts[0].consumers)))


def _size(group: Group) -> int:
    return len(group.fusion.subgraph.body)


def _would_delay(small: Group, large: Group) -> bool:
    """Whether the small kernel has a producer that the large one would have to wait for, if they were one."""
    small_bytes, large_bytes = (each.fusion.scheduled.contiguity.footprint(Load) for each in (small, large))
    return large_bytes > MOST_SIZE_RATIO * small_bytes and any(
        each not in large.producers for each in _kernels(small.producers)
    )


def _reads_less(merged: Fusion, members: list[Group]) -> bool:
    apart = [member.fusion.scheduled.contiguity.footprint(Load) for member in members]
    return (sum(apart) - merged.scheduled.contiguity.footprint(Load)) * 2 >= LEAST_SHARE * min(apart)


def _kernels(groups: dict[Group, None]) -> list[Group]:
    return [group for group in groups if isinstance(group.work, Fusion)]
