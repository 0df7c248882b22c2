"""A graph cut into segments. Each pass after segmentation replaces the `work` of every segment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from textwrap import indent
from typing import Generic, TypeVar

from fusetrace.ir.nodes import Graph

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

    def __str__(self) -> str:
        inputs, outputs = (", ".join(f"%{node}" for node in nodes) for nodes in (self.inputs, self.outputs))
        return f"segment ({inputs}) -> ({outputs})\n{indent(str(self.work), '  ')}"


@dataclass(frozen=True)
class Bundle(Generic[WorkT]):
    """Independent segments that share a launch."""

    segments: tuple[Segment[WorkT], ...]


@dataclass(frozen=True)
class Program(Generic[WorkT]):
    graph: Graph
    steps: tuple[Bundle[WorkT] | Evaluate, ...]

    def segments(self) -> Iterator[Segment[WorkT]]:
        for step in self.steps:
            if isinstance(step, Bundle):
                yield from step.segments

    def map(self, transform: Callable[[WorkT], NextT]) -> "Program[NextT]":
        """Transform each segment's work. Segments that share one object, such as repeated layers, still do."""
        done: dict[int, NextT] = {}

        def advance(segment: Segment[WorkT]) -> Segment[NextT]:
            if id(segment.work) not in done:
                done[id(segment.work)] = transform(segment.work)
            return Segment(
                segment.inputs, segment.outputs, done[id(segment.work)], segment.boundaries, segment.overwrites
            )

        steps = (
            Bundle(tuple(map(advance, step.segments))) if isinstance(step, Bundle) else step for step in self.steps
        )
        return Program(self.graph, tuple(steps))

    def __str__(self) -> str:
        bundles = [step for step in self.steps if isinstance(step, Bundle)]
        return "\n".join(
            f"launch {number}\n" + indent("\n".join(map(str, bundle.segments)), "  ")
            for number, bundle in enumerate(bundles)
        )
