"""The rule on each element of a float result: it lies near the values that correct evaluations give it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ULPS = 4
"""The error that always passes: epsilons of float64 for a float64 result, and of float32 for every other."""


class Ranges:
    """For each element of one result, the least and the greatest value among the evaluations seen so far.

    An element may lie beyond its range by the range's own width. So one that all evaluations agree on must be exact.
    """

    def __init__(self, truth: Array, dtype: Any) -> None:
        """`truth` is the float64 evaluation, and `dtype` is the result's own."""
        self.truth = as_reals(truth)
        self._low, self._high = np.full(self.truth.shape, np.inf), np.full(self.truth.shape, -np.inf)
        self._of_the_model = self._low.copy(), self._high.copy()
        """The ranges without JAX's own values."""
        self._seen = {name: np.zeros(self.truth.shape, bool) for name in ("inf", "-inf", "0.0", "-0.0")}
        info = working_type(dtype)
        with np.errstate(all="ignore"):
            # A true value that is short enough for a float32 may well be exact, and then it gets no slack.
            may_be_exact = self.truth.astype(np.float32) == self.truth
            slack = ULPS * float(info.eps) * np.abs(self.truth)
            self._slack = np.where(may_be_exact | ~np.isfinite(slack), 0, slack)
            self._flushed = float(info.smallest_normal)
            self.add(np.where(np.isfinite(self.truth), as_reals(truth.astype(dtype)), self.truth))

    def add(self, evaluation: Array, *, by_jax: bool = False) -> None:
        """Takes in one more evaluation of the result. Its NaNs and infinities leave the ranges as they are."""
        values = as_reals(evaluation)
        finite = np.isfinite(values)
        for low, high in [(self._low, self._high)] + [self._of_the_model] * (not by_jax):
            np.minimum(low, values, out=low, where=finite)
            np.maximum(high, values, out=high, where=finite)
        self._seen["inf"] |= values == np.inf
        self._seen["-inf"] |= values == -np.inf
        self._seen["0.0"] |= (values == 0) & ~np.signbit(values)
        self._seen["-0.0"] |= (values == 0) & np.signbit(values)

    def objection(self, got: Array) -> str | None:
        """Which finite elements are out of bounds, if any are."""
        values, (low, high) = as_reals(got), self._bounds()
        wrong = np.isfinite(values) & ~((low <= values) & (values <= high))
        if got.dtype.kind != "c":  # The signs of the zeros in a complex product depend on its formula.
            has_a_known_sign = np.where(np.signbit(values), self._seen["-0.0"], self._seen["0.0"])
            wrong |= (values == 0) & (self._low == 0) & (self._high == 0) & ~has_a_known_sign
        if not wrong.any():
            return None
        first = position(np.argmax(wrong), wrong)
        if self._low[first] == self._high[first]:
            is_zero = self._low[first] == 0
            right = f"exactly {(0.0 if self._seen['0.0'][first] else -0.0) if is_zero else self._low[first]}"
        else:
            right = f"{self.truth[first]}, which rounding could make {low[first]:.9g} to {high[first]:.9g}"
        return (
            f"is further out than rounding can explain at {np.count_nonzero(wrong)} of {wrong.size} elements; "
            f"at {list(first)} it is {values[first]}, and should be {right}"
        )

    def _bounds(self) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            width = self._high - self._low
            # An integer that every correct rounding gives is exact. If JAX misses it, that excuses no greater error.
            is_exact = (self._of_the_model[0] == self._of_the_model[1]) & (np.floor(self.truth) == self.truth)
            margin = np.where(is_exact & (self.truth != 0), 0, width) + self._slack + self._flushed
            # Beside a pole, such as a division by what has cancelled, a smaller error gives a larger value.
            has_no_digits = width >= np.minimum(np.abs(self._low), np.abs(self._high))
            is_at_a_pole = has_no_digits & (width > 0) & (self._seen["inf"] | self._seen["-inf"])
            return np.where(is_at_a_pole, -np.inf, self._low - margin), np.where(
                is_at_a_pole, np.inf, self._high + margin
            )


def working_type(dtype: Any) -> Any:
    """The `finfo` of the type in which a kernel computes values of `dtype`."""
    return jnp.finfo(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)


def as_reals(values: Array) -> Array:
    """As float64. A complex array gets a last axis for its two parts."""
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return (np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values).astype(np.float64)


def position(flat: Any, array: Array) -> tuple[int, ...]:
    return tuple(int(coordinate) for coordinate in np.unravel_index(flat, array.shape))
