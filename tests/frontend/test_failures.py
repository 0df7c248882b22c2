"""When the compiler itself fails, the user gets their line, a script, and by default XLA's answer."""

import functools
import re
import runpy
import tempfile

import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.codegen import emit
from fusetrace.frontend.compilation import failures
from fusetrace.passes.domain import find
from fusetrace.passes.simplify import algebra
from fusetrace.tracer import importer

# No sum cancels, so every order of adding gives nearly the same result.
X = np.random.default_rng(0).random((128, 128), dtype=np.float32) / 64


def model(x):
    innocent = jnp.dot(jnp.exp(x), x, precision="highest")
    return jnp.tanh(innocent)


def break_the_tracer(monkeypatch):
    monkeypatch.setattr(importer, "ARRAY_RULES", {**importer.ARRAY_RULES, "tanh": lambda b, eq: 1 // 0})


def break_a_graph_pass(monkeypatch):
    real = algebra.simplify_map
    monkeypatch.setattr(algebra, "simplify_map", lambda b, node: 1 // 0 if node.op == "tanh" else real(b, node))


def break_a_segment(monkeypatch):
    real = find.align
    monkeypatch.setattr(find, "align", lambda graph, *rest: 1 // 0 if "tanh" in str(graph) else real(graph, *rest))


def break_the_cuda(monkeypatch):
    real = emit.define_routine
    monkeypatch.setattr(emit, "define_routine", lambda *args: [s.replace("tanhf(", "oops(") for s in real(*args)])


@pytest.fixture(autouse=True)
def scripts_go_to(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("plant", [break_the_tracer, break_a_graph_pass, break_a_segment, break_the_cuda])
def test_the_error_has_the_line_and_a_script_that_reproduces_it(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(ft.CompileError) as caught:
        ft.jit(functools.partial(model), fallback="error")(X)
    assert [source.text for source in caught.value.sources] == ["return jnp.tanh(innocent)"]
    assert f"test_failures.py:{model.__code__.co_firstlineno + 2}: return jnp.tanh" in str(caught.value)

    (path,) = re.findall(r"\S+fusetrace-repro-\S+\.py", str(caught.value))
    with pytest.raises(ft.CompileError, match=r"ZeroDivisionError|oops"):
        runpy.run_path(path, run_name="__main__")

    with pytest.warns(RuntimeWarning, match=r"(?s)jnp\.tanh.*fusetrace-repro-.*XLA runs this code"):
        np.testing.assert_allclose(ft.jit(functools.partial(model))(X), model(X), rtol=1e-5)


def test_a_failure_to_write_the_script_hides_nothing(monkeypatch):
    break_a_segment(monkeypatch)
    monkeypatch.setattr(failures, "repro_script", lambda *args: 1 // 0)
    with pytest.raises(ft.CompileError, match=r"(?s)ZeroDivisionError.*No script could be written"):
        ft.jit(functools.partial(model)).lower(X)
