"""The benchmarks that judge the cost model: `candidates` and `regret`."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.cost_model import fit, measure_candidates, open_segments
from benchmarks.cost_model.regret import as_recorded, measured_target, recosted, regret_report
from benchmarks.harness.compiling import Outcome
from benchmarks.harness.supervisor import Reporter, Settings
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.runtime.execute import execute
from fusetrace.tuning.comparison import CompilePool

NAME = "column_sum/f32/64x1000"


@pytest.fixture(scope="module")
def results():
    backend, messages = resolve_backend("auto"), []
    target, settings = target_for(backend), Settings(timer="wall", repeats=1, tiny=True)
    with pytest.MonkeyPatch.context() as patch, CompilePool(backend) as compile_pool:
        patch.setattr(open_segments, "_MOST_PER_KIND", 3)
        cases = {NAME: Outcome(measure_candidates.prepare(NAME, target, 1), 0)}
        measure_candidates.measure_batch(cases, compile_pool, settings, Reporter(messages.append))
    rows = [content for kind, content in messages if kind == "row"]
    return json.dumps({"suite": "candidates", "machine": {"target": dataclasses.asdict(target)}, "rows": rows})


def test_each_candidate_is_recorded_with_its_estimate_and_its_time(results):
    (row,) = json.loads(results)["rows"]
    (segment,) = row["segments"]
    assert len({str(each["schedule"]) for each in segment["candidates"]}) >= 3
    assert all(each["us"] > 0 and each["estimate_us"] > 0 for each in segment["candidates"])
    assert row["xla"]["us"] > 0 and segment["bytes"] == 4 * 65 * 1000


def test_regret_is_the_picks_time_over_the_best(results, tmp_path, capsys):
    results = json.loads(results)
    for place, candidate in enumerate(results["rows"][0]["segments"][0]["candidates"]):
        candidate["us"] = {0: 30, 1: 20}.get(place, 50)
    (path := tmp_path / "candidates.json").write_text(json.dumps(results))
    assert main(["regret", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "Mean regret: 1.500" in printed and printed.strip() == "\n\n".join(regret_report(as_recorded(results)))


def test_regret_uses_the_cost_model_of_today(results, monkeypatch):
    results, cost = json.loads(results), open_segments.with_schedule
    monkeypatch.setattr(open_segments, "with_schedule", lambda *args: dataclasses.replace(cost(*args), microseconds=7))
    (judged,) = recosted(results, 1)
    assert {each["estimate_us"] for each in judged.candidates} == {7}

    del results["rows"][0]["segments"][0]["candidates"][0]
    assert "the pick was not measured" in "".join(regret_report(recosted(results, 1)))
    results["rows"][0]["segments"][0]["key"] = "of an older compiler"
    assert "no longer makes the recorded segment" in "".join(regret_report(recosted(results, 1)))


def test_other_numbers_of_parts_give_the_same_result(rng):
    backend = resolve_backend("auto")
    target = dataclasses.replace(target_for(backend), sm_count=8, cluster_size=1, bytes_per_us=3e4)
    x = jnp.asarray(rng.standard_normal(150_001) + 2, jnp.float32)
    segment = next(iter(open_segments.open_segments(jnp.var, [x], target)))
    by_parts = {max(segment.parts(each)): each for each in segment.candidates(20)}
    assert len(by_parts) > 2
    for parts in (min(by_parts), max(by_parts)):
        plan = segment.plan(by_parts[parts])
        *_, count, _, squares = jax.jit(lambda x, plan=plan: execute(plan, [x], backend))(x)
        np.testing.assert_allclose((count, squares), (x.size, x.var() * x.size), rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "cannot read"),
        ('{"suite": "sweep"}', "holds the sweep"),
        ('{"suite": "sweep", "version": 2}', "version 2"),
    ],
)
def test_regret_refuses_other_files(tmp_path, capsys, content, words):
    (path := tmp_path / "results.json").write_text(content)
    with pytest.raises(SystemExit):
        main(["regret", str(path)])
    assert words in capsys.readouterr().err


def test_the_fit_recovers_a_constant_from_the_times_that_it_gives(results):
    target = measured_target(json.loads(results))
    (sample,) = fit.samples(json.loads(results), target)
    slower = dataclasses.replace(target, costs=dataclasses.replace(target.costs, kernel_start_us=3.0))
    samples = [dataclasses.replace(sample, us=sample.us * np.exp(sample.log_errors(slower)))] * 30
    before, after = (np.abs(samples[0].log_errors(each)).max() for each in (target, fit.fitted(samples, target)))
    assert after < before / 2
