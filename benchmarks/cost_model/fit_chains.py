"""Fits the constants of the cost model for chains to measured tiles. This needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model.judging import judged_fit
from benchmarks.cost_model.measure_chains import Wish, chains_of, jitted
from benchmarks.harness.supervisor import Row
from fusetrace.ir.costs import ChainCosts, Costs
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.target import Target
from fusetrace.passes.chains.cost import chain_time
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.chains.parts import Parts

_NAMES = [each.name for each in fields(ChainCosts) if each.name != "mma_sync_share"]
_LEVEL_WEIGHT, _PRIOR_WEIGHT, _OUTLIER = 0.15, 0.05, 0.05
"""The model can only guess how much a mask hides, so a kernel's level counts for less than its tiles' order."""


@dataclass(frozen=True)
class Sample:
    """One kernel's measured tiles."""

    work: Scheduled
    parts: Parts
    tiles: list[tuple[int, int, int]]
    us: np.ndarray

    def estimates(self, target: Target) -> np.ndarray:
        geometries = (Geometry(self.parts, target, (rows, columns), split) for rows, columns, split in self.tiles)
        return np.array([chain_time(each, self.work.contiguity) for each in geometries])


def samples(results: Row, target: Target) -> list[Sample]:
    found = []
    for row in (row for row in results["rows"] if "candidates" in row):
        fn, specs = jitted(row["name"], Wish(0, 0, 0))
        timed = zip(*(each["chains"] for each in row["candidates"]), strict=False)
        for work, own in zip(chains_of(fn.lower(*specs, target=target)), timed, strict=False):
            parts, times = (
                Parts(work.section),
                {tuple(each["tile"]): each["us"] for each in own if not each["spill_bytes"]},
            )
            tiles = [tile for tile in times if Geometry(parts, target, tile[:2], tile[2]).fits]
            found.append(Sample(work, parts, tiles, np.array([times[tile] for tile in tiles])))
    return [each for each in found if len(each.tiles) > 1]


def fitted(measured: Sequence[Sample], target: Target) -> Target:
    start = np.array([getattr(target.costs.chain, name) for name in _NAMES])

    def scaled(log_factors: np.ndarray) -> Target:
        values = dict(zip(_NAMES, (start * np.exp(log_factors)).tolist(), strict=True))
        return replace(target, costs=replace(target.costs, chain=replace(target.costs.chain, **values)))

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        errors = [np.log(sample.estimates(scaled(log_factors)) / sample.us) for sample in measured]
        centred = (each - (1 - _LEVEL_WEIGHT) * np.median(each) for each in errors)
        return np.concatenate([*centred, _PRIOR_WEIGHT * log_factors])

    return scaled(least_squares(residuals, np.zeros(len(_NAMES)), loss="soft_l1", f_scale=_OUTLIER).x)


def fit_chains_report(results: Row) -> list[str]:
    present = Target(**results["machine"]["target"] | {"costs": Costs()})
    if len(measured := samples(results, present)) < 2:
        return ["A fit needs the tiles of at least two kernels that the compiler still makes."]
    errors, whole = judged_fit("Kernels", measured, present, fitted)
    constants = "".join(f"    {name}={getattr(whole.costs.chain, name):.3g},\n" for name in _NAMES)
    return [errors, f"ChainCosts(\n{constants})"]
