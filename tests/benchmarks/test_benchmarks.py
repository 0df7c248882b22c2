"""The benchmark's own machinery: its check of results, its recovery from crashes, and its verdicts."""

import json
import os
import time
import types
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from benchmarks.__main__ import main
from benchmarks.calls.measure_first_calls import first_call_misses
from benchmarks.calls.measure_runtime import figure
from benchmarks.chart import chart
from benchmarks.harness.agreement import disagreement
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.supervisor import Settings, supervise
from benchmarks.harness.workers import with_fixed_sizes
from benchmarks.manual import generated_files, saved_runs
from benchmarks.report import is_behind, report, workload_misses
from benchmarks.whole_programs.measure_models import group_kernels
from fusetrace.timing import Activity


def test_inputs_are_normal_and_differ_from_each_other():
    spec = jax.ShapeDtypeStruct((100, 1000), jnp.float32)
    a, b, labels = make_inputs([spec, spec, jax.ShapeDtypeStruct((1000,), jnp.int32)])
    assert abs(a.mean()) < 0.02 and abs(a.std() - 1) < 0.02 and abs((a * b).mean()) < 0.02
    assert labels.min() >= 0 and 30_000 < labels.max() < 32_000


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int32])
def test_a_wrong_row_is_a_disagreement(dtype):
    x = make_inputs(jax.ShapeDtypeStruct((512, 64), dtype))
    assert disagreement([x], [x], [x]) is None
    assert "result 0" in disagreement([x.at[7].set(x[8])], [x], [x])


def test_rounding_agrees_but_nan_and_other_types_do_not():
    x = make_inputs(jax.ShapeDtypeStruct((512, 64), jnp.float32))
    assert disagreement(x * np.float32(1 + 1e-6), x, [x]) is None
    assert disagreement(x.at[0, 0].set(jnp.nan), x, [x])
    assert disagreement(x.astype(jnp.bfloat16), x, [x])


def measure_badly(names, settings, reporter):
    for name in names:
        reporter.running(name)
        if name == "crashes":
            os._exit(3)
        if name == "hangs":
            time.sleep(600)
        reporter.running(None)
        reporter.row({"name": name})


def test_a_crash_or_a_hang_loses_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.supervisor.KERNEL_PATIENCE", 2)
    path = tmp_path / "results.json"
    supervise(measure_badly, ["first", "crashes", "hangs", "last"], Settings(), {}, path)
    assert [row.get("error") for row in json.loads(path.read_text())["rows"]] == [
        None,
        "the process ended with status 3 while running this",
        "the process hung while running this",
        None,
    ]


