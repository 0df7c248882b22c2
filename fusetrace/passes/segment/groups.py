"""The acyclic graph of kernels and evaluated nodes that the segmenter grows."""

import heapq
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from fusetrace.ir.nodes import Graph
from fusetrace.ir.program import Evaluate, Segment
from fusetrace.passes.schedule import Scheduled
from fusetrace.passes.segment.subgraphs import Cutout


@dataclass(frozen=True)
class Draft:
    """One way to compute some anchors in one kernel."""

    anchors: frozenset[int]
    """The nodes that no other kernel may compute."""
    cutout: Cutout
    scheduled: Scheduled
    microseconds: float
    """Its own time, and that of the stores which it asks of earlier kernels."""


@dataclass(eq=False)
class Unit:
    serial: int
    work: Draft | Evaluate
    epoch: int
    """How many library calls come before it in the program."""
    level: int = 0
    """Greater than that of each producer."""
    producers: dict["Unit", None] = field(default_factory=dict)
    consumers: dict["Unit", None] = field(default_factory=dict)
    boundaries: tuple[str, ...] = ()
    is_final: bool = False
    """It takes part in no further merge."""
    pieces: tuple[Segment[Graph], ...] = ()
    """If not empty, these do its work."""

    @property
    def draft(self) -> Draft:
        assert isinstance(self.work, Draft)
        return self.work


class Units:
    """Dicts stand in for sets throughout, so that the result never depends on addresses."""

    def __init__(self) -> None:
        self.alive: dict[Unit, None] = {}
        self._count = 0

    def add(
        self, work: Draft | Evaluate, epoch: int, producers: Iterable[Unit], replacing: Collection[Unit] = ()
    ) -> Unit:
        """A new unit, which takes over the consumers of those that it replaces."""
        self._count += 1
        unit = Unit(self._count, work, epoch)
        self.alive[unit] = None
        consumers = [consumer for old in replacing for consumer in old.consumers if consumer not in replacing]
        for old in replacing:
            self.remove(old)
        for producer in producers:
            self.connect(producer, unit)
        for consumer in consumers:
            self.connect(unit, consumer)
        return unit

    def remove(self, unit: Unit) -> None:
        del self.alive[unit]
        for producer in unit.producers:
            del producer.consumers[unit]
        for consumer in unit.consumers:
            del consumer.producers[unit]

    def set_producers(self, unit: Unit, producers: Iterable[Unit]) -> None:
        for producer in unit.producers:
            del producer.consumers[unit]
        unit.producers = {}
        for producer in producers:
            self.connect(producer, unit)

    def connect(self, producer: Unit, consumer: Unit) -> None:
        producer.consumers[consumer] = consumer.producers[producer] = None
        pending = [(producer, consumer)]
        while pending:
            before, after = pending.pop()
            assert after is not producer, "the segment graph has a cycle"
            if after.level <= before.level:
                after.level = before.level + 1
                pending += [(after, later) for later in after.consumers]

    def between(self, first: Unit, last: Unit) -> list[Unit]:
        """The units that wait for `first`, and that `last` waits for directly."""
        return [unit for unit in last.producers if unit is not first and self.leads_to([first], [unit])]

    def leads_to(self, members: Collection[Unit], producers: Collection[Unit]) -> bool:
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

    def in_order(self, priority: Callable[[Unit], float]) -> list[Unit]:
        """Producers first, and otherwise by priority."""
        waiting = {unit: len(unit.producers) for unit in self.alive}
        ready = [(priority(unit), unit.serial, unit) for unit, count in waiting.items() if not count]
        heapq.heapify(ready)
        ordered = []
        while ready:
            ordered.append(heapq.heappop(ready)[-1])
            for consumer in ordered[-1].consumers:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, (priority(consumer), consumer.serial, consumer))
        return ordered
