"""One program under fusetrace, `jax.jit` and its peers: compiled, checked and timed in this process."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import fusetrace
from benchmarks.harness.agreement import program_disagreement, program_tolerance
from benchmarks.harness.compiling import RIVALS, attempt, compile_with
from benchmarks.harness.supervisor import Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.targets import MODEL_SPEEDUPS, WALL_SPEEDUPS
from benchmarks.whole_programs.measure_models import group_kernels
from fusetrace.errors import UnsupportedError
from fusetrace.timing import Timing
from fusetrace.tuning.agreement import comparer

REST_SECONDS = 0.02
"""Before each call whose device time counts, because matrix products run into the power limit."""
TURNS = 3
"""How often the compilers take turns at the wall clock, and how often a whole program is profiled."""
KEPT_KERNELS = 40
NOISE_MARGIN = 2
"""How many times as far from XLA's a model's gradient may be as XLA's own moves when the weights are rounded anew."""

Calls = Mapping[str, Callable[[], Any]]


@dataclass(frozen=True)
class Comparison:
    args: Sequence[Any]
    compiled: dict[str, jax.stages.Compiled]
    """By the name of the compiler or the peer."""
    figures: dict[str, Row]
    tolerance: float


def build(name: str, tiny: bool) -> tuple[Callable[..., Any], Sequence[Any]]:
    from benchmarks.whole_programs import contractions, loops, programs

    if name in MODEL_SPEEDUPS:
        from benchmarks.whole_programs.models import MODELS

        return MODELS[name](tiny=tiny)
    return (programs.PROGRAMS | contractions.PROGRAMS | loops.PROGRAMS)[name](tiny=tiny)


def compile_program(name: str, settings: Settings) -> None:
    _comparison(name, settings.tiny)


@functools.cache
def _comparison(name: str, tiny: bool) -> Comparison:
    fn, args = build(name, tiny)
    jax.block_until_ready(args)
    compiled, figures = {}, {}
    for by in RIVALS:
        figures[by] = {}
        try:
            compiled[by] = compile_with(by, fn, args)
        except UnsupportedError as error:
            figures[by] = {"fallback": str(error)}
            compiled[by] = fusetrace.jit(functools.partial(fn)).trace(*args).lower().compile()
        figures[by]["temporary_bytes"] = compiled[by].memory_analysis().temp_size_in_bytes
    for peer, peer_fn in getattr(fn, "peers", {}).items():
        outcome = attempt(functools.partial(compile_with, "xla", peer_fn, args))
        figures[peer] = {"error": outcome.error} if outcome.error else {}
        if not outcome.error:
            compiled[peer] = outcome.value
    for result in jax.tree.leaves(compiled["xla"].out_info):
        comparer(result.shape, result.dtype)  # Compiled now, while no other program is waiting for the GPU.
    return Comparison(args, compiled, figures, program_tolerance(jax.make_jaxpr(fn)(*args).jaxpr))


def time_program(name: str, settings: Settings) -> Row:
    """The figures of each compiler and peer, by its name."""
    comparison = _comparison(name, settings.tiny)
    calls = {by: functools.partial(compiled, *comparison.args) for by, compiled in comparison.compiled.items()}
    figures = comparison.figures
    _check_results(name, calls, comparison)
    is_whole = name in WALL_SPEEDUPS
    if is_whole:
        for by, seconds in _wall_times(calls, settings.repeats).items():
            figures[by]["wall_ms"] = 1000 * seconds
    profiled = attempt(lambda: _device_times(calls, TURNS if is_whole else settings.repeats, settings.timer))
    if profiled.error and not is_whole:
        raise RuntimeError(profiled.error)
    for by, timing in (profiled.value or {}).items():
        kernels = group_kernels(timing.kernels)[:KEPT_KERNELS]
        figures[by] |= {"us": timing.us, "launches": len(timing.kernels), "kernels": kernels}
    return figures | ({"profiler_error": profiled.error} if profiled.error else {})


def _check_results(name: str, calls: Calls, comparison: Comparison) -> None:
    ours, theirs = (jax.block_until_ready(calls[by]()) for by in ("fusetrace", "xla"))
    if name in MODEL_SPEEDUPS:
        wrong, distance = _model_disagreement(ours, theirs, _with_noisy_weights(comparison), comparison.tolerance)
    else:
        wrong, distance = program_disagreement(ours, theirs, comparison.tolerance)
    comparison.figures["fusetrace"] |= {"wrong": wrong, "distance": distance}


def _with_noisy_weights(comparison: Comparison) -> Any:
    """XLA's step, with each weight moved by less than bfloat16 resolves."""
    params, *others = comparison.args
    rng = np.random.default_rng(0)
    noisy = jax.tree.map(lambda w: (np.asarray(w) * (1 + 2**-9 * rng.uniform(-1, 1, w.shape))).astype(w.dtype), params)
    return comparison.compiled["xla"](noisy, *others)


def _model_disagreement(ours: Any, theirs: Any, noisy: Any, tolerance: float) -> tuple[str | None, float]:
    """Compares the loss and each gradient. A first Adam step is their sign, so it is mostly noise.

    An untrained ResNet amplifies rounding errors until its first layers' gradients have no digit left in bfloat16.
    """
    import optax

    def gradients(result: Any) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves_with_path(optax.tree_utils.tree_get(result[1], "mu"))
        return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}

    wrong, _ = program_disagreement(ours[2], theirs[2], tolerance)
    got, wanted, moved = map(gradients, (ours, theirs, noisy))
    norms = {name: float(np.linalg.norm(each)) for name, each in wanted.items()}
    gaps = {name: float(np.linalg.norm(got[name] - each)) for name, each in wanted.items()}
    for name, gap in gaps.items():
        if not gap <= tolerance * norms[name] + NOISE_MARGIN * np.linalg.norm(moved[name] - wanted[name]):
            wrong = f"the gradient of {name} is {gap:.2g} away from XLA's, whose norm is {norms[name]:.2g}"
    return wrong, math.hypot(*gaps.values()) / math.hypot(*norms.values())


def _wall_times(calls: Calls, repeats: int) -> dict[str, float]:
    """The median seconds of calls made back to back."""
    seconds: dict[str, list[float]] = {by: [] for by in calls}
    for _ in range(TURNS):
        for by, call in calls.items():
            # Each result is kept until the next exists, as in a training loop, so the next gets other buffers.
            kept = [jax.block_until_ready(call())]
            for _ in range(repeats):
                start = time.perf_counter()
                kept[0] = jax.block_until_ready(call())
                seconds[by].append(time.perf_counter() - start)
            kept.clear()
    return {by: statistics.median(times) for by, times in seconds.items()}


def _device_times(calls: Calls, turns: int, timer: str) -> dict[str, Timing]:
    """The median of each contender's turns."""
    in_turns = {(by, turn): call for turn in range(turns) for by, call in calls.items()}
    timings = device_times(in_turns, 1, timer, rest=REST_SECONDS)
    by_time = {by: sorted((timings[by, turn] for turn in range(turns)), key=lambda each: each.us) for by in calls}
    return {by: each[turns // 2] for by, each in by_time.items()}