def test_a_deadline_keeps_what_has_arrived(tmp_path, capsys, monkeypatch):
    path, clock = tmp_path / "results.json", [0]

    def late(row):
        assert json.loads(path.read_text())["rows"] == [row]
        clock[0] = 999.8
        return "the first row"

    monkeypatch.setattr("benchmarks.harness.supervisor.time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    supervise(measure_badly, ["first", "hangs"], Settings(deadline=999), {"suite": "sweep"}, path, late)
    assert "the first row" in capsys.readouterr().err
    assert "ended before 1 more, from hangs" in report(json.loads(path.read_text()))


def row(ours, xla, launches=1, wrong=None):
    def run(us):
        return {"us": us, "kernels": [["k", us / launches]] * launches, "first_call_s": 1, "wrong": wrong}

    return {"name": "softmax_4k", "bytes": 3e8, "floor_us": 100, "fusetrace": run(ours), "xla": run(xla)}


@pytest.mark.parametrize(
    ("result", "device", "misses"),
    [
        (row(102, 100), "H100", []),
        (row(104, 100), "H100", ["time"]),
        (row(104, 100), "H200", []),
        (row(106, 100), "H200", ["peer"]),
        (row(100, 100, launches=2, wrong="result 0"), "H100", ["wrong", "launches"]),
        ({"name": "softmax_4k", "error": "crashed"}, "H100", ["failed"]),
    ],
)
def test_targets(result, device, misses):
    assert workload_misses(result, device) == misses


def test_a_sweep_point_has_both_margins():
    assert [is_behind(row(*times)) for times in ((3.9, 2), (4.1, 2), (109, 100), (111, 100))] == [False, True] * 2


def test_the_report_and_the_chart_survive_failed_rows_and_odd_text():
    machine = {"device": "<H100>", "platform": "", "versions": {}, "timer": "jax", "jobs": 1}
    rows = [row(100, 200), {"name": "row_sum", "error": "crashed"}]
    results = {"suite": "workloads", "command": "", "machine": machine, "rows": rows}
    text = report(results, kernels=True)
    assert "Speed-up over jax.jit: 2.00" in text and "1 of 2 workloads" in text and "row_sum: crashed" in text
    assert "<H100>" in ElementTree.fromstring(chart(results))[0].text


def test_autotuning_has_a_column_and_a_mean():
    machine = {"device": "H100", "platform": "", "versions": {}, "timer": "jax", "jobs": 1}
    rows = [row(100, 200) | {"tuned": row(us, 0)["fusetrace"]} for us in (100, 25)]
    results = {"suite": "workloads", "command": "", "machine": machine, "rows": rows}
    assert "autotuned" in report(results) and "Gain from autotuning: 2.000" in report(results)
    assert "autotuned" not in chart(results)


def test_kernels_are_grouped_by_name():
    kernels = [Activity("loop_convert_fusion_1", 2), Activity("nvjet_tst", 4), Activity("loop_convert_fusion_12", 3)]
    assert group_kernels(kernels) == [
        {"name": "loop_convert_fusion", "launches": 2, "us": 5, "library": False},
        {"name": "nvjet_tst", "launches": 1, "us": 4, "library": True},
    ]


def test_the_command_from_end_to_end(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = tmp_path / "sweep.json"
    assert main(["sweep", "softmax/*/64x1000", "--tiny", "--timer", "wall", "--jobs", "2", "--json", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "2 of 2 points ran" in printed
    main(["report", str(path)])
    assert capsys.readouterr().out == printed


@pytest.mark.slow
def test_the_runtime_command_from_end_to_end(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = tmp_path / "runtime.json"
    parts = ["warm_jax", "first_call", "new_sizes", "memory_jax"]
    assert main(["runtime", *parts, "--tiny", "--timer", "wall", "--json", str(path)]) == 0
    rows = {row["name"]: row for row in json.loads(path.read_text())["rows"]}
    assert rows["new_sizes"]["compilations"] == {"bias GELU": [1, 0, 0, 0]}
    seconds = rows["first_call"]["seconds"]["softmax"]
    assert seconds["warm"] < seconds["fusetrace"]
    assert "Warm call on JAX arrays" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("xla", "cold", "warm", "misses"), [(1, 3.9, 1.9, []), (20, 29, 5, []), (20, 31, 21.5, ["cold", "warm"])]
)
def test_a_first_call_has_both_margins(xla, cold, warm, misses):
    assert first_call_misses({"xla_s": xla, "cold_s": cold, "warm_s": warm}) == misses


def test_the_manuals_figures_are_those_of_the_result_file():
    files = generated_files(saved_runs())
    assert [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text] == []


def test_a_runtime_figure_is_held_to_its_limit():
    figures = [
        figure("near", 50, peer=("jax.jit", 40), most=1.25),
        figure("slow", 51, peer=("jax.jit", 40), most=1.25),
        figure("launches", 2, most=1),
        figure("unlimited", 7),
    ]
    table = report({"suite": "runtime", "rows": [{"name": "part", "figures": figures}]}).splitlines()[2:]
    assert [line.split("|")[-2].strip() for line in table] == ["yes", "NO", "NO", ""]


@pytest.mark.slow
def test_the_models_command_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = tmp_path / "models.json"
    assert main(["models", "gpt2", "--tiny", "--steps", "3", "--jobs", "2", "--json", str(path)]) == 0
    (row,) = json.loads(path.read_text())["rows"]
    assert row["fusetrace"]["losses"] == pytest.approx(row["xla"]["losses"], rel=0.01)
    assert row["fusetrace"]["losses"][2] < row["fusetrace"]["losses"][0]


def test_fixed_sizes_are_in_the_kernels_text():
    x = jax.ShapeDtypeStruct((5000, 512), jnp.float32)
    with with_fixed_sizes(1) as pipeline:
        (fixed,) = ft.jit(jax.nn.softmax, pipeline=pipeline).lower(x).stages["emit"].steps[-1:]
    assert not fixed.kernel.sizes and ft.jit(jax.nn.softmax).lower(x).kernels[0].sizes
