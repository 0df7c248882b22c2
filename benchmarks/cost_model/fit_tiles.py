"""Fits the constants of the cost model for matrix products to measured tiles. This needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model.fitting import judged_fit, listed, scaled
from benchmarks.cost_model.measure_tiles import product_slot
from benchmarks.harness.supervisor import Row
from fusetrace.ir.costs import MatmulCosts
from fusetrace.ir.target import Target
from fusetrace.passes.matmul.cost import kernel_time
from fusetrace.passes.matmul.demands import Demand, epilogue_demand, loader_demands
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.passes.matmul.parts import take_apart
from fusetrace.tuning.records import schedule_from

_NAMES = [each.name for each in fields(MatmulCosts) if not each.name.startswith(("library", "mma_sync", "combine"))]
"""The others do not act on a Hopper kernel's own time."""
_ORDER_WEIGHT, _PRIOR_WEIGHT, _OUTLIER, _ITERATIONS = 2.0, 0.15, 0.05, 20


@dataclass(frozen=True)
class Sample:
    """One product's measured candidates."""

    candidates: list[tuple[Geometry, list[tuple[int, Demand]], Demand]]
    us: np.ndarray

    def estimates(self, target: Target) -> np.ndarray:
        return np.array([kernel_time(replace(each, target=target), *demands) for each, *demands in self.candidates])


def samples(results: Row) -> list[Sample]:
    """The recorded constants make the compiler choose the kernel that was measured."""
    recorded, found = results["machine"]["target"], []
    known = {each.name for each in fields(MatmulCosts)}
    matmul = {name: value for name, value in recorded["costs"]["matmul"].items() if name in known}
    target = Target(**recorded | {"costs": recorded["costs"] | {"matmul": matmul}})
    for row in (row for row in results["rows"] if "candidates" in row):
        slot = product_slot(row["name"], target)
        timed = [each for each in row["candidates"] if "us" in each and not each["spill_bytes"]]
        if slot and timed and row["key"] == slot.key["segment"]:
            parts = take_apart(slot.work.contiguity, target)
            schedules = (schedule_from(each["schedule"], slot.work.section) for each in timed)
            geometries = [Geometry(parts, each, target) for each in schedules]
            candidates = [(each, loader_demands(each), epilogue_demand(each)) for each in geometries]
            found.append(Sample(candidates, np.array([each["us"] for each in timed])))
    return found


def fitted(measured: Sequence[Sample], target: Target) -> Target:
    def residuals(log_factors: np.ndarray) -> np.ndarray:
        tried = scaled(target, _NAMES, log_factors, "matmul")
        errors = [np.log(sample.estimates(tried) / sample.us) for sample in measured]
        # The order of one product's candidates matters more than their level.
        within = (_ORDER_WEIGHT * (each - np.median(each)) for each in errors)
        return np.concatenate([*errors, *within, _PRIOR_WEIGHT * log_factors])

    solution = least_squares(residuals, np.zeros(len(_NAMES)), loss="soft_l1", f_scale=_OUTLIER, max_nfev=_ITERATIONS)
    return scaled(target, _NAMES, solution.x, "matmul")


def fit_tiles_report(results: Row) -> list[str]:
    if len(measured := samples(results)) < 2:
        return ["A fit needs the candidates of at least two products that the compiler still makes."]
    present = replace(measured[0].candidates[0][0].target, costs=Target().costs)
    errors, whole = judged_fit("Products", measured, present, fitted)
    return [errors, listed(whole.costs.matmul, _NAMES)]
