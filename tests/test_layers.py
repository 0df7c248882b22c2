"""Imports point one way, and the pure layers cannot reach a device, a file or a clock."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fusetrace"
LAYERS = [
    "version",
    "errors",
    "compat",
    "ir",
    "tracer",
    "passes",
    "codegen",
    "pipeline",
    "display",
    "runtime",
    "timing",
    "tuning",
    "frontend",
    "profiling",
    "testing",
    "cli",
]
PURE_LAYERS = {"ir", "passes", "codegen", "pipeline"}
IMPURE_MODULES = {"ctypes", "cuda", "datetime", "os", "random", "shutil", "subprocess", "tempfile", "threading", "time"}
ENTRY_POINTS = {"__init__", "__main__", "lazy"}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(source):
    """Dotted names, wherever in the module they are imported."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def violations(layer, source):
    for name in imports_of(source):
        top, _, rest = name.partition(".")
        imported = rest.partition(".")[0]
        if not top:
            yield f"{name} is relative"
        elif top == "fusetrace" and imported not in LAYERS[: LAYERS.index(layer) + 1]:
            if imported in LAYERS or layer not in ("testing", "cli"):
                yield f"{name} is above {layer}"
        elif top in IMPURE_MODULES and layer in PURE_LAYERS:
            yield f"{name} is impure"
        elif top in ("benchmarks", "tests"):
            yield f"{name} is not installed with the package"


def test_every_module_imports_only_from_its_own_layer_and_below():
    paths = [path for path in PACKAGE.rglob("*.py") if layer_of(path) not in ENTRY_POINTS]
    assert {layer_of(path) for path in paths} == set(LAYERS)
    assert [f"{path}: {problem}" for path in paths for problem in violations(layer_of(path), path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "from fusetrace.runtime import cache",
        "from fusetrace import codegen",
        "import fusetrace",
        "def late():\n    import fusetrace.frontend.jit",
        "from ..runtime import cache",
        "from time import monotonic",
    ],
)
def test_a_wrong_import_is_noticed(source):
    assert list(violations("passes", source))


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_imports_form_a_circle():
    sources = {module_of(path): path.read_text() for path in PACKAGE.rglob("*.py")}

    def imported(source):
        names = (name if name in sources else name.rpartition(".")[0] for name in imports_of(source))
        return {name for name in names if name in sources}

    graphlib.TopologicalSorter({module: imported(source) for module, source in sources.items()}).prepare()


def test_no_package_has_logic_of_its_own():
    kinds = {type(node) for path in PACKAGE.rglob("__init__.py") for node in ast.walk(ast.parse(path.read_text()))}
    assert kinds.isdisjoint({ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.For, ast.Call})


def test_no_pass_looks_at_an_objects_identity():
    paths = [path for path in PACKAGE.rglob("*.py") if layer_of(path) in PURE_LAYERS]
    names = ((path, node) for path in paths for node in ast.walk(ast.parse(path.read_text())))
    assert [path for path, node in names if isinstance(node, ast.Name) and node.id == "id"] == []
