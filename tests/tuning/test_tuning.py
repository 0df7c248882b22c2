"""Autotuning. A scripted timer stands in for the GPU's, while the candidates really run and are really checked."""

import functools
import json
import os
import pickle
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.ir.program import Bundle
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.runtime import cache
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.timing import Activity, Timing, TimingError
from fusetrace.tuning import autotuner, slot
from fusetrace.tuning.candidates import kind_of, varied
from fusetrace.tuning.inputs import SIGNED, make_arguments
from fusetrace.tuning.isolate import isolate
from fusetrace.tuning.records import schedule_from, schedule_record
from fusetrace.tuning.tolerance import tolerances

pytestmark = pytest.mark.filterwarnings("error:fusetrace autotuning")

X = np.linspace(-1, 1, 48 * 256, dtype=np.float32).reshape(48, 256)
EMPTY_FILE = {"format": "fusetrace-tuning", "version": 1, "entries": []}


class ScriptedTimer:
    """The default schedule, which comes first, takes 100 µs. The others take `rival_us(which timing it is)`."""

    def __init__(self):
        self.rival_us = lambda turn: 50
        self.sessions = []

    def __call__(self, calls, repeats):
        (default, _), *_ = calls
        self.sessions.append(list(dict.fromkeys(schedule for schedule, _ in calls)))
        timings = {}
        for (schedule, turn), call in calls.items():
            assert not any(isinstance(result, jax.core.Tracer) for result in jax.block_until_ready(call()))
            us = 100 if schedule == default else self.rival_us(turn)
            timings[schedule, turn] = Timing(us + 7, (Activity("MemcpyD2D", 7), Activity("fusetrace_add", us)))
        return timings


@pytest.fixture
def timer(monkeypatch):
    timer = ScriptedTimer()
    monkeypatch.setattr(autotuner, "timer_for", lambda backend, target: timer)
    monkeypatch.setattr(slot, "_MOST", 2)
    return timer


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr(autotuner, "timer_for", lambda backend, target: None)
    autotuner.warn_that_nothing_is_timed.cache_clear()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def double(x):
    return x * 2


def lower(fn, *args, **options):
    """A new function each time, so that nothing is found in a cache in memory."""
    return ft.jit(functools.partial(fn), fallback="error", **options).lower(*args)


def final_schedules(lowered):
    return [segment.work.scheduled.schedule for segment in lowered.stages["index"].segments()]


def entries(path):
    return json.loads(path.read_text())["entries"]


def test_the_winner_runs_is_saved_and_is_not_timed_again(timer, path):
    tuned = ft.jit(double, autotune=path, fallback="error")
    np.testing.assert_array_equal(tuned(X), 2 * X)
    default, rival = timer.sessions[-1]
    assert final_schedules(lower(double, X)) == [default] != [rival] == final_schedules(tuned.lower(X))
    (entry,) = entries(path)
    assert (entry["schedule"], entry["us"], entry["default_us"]) == (schedule_record(rival), 50, 100)
    assert entry["about"].startswith("the segment over 12288 at test_tuning.py:")

    timer.sessions.clear()
    assert final_schedules(lower(lambda y: y * 2, X, autotune=str(path))) == [rival]
    assert not timer.sessions
    assert pickle.loads(pickle.dumps(tuned)).lower(X).kernels == tuned.lower(X).kernels


@pytest.mark.parametrize("rival_us", [lambda turn: 99, lambda turn: [50, 101][turn]], ids=["slightly", "once"])
def test_the_default_stays_unless_a_rival_is_clearly_faster(timer, path, rival_us):
    timer.rival_us = rival_us
    assert final_schedules(lower(double, X, autotune=path)) == final_schedules(lower(double, X))
    assert [entry["us"] for entry in entries(path)] == [100]


def test_it_runs_eagerly_inside_any_transformation(timer, path):
    tuned = ft.jit(double, autotune=path, fallback="error")
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(tuned, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        result = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: sharded(x), x))(X)
    np.testing.assert_array_equal(result, 4 * X)
    assert len(entries(path)) == 1


def without_last_block(kernel):
    return replace(kernel, grid=(kernel.grid[0] - 1, 1, 1))


@pytest.mark.parametrize(
    ("fn", "damage", "check", "reason"),
    [
        (double, without_last_block, "0", "elements differ"),
        (lambda x: x.sum(1), without_last_block, "0", "elements differ"),
        (double, lambda kernel: replace(kernel, block=(2048, 1, 1)), "1", "it failed"),
    ],
    ids=["unwritten elements", "unwritten sums", "does not launch"],
)
def test_a_wrong_candidate_is_dropped_with_a_warning(timer, path, monkeypatch, fn, damage, check, reason):
    monkeypatch.setenv("FUSETRACE_CHECK", check)
    plan_of = slot.Slot.plan

    def damaged(self, schedule):
        plan = plan_of(self, schedule)
        *inputs, launch = plan.steps
        is_rival = schedule != self.work.schedule
        return replace(plan, steps=(*inputs, replace(launch, kernel=damage(launch.kernel)))) if is_rival else plan

    monkeypatch.setattr(slot.Slot, "plan", damaged)
    with pytest.warns(RuntimeWarning, match=f"of the candidates for the segment .* were dropped.*{reason}"):
        assert final_schedules(lower(fn, X, autotune=path)) == final_schedules(lower(fn, X))


