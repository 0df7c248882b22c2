"""The manual's examples run, its links lead somewhere, and its reference has every public name."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

from fusetrace.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_MODULES = ["fusetrace", "fusetrace.display", "fusetrace.testing", "fusetrace.testing.strategies"]


def examples_of(page):
    """Each is padded, so that its line numbers are the page's. One that needs a GPU is marked `py`, and left out."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def run_examples(examples, name, folder, monkeypatch):
    """Runs them in order, and then the tests that they define. Gives their variables."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FUSETRACE_TUNING_FILE", str(folder / "tuning.json"))
    scope = {"__name__": "__main__"}
    for example in examples:
        exec(compile(example, name, "exec"), scope)
    for variable, value in scope.items():
        if variable.startswith("test_"):
            value()
    return scope


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, few_hypothesis_examples):
    run_examples(examples_of(page), str(page), tmp_path, monkeypatch)


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8"))]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def members_of(thing):
    """A class's own attributes, or a function's parameters."""
    if inspect.isfunction(inspect.unwrap(thing)):
        return list(inspect.signature(thing).parameters)
    if not inspect.isclass(thing):
        return []
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return [*vars(thing), *inspect.get_annotations(thing), *fields]


def missing_from(reference):
    """A name must be in code, in its module's part. Its members must be in the same section as it."""
    parts = dict(re.findall(r"^# `([\w.]+)`\n(.*?)(?=^# |\Z)", reference, re.MULTILINE | re.DOTALL))
    missing = []
    for module in map(importlib.import_module, PUBLIC_MODULES):
        sections = [
            set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", section))))
            for section in parts.get(module.__name__, "").split("\n## ")
        ]
        public = {name: getattr(module, name) for name in module.__all__}
        for name, thing in public.items():
            wanted = {name, *(member for member in members_of(thing) if not member.startswith("_"))}
            missing += [f"{name}: {word}" for word in sorted(min((wanted - words for words in sections), key=len))]
    return missing


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert missing_from(reference) == []
    assert missing_from(reference.replace("bytes_written", "other")) == ["Kernel: bytes_written"]


def test_the_reference_has_every_command_and_environment_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "fusetrace").rglob("*.py"))
    variables = re.findall(r'environ\S*?"(FUSETRACE_\w+)"', source)
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert "FUSETRACE_CHECK" in variables
    assert [name for name in (*variables, *(f"fusetrace {each}" for each in COMMANDS)) if name not in reference] == []
