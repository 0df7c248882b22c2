"""What the compiler hands to the runtime: kernels, and the order in which things run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fusetrace.ir.nodes import Graph
from fusetrace.ir.program import Evaluate
from fusetrace.ir.tensor_cores import TensorMap

PRELUDE_END = "// The prelude ends here.\n"
"""In a kernel's source, what follows this line is its own."""


@dataclass(frozen=True)
class Kernel:
    """One CUDA kernel and its launch configuration.

    Its first parameter is a struct, passed by value: `buffer_count` pointers (the launch's inputs and then its outputs,
    each aligned to 16 bytes), and then `sizes` as 64-bit integers. All shared memory is the dynamic array `smem`.
    """

    name: str
    source: str = field(repr=False)
    """A complete translation unit that defines `extern "C" __global__ void <name>`."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    buffer_count: int
    cluster: int = 1
    """Blocks per cluster along x. The source declares it with `__cluster_dims__`."""
    shared_bytes: int = 0
    bytes_read: int = 0
    """The footprint of its loads in global memory."""
    bytes_written: int = 0
    sizes: tuple[int, ...] = ()
    """The numbers that depend on the leading extent. They are not in the source, so that it serves other extents."""
    tensor_maps: tuple[TensorMap, ...] = ()
    """If there are any, they are a second parameter. They hold addresses, so each launch encodes them."""
    is_reversible: bool = False
    """The last of its sizes is 0, or else 1 to have its blocks go through memory backwards."""
    is_resident: bool = False
    """Its blocks wait for each other, so all must run at once. It gives the same results with fewer of them."""
    rereads_outputs: bool = False
    """Its threads hand values to each other through its outputs, and may leave parts of those unwritten."""


@dataclass(frozen=True)
class Launch:
    """Run a kernel that reads the nodes `inputs` and makes the nodes `outputs`."""

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...] = ()
    """(input position, output position): the output is that input's buffer, updated in place."""


@dataclass(frozen=True)
class Plan:
    """After the steps have run in order, every output of the graph has a value."""

    graph: Graph
    steps: tuple[Launch | Evaluate, ...]
    bodies: Mapping[int, tuple["Plan", ...]] = field(default_factory=dict, hash=False)
    """By the node of each loop and branch, the plans of its bodies. They are added after the last pass."""

    def with_nested(self) -> Iterator["Plan"]:
        """This plan, and those of the bodies at any depth."""
        yield self
        for plans in self.bodies.values():
            for plan in plans:
                yield from plan.with_nested()

    def __str__(self) -> str:
        sources = dict.fromkeys(step.kernel.source for step in self.steps if isinstance(step, Launch))
        return "\n".join(sources)
