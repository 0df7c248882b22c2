"""A graph cut into segments. Each pass after segmentation replaces the `work` of every segment."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Generic, TypeVar

from fusetrace.ir.nodes import Graph, Source

WorkT = TypeVar("WorkT", covariant=True)
NextT = TypeVar("NextT")


@dataclass(frozen=True)
class Rejected:
    """Why some nodes cannot be one kernel, or why a schedule is not legal."""

    reason: str


@dataclass(frozen=True)
class Evaluate:
    """Have JAX compute one node from its operands: an input, a call, a result or delegated work."""

    node: int
    delegated: tuple[str, ...] = ()
    """The names of the primitives that this leaves for XLA to fold into a library call."""


@dataclass(frozen=True)
class Segment(Generic[WorkT]):
    """Makes the nodes `outputs` from the nodes `inputs`. At first, `work` is the graph that does so."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    work: WorkT
    boundaries: tuple[str, ...] = ()
    """Why it was not fused with its neighbours."""
    overwrites: tuple[tuple[int, int], ...] = ()
    """(output, node): the output is written over that node, which nothing reads afterwards."""
    sources: tuple[Source | None, ...] = field(default=(), compare=False, repr=False)
    """The user's lines that its work quotes. Equal work may quote different ones."""

    def __str__(self) -> str:
        inputs, outputs = (", ".join(f"%{node}" for node in nodes) for nodes in (self.inputs, self.outputs))
        return f"segment ({inputs}) -> ({outputs})\n{indent(str(self.work), '  ')}"


@dataclass(frozen=True)
class Bundle(Generic[WorkT]):
    """Independent segments that share a launch."""

    segments: tuple[Segment[WorkT], ...]


def in_launch_order(segments: Sequence[Segment[WorkT]], blocks: Callable[[WorkT], int]) -> list[Segment[WorkT]]:
    """Segments of equal work are neighbours. Those with few blocks start first, so that they do not finish last."""
    firsts = {work: number for number, work in enumerate(dict.fromkeys(segment.work for segment in segments))}
    return sorted(segments, key=lambda segment: (blocks(segment.work), firsts[segment.work]))


@dataclass(frozen=True)
class Program(Generic[WorkT]):
    graph: Graph
    steps: tuple[Bundle[WorkT] | Evaluate, ...]
    answers: tuple[tuple[Hashable, Any], ...] = field(default=(), compare=False, repr=False)
    """What the planner has found out about these segments, each with its question. They only save time."""

    def segments(self) -> Iterator[Segment[WorkT]]:
        for step in self.steps:
            if isinstance(step, Bundle):
                yield from step.segments

    def map(self, transform: Callable[[WorkT], NextT]) -> "Program[NextT]":
        """Transforms each segment's work. Equal work from the same lines, as in repeated layers, is done once."""
        done: dict[Hashable, NextT] = {}

        def advance(segment: Segment[WorkT]) -> Segment[NextT]:
            key = segment.work, segment.sources
            if key not in done:
                done[key] = transform(segment.work)
            return Segment(
                segment.inputs, segment.outputs, done[key], segment.boundaries, segment.overwrites, segment.sources
            )

        steps = (
            Bundle(tuple(map(advance, step.segments))) if isinstance(step, Bundle) else step for step in self.steps
        )
        return Program(self.graph, tuple(steps), self.answers)

    def __str__(self) -> str:
        bundles = [step for step in self.steps if isinstance(step, Bundle)]
        return "\n".join(
            f"launch {number}\n" + indent("\n".join(map(str, bundle.segments)), "  ")
            for number, bundle in enumerate(bundles)
        )
