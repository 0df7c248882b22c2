"""Random programs agree with JAX; and the generator, its printer and its minimiser do what they say."""

import contextlib
import itertools
import re
from random import Random

import jax
import numpy as np
import pytest
from hypothesis import find, given, settings

import fusetrace.testing
from fusetrace.runtime.backends import target_for
from fusetrace.testing import RandomArray, minimise, random_pipeline, random_program
from fusetrace.testing.fuzzer import loops, products, updates
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.generate import at_another_extent
from fusetrace.testing.fuzzer.trial import run_trial
from fusetrace.testing.strategies import arrays, programs


@pytest.mark.parametrize(
    "seed", [pytest.param(each, marks=[pytest.mark.slow] * (each == 2 or each >= 12)) for each in range(24)]
)
def test_a_random_program_agrees_with_jax(seed):
    trial = run_trial(seed, shrink=False, if_killed=lambda trial: None, two_extents=seed % 4 == 0)
    assert trial.verdict == "passed", f"{trial.complaint}\n{trial.script}"


@settings(max_examples=5)
@given(programs(most_operations=5, gpu=target_for("auto")))
def test_programs_drawn_by_hypothesis_agree_with_jax(program):
    program.check()


@settings(max_examples=10)
@given(arrays())
def test_any_layout_is_read_exactly(x):
    fusetrace.testing.check(lambda x: x.T, x, exact=True)


@pytest.mark.parametrize("seed", range(8))
def test_the_printed_script_is_the_program(seed, monkeypatch):
    program, seen = random_program(Random(seed)), []
    monkeypatch.setattr(fusetrace.testing, "check", lambda fn, *args, **options: seen.append((fn, args, options)))
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    exec(str(program), {})
    ((fn, args, options),) = seen
    assert options.get("donate_argnums", ()) == program.donated
    assert options.get("target") == program.target
    assert options.get("pipeline") == (
        None if program.pipeline_seed is None else random_pipeline(program.pipeline_seed)
    )
    assert [(x.tobytes(), x.strides) for x in args] == [(x.tobytes(), x.strides) for x in program.args]
    with jax.enable_x64(program.x64):
        assert str(jax.make_jaxpr(fn)(*args)) == str(jax.make_jaxpr(program.fn)(*args))


def test_an_array_has_the_layout_that_it_describes():
    span = RandomArray((16,), "int32", "distinct").make()
    x = RandomArray((2, 3, 4), "int32", "distinct", strides=(0, -1, 3), offset=4).make()
    assert x.strides == (0, -4, 12)
    np.testing.assert_array_equal(x, np.broadcast_to(span[4:].reshape(4, 3).T[::-1], (2, 3, 4)))


def test_the_same_code_is_given_another_leading_extent():
    pairs = [(p := random_program(Random(seed)), at_another_extent(Random(0), p)) for seed in range(12)]
    pairs = [(first, second) for first, second in pairs if second]
    assert len(pairs) >= 4
    for first, second in pairs:
        assert [value.expression for value in second.values] == [value.expression for value in first.values]
        assert sum(x.size for x in second.args) < sum(x.size for x in first.args)


FAMILIES = {
    "a loop in a scan": r"lax\.scan\(.*lax\.(scan|fori_loop|while_loop)",
    "a branch in a loop": r"(scan|_loop)\(.*lax\.(cond|switch)",
    "a while under vmap": r"jax\.vmap\(.*while_loop",
    "the gradient of a scan": r"jax\.grad\(.*lax\.scan",
    "an update of a carry": r"c\d\[\d\]\.at\[",
    "an update through a reshape": r"reshape\(.*\.at\[.*reshape",
    "an update from the array itself": r"(v\d+)\.at\[.*\(\1\[",
    "a product with quantised weights": r"einsum.*astype.*/ 64",
}


def test_the_generator_writes_each_kind_of_loop_update_and_product():
    written = []
    for seed, operation in itertools.product(range(60), (loops.loop, updates.update, products.product)):
        draft = ProgramBuilder(Random(seed), x64=False)
        with contextlib.suppress(Unsuitable):
            written.append(operation(draft, draft.fresh((4, 6), "float32")))
    assert [name for name, pattern in FAMILIES.items() if not any(re.search(pattern, each) for each in written)] == []


def has_a_softmax(program):
    return any(value.expression.startswith("jax.nn.softmax") for value in program.values)


def test_minimising_leaves_only_what_the_failure_needs():
    large = next(p for seed in range(100) if has_a_softmax(p := random_program(Random(seed))) and len(p.values) > 8)
    small = minimise(large, has_a_softmax)
    assert (len(small.values), small.target, small.gradient) == (2, None, False)
    assert small.inputs[0].array.strides is None


def test_hypothesis_shrinks_a_program():
    small = find(programs(), lambda program: len(program.outputs) > 1)
    assert len(small.values) <= 3
