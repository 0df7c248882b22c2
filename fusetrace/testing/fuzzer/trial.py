"""One seed of a long run: make its program, check it, and say what it reached or how it failed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

import jax

from fusetrace.frontend.primitives.call import left_to_xla
from fusetrace.frontend.stages.lowered import Lowered
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.runtime.source import without_comment_lines
from fusetrace.testing.checker.checking import MismatchError
from fusetrace.testing.checker.xla import jit_reference
from fusetrace.testing.fuzzer.features import features
from fusetrace.testing.fuzzer.generate import at_another_extent, random_attention, random_program
from fusetrace.testing.fuzzer.minimise import minimise
from fusetrace.testing.fuzzer.program import Program

_SEEDS_PER_PRODUCT, _SEEDS_PER_ATTENTION = 10, 20


@dataclass(frozen=True)
class Trial:
    seed: int
    verdict: Literal["passed", "failed", "refused"]
    """A program is refused if `jax.jit` cannot run it either."""
    reached: frozenset[str] = frozenset()
    complaint: str = ""
    script: str = ""
    build: str = ""
    """The compiler and the backend that it ran on."""


def run_trial(
    seed: int,
    shrink: bool,
    if_killed: Callable[[Trial], None],
    *,
    two_extents: bool = False,
    products: bool = False,
    attention: bool = False,
    loops: bool = False,
) -> Trial:
    """Before each step that might crash the process, `if_killed` is told what to report in that case."""
    rng = Random(seed)
    if loops:
        program = random_program(rng, gpu=target_for("auto"), loops=True)
    elif attention or (not products and seed % _SEEDS_PER_ATTENTION == 2):
        program = random_attention(rng, target_for("auto"))
    else:
        program = random_program(rng, gpu=target_for("auto"), products=products or seed % _SEEDS_PER_PRODUCT == 1)
    first = _attempt(seed, program, shrink, if_killed)
    if isinstance(first, Trial):
        return first
    passed = Trial(seed, "passed", features(program, first))
    if not two_extents or not (shorter := at_another_extent(rng, program)):
        return passed
    second = _attempt(seed, shorter, shrink, lambda trial: if_killed(passed if trial.verdict == "refused" else trial))
    if isinstance(second, Trial):
        return passed if second.verdict == "refused" else second
    outcome = "the same kernels" if _code(second) == _code(first) else "other kernels"
    return replace(passed, reached=passed.reached | {f"second extent: {outcome}"})


def _attempt(seed: int, program: Program, shrink: bool, if_killed: Callable[[Trial], None]) -> Lowered | Trial:
    """The stages of a program that passes, or else its verdict."""
    if_killed(Trial(seed, "refused"))
    if not _jax_can_run(program):
        return Trial(seed, "refused")
    if_killed(Trial(seed, "failed", complaint="the process crashed or hung", script=str(program)))
    outcome = _outcome(program)
    if isinstance(outcome, Lowered):
        return outcome
    error = outcome
    failures = [Trial(seed, "failed", complaint=_describe(error), script=str(program))]

    def fails_alike(candidate: Program) -> bool:
        if_killed(failures[-1])
        other = _outcome(candidate) if _jax_can_run(candidate) else None
        if not isinstance(other, Exception) or _kind(other) != _kind(error):
            return False
        failures.append(Trial(seed, "failed", complaint=_describe(other), script=str(candidate)))
        return True

    # After a fault on a GPU every later launch may fail too, which would pass for the same fault.
    if shrink and (resolve_backend("auto") == "emulator" or not isinstance(error, jax.errors.JaxRuntimeError)):
        minimise(program, fails_alike)
    return failures[-1]


def _code(lowered: Lowered) -> list[str]:
    return [without_comment_lines(kernel.source) for kernel in lowered.kernels]


def _jax_can_run(program: Program) -> bool:
    try:
        # With the oracle's settings, so that it finds this executable in JAX's cache.
        with jax.enable_x64(program.x64), jax.default_device(jax.devices("cpu")[0]), left_to_xla(True):
            args = program.args
            jax.block_until_ready(jit_reference(program.fn, args)(*args))
    except Exception:
        return False
    return True


def _outcome(program: Program) -> Lowered | Exception:
    try:
        return program.check()
    except Exception as error:
        return error


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:1000]}"


def _kind(error: Exception) -> str:
    """The same for failures that probably have one cause."""
    return (
        "mismatch"
        if isinstance(error, MismatchError)
        else re.sub(r"\w*\d\w*|<.*?>|kernel \w+", "", _describe(error))[:60]
    )
