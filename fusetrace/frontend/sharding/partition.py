"""The op that XLA asks us to partition: one stretch of equations between library calls."""

import collections
import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata

from fusetrace.compat import Jaxpr
from fusetrace.errors import CompileError, FusetraceError
from fusetrace.frontend.compilation.compiler import (
    compile_graph,
    describe,
    plan_of,
    report_fallback,
)
from fusetrace.frontend.compilation.failures import execute_or_blame, failures_as_compile_errors, report_failure
from fusetrace.frontend.options import Options
from fusetrace.ir.nodes import Concat, Constant, Graph, Input, Pad, View
from fusetrace.ir.pairs import complex_positions, is_complex
from fusetrace.ir.target import Target
from fusetrace.passes.sharding.localise import localise
from fusetrace.passes.sharding.movement import DEVICE_AXIS
from fusetrace.passes.sharding.splits import WHOLE, splits_of
from fusetrace.tracer.avals import as_logical

# XLA turns an exception from its callback into text. These are the originals.
_recent_errors: collections.deque[FusetraceError] = collections.deque(maxlen=8)


@dataclass(frozen=True)
class Placement:
    """Where and how the kernels of a call run."""

    options: Options
    backend: str
    target: Target
    devices: tuple[Any, ...]


@dataclass(frozen=True)
class Region:
    jaxpr: Jaxpr
    graph: Graph
    observed: Mapping[int, str]
    """The nodes that XLA has a value for, each with the name of the primitive that made it."""
    constants: frozenset[int]
    placement: Placement

    def run(self, xla_values: Sequence[Any]) -> Sequence[Any]:
        """The graph's outputs, from XLA's values of the observed nodes. Each is sharded as XLA's value is."""
        op = custom_partitioning(lambda *values: self._outputs_among(values))
        # Shardings flow between each output and XLA's value for it, and nowhere else.
        axes = [
            ArrayMapping(*(f"n{node_id}_{axis}" for axis in range(np.ndim(value))))
            for node_id, value in zip(self.observed, xla_values, strict=True)
        ]
        rule = SdyShardingRule(tuple(axes), self._outputs_among(axes))
        op.def_partition(self._partition, decode_shardings=False, sharding_rule=rule)
        # Partitioning is what loads the kernels, so JAX's persistent cache must never answer in its place. The address
        # of the callback makes the program unique, but JAX has a flag that leaves that out of the cache's key.
        with set_xla_metadata(fusetrace_region=uuid.uuid4().hex):
            results: Sequence[Any] = op(*xla_values)
        return results

    def _outputs_among(self, observed: Sequence[Any]) -> tuple[Any, ...]:
        by_node = dict(zip(self.observed, observed, strict=True))
        return tuple(by_node[output] for output in self.graph.outputs)

    def _partition(self, mesh: Any, operands: Sequence[Any], results: Any) -> tuple[Any, Callable[..., Any], Any, Any]:
        # Where its readers and its operands pull an output different ways, the readers win, as without this op.
        wanted = dict(zip(self.graph.outputs, results, strict=True))
        shardings = tuple(
            wanted.get(node_id, own).sharding for node_id, own in zip(self.observed, operands, strict=True)
        )

        def on_each_device(*shards: Any) -> tuple[Any, ...]:
            # Under the user's mesh, JAX would annotate shardings here, after the partitioner that consumes them.
            with _remembering_errors(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                shards = tuple(as_logical(shard, jax.core.ShapedArray(shard.shape, shard.dtype)) for shard in shards)
                try:
                    with failures_as_compile_errors(self.jaxpr, self.placement.options, self.placement.target):
                        return self._run_shards(shardings, shards)
                except CompileError as error:
                    report_failure(error, self.placement.options)
            return self._outputs_among(shards)

        flat_mesh = jax.sharding.Mesh(self.placement.devices, (DEVICE_AXIS,))
        return flat_mesh, on_each_device, self._outputs_among(shardings), shardings

    def _run_shards(self, shardings: Sequence[Any], shards: Sequence[Any]) -> tuple[Any, ...]:
        placement = self.placement
        observed = {
            # The two parts of a complex number are always on one device.
            node_id: splits_of(sharding, shard.ndim, placement.devices) + (WHOLE,) * is_complex(shard)
            for node_id, sharding, shard in zip(self.observed, shardings, shards, strict=True)
        }
        local = localise(self.graph, observed, self.constants)
        only_moves = _nodes_that_only_move_data(self.graph)
        for node_id in local.borrowed:
            if node_id not in only_moves:
                what = describe(self.observed[node_id], self.graph[node_id].source)
                report_fallback(what, "it reads across the shards of a sharded array", placement.options)
        plan = plan_of(compile_graph(local.graph, placement.options, placement.target))
        return tuple(execute_or_blame(plan, shards, placement.backend, complex_positions(self._outputs_among(shards))))


def _nodes_that_only_move_data(graph: Graph) -> set[int]:
    """Where such a node crosses shards, what XLA runs for it is communication, which is XLA's by design."""
    found: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        if isinstance(node, Input | Constant | View | Pad | Concat) and found.issuperset(node.operands):
            found.add(node_id)
    return found


@contextlib.contextmanager
def _remembering_errors() -> Iterator[None]:
    try:
        yield
    except FusetraceError as error:
        _recent_errors.append(error)
        raise


def raise_original(wrapped: Exception) -> None:
    """If XLA's error stands for one of ours that was raised while it partitioned, raises ours."""
    for error in reversed(tuple(_recent_errors)):
        if str(error) in str(wrapped):
            raise error from error.__cause__
