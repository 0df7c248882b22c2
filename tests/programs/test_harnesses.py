"""A sample of JAX's own primitive harnesses, and the runner that `make harnesses` uses for all of them."""

import json
import os
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.frontend.compilation import compiler
from tests.harnesses import workers
from tests.harnesses.__main__ import main
from tests.harnesses.cases import Case, select
from tests.harnesses.judge import PASSING, Outcome, judge
from tests.harnesses.report import groups_with_fallback

SAMPLES = {
    "across the groups": {"per_group": 1, "sample": 48},
    "across the cases": {"sample": 48},
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_matches(sample):
    outcomes = judge(select(**SAMPLES[sample]))
    assert len(outcomes) == SAMPLES[sample]["sample"]
    assert [outcome for outcome in outcomes if outcome.verdict not in PASSING] == []
    assert set(groups_with_fallback(outcomes)[0]) <= {"rng_bit_generator"}
    assert sum(outcome.kernels > 0 for outcome in outcomes) > len(outcomes) / 2


def case_of(fn, dtype=np.float32, name="made up"):
    def make_args(rng):
        return [rng.standard_normal((4, 4)).astype(dtype)]

    return Case(name, SimpleNamespace(group_name=name, dyn_fun=fn, dyn_args_maker=make_args))


def test_an_unstable_sort_matches_if_it_keeps_ties_in_order():
    outcomes = judge([case for case in select(["sort"]) if "multiple_arrays" in case.name and "False" in case.name])
    assert outcomes and all(outcome.verdict in PASSING for outcome in outcomes)


def test_each_case_of_a_batch_is_counted_by_who_computes_it():
    cases = [
        case_of(jnp.negative),
        case_of(jnp.fft.rfft),
        case_of(lambda x: x.astype(jnp.int2), np.int32),
        case_of(lambda x: x @ x[0, :3]),
    ]
    outcomes = judge(cases)
    assert [(outcome.verdict, outcome.route) for outcome in outcomes] == [
        ("identical", "compiled"),
        ("identical", "library"),
        ("identical", "fallback"),
        ("refused", ""),
    ]
    assert groups_with_fallback(outcomes) == (["made up"], {"made up"})


@pytest.mark.parametrize("spoil", [lambda y: y.at[1, 2].mul(1.0001), lambda y: y.astype(jnp.float16), lambda y: [y]])
def test_a_wrong_result_is_a_mismatch(spoil, monkeypatch):
    jit = ft.jit
    monkeypatch.setattr(ft, "jit", lambda fn: jit(lambda x: spoil(fn(x))))
    assert [outcome.verdict for outcome in judge([case_of(jnp.exp)])] == ["mismatch"]


def test_a_fault_that_hands_the_function_to_xla_is_an_error(monkeypatch):
    monkeypatch.setattr(compiler, "run_passes", lambda *args, **options: 1 / 0)
    (outcome,) = judge([case_of(jnp.exp)])
    assert outcome.verdict == "error" and outcome.complaint.startswith("RuntimeWarning: fusetrace failed")


def crash_on_second(names):
    if "second" in names:
        os._exit(3)
    return [Outcome(name, name, "identical") for name in names]


def test_a_crash_costs_one_case():
    outcomes = []
    workers.run([case_of(None, name=name) for name in ("first", "second")], 1, outcomes.append, crash_on_second)
    assert [(outcome.name, outcome.verdict, outcome.complaint) for outcome in outcomes] == [
        ("first", "identical", ""),
        ("second", "error", "the process ended with status 3"),
    ]


def test_the_command_logs_its_shard_and_resumes(tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    for _ in range(2):
        assert main(["neg", "--per-group", "4", "--shard", "1/2", "--out", str(log)]) == 0
        assert "     2  matched\n" in capsys.readouterr().out
        assert [json.loads(line)["group"] for line in log.read_text().splitlines()] == ["neg", "neg"]


def test_an_unknown_group_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["negate"])
    assert "no group is named negate" in capsys.readouterr().err
