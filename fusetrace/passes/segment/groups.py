"""Fusion groups: the acyclic graph that the segmenter grows. Each is one kernel, or one node that XLA evaluates."""

import heapq
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from fusetrace.ir.nodes import Graph
from fusetrace.ir.program import Evaluate, Segment
from fusetrace.ir.schedule import Scheduled
from fusetrace.passes.segment.subgraphs import Subgraph


@dataclass(frozen=True)
class Fusion:
    """One way to compute some anchors in one kernel."""

    anchors: frozenset[int]
    """The nodes that no other kernel may compute."""
    subgraph: Subgraph
    scheduled: Scheduled
    microseconds: float
    """Its own time, and that of the stores which it asks of earlier kernels."""


@dataclass(eq=False)
class Group:
    serial: int
    work: Fusion | Evaluate
    epoch: int
    """How many library calls come before it in the program."""
    level: int = 0
    """Greater than that of each producer."""
    producers: dict["Group", None] = field(default_factory=dict)
    consumers: dict["Group", None] = field(default_factory=dict)
    boundaries: tuple[str, ...] = ()
    is_final: bool = False
    """It takes part in no further merge."""
    pieces: tuple[Segment[Graph], ...] = ()
    """If not empty, these do its work."""

    @property
    def fusion(self) -> Fusion:
        assert isinstance(self.work, Fusion)
        return self.work


class Groups:
    """Dicts stand in for sets throughout, so that the result never depends on addresses."""

    def __init__(self) -> None:
        self.alive: dict[Group, None] = {}
        self._count = 0

    def add(
        self, work: Fusion | Evaluate, epoch: int, producers: Iterable[Group], replacing: Collection[Group] = ()
    ) -> Group:
        """A new group, which takes over the consumers of those that it replaces."""
        self._count += 1
        group = Group(self._count, work, epoch)
        self.alive[group] = None
        consumers = [consumer for old in replacing for consumer in old.consumers if consumer not in replacing]
        for old in replacing:
            self.remove(old)
        for producer in producers:
            self.connect(producer, group)
        for consumer in consumers:
            self.connect(group, consumer)
        return group

    def remove(self, group: Group) -> None:
        del self.alive[group]
        for producer in group.producers:
            del producer.consumers[group]
        for consumer in group.consumers:
            del consumer.producers[group]

    def set_producers(self, group: Group, producers: Iterable[Group]) -> None:
        for producer in group.producers:
            del producer.consumers[group]
        group.producers = {}
        for producer in producers:
            self.connect(producer, group)

    def connect(self, producer: Group, consumer: Group) -> None:
        producer.consumers[consumer] = consumer.producers[producer] = None
        pending = [(producer, consumer)]
        while pending:
            before, after = pending.pop()
            assert after is not producer, "the segment graph has a cycle"
            if after.level <= before.level:
                after.level = before.level + 1
                pending += [(after, later) for later in after.consumers]

    def kernels(self) -> list[Group]:
        """Producers first, and otherwise the oldest."""
        return [group for group in self.in_order(lambda group: group.serial) if isinstance(group.work, Fusion)]

    def between(self, first: Group, last: Group) -> list[Group]:
        """The groups that wait for `first`, and that `last` waits for directly."""
        return [group for group in last.producers if group is not first and self.leads_to([first], [group])]

    def leads_to(self, members: Collection[Group], producers: Collection[Group]) -> bool:
        """Whether one of the producers waits for one of the members, so that merging those would make a cycle."""
        deepest = max((producer.level for producer in producers), default=0)
        seen = set(members)
        pending = list(members)
        while pending:
            for consumer in pending.pop().consumers:
                if consumer in producers:
                    return True
                if consumer.level < deepest and consumer not in seen:
                    seen.add(consumer)
                    pending.append(consumer)
        return False

    def in_order(self, priority: Callable[[Group], float]) -> list[Group]:
        """Producers first, and otherwise by priority."""
        waiting = {group: len(group.producers) for group in self.alive}
        ready = [(priority(group), group.serial, group) for group, count in waiting.items() if not count]
        heapq.heapify(ready)
        ordered = []
        while ready:
            ordered.append(heapq.heappop(ready)[-1])
            for consumer in ordered[-1].consumers:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, (priority(consumer), consumer.serial, consumer))
        return ordered
