"""A program under construction: the values so far, and ways to choose operands among them or add new arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import jax
import jax.numpy as jnp

from fusetrace.testing.fuzzer.arrays import MOST_ELEMENTS, RandomArray, random_array, random_dtype, random_shape
from fusetrace.testing.fuzzer.program import Value

_MODULES = {"jax": jax, "jnp": jnp, "lax": jax.lax}


class Unsuitable(Exception):
    """The op does not apply to the value that it was offered."""


@dataclass
class ProgramBuilder:
    rng: Random
    x64: bool
    values: list[Value] = field(default_factory=list)
    exact: bool = False
    """Whether arguments are small integers and most arithmetic keeps them so. Results must then be right to the bit."""

    most_elements: int = 2 * MOST_ELEMENTS

    def one_in(self, count: int) -> bool:
        return self.rng.randrange(count) == count - 1

    def dtype(self) -> str:
        return random_dtype(self.rng, x64=self.x64)

    def complex_dtype(self) -> str:
        return "complex128" if self.x64 and self.one_in(2) else "complex64"

    def axis(self, x: Value) -> int:
        if not x.shape:
            raise Unsuitable
        return len(x.shape) - 1 - self.rng.randrange(len(x.shape))

    def axes(self, x: Value) -> tuple[int, ...]:
        """At least one axis, and usually just one."""
        return tuple(sorted({self.axis(x) for _ in range(self.rng.choice((1, 1, 1, 2, 3, 8)))}))

    def subject(self) -> Value:
        """The next op's main operand: mostly the latest result, so that chains grow, and otherwise any value."""
        if not self.values or self.one_in(20):
            return self.fresh(random_shape(self.rng), self.complex_dtype() if self.one_in(12) else self.dtype())
        return self.rng.choice(self.values) if self.one_in(3) else self.values[-1]

    def like(self, shape: Sequence[int], dtype: str) -> Value:
        """A value of this very shape and type."""
        return self._find(lambda value: value.shape == tuple(shape), shape, dtype)

    def partner(self, x: Value, dtype: str | None = None) -> Value:
        """A value that broadcasts to the shape of `x`, and has its type unless another is given."""
        shape = list(x.shape)
        if self.one_in(2):
            shape = [1 if self.one_in(3) else extent for extent in shape[self.rng.randrange(len(shape) + 1) :]]
        return self._find(lambda value: value is not x and _broadcasts(value.shape, x.shape), shape, dtype or x.dtype)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        if x.is_float and "complex" in dtype:
            # The versions of JAX differ from one another on complex infinities and NaNs.
            return self.assign(f"jnp.nan_to_num({x}.astype(float), posinf=9, neginf=-9).astype(jnp.{dtype})")
        return self.assign(f"{x}{'.real' * (x.is_complex and 'complex' not in dtype)}.astype(jnp.{dtype})")

    def indices(self, shape: tuple[int, ...], extent: int) -> Value:
        """Positions along an axis, some negative and some out of range: an argument, or computed."""
        if self.one_in(4):
            return self.assign(f"{self.like(shape, 'int32')} % {extent + 1}")
        return self.argument(RandomArray(shape, "int32", "indices", self.rng.randrange(100), limit=extent))

    def fresh(self, shape: tuple[int, ...], dtype: str) -> Value:
        """A new argument."""
        if self.exact:
            return self.argument(random_array(self.rng, shape, dtype, ["integers"]))
        if "complex" in dtype:
            return self.argument(random_array(self.rng, shape, dtype, ["normal", "normal", "positive", "integers"]))
        return self.argument(random_array(self.rng, shape, dtype))

    def argument(self, array: RandomArray) -> Value:
        if math.prod(array.shape) > self.most_elements:
            raise Unsuitable
        self.values.append(Value(f"v{len(self.values)}", array.shape, array.dtype, array=array))
        return self.values[-1]

    def assign(self, expression: str) -> Value:
        """A new variable. JAX says what type it has, or that the expression is not allowed."""
        used = Value("", (), "", expression).operands
        specs = {v.name: jax.ShapeDtypeStruct(v.shape, jnp.dtype(v.dtype)) for v in self.values if v.name in used}

        def evaluate(variables: dict[str, Any]) -> Any:
            return eval(expression, _MODULES | variables)

        try:
            with jax.enable_x64(self.x64):
                result = jax.eval_shape(evaluate, specs)
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError, ZeroDivisionError) as error:
            raise Unsuitable from error
        if result.size > self.most_elements or result.weak_type:
            raise Unsuitable
        self.values.append(Value(f"v{len(self.values)}", result.shape, result.dtype.name, expression))
        return self.values[-1]

    def _find(self, fits: Callable[[Value], bool], shape: Sequence[int], dtype: str) -> Value:
        if (fitting := list(filter(fits, self.values))) and not self.one_in(3):
            return self.cast(self.rng.choice(fitting), dtype)
        return self.fresh(tuple(shape), dtype)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))
