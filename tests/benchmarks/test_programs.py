"""The whole programs of the benchmarks at their tiny sizes, and the command that times them."""

import json
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from benchmarks.__main__ import main
from benchmarks.harness.agreement import NARROW_PROGRAM_TOLERANCE, program_disagreement, program_tolerance
from benchmarks.harness.supervisor import Reporter, Settings
from benchmarks.lowering import whole_program
from benchmarks.whole_programs import contractions, loops, measure_programs, programs
from benchmarks.whole_programs.comparison import build
from benchmarks.whole_programs.models import MODELS
from benchmarks.whole_programs.report_programs import program_misses
from fusetrace.ir.section import Load, MapValue

SAMPLE = """int4_decode kmeans_knn monte_carlo_greeks navier_stokes_grid sinkhorn gaussian_kernel_matvec
    decode_attention diffrax_ensemble numpyro_svi"""


@pytest.mark.parametrize("name", [*SAMPLE.split(), pytest.param("s5_layer", marks=pytest.mark.slow)])
def test_a_program_agrees_with_jax(name):
    fn, args = build(name, tiny=True)
    is_narrow = program_tolerance(jax.make_jaxpr(fn)(*args).jaxpr) == NARROW_PROGRAM_TOLERANCE
    with jax.default_matmul_precision("highest"):
        results = ft.jit(fn, fallback="error")(*args), jax.jit(fn)(*args)
    assert program_disagreement(*results, 0.02 if is_narrow else 1e-4)[0] is None


def test_every_program_is_timed():
    assert sorted(measure_programs.NAMES) == sorted(
        [*programs.PROGRAMS, *contractions.PROGRAMS, *loops.PROGRAMS, *MODELS]
    )


def test_wrong_results_are_disagreements():
    x, labels = jnp.arange(1.0, 101), jnp.arange(100)
    assert program_disagreement((x * 1.001, labels), (x, labels), 0.01)[0] is None
    assert "result[0]" in program_disagreement((x.at[99].set(0), labels), (x, labels), 0.01)[0]
    assert program_disagreement(x.at[0].set(np.nan), x, 0.01)[0]
    assert "result[1]" in program_disagreement((x, labels.at[:5].add(1)), (x, labels), 0.01)[0]
    assert program_disagreement(x.astype(jnp.bfloat16), x, 0.01)[0]


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({}, []),
        ({"wall_ms": 1.04}, ["time"]),
        ({"temporary_bytes": 166e6, "fallback": "exp"}, ["fallback", "memory"]),
        ({"wrong": "result[0]"}, ["wrong"]),
    ],
)
def test_limits(changes, misses):
    ours = {"wall_ms": 1.03, "temporary_bytes": 164e6, "wrong": None} | changes
    row = {"name": "sinkhorn", "fusetrace": ours, "xla": {"wall_ms": 1, "temporary_bytes": 100e6}}
    assert program_misses(row) == misses


def compile_badly(name, settings):
    if name == "crashes":
        os._exit(3)
    if name == "slow to compile":
        time.sleep(600)


def time_badly(name, settings):
    if name == "hangs":
        time.sleep(600)
    return {"timed": True}


@pytest.mark.slow
def test_a_crash_or_a_hang_loses_only_its_own_program(monkeypatch):
    monkeypatch.setattr(measure_programs, "TIMING_PATIENCE", 2)
    messages, settings = [], Settings(jobs=3, timer="wall")
    stages = compile_badly, time_badly
    measure_programs.measure(["crashes", "hangs", "fine"], settings, Reporter(messages.append), stages)
    rows = {row["name"]: row for kind, row in messages if kind == "row"}
    assert rows["crashes"]["error"].startswith("while compiling: BrokenProcessPool")
    assert rows["hangs"]["error"] == "while running: the process hung"
    assert rows["fine"] == {"name": "fine", "timed": True}


@pytest.mark.slow
def test_a_program_that_is_slow_to_compile_does_not_use_up_the_others_time():
    messages, settings = [], Settings(jobs=2, timer="wall", deadline=10)
    measure_programs.measure(
        ["slow to compile", "fine"], settings, Reporter(messages.append), (compile_badly, time_badly)
    )
    assert [row for kind, row in messages if kind == "row"] == [
        {"name": "slow to compile", "error": "while compiling: the deadline left no time for it"},
        {"name": "fine", "timed": True},
    ]


@pytest.mark.slow
def test_the_command_from_end_to_end(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = tmp_path / "programs.json"
    assert main(["programs", "sinkhorn", "gelu_mlp", "--tiny", "--jobs", "2", "--kernels", "--json", str(path)]) == 0
    whole, contraction = json.loads(path.read_text())["rows"]
    assert whole["fusetrace"]["wall_ms"] > 0 and whole["fusetrace"]["distance"] < 1e-4
    assert contraction["bare"]["us"] > 0
    assert "1 of the 20 programs" in capsys.readouterr().out


def test_dear_work_on_each_row_is_not_repeated_in_a_kernel_that_streams_long_rows():
    fn, arguments = whole_program("numpyro_svi")
    ((body,),) = ft.jit(fn).lower(*arguments, target="sm_90").stages.bodies.values()
    streaming = [each.work.section for each in body["contiguity"].segments() if each.work.footprint(Load) > 40e6]
    assert len(streaming) == 2
    assert not any(value.op in ("exp", "log1p") for section in streaming for _, value in section.of_kind(MapValue))
