"""Programs written for a release keep working. `release_1` has the names, examples and notebooks of commit 2a31119."""

import dataclasses
import importlib
import inspect
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from tests.manual.test_docs import ROOT, examples_of, members_of, run_examples

RELEASE = Path(__file__).with_name("release_1")
PASSES = "simplify reductions arithmetic segment domain broadcast contiguity schedule bundle index lower emit"


def test_every_name_is_still_there():
    missing = []
    for path, members in json.loads((RELEASE / "names.json").read_text()).items():
        module, _, name = path.rpartition(".")
        thing = getattr(importlib.import_module(module), name)
        inherited = dir(thing) if inspect.isclass(thing) else []
        missing += [f"{path}: {member}" for member in members if member not in (*members_of(thing), *inherited)]
    assert missing == []


def test_the_passes_of_the_release_are_still_a_whole_compiler(rng):
    def fn(x, w):
        total = jax.lax.fori_loop(0, 2, lambda _, total: total.at[0].add(1), x @ w)
        return total - total.max()

    default = ft.Pipeline.default()
    assert [name for name in default.names if name in PASSES.split()] == PASSES.split()
    x, w = (jnp.asarray(rng.integers(-3, 4, (64, 64)), jnp.float32) for _ in range(2))
    released = ft.Pipeline([default[name] for name in PASSES.split()])
    np.testing.assert_array_equal(ft.jit(fn, pipeline=released)(x, w), fn(x, w))


def present_code(name):
    if name.endswith(".ipynb"):
        cells = json.loads((ROOT / "notebooks" / name).read_text(encoding="utf-8"))["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [
        example.lstrip("\n") for example in examples_of(ROOT / name if name == "README.md" else ROOT / "docs" / name)
    ]


def changed_since_the_release():
    """The others are run as today's pages and notebooks."""
    paths = itertools.chain(RELEASE.glob("*.md.json"), RELEASE.glob("*.ipynb.json"))
    return sorted(path for path in paths if json.loads(path.read_text()) != present_code(path.stem))


@pytest.mark.parametrize("path", changed_since_the_release(), ids=lambda path: path.stem)
def test_its_examples_still_run(path, tmp_path, monkeypatch, few_hypothesis_examples):
    scope = run_examples(json.loads(path.read_text()), path.stem, tmp_path, monkeypatch)
    assert scope["ft"] is ft


@pytest.mark.parametrize("name", [name for name in ft.Pipeline.default().names if name not in PASSES.split()])
def test_a_users_pass_keeps_a_name_that_a_later_pass_took(name):
    mine = ft.Pass(name, lambda graph, target: graph)
    pipeline = ft.Pipeline.default().insert(mine, after="simplify")
    assert pipeline[name] is mine and f"fusetrace.{name}" in pipeline
    np.testing.assert_array_equal(ft.jit(jnp.negative, pipeline=pipeline)(np.float32([1, 2])), [-1, -2])


def test_a_target_can_be_kept_as_json():
    target = ft.Target(sm_count=7)
    assert ft.Target(**json.loads(json.dumps(dataclasses.asdict(target)))) == target
