"""The pipeline is a value: users run parts of it, add to it, and edit what it made."""

import re
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.ir.nodes import Graph, Map

DEFAULT = ft.Pipeline.default()


def softmax(x):
    return jax.nn.softmax(x)


def sin_to_cos(graph, target):
    nodes = (replace(node, op="cos") if isinstance(node, Map) and node.op == "sin" else node for node in graph.nodes)
    return Graph(tuple(nodes), graph.outputs)


@pytest.fixture
def x(rng):
    return jnp.asarray(rng.standard_normal((24, 512)), jnp.float32)


def test_running_up_to_a_pass_and_then_one_by_hand_gives_the_same_stages(x):
    low = ft.jit(softmax).lower(x)
    stages = DEFAULT.until("segment").run(low.stages["trace"], low.target)
    graph_passes = ["simplify", "control_flow", "updates", "chains", "contractions", "reductions", "arithmetic"]
    assert list(stages) == ["trace", *graph_passes, "loops", "sorts", "segment"]
    assert DEFAULT["domain"].run(stages["segment"], low.target) == low.stages["domain"]


def test_a_pipeline_takes_a_target_by_name(x):
    low = ft.jit(softmax).lower(x, target="sm_80")
    assert DEFAULT.run(low.stages["trace"], "sm_80")["emit"] == low.stages["emit"]
    with pytest.raises(TypeError, match="such as 'sm_90', not 90"):
        DEFAULT.run(low.stages["trace"], 90)


