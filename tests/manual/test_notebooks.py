"""The notebooks run, and can be read as they are committed."""

import re

import pytest

pytest.importorskip("nbclient", reason='pip install ".[dev]"')

import nbformat

import fusetrace as ft
from tests.notebooks import NOTEBOOKS, executed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shows_html(cell):
    return any("text/html" in output.get("data", ()) for output in cell.outputs)


@each_notebook
def test_it_runs_and_its_stages_show_themselves(path):
    cells, committed = code_cells(executed(path)), code_cells(nbformat.read(path, as_version=4))
    assert all(shows_html(cell) for cell, old in zip(cells, committed, strict=True) if shows_html(old))
    # IPython prints a formatter's exception, and carries on.
    assert [output.evalue for cell in cells for output in cell.outputs if output.output_type == "error"] == []


@each_notebook
def test_it_is_committed_after_one_whole_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    assert any(map(shows_html, cells))
    assert not re.findall(r"[\s\"'(>]/(?:tmp|home|root|work|usr|opt|var|Users)/\S*", path.read_text(encoding="utf-8"))
    assert path.stat().st_size < 500_000


def test_the_tour_has_a_heading_for_every_pass():
    cells = nbformat.read(NOTEBOOKS[0], as_version=4).cells
    headings = [name for cell in cells for name in re.findall(r"^## `(\w+)`", cell.source, re.MULTILINE)]
    assert headings == ["trace", *ft.Pipeline.default().names]
