"""Fits the constants of the cost model for chains to measured tiles. This needs no GPU."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model.fitting import judged_fit, listed, scaled
from benchmarks.cost_model.measure_chains import Wish, chains_of, jitted
from benchmarks.harness.supervisor import Row
from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.costs import ChainCosts, Costs
from fusetrace.ir.target import Target
from fusetrace.passes.chains.cost import chain_time
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.chains.parts import Parts

_NAMES = [each.name for each in fields(ChainCosts) if each.name != "mma_sync_share"]
_LEVEL_WEIGHT, _PRIOR_WEIGHT, _OUTLIER = 0.15, 0.05, 0.05
"""The model can only guess how much a mask hides, so a program's level counts for less than its tiles' order."""


@dataclass(frozen=True)
class Sample:
    """One program's measured tiles."""

    candidates: list[list[tuple[Geometry, Contiguity]]]
    """Each has a geometry for each of the program's chains."""
    us: np.ndarray

    def estimates(self, target: Target) -> np.ndarray:
        def time(old: Geometry, contiguity: Contiguity) -> float:
            return chain_time(Geometry(old.parts, target, (old.rows, old.columns), old.split), contiguity)

        return np.array([sum(itertools.starmap(time, chains)) for chains in self.candidates])


def samples(results: Row, target: Target) -> list[Sample]:
    found = []
    for row in (row for row in results["rows"] if "candidates" in row):
        fn, specs = jitted(row["name"], Wish(0, 0, 0))
        works = chains_of(fn.lower(*specs, target=target))
        parts, candidates, times = [Parts(each.section) for each in works], [], []
        for each in row["candidates"]:
            tiles = [chain["tile"] for chain in each["chains"] if not chain["spill_bytes"]]
            geometries = [
                Geometry(own, target, (tile[0], tile[1]), tile[2]) for own, tile in zip(parts, tiles, strict=False)
            ]
            if len(geometries) == len(works) and all(geometry.fits for geometry in geometries):
                candidates.append(
                    [(geometry, work.contiguity) for geometry, work in zip(geometries, works, strict=True)]
                )
                # The estimate of a split sum includes the kernel that combines its parts.
                others = (
                    each["us"]
                    - each["chains_us"]
                    - min(other["us"] - other["chains_us"] for other in row["candidates"])
                )
                times.append(each["chains_us"] + others)
        found.append(Sample(candidates, np.array(times)))
    return [each for each in found if len(each.candidates) > 1]


def fitted(measured: Sequence[Sample], target: Target) -> Target:
    def residuals(log_factors: np.ndarray) -> np.ndarray:
        tried = scaled(target, _NAMES, log_factors, "chain")
        errors = [np.log(sample.estimates(tried) / sample.us) for sample in measured]
        centred = (each - (1 - _LEVEL_WEIGHT) * np.median(each) for each in errors)
        return np.concatenate([*centred, _PRIOR_WEIGHT * log_factors])

    solution = least_squares(residuals, np.zeros(len(_NAMES)), loss="soft_l1", f_scale=_OUTLIER)
    return scaled(target, _NAMES, solution.x, "chain")


def fit_chains_report(results: Row) -> list[str]:
    present = Target(**results["machine"]["target"] | {"costs": Costs()})
    if len(measured := samples(results, present)) < 2:
        return ["A fit needs the tiles of at least two programs that the compiler still makes."]
    errors, whole = judged_fit("Programs", measured, present, fitted)
    return [errors, listed(whole.costs.chain, _NAMES)]
