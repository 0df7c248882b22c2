"""Test fusetrace against JAX, on your own functions or on random ones. See docs/testing.md.

`fusetrace.testing.strategies` is public too, and is the only part that needs Hypothesis.
"""

from fusetrace.testing.checker.checking import MismatchError, check
from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.generate import random_program
from fusetrace.testing.fuzzer.minimise import minimise
from fusetrace.testing.fuzzer.pipelines import random_pipeline
from fusetrace.testing.fuzzer.program import Program

__all__ = ["MismatchError", "Program", "RandomArray", "check", "minimise", "random_pipeline", "random_program"]
