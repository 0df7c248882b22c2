"""Loops as one kernel: by threads, by blocks and by a resident grid."""

import functools

import pytest

import fusetrace as ft
from fusetrace.ir.whole_kernels import LoopKernel, Worker
from fusetrace.passes.loops.fuse import fuse_loops
from fusetrace.testing.checker.checking import check_and_lower
from tests.passes.loop_cases import CASES

SMALL_GPU = ft.Target(sm_count=5, threads_per_block=64, shared_bytes_per_block=4096)


def run_by(*workers):
    return ft.Pipeline.default().replace(ft.Pass("loops", functools.partial(fuse_loops, forced=workers)))


def checked(case, **options):
    return check_and_lower(case.fn, case.arguments(), **options)


def workers_of(lowered):
    return {node.worker.value for node in lowered.stages["loops"].nodes if isinstance(node, LoopKernel)}


@pytest.mark.parametrize("name", CASES)
def test_the_cost_model_chooses_the_worker_and_the_values_are_right(name):
    case = CASES[name]
    lowered = checked(case)
    assert workers_of(lowered) == {case.worker}
    assert not {"scan", "while", "cond"} & set(lowered.library_calls)


@pytest.mark.parametrize("worker", Worker, ids=lambda each: each.value)
@pytest.mark.parametrize("name", CASES)
def test_any_worker_can_run_any_loop(name, worker):
    case = CASES[name]
    lowered = checked(case, pipeline=run_by(worker), target=SMALL_GPU)
    assert workers_of(lowered) == {worker.value}
