"""Runs several plans for one graph on the same made-up arguments, and checks each against the first."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import jax

from fusetrace.errors import CompileError, KernelError
from fusetrace.ir.nodes import Node
from fusetrace.ir.plan import Plan
from fusetrace.runtime.backends import first_device
from fusetrace.runtime.execute import execute
from fusetrace.timing import Timing
from fusetrace.tuning.agreement import compare, comparer, difference
from fusetrace.tuning.inputs import POSITIVE, SIGNED, filler, inputs_of, make_arguments, make_junk
from fusetrace.tuning.tolerance import needs_settling, settled, tolerances

ResultT = TypeVar("ResultT")

Executable = jax.stages.Compiled


class CompilePool:
    """Threads that use JAX eagerly on one device.

    Tuning happens while JAX traces and lowers. Its state for that, such as the trace, the mesh and the axis names,
    belongs to the calling thread, so a new thread is free of all of it.
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._device = first_device(backend)
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fusetrace-tune")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, task: Callable[..., ResultT], *args: Any) -> Future[ResultT]:
        def run() -> ResultT:
            with self._settings():
                return task(*args)

        return self._pool.submit(run)

    def run(self, task: Callable[..., ResultT], *args: Any) -> ResultT:
        return self.start(task, *args).result()

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """These override whatever the user has set for the whole process."""
        with (
            jax.default_device(self._device),
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield


class Comparison:
    """The plans that it is given must have the inputs and outputs of `reference`."""

    def __init__(self, reference: Plan, compile_pool: CompilePool) -> None:
        self._workshop, self._graph = compile_pool, reference.graph
        self._outputs = [self._graph[output] for output in self._graph.outputs]
        self._tolerances = tolerances(self._graph)
        settle = functools.partial(settled, self._graph)
        self._settle: Callable[..., list[jax.Array]] = jax.jit(settle) if needs_settling(self._graph) else settle
        self.reference = self.compile(reference)
        self._helpers = [
            compile_pool.start(helper, *array)
            for helper, nodes in ((filler, (*inputs_of(self._graph), *self._outputs)), (comparer, self._outputs))
            for array in {(node.shape, node.dtype.numpy) for node in nodes}
        ]
        self._args: list[jax.Array] = []
        self._expected: list[jax.Array] = []
        self._spare: list[jax.Array] = []

    def compile(self, plan: Plan) -> Future[Executable]:
        """Starts compiling. Nothing runs on the device, and nothing is allocated there."""
        return self._workshop.start(self._compile, plan)

    def prepare(self) -> None:
        """Makes the arguments and the expected results. This comes before `objection` and `timed_call`."""
        for helper in self._helpers:
            helper.result()
        self._workshop.run(self._prepare, self.reference.result())

    def objection(self, compiling: Future[Executable]) -> str | None:
        """How it fails, or how its results differ from the reference's by more than another order explains."""
        try:
            return self._workshop.run(self._objection, compiling.result())
        except (CompileError, KernelError, jax.errors.JaxRuntimeError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            return f"it failed: {error}"

    def timed_call(self, executable: Executable) -> Callable[[], Any]:
        """A call for a timer, which must run on the compile pool's thread."""

        def call() -> Any:
            self._spare = executable(self._args, self._spare)
            return self._spare

        return call

    def _compile(self, plan: Plan) -> Executable:
        # The results take the place of donated junk. In fresh memory, a kernel that skipped
        # some elements would often find them written by the candidate before it.
        def run(args: Sequence[Any], junk: Sequence[Any]) -> list[Any]:
            return execute(plan, args, self._workshop.backend)

        jitted = jax.jit(run, donate_argnums=1, keep_unused=True)
        return jitted.lower(_types(inputs_of(self._graph)), _types(self._outputs)).compile()

    def _prepare(self, reference: Executable) -> None:
        # Signed values show more faults, but NaN and infinity hide them, and change how long functions take.
        for floats in (SIGNED, POSITIVE):
            self._args = make_arguments(self._graph, floats)
            self._expected = self._results(reference)
            if not any(compare(array, array, 0).not_finite for array in self._expected):
                break
        self._spare = make_junk(self._outputs)

    def _results(self, executable: Executable) -> list[jax.Array]:
        return self._settle(self._args, executable(self._args, make_junk(self._outputs)))

    def _objection(self, executable: Executable) -> str | None:
        results = zip(self._results(executable), self._expected, self._tolerances, strict=True)
        for number, (got, wanted, tolerance) in enumerate(results):
            if problem := difference(got, wanted, tolerance):
                return f"result {number} {problem}"
        return None


def kernel_us(timing: Timing) -> float:
    """The time without XLA's own work, such as the copy of a scatter's target."""
    return timing.us - sum(activity.us for activity in timing.kernels if not activity.is_ours)


def _types(nodes: Sequence[Node]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(node.shape, node.dtype.numpy) for node in nodes]
