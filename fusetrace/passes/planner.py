"""The planner says whether a graph can be one kernel, how that kernel would run, and how long it would take.

The segmenter asks it about each fusion that it considers, the `domain` and `schedule` passes about the segments that
were chosen, and the bundler about other block sizes. It answers each question once. Its answers about the chosen
segments travel with the program, so the later passes only look them up, unless a pass of the user's has come between.
"""

import sys
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.nodes import Graph
from fusetrace.ir.program import Program, Rejected
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Access, Section
from fusetrace.ir.target import KIB, Target
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.chains.cost import schedule_chain
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.domain.find import find_domain
from fusetrace.passes.manager import for_each_segment
from fusetrace.passes.matmul.search import best_matmul, has_products, least_matmul_time
from fusetrace.passes.schedule.leading import at_nominal_extent, stretched
from fusetrace.passes.schedule.legality import check_schedule
from fusetrace.passes.schedule.search import BREADTH, KnownExtents, Search, costed

_WIDE_BREADTH = 60
_NEAR_FLOOR, _WORTH_SEARCHING_US = 1.2, 4.0
"""A wider search is made only if the time is over this multiple of the memory's, and then this margin."""
_MODEST_SHARED_BYTES = 48 * KIB


def modest_target(target: Target) -> Target:
    """What one section may ask of a launch without burdening the others."""
    return replace(
        target, cluster_size=1, shared_bytes_per_block=min(target.shared_bytes_per_block, _MODEST_SHARED_BYTES)
    )


class Planner:
    def __init__(self, target: Target, answers: Iterable[tuple[Hashable, Any]] = ()) -> None:
        self.target = target
        self._answers: dict[Hashable, Any] = dict(answers)
        self._searches: dict[Hashable, Search] = {}
        self._extents: KnownExtents = {}

    def section(self, graph: Graph) -> Section | Rejected:
        question = graph, graph.sources
        if question not in self._answers:
            self._answers[question] = find_domain(graph)
        answer: Section | Rejected = self._answers[question]
        return answer

    def plan(
        self, graph: Graph, *, may_split: bool = False, threads: int | None = None, quick: bool = False
    ) -> Scheduled | Rejected:
        """The graph as one kernel. The options are those of `schedule`."""
        section = self.section(graph)
        if isinstance(section, Rejected):
            return section
        return self.schedule(self._analysed(section), may_split=may_split, threads=threads, quick=quick)

    def schedule(
        self, contiguity: Contiguity, *, may_split: bool = False, threads: int | None = None, quick: bool = False
    ) -> Scheduled | Rejected:
        """With `may_split`, terminal reductions may be left in parts. `threads` is a shared launch's block size.

        The full search finds a schedule whenever a `quick` one does, and perhaps a faster one.
        """
        may_split = may_split and None in contiguity.section.terminal_reductions.values()
        question = self._question(contiguity, may_split, threads, quick and not has_products(contiguity.section))
        if question not in self._answers:
            self._answers[question] = self._choose(contiguity, may_split, threads, quick)
        answer: Scheduled | Rejected = self._answers[question]
        # An equal section from other lines has the same schedule, but must go on quoting its own lines.
        if isinstance(answer, Rejected) or answer.section.sources == contiguity.section.sources:
            return answer
        return replace(answer, contiguity=contiguity)

    def least_time(self, graph: Graph) -> float:
        """What no schedule of the graph beats."""
        section = self.section(graph)
        if isinstance(section, Rejected | ChainSection):
            return 0.0
        contiguity = self._analysed(section)
        if has_products(section):
            return least_matmul_time(contiguity, self.target)
        return self.target.costs.kernel_start_us + contiguity.footprint(Access) / self.target.bytes_per_us

    def answers_about(self, graphs: Iterable[Graph]) -> tuple[tuple[Hashable, Any], ...]:
        """All that the `domain` and `schedule` passes will ask about these segments."""
        questions: dict[Hashable, None] = {}
        for graph, sources in dict.fromkeys((graph, graph.sources) for graph in graphs):
            questions[graph, sources] = None
            if isinstance(scheduled := self.plan(graph), Scheduled):
                questions[self._question(scheduled.contiguity, False, None, False)] = None
        return tuple((question, self._answers[question]) for question in questions)

    def _question(self, contiguity: Contiguity, may_split: bool, threads: int | None, quick: bool) -> Hashable:
        return contiguity, self.target, may_split, threads, quick

    def _analysed(self, section: Section) -> Contiguity:
        if section not in self._answers:
            self._answers[section] = analyse_contiguity(analyse_broadcast(section))
        answer: Contiguity = self._answers[section]
        return answer

    def _choose(
        self, contiguity: Contiguity, may_split: bool, threads: int | None, quick: bool
    ) -> Scheduled | Rejected:
        section, target = contiguity.section, modest_target(self.target) if threads else self.target
        if has_products(section):
            if threads:
                return Rejected("a matrix product has a launch of its own")
            if isinstance(section, ChainSection):
                return schedule_chain(contiguity, target)
            return best_matmul(contiguity, target, may_split=may_split)
        if nominal := at_nominal_extent(section):
            best = self._fastest(self._analysed(nominal), target, may_split, threads, quick)
            # Longer extents of the range need a serial loop, so all get one. It ends with the data.
            schedule = best and stretched(best.schedule, section, fewest_steps=2)
            if best and schedule and check_schedule(section, schedule, target, may_split=may_split) is None:
                real = costed(contiguity, stretched(best.schedule, section, fewest_steps=1), target)
                return replace(real, schedule=schedule, registers=best.registers)
        best = self._fastest(contiguity, target, may_split, threads, quick)
        return best or Rejected("no schedule can run all of its reductions in one kernel")

    def _fastest(
        self, contiguity: Contiguity, target: Target, may_split: bool, threads: int | None, quick: bool
    ) -> Scheduled | None:
        key = contiguity, may_split, threads
        search = self._searches.get(key) or Search(contiguity, target, may_split, threads, self._extents)
        self._searches[key] = search
        good_enough = _NEAR_FLOOR * contiguity.footprint(Access) / target.bytes_per_us + _WORTH_SEARCHING_US
        best = None
        for breadth in (BREADTH, _WIDE_BREADTH, sys.maxsize):
            best = next(search.ranked(breadth), None)
            # The segmenter may have found this section's only schedule far down the list, so the final search goes on.
            if best is None and search.parts is None and (quick or threads):
                break
            # Look further only where there is much to gain, or where a settled number of parts must be matched.
            if best is not None and (quick or breadth > BREADTH or best.microseconds < good_enough):
                break
        return best


def find_domains(program: Program[Graph], target: Target) -> Program[Section]:
    """The `domain` pass."""
    planner = Planner(target, program.answers)
    return for_each_segment(lambda graph, _: planner.section(graph))(program, target)


def choose_schedules(program: Program[Contiguity], target: Target) -> Program[Scheduled]:
    """The `schedule` pass."""
    planner = Planner(target, program.answers)
    return for_each_segment(lambda contiguity, _: planner.schedule(contiguity))(program, target)
