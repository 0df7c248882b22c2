"""Device times of the workloads and of the sweep's points, each checked against XLA's result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.agreement import disagreement
from benchmarks.harness.compiling import attempt, attempt_all, compile_with, describe_machine, require_working_device
from benchmarks.harness.inputs import filler, make_inputs
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.harness.workers import passes_in_parallel, with_fixed_sizes
from benchmarks.kernels.matmuls import MATMULS
from benchmarks.kernels.sorts import SORTS
from benchmarks.kernels.sweep import SWEEP
from benchmarks.kernels.torch_peer import TorchPeer
from benchmarks.kernels.workloads import WORKLOADS, floor_bytes
from fusetrace import Pipeline
from fusetrace.timing import TimingError
from fusetrace.tuning.agreement import comparer

COPY_BYTES = 1 << 30
BATCH = 48
"""Cases whose inputs are on the device together, and which share a profiler session."""
MATMUL_REST_SECONDS = 0.005
"""Before each matrix product, which would otherwise run into the power limit."""
TUNED_BATCH = 8
"""Tuning, ours or that of XLA for a product, takes seconds for each, and results should keep arriving."""

Case = tuple[Callable[..., Any], Sequence[Any]]
CASES: dict[str, Callable[[], Case]] = WORKLOADS | SWEEP | MATMULS | SORTS


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    torch_peer = TorchPeer(names, settings.jobs) if settings.torch else None
    jobs = min(settings.jobs, len(names))
    with contextlib.ExitStack() as stack:
        pipelines = {"fusetrace": stack.enter_context(passes_in_parallel(jobs)), "xla": None}
        if settings.fixed_sizes:
            pipelines["fixed"] = stack.enter_context(with_fixed_sizes(-(-jobs // 2)))
        if MATMULS.keys() >= set(names):
            pipelines["forced"] = pipelines["fusetrace"]
        reporter.machine(describe_machine(settings))
        size = TUNED_BATCH if settings.autotune or "forced" in pipelines else BATCH
        for start in range(0, len(names), size):
            cases = {name: CASES[name]() for name in names[start : start + size]}
            measure_batch(cases, settings, reporter, pipelines, torch_peer)


def measure_batch(
    cases: Mapping[str, Case],
    settings: Settings,
    reporter: Reporter,
    pipelines: Mapping[str, Pipeline | None],
    torch_peer: TorchPeer | None,
) -> None:
    reporter.progress(f"compiling {len(cases)} cases")
    tasks = {
        (name, by): functools.partial(compile_with, by, *case, pipeline)
        for name, case in cases.items()
        for by, pipeline in pipelines.items()
    }
    # By default a product may be XLA's, and then it finds what jax.jit has autotuned.
    later = {key: tasks.pop(key) for key in list(tasks) if key[1] == "fusetrace" and "forced" in pipelines}
    compiled = attempt_all(tasks, settings.jobs) | attempt_all(later, settings.jobs)
    copy = Copy(settings)
    _compile_helpers(
        inputs=[copy.spec, *(specs for _, specs in cases.values())],
        outputs=[outcome.value.out_info for outcome in compiled.values() if outcome.value],
    )
    if torch_peer:
        reporter.progress("waiting for torch.compile")
        torch_peer.wait_for_cache()
    for name in cases if settings.autotune else ():
        reporter.progress(f"tuning {name}")
        compiled[name, "tuned"] = attempt(functools.partial(compile_with, "tuned", *cases[name]))

    reporter.progress("checking")
    rows: dict[str, Row] = {}
    calls: dict[tuple[str, str], Callable[[], Any]] = {}
    for name, (fn, specs) in cases.items():
        row = rows[name] = {"name": name, "bytes": floor_bytes(fn, specs)}
        args, expected = jax.block_until_ready(make_inputs(specs)), None
        for by in dict.fromkeys(("xla", *pipelines, *["tuned"] * settings.autotune)):
            built = compiled[name, by]
            if built.error:
                row[by] = {"error": built.error}
                continue
            reporter.running(name)
            call = functools.partial(built.value, *args)
            first = attempt(call)
            if first.error:
                require_working_device()
                row[by] = {"error": first.error}
            else:
                calls[name, by], row[by] = call, {"first_call_s": built.seconds + first.seconds}
                if by == "xla":
                    expected = first.value
                else:
                    row[by]["wrong"] = _verdict(first.value, expected, args)
            reporter.running(None)
        if torch_peer and torch_peer.has_twin(name):
            twin = attempt(functools.partial(torch_peer.compile, name, args))
            row["torch"] = {"error": twin.error}
            if not twin.error:
                calls[name, "torch"] = twin.value
                verdict = attempt(functools.partial(_torch_verdict, torch_peer, twin.value, expected, args))
                row["torch"] = {"wrong": verdict.error or verdict.value}

    reporter.progress("timing")
    calls["copy", "xla"] = copy.call()
    try:
        timings = device_times(calls, settings.repeats, settings.timer, MATMUL_REST_SECONDS * ("forced" in pipelines))
    except TimingError as error:
        for name in rows:
            reporter.row({"name": name, "error": str(error)})
        return
    bytes_per_us = copy.bytes / timings.pop(("copy", "xla")).us
    for (name, by), timing in timings.items():
        rows[name][by] |= {"us": timing.us, "kernels": [dataclasses.astuple(kernel) for kernel in timing.kernels]}
    for row in rows.values():
        reporter.row(row | {"floor_us": row["bytes"] / bytes_per_us})


class Copy:
    """The large copy whose speed sets the floor."""

    _run = staticmethod(jax.jit(jnp.copy))

    def __init__(self, settings: Settings) -> None:
        self.spec = jax.ShapeDtypeStruct(((1 << 20 if settings.tiny else COPY_BYTES) // 4,), jnp.float32)
        self.bytes = 2 * self.spec.size * 4

    def call(self) -> Callable[[], Any]:
        return functools.partial(self._run, make_inputs(self.spec))


def _compile_helpers(inputs: Any, outputs: Any) -> None:
    """Compiles what makes the inputs and compares the outputs, all at once rather than each on first use."""
    needed = {(helper, leaf.shape, leaf.dtype) for helper, tree in ((filler, inputs), (comparer, outputs))
              for leaf in jax.tree.leaves(tree)}  # fmt: skip
    attempt_all({key: functools.partial(*key) for key in needed}, jobs=16)


def _verdict(results: Any, expected: Any, args: Any) -> str | None:
    return "XLA gave no result to compare with" if expected is None else disagreement(results, expected, args)


def _torch_verdict(torch_peer: TorchPeer, call: Callable[[], Any], expected: Any, args: Any) -> str | None:
    return _verdict(torch_peer.as_jax(call()), expected, args)