INDICES = np.arange(48, dtype=np.int32)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: x.var(), [np.zeros(3 << 19, np.float32)]),
        (lambda x, at, rows: x.at[at].set(rows), [X[:30], INDICES, X]),
        (lambda x, at, rows: x.at[at].add(rows), [X[:5].astype(jnp.bfloat16), INDICES, X.astype(jnp.bfloat16)]),
        (lambda x, at, flags: jnp.where(flags, jnp.log(x[at]), 0).astype(jnp.float4_e2m1fn), [X, INDICES, X > 0]),
    ],
    ids=["partial results", "colliding writes", "colliding sums", "gather"],
)
def test_what_a_schedule_may_change_drops_no_candidate(timer, path, fn, args):
    tuned = lower(fn, *args, autotune=path)
    assert len(timer.sessions[0]) > 1
    assert final_schedules(tuned) != final_schedules(lower(fn, *args))


def test_a_shared_launch_stays_shared(timer, path):
    def apart(x, y):
        return x * 2, y + 1

    tuned, plain = lower(apart, X, X[:47, :255], autotune=path), lower(apart, X, X[:47, :255])
    assert len(tuned.kernels) == len(plain.kernels) == 1
    assert [entry["threads"] for entry in entries(path)] == [plain.kernels[0].block[0]] * 2
    assert final_schedules(tuned) != final_schedules(plain)


def test_a_schedule_chosen_by_hand_stays(timer, path):
    (default,) = lower(double, X).schedules
    assert final_schedules(lower(double, X, autotune=path).reschedule({0: default})) == [default]


def test_a_failing_timer_costs_only_the_tuning(timer, path):
    def fail(turn):
        raise TimingError("CUPTI is busy")

    timer.rival_us = fail
    with pytest.warns(RuntimeWarning, match="keeps its default schedule: TimingError: CUPTI is busy"):
        np.testing.assert_array_equal(ft.jit(double, autotune=path, fallback="error")(X), 2 * X)
    assert not path.exists()


def test_progress_shows_only_on_a_terminal(timer, tmp_path, capsys, monkeypatch):
    lower(double, X, autotune=tmp_path / "a.json")
    assert "tuning" not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    lower(double, X, autotune=tmp_path / "b.json")
    assert "tuning segment 1 of 1: checking candidate 1 of 1" in capsys.readouterr().err


def test_without_a_gpu_it_warns_once_and_uses_the_heuristics(no_timer, path):
    with pytest.warns(RuntimeWarning, match="not running on a GPU") as caught:
        assert lower(double, X, autotune=path).kernels[0].grid == lower(double, X).kernels[0].grid
        lower(jnp.sin, X, autotune=path)
    assert len(caught) == 1 and not path.exists()


def test_only_the_target_itself_is_timed():
    backend = resolve_backend("auto")
    assert (autotuner.timer_for(backend, target_for(backend)) is not None) == (backend == "cuda")
    assert autotuner.timer_for(backend, replace(target_for(backend), sm_count=3)) is None


def test_the_default_file_is_not_in_the_cache(timer, tmp_path, monkeypatch):
    monkeypatch.delenv("FUSETRACE_TUNING_FILE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    lower(double, X, autotune=True)
    monkeypatch.setenv("FUSETRACE_TUNING_FILE", str(tmp_path / "fusetrace" / "chosen.json"))
    lower(double, X, autotune=True)
    monkeypatch.setenv("FUSETRACE_CACHE_DIR", str(tmp_path / "fusetrace"))
    monkeypatch.setattr(cache, "_memory", type(cache._memory)())
    cache.clear()
    assert [len(entries(tmp_path / "fusetrace" / name)) for name in ("tuning.json", "chosen.json")] == [1, 1]


def test_a_bad_option_is_refused(tmp_path):
    with pytest.raises(TypeError, match="autotune must be"):
        ft.jit(double, autotune=3)
    with pytest.raises(ValueError, match="is a folder"):
        ft.jit(double, autotune=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record | {"tilings": [record["tilings"][0] | {"block": 1}]},
        lambda record: record | {"tilings": [{"axes": ["nothing"]}]},
        lambda record: record | {"kept": 3},
        lambda record: record | {"staged": [0.0]},
        lambda record: record | {"a new setting": True},
        lambda record: None,
    ],
)
def test_an_illegal_entry_is_ignored_and_left_intact(timer, path, damage):
    lower(double, X, autotune=path)
    document = json.loads(path.read_text())
    (illegal,) = document["entries"] = [each | {"schedule": damage(each["schedule"])} for each in document["entries"]]
    path.write_text(json.dumps(document))
    with pytest.warns(RuntimeWarning, match="is not legal, so it is ignored and left there"):
        retuned = lower(double, X, autotune=path)
    assert entries(path)[0] == illegal and len(entries(path)) == 2
    assert final_schedules(lower(double, X, autotune=path)) == final_schedules(retuned)


