"""What the cost models' fits share: scaling the constants, and judging them on measurements that a fit has not seen."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from benchmarks.harness.markdown import number, table
from fusetrace.ir.target import Target


class Measured(Protocol):
    """The candidates for one kernel."""

    us: np.ndarray

    def estimates(self, target: Target) -> np.ndarray: ...


MeasuredT = TypeVar("MeasuredT", bound=Measured)


def scaled(target: Target, names: Sequence[str], log_factors: np.ndarray, group: str = "") -> Target:
    """With each named constant times its factor. They are those of `target.costs`, or of its field `group`."""
    old = getattr(target.costs, group) if group else target.costs
    values = np.array([getattr(old, name) for name in names]) * np.exp(log_factors)
    new = replace(old, **dict(zip(names, values.tolist(), strict=True)))
    return replace(target, costs=replace(target.costs, **{group: new}) if group else new)


def listed(constants: Any, names: Sequence[str]) -> str:
    """As the Python that makes them."""
    lines = "".join(f"    {name}={getattr(constants, name):.3g},\n" for name in names)
    return f"{type(constants).__name__}(\n{lines})"


def judged_fit(
    what: str, measured: Sequence[MeasuredT], present: Target, fitted: Callable[[Sequence[MeasuredT], Target], Target]
) -> tuple[str, Target]:
    """A table of errors and regrets, and the target whose constants are fitted to all the measurements."""
    held_out, half, whole = measured[1::2], fitted(measured[::2], present), fitted(measured, present)

    def line(name: str, judged: Sequence[Measured], target: Target) -> list[str]:
        pairs = [(each.estimates(target), each.us) for each in judged]
        errors = np.concatenate([np.log(estimates / us) for estimates, us in pairs])
        regret = statistics.geometric_mean(us[np.argmin(estimates)] / us.min() for estimates, us in pairs)
        return [
            name,
            str(len(judged)),
            str(len(errors)),
            number(math.exp(np.median(np.abs(errors))), 3),
            number(regret, 3),
        ]

    lines = [
        line("Today's", measured, present),
        line("Fitted to all", measured, whole),
        line("Today's, on one half", held_out, present),
        line("Fitted to the other half", held_out, half),
    ]
    return table(["Constants", what, "Candidates", "Median error", "Mean regret"], lines), whole
