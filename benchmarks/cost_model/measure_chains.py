"""Times the kernels of attention with many tiles, as data for calibrating the cost model of chains."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

import fusetrace
from benchmarks.harness.compiling import attempt, describe_machine, require_working_device
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.harness.workers import workers
from benchmarks.kernels.measure_kernels import MATMUL_REST_SECONDS
from benchmarks.targets import ATTENTION_TIMES
from benchmarks.whole_programs.contractions import PROGRAMS
from fusetrace import Target
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.schedule import Scheduled
from fusetrace.passes.chains.form import form_chains
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.runtime import nvrtc
from fusetrace.runtime.backends import resolve_backend, target_for

NAMES = tuple(ATTENTION_TIMES)


class Wish(NamedTuple):
    """What to ask of every chain in a program. One that cannot have it keeps the compiler's choice."""

    rows: int
    columns: int
    split: int

    def __call__(self, geometry: Geometry) -> bool:
        return (geometry.rows, geometry.columns, geometry.split) == self


_WISHES = [
    Wish(0, 0, 0),
    *itertools.starmap(Wish, itertools.product((128, 192), (32, 64, 96, 112, 128, 208), [1])),
    *itertools.starmap(Wish, itertools.product([64], (64, 128), (1, 4, 8, 16, 32))),
]


def jitted(name: str, wish: Wish, *, tiny: bool = False) -> tuple[Any, list[jax.ShapeDtypeStruct]]:
    functions = []

    def arguments() -> Any:
        fn, args = PROGRAMS[name](tiny)
        functions.append(fn)
        return args

    specs = jax.eval_shape(arguments)
    step = fusetrace.Pass("chains", functools.partial(form_chains, prefers=wish))
    return fusetrace.jit(functions[0], pipeline=fusetrace.Pipeline.default().replace(step), matmul="fusetrace"), specs


def chains_of(lowered: Any) -> list[Scheduled]:
    """In the program's order. XLA may run them in another, so only their total time is recorded."""
    works = (segment.work for segment in lowered.stages["bundle"].segments())
    return [work for work in works if isinstance(work.section, ChainSection)]


def prepare(name: str, wish: Wish, target: Target, tiny: bool) -> list[Row]:
    """Compiles the program's kernels into the disk cache, and describes its chains."""
    fn, specs = jitted(name, wish, tiny=tiny)
    lowered = fn.lower(*specs, target=target)
    spills = {each: nvrtc.resources(each.source, target.arch)[each.name].spill_store_bytes for each in lowered.kernels}
    kernels = [each for each in lowered.kernels if each.name.startswith("fusetrace_chain")]
    return [
        {
            "tile": [*work.section.tile, work.section.parts],
            "estimate_us": work.microseconds,
            "spill_bytes": spills[kernel],
        }
        for work, kernel in zip(chains_of(lowered), kernels, strict=True)
    ]


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    with workers(settings.jobs, niceness=10) as pool:
        target = target_for(resolve_backend("auto"))
        jobs = {
            name: {wish: pool.submit(prepare, name, wish, target, settings.tiny) for wish in _WISHES} for name in names
        }
        reporter.machine(describe_machine(settings) | {"target": dataclasses.asdict(target)})
        for name, own in jobs.items():
            reporter.running(name)
            outcome = attempt(lambda: _timed(name, {wish: job.result() for wish, job in own.items()}, settings))  # noqa: B023
            require_working_device()
            reporter.running(None)
            reporter.row({"name": name} | ({"error": outcome.error} if outcome.error else outcome.value))


def _timed(name: str, chains: dict[Wish, list[Row]], settings: Settings) -> Row:
    """Only the wishes that some chain was granted, after the compiler's own choice."""
    granted = [wish for wish, own in chains.items() if not wish.rows or any(each["tile"] == list(wish) for each in own)]
    _, args = PROGRAMS[name](settings.tiny)

    def compiled(wish: Wish) -> Callable[[], Any]:
        return functools.partial(jitted(name, wish, tiny=settings.tiny)[0].lower(*args).compile(), *args)

    calls = {wish: compiled(wish) for wish in granted}
    timings, candidates = device_times(calls, settings.repeats, settings.timer, MATMUL_REST_SECONDS), []
    for wish, timing in timings.items():
        in_chains = sum(each.us for each in timing.kernels if each.name.startswith("fusetrace_chain"))
        candidates.append({"wish": list(wish), "us": timing.us, "chains_us": in_chains, "chains": chains[wish]})
    return {"candidates": candidates}
