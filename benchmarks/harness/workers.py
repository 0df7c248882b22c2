"""Processes for the work that is pure Python, which threads would do one at a time. They never use the GPU."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax

from benchmarks.harness.supervisor import end_with_parent
from fusetrace import Pass, Pipeline, Target
from fusetrace.ir.nodes import Graph
from fusetrace.ir.plan import Plan
from fusetrace.passes.index import loops
from fusetrace.passes.manager import run_passes
from fusetrace.passes.schedule import leading
from fusetrace.runtime import plans


@contextlib.contextmanager
def workers(count: int, niceness: int = 0) -> Iterator[ProcessPoolExecutor]:
    """All start at once, so that they import their modules while the caller starts the GPU."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker, (niceness,))
    try:
        for _ in range(count):
            pool.submit(int)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(niceness: int) -> None:
    end_with_parent()
    os.nice(niceness)
    jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def passes_in_parallel(jobs: int) -> Iterator[Pipeline | None]:
    """A pipeline that runs the default one in a worker, and waits. So a first call still includes all of its time.

    With one job there is no need, and None leaves `fusetrace.jit` exactly as a user has it.
    """
    if jobs == 1:
        yield None
        return
    with workers(jobs) as pool:

        def in_a_worker(graph: Graph, target: Target) -> Plan:
            return plans.fetch(graph, target, lambda: pool.submit(_default_plan, graph, target).result())

        yield Pipeline((Pass("emit", in_a_worker, verify=lambda plan, target: None),))


@contextlib.contextmanager
def with_fixed_sizes(jobs: int) -> Iterator[Pipeline]:
    """A pipeline that writes the leading extent into each kernel, to show what leaving it out costs."""
    with workers(jobs) as pool:

        def in_a_worker(graph: Graph, target: Target) -> Plan:
            return pool.submit(_fixed_plan, graph, target).result()

        yield Pipeline((Pass("emit", in_a_worker, verify=lambda plan, target: None),))


def _fixed_plan(graph: Graph, target: Target) -> Plan:
    no_axis = {"attribute": "leading_axis", "return_value": None}
    with mock.patch.object(leading, **no_axis), mock.patch.object(loops, **no_axis):
        return _default_plan(graph, target)


def _default_plan(graph: Graph, target: Target) -> Plan:
    return run_passes(Pipeline.default(), graph, target)["emit"]