def test_an_inserted_pass_runs_in_the_function_its_gradient_and_its_loop_bodies(x):
    pipeline = DEFAULT.insert(ft.Pass("mine", sin_to_cos), after="trace")
    looped = ft.jit(lambda x: jax.lax.map(jnp.sin, x), pipeline=pipeline)
    np.testing.assert_allclose(looped(x), jnp.cos(x), atol=1e-6)
    assert list(looped.lower(x).stages)[:3] == ["trace", "mine", "simplify"]
    np.testing.assert_allclose(
        jax.grad(lambda x: ft.jit(jnp.cos, pipeline=pipeline)(x).sum())(x), -jnp.cos(x), atol=1e-6
    )
    assert ft.Pipeline.default() == DEFAULT and "mine" not in DEFAULT.names


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda graph, target: None, "must be a Graph, not NoneType"),
        (lambda graph, target: replace(graph, outputs=(999,)), "999"),
        (lambda graph, target: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_pass_of_the_users_is_an_error_and_never_a_fallback(run, words, x, monkeypatch):
    monkeypatch.delenv("FUSETRACE_CHECK")
    with pytest.raises(ft.CompileError, match=f"the pass 'mine' failed.*{words}"):
        ft.jit(softmax, pipeline=DEFAULT.insert(ft.Pass("mine", run), before="segment"))(x)


def test_a_failure_in_one_segment_carries_its_lines(x):
    def overfill(program, target):
        return program.map(lambda work: replace(work, schedule=ft.Schedule(())))

    with pytest.raises(ft.CompileError, match="exactly one tiling") as caught:
        ft.jit(softmax, pipeline=DEFAULT.insert(ft.Pass("mine", overfill), after="schedule")).lower(x)
    assert [source.text for source in caught.value.sources] == ["return jax.nn.softmax(x)"]


def test_misuse_of_a_pipeline_says_what_is_wrong():
    mine = ft.Pass("mine", sin_to_cos)
    with pytest.raises(KeyError, match="the passes are simplify"):
        DEFAULT.until("segmnet")
    with pytest.raises(TypeError, match="either `after` or `before`"):
        DEFAULT.insert(mine)
    with pytest.raises(TypeError, match="holds passes"):
        DEFAULT.insert(sin_to_cos, after="simplify")
    with pytest.raises(ValueError, match="already has a pass named 'mine'"):
        DEFAULT.insert(mine, after="simplify").insert(mine, before="segment")
    with pytest.raises(ValueError, match='reaches "emit"'):
        ft.jit(softmax, pipeline=DEFAULT.until("index"))


def test_an_edited_stage_is_what_runs(x):
    low = ft.jit(jnp.sin).lower(x)
    for name in ("trace", "arithmetic"):
        edited = low.resume(name, sin_to_cos(low.stages[name], low.target))
        np.testing.assert_allclose(edited.compile()(x), jnp.cos(x), atol=1e-6)
    np.testing.assert_allclose(low.compile()(x), jnp.sin(x), atol=1e-6)
    with pytest.raises(ft.CompileError, match="edited for other arguments"):
        ft.jit(jnp.sin, pipeline=edited.pipeline)(x[:5])


@pytest.mark.parametrize("name", ["trace", "schedule", "emit"])
def test_an_edit_that_changes_the_arguments_or_the_results_is_refused(name, x):
    low = ft.jit(lambda x: x.sum(0)).lower(x[:5])
    for fn, args, words in [
        (lambda x: x.sum(0), [x], r"input 0 as f32\[24,512\], and it is f32\[5,512\]"),
        (lambda x, y: (x * y).sum(0), [x[:5], x[:5]], "input 1 .* missing"),
        (lambda x: x.sum(1), [x[:5]], r"results \(f32\[5\]\) in place of \(f32\[512\]\)"),
    ]:
        with pytest.raises(ft.CompileError, match=words):
            low.resume(name, ft.jit(fn).lower(*args).stages[name])


def test_schedules_are_given_by_number(x):
    low = ft.jit(softmax).lower(x)
    with pytest.raises(TypeError, match="by number"):
        low.reschedule(low.schedules)


def test_a_function_with_a_mutable_array_can_be_resumed(x):
    def fn(x):
        ref = jax.new_ref(x)
        ref[0] = jnp.sin(x[1])
        return ref[...]

    low = ft.jit(fn).lower(x)
    edited = low.resume("trace", sin_to_cos(low.stages["trace"], low.target))
    np.testing.assert_allclose(edited.compile()(x), x.at[0].set(jnp.cos(x[1])), atol=1e-6)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_edited_pipeline_runs_the_callbacks_of_the_function_that_is_given_it(in_a_loop, x):
    def scaling_by(factor):
        def scale(x):
            return jax.pure_callback(lambda x: np.asarray(x) * factor, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        return lambda x: jax.lax.map(scale, -x) if in_a_loop else scale(-x)

    low = ft.jit(scaling_by(2)).lower(x)
    for name in ("trace", "segment", "emit"):
        low = low.resume(name, low.stages[name])
        np.testing.assert_array_equal(ft.jit(scaling_by(4), pipeline=low.pipeline)(x), x * -4)


def test_an_edit_for_a_strided_array_runs_through_jit_and_compile_says_so(x):
    view = np.asarray(x).T
    low = ft.jit(jnp.sin).lower(view)
    edited = low.resume("trace", sin_to_cos(low.stages["trace"], low.target))
    np.testing.assert_allclose(ft.jit(jnp.sin, pipeline=edited.pipeline)(view), np.cos(view), atol=1e-6)
    with pytest.raises(ft.CompileError, match="takes row-major arrays"):
        edited.compile()


def with_row(schedule, **pieces):
    row, rows = schedule.tilings
    plain = ft.Tiling(rows.axes, block=rows.extent)
    return replace(schedule, tilings=(ft.Tiling(row.axes, **pieces), plain))


def test_an_edited_schedule_is_what_runs_and_can_be_edited_again(x):
    low = ft.jit(softmax).lower(x)
    for threads in (64, 32):
        low = low.reschedule({0: with_row(low.schedules[0], rep=128 // threads, thread=threads, lane=4)})
        assert (low.kernels[0].grid[0], low.kernels[0].block[0]) == (24, threads)
    np.testing.assert_allclose(low.compile()(x), softmax(x), rtol=1e-5)
    np.testing.assert_allclose(ft.jit(softmax, pipeline=low.pipeline)(x), softmax(x), rtol=1e-5)


def test_sharing_a_launch_leaves_an_edited_schedule_alone(x):
    low = ft.jit(lambda x, y: (x + 1, y * 2)).lower(x, x[:7])
    (tiling,) = low.schedules[0].tilings
    mine = ft.Schedule((ft.Tiling(tiling.axes, block=tiling.extent // 32, thread=32),))
    assert mine in [each.work.schedule for each in low.reschedule({0: mine}).stages["bundle"].segments()]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda each: with_row(each, thread=32), "cover only 32 of 512"),
        (lambda each: with_row(each, thread=512.0), "`thread` takes integers"),
        (lambda each: with_row(each, thread=512, rep=0), "integers of at least 1"),
        (lambda each: replace(each, kept=0), "`kept` must be a tuple"),
        (lambda each: replace(each, prefetch="no"), "True or False"),
        (lambda each: with_row(each, thread=256, block=2), "2 parts"),
        (lambda each: with_row(each, rep=4096), "4096 elements at once"),
        (lambda each: replace(each, kept=(99,)), "no value v99"),
        (lambda each: replace(each, tilings=each.tilings[:1]), "exactly one tiling"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(edit, words, x):
    low = ft.jit(softmax).lower(x)
    with pytest.raises(ft.ScheduleError, match=words):
        low.reschedule({0: edit(low.schedules[0])})


def test_a_tile_that_overflows_shared_memory_is_refused():
    low = ft.jit(lambda x: x.T).lower(jax.ShapeDtypeStruct((4096, 4096), jnp.float32))
    tilings = tuple(ft.Tiling(each.axes, block=8, rep=16, thread=32) for each in low.schedules[0].tilings)
    with pytest.raises(ft.ScheduleError, match="bytes of shared memory"):
        low.reschedule({0: ft.Schedule(tilings, staged=(0,))})


def test_lists_numpy_integers_and_unhashable_passes_are_taken(x):
    @dataclass
    class Identity:
        def __call__(self, graph, target):
            return graph

    pipeline = DEFAULT.insert(ft.Pass("mine", Identity()), after="trace")
    assert "mine" in pipeline and not DEFAULT.until("trace")
    low = ft.jit(softmax, pipeline=pipeline).lower(x)
    edited = replace(with_row(low.schedules[0], thread=np.int64(512)), kept=list(low.schedules[0].kept))
    np.testing.assert_allclose(low.reschedule({0: edited}).compile()(x), softmax(x), rtol=1e-5)


def test_a_renamed_pass_runs_and_what_needs_its_stage_says_so(x):
    steps = tuple(replace(step, name="mine") if step.name == "schedule" else step for step in DEFAULT.passes)
    low = ft.jit(jnp.sin, pipeline=ft.Pipeline(steps)).lower(x)
    np.testing.assert_allclose(low.compile()(x), jnp.sin(x), atol=1e-6)
    assert "1 launch" in low._repr_html_()
    for reader in (low.explain, lambda: low.schedules, lambda: low.reschedule({})):
        with pytest.raises(ValueError, match="reads the stage 'schedule'"):
            reader()


def test_a_schedule_with_no_estimate_is_explained_by_its_bytes():
    low = ft.jit(softmax).lower(jax.ShapeDtypeStruct((4096, 8192), jnp.float32), target="sm_90")
    edited = low.reschedule({0: with_row(low.schedules[0], step=1, rank=1, rep=64, thread=32, lane=4)})
    assert re.search(r"expects \d.*counting only the bytes", edited.explain(details=False), re.DOTALL)
    assert "no estimate" in edited.explain()