@pytest.mark.parametrize("forget", [os.remove, lambda path: path.write_text(json.dumps(EMPTY_FILE))])
def test_a_function_is_tuned_again_once_its_entry_is_gone(timer, path, forget):
    tuned = ft.jit(functools.partial(double), autotune=path)
    tuned.lower(X), tuned.lower(X)
    forget(path)
    tuned.lower(X)
    assert len(entries(path)) == 1


def test_a_file_of_version_1_still_opens(no_timer):
    path = os.path.join(os.path.dirname(__file__), "tuning_v1.json")
    lowered = lower(jnp.negative, jax.ShapeDtypeStruct((1 << 20,), jnp.float32), autotune=path, target="sm_90")
    assert (lowered.kernels[0].grid[0], lowered.kernels[0].block[0]) == (1366, 64)


def launch_graph(fn, *args):
    program = lower(fn, *args).stages["bundle"]
    return isolate(program.graph, next(step for step in program.steps if isinstance(step, Bundle))).graph


@pytest.mark.parametrize(
    ("fn", "tolerance"),
    [
        (jnp.exp, 0),
        (lambda x: x.max(1), 0),
        (lambda x: x.argmax(1), 0),
        (lambda x: x.astype(jnp.int32).sum(1), 0),
        (lambda x: x.sum(1, dtype=jnp.float32), 1e-4),
        (lambda x: x.cumsum(1, dtype=jnp.float32).astype(jnp.bfloat16), 2**-7),
    ],
)
def test_only_float_accumulation_has_a_tolerance(fn, tolerance):
    assert tolerances(launch_graph(fn, X.astype(jnp.bfloat16))) == [tolerance]


def test_made_up_indices_are_valid_and_spread_out(x64):
    graph = launch_graph(lambda x, at: x[at], X, INDICES)
    indices, table = sorted(make_arguments(graph, SIGNED), key=np.size)
    assert sorted(indices.tolist()) == list(range(48))
    assert abs(table.mean()) < 0.03 and 0.55 < table.std() < 0.6
    assert abs((table[:, 1:] * table[:, :-1]).mean()) < 0.02


def test_candidates_are_of_every_kind_and_survive_their_records():
    lowered = lower(jax.nn.softmax, jax.ShapeDtypeStruct((512, 50257), jnp.bfloat16), target="sm_90")
    work = next(lowered.stages["schedule"].segments()).work
    ranked = list(ranked_schedules(work.contiguity, lowered.target, breadth=60))
    chosen = [each.schedule for each in varied(ranked, leading=3, per_kind=1, most=99)]
    assert chosen[:3] == [each.schedule for each in ranked[:3]]
    plausible = (each for each in ranked if each.microseconds < 6 * ranked[0].microseconds)
    assert set(map(kind_of, chosen)) == {kind_of(each.schedule) for each in plausible}
    assert 5 < len(chosen) < len(ranked) / 2
    assert [schedule_from(json.loads(json.dumps(schedule_record(each))), work.section) for each in chosen] == chosen


@pytest.mark.gpu
def test_on_the_gpu(path):
    x = jax.random.normal(jax.random.key(0), (4096, 4099))
    tuned = ft.jit(lambda x: (jax.nn.softmax(x), x.sum(0)), autotune=path, fallback="error")
    for got, wanted in zip(tuned(x), (jax.nn.softmax(x), x.sum(0)), strict=True):
        assert jnp.linalg.norm(got - wanted) < 1e-5 * jnp.linalg.norm(wanted)
    assert entries(path) and all(0 < entry["us"] <= entry["default_us"] for entry in entries(path))


@pytest.mark.gpu
def test_a_matrix_product_on_the_gpu(path, rng):
    def layer(x, w):
        return jax.nn.relu(jnp.matmul(x, w, preferred_element_type=jnp.float32)).sum(1)

    x, w = (jnp.asarray(rng.integers(-1, 2, shape), jnp.bfloat16) for shape in ((4096, 256), (256, 2048)))
    np.testing.assert_array_equal(ft.jit(layer, autotune=path, fallback="error")(x, w), layer(x, w))
    product, *schedules = entries(path)
    assert product[f"{product['matmul']}_us"] == min(product["xla_us"], product["fusetrace_us"]) > 0
    assert schedules
