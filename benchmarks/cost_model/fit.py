"""Fits the constants of the cost model to measured candidates. This needs no GPU.

What matters is the order of one segment's candidates, and less their absolute times. Many constants act on only a few
candidates, so each is also held near its present value. Half of the segments are left out of a first fit, to judge it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model.fitting import judged_fit, listed, scaled
from benchmarks.cost_model.open_segments import OpenSegment, open_segments
from benchmarks.cost_model.regret import measured_target
from benchmarks.harness.supervisor import Row
from benchmarks.kernels.measure_kernels import CASES
from fusetrace.ir.costs import Costs
from fusetrace.ir.schedule import Schedule
from fusetrace.ir.target import Target
from fusetrace.passes.schedule.cost import estimate
from fusetrace.passes.schedule.features import CostFeatures
from fusetrace.passes.schedule.keep import Keep
from fusetrace.passes.schedule.search import keep_of
from fusetrace.tuning.records import schedule_from

_NAMES = [
    each.name
    for each in fields(Costs)
    if each.name not in ("launch_us", "l2_hopeless", "clustered_sms", "matmul", "chain", "loop", "sort")
]
"""The others cannot be told from single kernels' times, or move the estimates only in steps."""
_ABSOLUTE_WEIGHT = 0.3
"""How much an error counts that all of a segment's candidates share."""
_PRIOR_WEIGHT = 0.3
"""Changing a constant by a factor of e counts as much as this relative error in one candidate."""
_OUTLIER = 0.1
"""Beyond this relative error, as where a kernel spills, a candidate's pull stops growing."""
_ITERATIONS = 4


@dataclass(frozen=True)
class Sample:
    """One segment's measured candidates."""

    candidates: list[tuple[CostFeatures, Schedule, Keep | None]]
    us: np.ndarray

    def estimates(self, target: Target) -> np.ndarray:
        return np.array([estimate(*candidate, target).microseconds for candidate in self.candidates])

    def log_errors(self, target: Target) -> np.ndarray:
        return np.log(self.estimates(target) / self.us)


def samples(results: Row, target: Target) -> list[Sample]:
    found = []
    for row in (row for row in results["rows"] if row.get("segments") and row["name"] in CASES):
        current = {segment.key: segment for segment in open_segments(*CASES[row["name"]](), target)}
        found += [_sample(current[each["key"]], each, target) for each in row["segments"] if each["key"] in current]
    return [sample for sample in found if len(sample.candidates) > 1]


def _sample(segment: OpenSegment, recorded: Row, target: Target) -> Sample:
    features_of, candidates, times = functools.cache(CostFeatures), [], []
    for each in (each for each in recorded["candidates"] if "us" in each):
        work = segment.costed(schedule_from(each["schedule"], segment.section))
        if math.isfinite(work.microseconds):
            features = features_of(work.contiguity, tuple(tiling.axes for tiling in work.schedule.tilings))
            candidates.append((features, work.schedule, keep_of(work.contiguity, work.schedule, target)))
            times.append(each["us"])
    return Sample(candidates, np.array(times))


def fitted(measured: Sequence[Sample], target: Target) -> Target:
    def residuals(log_factors: np.ndarray) -> np.ndarray:
        tried = scaled(target, _NAMES, log_factors)
        errors = (sample.log_errors(tried) for sample in measured)
        centred = (each - (1 - _ABSOLUTE_WEIGHT) * np.median(each) for each in errors)
        return np.concatenate([*centred, _PRIOR_WEIGHT * log_factors])

    solution = least_squares(residuals, np.zeros(len(_NAMES)), loss="soft_l1", f_scale=_OUTLIER, max_nfev=_ITERATIONS)
    return scaled(target, _NAMES, solution.x)


def fit_report(results: Row) -> list[str]:
    present = measured_target(results)
    measured = samples(results, present)
    if len(measured) < 2:
        return ["A fit needs the candidates of at least two segments that the compiler still makes."]
    errors, whole = judged_fit("Segments", measured, present, fitted)
    return [errors, listed(whole.costs, _NAMES)]
