"""The whole compiler, as one tuple of passes, and as a value that users can change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusetrace.codegen.emit import emit
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.nodes import Graph
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Program
from fusetrace.ir.target import Target, resolve_target
from fusetrace.passes import verify as checks
from fusetrace.passes.arithmetic import choose_arithmetic
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.bundle import bundle_launches
from fusetrace.passes.chains.form import form_chains
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.contractions import place_contractions
from fusetrace.passes.control_flow.optimise import optimise_control_flow
from fusetrace.passes.in_place import overwrite_dead_arrays
from fusetrace.passes.index.matmul import index_section
from fusetrace.passes.kernel.barriers import place_barriers
from fusetrace.passes.kernel.pairs import pair_arithmetic
from fusetrace.passes.kernel.prefetch import prefetch_loads
from fusetrace.passes.kernel.shared_memory import allocate_shared_memory
from fusetrace.passes.loops.fuse import fuse_loops, keep_loops
from fusetrace.passes.lower.program import lower_program
from fusetrace.passes.manager import Pass, for_each_segment, pass_on_segments, run_passes, verify_is_graph
from fusetrace.passes.planner import choose_schedules, find_domains
from fusetrace.passes.reductions import merge_reductions
from fusetrace.passes.segment.segmenter import segment
from fusetrace.passes.simplify import simplify
from fusetrace.passes.sorts.fuse import fuse_sorts
from fusetrace.passes.updates.choose import choose_updates


def _emit(program: Program[Routine], target: Target) -> Plan:
    """A user's pipeline may go straight from "lower" to "emit", and the passes between are then run here."""

    def finished(routine: Routine) -> Routine:
        if routine.has_barriers:
            return routine
        return place_barriers(allocate_shared_memory(prefetch_loads(routine, target), target), target)

    return emit(program.map(finished), target)


PIPELINE = (
    Pass("simplify", simplify, verify_is_graph),
    Pass("control_flow", optimise_control_flow, verify_is_graph),
    Pass("updates", choose_updates, verify_is_graph),
    Pass("chains", form_chains, verify_is_graph),
    Pass("contractions", place_contractions, verify_is_graph),
    Pass("reductions", merge_reductions, verify_is_graph),
    Pass("arithmetic", choose_arithmetic, verify_is_graph),
    Pass("loops", fuse_loops, verify_is_graph),
    Pass("sorts", fuse_sorts, verify_is_graph),
    Pass("segment", segment, checks.verify_segments),
    Pass("domain", find_domains, for_each_segment(checks.verify_section)),
    pass_on_segments("broadcast", lambda section, _: analyse_broadcast(section), checks.verify_broadcast),
    pass_on_segments("contiguity", lambda broadcast, _: analyse_contiguity(broadcast), checks.verify_contiguity),
    Pass("schedule", choose_schedules, for_each_segment(checks.verify_schedule)),
    Pass("bundle", bundle_launches, checks.verify_bundles),
    Pass("in_place", overwrite_dead_arrays, checks.verify_bundles),
    pass_on_segments("index", index_section, checks.verify_indices),
    Pass("lower", lower_program, for_each_segment(checks.verify_lowered)),
    pass_on_segments("pairs", pair_arithmetic, checks.verify_lowered),
    pass_on_segments("prefetch", prefetch_loads, checks.verify_lowered),
    pass_on_segments("shared_memory", allocate_shared_memory, checks.verify_allocated),
    pass_on_segments("barriers", place_barriers, checks.verify_synchronised),
    Pass("emit", _emit, checks.verify_plan),
)

_YIELDING_NAMES = (
    "control_flow",
    "updates",
    "chains",
    "contractions",
    "loops",
    "sorts",
    "in_place",
    "pairs",
    "prefetch",
    "shared_memory",
    "barriers",
)
"""These passes came after the first release, so a user's pass may already have one of their names."""


def _making_room(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    names = [getattr(step, "name", "") for step in passes]
    return tuple(
        Pass(f"fusetrace.{name}", step.run, step.verify)
        if name in _YIELDING_NAMES and names.count(name) > 1 and step in PIPELINE
        else step
        for name, step in zip(names, passes, strict=True)
    )


@dataclass(frozen=True)
class Pipeline:
    """Passes in order, each with a name of its own. The methods return a changed copy."""

    passes: tuple[Pass, ...]
    _for_bodies: Pipeline | None = field(default=None, repr=False)
    """What compiles loops' and branches' bodies instead, where these passes replay the stages of one graph."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "passes", _making_room(tuple(self.passes)))
        for step in self.passes:
            if not isinstance(step, Pass):
                raise TypeError(f"a pipeline holds passes, such as ft.Pass(name, function), not {step!r}")
            if self.names.count(step.name) > 1 or (step.name == "trace" and step is not self.passes[0]):
                raise ValueError(f"the pipeline already has a pass named {step.name!r}")

    @classmethod
    def default(cls) -> Pipeline:
        """The passes that `fusetrace.jit` runs."""
        return cls(PIPELINE)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(getattr(step, "name", "") for step in self.passes)

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)

    def __contains__(self, item: object) -> bool:
        return item in self.names or item in self.passes

    def __len__(self) -> int:
        return len(self.passes)

    def __getitem__(self, name: str) -> Pass:
        return self.passes[self._position(name)]

    def __repr__(self) -> str:
        return f"<Pipeline: {', '.join(self.names)}>"

    def until(self, name: str) -> Pipeline:
        """The passes up to this one, and including it."""
        return Pipeline(self.passes[: self._end_of(name)], self._for_bodies)

    def insert(self, step: Pass, *, after: str | None = None, before: str | None = None) -> Pipeline:
        if after is not None and before is None:
            position = self._end_of(after)
        elif before is not None and after is None:
            position = self._position(before)
        else:
            raise TypeError("say where the pass goes, with either `after` or `before`")
        return Pipeline((*self.passes[:position], step, *self.passes[position:]), self._for_bodies)

    def replace(self, step: Pass) -> Pipeline:
        """With this pass in place of the one of its name, whose verifier it keeps unless it has its own."""
        position = self._position(step.name)
        checked = Pass(step.name, step.run, step.verify or self.passes[position].verify)
        return Pipeline((*self.passes[:position], checked, *self.passes[position + 1 :]), self._for_bodies)

    def run(self, graph: Graph, target: Target | str) -> Mapping[str, Any]:
        """Every stage by name, from "trace", which is the graph itself. Each is verified."""
        return run_passes(as_run(self).passes, graph, resolve_target(target), verify=True)

    def _end_of(self, name: str) -> int:
        return 0 if name == "trace" and name not in self else self._position(name) + 1

    def _position(self, name: str) -> int:
        if name not in self.names:
            raise KeyError(f"there is no pass named {name!r}; the passes are {', '.join(self.names)}")
        return self.names.index(name)


def pipeline_for_bodies(pipeline: Pipeline) -> Pipeline:
    return pipeline._for_bodies or pipeline


def as_run(pipeline: Pipeline) -> Pipeline:
    """A user's pass is run on the bodies of loops too. A loop's kernel has none, and is only seen from "lower" on."""
    own = pipeline_for_bodies(pipeline)
    earlier = own.passes[: own._end_of("lower")] if "lower" in own else own.passes
    if all(step in PIPELINE or step.name.startswith("fusetrace.") for step in earlier):
        return pipeline
    keeping = (replace(step, run=keep_loops) if step.run is fuse_loops else step for step in pipeline)
    return Pipeline(tuple(keeping), pipeline._for_bodies)
