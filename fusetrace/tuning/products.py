"""The `segment` pass under autotuning: each matrix product is timed, with the work around it, as ours and as XLA's."""

import functools
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusetrace.ir.nodes import Contract, Graph, Matmul
from fusetrace.ir.program import Program
from fusetrace.ir.target import Target
from fusetrace.passes.manager import run_passes
from fusetrace.passes.segment.segmenter import segment
from fusetrace.pipeline import Pipeline
from fusetrace.tuning.autotuner import backend_like, one_at_a_time, timer_for, warn_that_nothing_is_timed
from fusetrace.tuning.comparison import Comparison, CompilePool
from fusetrace.tuning.records import gpu_key
from fusetrace.tuning.store import TuningFile, warn

_SIDES: tuple[Matmul, ...] = ("xla", "fusetrace")
_REPEATS = 7


@dataclass(frozen=True)
class TunedSegmenter:
    path: Path
    backend: str

    def __call__(self, graph: Graph, target: Target) -> Program[Graph]:
        file = TuningFile(self.path)
        return segment(graph, target, referee=functools.cache(functools.partial(self._winner, file, target)))

    def _winner(self, file: TuningFile, target: Target, work: Graph) -> Matmul:
        """The saved one, or else one that is found and saved. "auto" if nothing can be timed here."""
        precisions = [str(node.precision) for node in work.nodes if isinstance(node, Contract)]
        digest = hashlib.sha256(f"{_without_sources(work)} {precisions}".encode()).hexdigest()[:32]
        key = {"gpu": gpu_key(target), "segment": f"matmul {digest}", "threads": None}
        if saved := [side for entry in file.find(key) for side in _SIDES if entry.get("matmul") == side]:
            return saved[0]
        backend = "emulator" if self.backend == "emulator" else backend_like(target)
        timer: Any = timer_for(backend, target)
        if timer is None:
            warn_that_nothing_is_timed(gpu_key(target))
            return "auto"
        product = next(node for node in work.nodes if isinstance(node, Contract))
        about = f"the product of shape {product.shape}" + (
            f" at {Path(product.source.file).name}:{product.source.line}" if product.source else ""
        )
        try:
            with one_at_a_time, CompilePool(backend) as pool:
                comparisons = {side: Comparison(_plan(work, side, target), pool) for side in _SIDES}
                for comparison in comparisons.values():
                    comparison.prepare()
                calls = {side: each.timed_call(each.reference.result()) for side, each in comparisons.items()}
                times = {side: timing.us for side, timing in pool.run(timer, calls, _REPEATS).items()}
        except Exception as error:  # Such as too little free memory, or a busy profiler. The function can still run.
            warn(f"{about} could not be timed, and is left to the cost model: {type(error).__name__}: {error}")
            return "auto"
        winner = min(_SIDES, key=times.__getitem__)
        file.add({**key, "about": about, "matmul": winner, **{f"{side}_us": round(times[side], 2) for side in _SIDES}})
        return winner


def _without_sources(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(node.changed(source=None) for node in graph.nodes))


def _plan(work: Graph, side: Matmul, target: Target) -> Any:
    nodes = (replace(node, matmul=side) if isinstance(node, Contract) else node for node in work.nodes)
    pipeline = Pipeline.default()
    return run_passes(pipeline.passes[pipeline.names.index("segment") :], replace(work, nodes=tuple(nodes)), target)[
        "emit"
    ]
