"""Hypothesis strategies. Their examples shrink, and a program prints as a script that reproduces it."""

from random import Random
from typing import Any

from numpy.typing import NDArray

from fusetrace.ir.target import Target
from fusetrace.testing.fuzzer.arrays import random_array, random_dtype, random_shape
from fusetrace.testing.fuzzer.generate import H100, random_program, random_target
from fusetrace.testing.fuzzer.program import Program

try:
    from hypothesis.strategies import SearchStrategy, randoms
except ImportError as error:
    raise ImportError("fusetrace.testing.strategies needs Hypothesis: pip install hypothesis") from error

__all__ = ["arrays", "programs", "targets"]


def arrays(shape: tuple[int, ...] | None = None, dtype: str | None = None) -> SearchStrategy[NDArray[Any]]:
    """NumPy arrays with permuted, reversed, stepped, broadcast and offset layouts, and with ties, NaN and inf."""

    def make(rng: Random) -> NDArray[Any]:
        return random_array(rng, random_shape(rng) if shape is None else shape, dtype or random_dtype(rng)).make()

    return randoms().map(make)


def targets(gpu: Target = H100) -> SearchStrategy[Target]:
    """GPUs no larger than `gpu`, small enough that small arrays reach every kind of schedule."""
    return randoms().map(lambda rng: random_target(rng, gpu))


def programs(*, most_operations: int = 12, gpu: Target = H100, products: bool = False) -> SearchStrategy[Program]:
    """Whole programs, each with its arguments and a target. Call `.check()` on one."""
    return randoms().map(lambda rng: random_program(rng, most_operations=most_operations, gpu=gpu, products=products))
