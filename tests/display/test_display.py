"""Every stage shows itself, truthfully, at any size, and a user's text stays text."""

import itertools
import linecache
import math
import random
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fusetrace as ft
from fusetrace.display import diff, show
from fusetrace.display.addresses import first_touches
from fusetrace.display.axes import digits_of
from fusetrace.display.code import split_prelude
from fusetrace.display.launches import launches_of
from fusetrace.display.layout import lay_out
from fusetrace.ir.index import Var, of
from fusetrace.ir.nodes import Map
from fusetrace.testing import random_program


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def parsed(markup):
    """Fails unless every element is closed. The style sheet is left out, and must be the only raw text."""
    return ElementTree.fromstring(
        f"<root>{re.sub(r'<!doctype html>|<meta [^>]*>|<style>[^<]*</style>', '', markup)}</root>"
    )


def tree_of(thing):
    return parsed((thing if hasattr(thing, "_repr_html_") else show(thing))._repr_html_())


def text_of(element):
    return "".join(element.itertext())


def classes_of(element):
    return set(element.get("class", "").split())


def rows_of(tree, kind):
    table = next(table for table in tree.iter("table") if classes_of(table) == set(kind.split()))
    return [[text_of(cell) for cell in row] for row in table]


def boxes_of(tree):
    """The classes of each box of the first drawing, by its words."""
    return {text_of(group.find("text")).strip(): classes_of(group) for group in next(tree.iter("svg")).iter("g")}


def show_everything(low, path):
    stages = list(low.stages.values())
    works = [segment.work for stage in stages if hasattr(stage, "segments") for segment in stage.segments()]
    things = [low, *stages, *works, *low.kernels, *low.schedules, *map(diff, stages, stages[1:])]
    return [*map(tree_of, things), parsed(low.report(path).read_text(encoding="utf-8"))]


def two_launches(x):
    y = jnp.exp(x)
    return y / y.sum(1, keepdims=True), y.sum(0)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(each, marks=pytest.mark.slow) for each in range(6, 16))])
def test_all_of_a_random_program_is_shown(seed, tmp_path):
    program = random_program(random.Random(seed), products=seed >= 12)
    with jax.enable_x64(program.x64):
        low = ft.jit(program.fn, target=program.target, matmul=program.matmul).lower(*program.args)
    *_, report = show_everything(low, tmp_path / "report.html")
    assert all(kernel.name in text_of(report) for kernel in low.kernels)


@pytest.mark.parametrize(
    ("fn", "args", "words"),
    [
        (lambda x: x, [f32(3)], "0 launches"),
        (lambda: None, [], "0 launches"),
        (lambda x: x + 1, [f32()], "one thread computes one point"),
        (lambda x: x + 1, [f32(0, 3)], "0 fallbacks"),
        (lambda x: jnp.fft.fft(x) * 2, [f32(8)], "fallback: "),
        (lambda x: jax.lax.map(jnp.tanh, x), [f32(4, 64)], "Body 1 of 1 of `scan`"),
        (lambda x, i: x[i].at[i].add(1.0), [f32(64, 64), np.arange(9)], "scatter"),
        (lambda x: x * 2, [f32(2**17, 2**16)], "64 bits"),
        (lambda x: jnp.tanh(x @ x.T), [f32(4096, 256)], "fetched by the copy engine"),
    ],
)
def test_unusual_programs_are_reported(fn, args, words, tmp_path):
    *_, report = show_everything(ft.jit(fn).lower(*args), tmp_path / "report.html")
    assert words in text_of(report)


def test_a_users_text_stays_text(tmp_path, monkeypatch):
    attack = """<script>alert(1)</script> */ "'><img src=x onerror=y> &lt; </style> \\"""
    file = "dir*/<script>one\n*&#47;.py"
    source = f"def fn(x):\n    return jnp.sort(jnp.sin(x))  # {attack}\n"
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    scope = {"jnp": jnp}
    exec(compile(source, "placeholder", "exec"), scope)
    fn = scope["fn"]
    fn.__name__ = fn.__qualname__ = "</title><script>*/\nname"
    fn.__code__ = fn.__code__.replace(co_filename=file, co_name='"><script>\n')
    pipeline = ft.Pipeline.default().insert(ft.Pass("<script>pass", lambda graph, _: graph), after="simplify")

    trees = show_everything(ft.jit(fn, pipeline=pipeline).lower(f32(64)), tmp_path / "report.html")
    for element in itertools.chain.from_iterable(tree.iter() for tree in trees):
        assert element.tag not in ("script", "img", "style")
        assert not {"onerror", "src"} & set(element.keys())
        assert element.get("href", "#").startswith("#")
    text = text_of(trees[-1])
    for words in (attack, r"<script>one\n*&#47;.py:2", r"</title><script>*/\nname", "<script>pass"):
        assert words in text


def test_a_report_refers_to_nothing_outside_itself(tmp_path):
    page = ft.jit(two_launches).lower(f32(4096, 512)).report(str(tmp_path / "report.html")).read_text("utf-8")
    assert not re.search(r"https?:|url\(|@import|\bsrc=", page)
    links = set(re.findall(r'href="#([^"]*)"', page))
    assert len(links) == 2 and links == set(re.findall(r' id="([^"]*)"', page))


def test_a_report_tells_apart_the_pieces_of_a_concatenation(tmp_path):
    low = ft.jit(lambda x: jnp.concatenate([jnp.sin(x), jnp.exp(x[:, 1:]), jnp.tanh(x[:, 7:])], 1)).lower(
        f32(4096, 999)
    )
    assert len({(segment.inputs, segment.outputs) for segment in low.stages["domain"].segments()}) == 1
    report = parsed(low.report(tmp_path / "report.html").read_text("utf-8"))
    domains = [text_of(each) for each in report.iter("details") if text_of(each).startswith("domain")]
    assert [re.findall(r"= (sin|exp|tanh)\(", text) for text in domains] == [["sin"], ["exp"], ["tanh"]]


def test_each_launch_has_its_colour_and_what_it_writes_is_outlined():
    boxes = boxes_of(tree_of(ft.jit(lambda x: jnp.sin(jnp.cos(jnp.exp(x)) @ x)).lower(f32(64, 64)).stages["segment"]))
    by_operation = {words.split()[1]: classes for words, classes in boxes.items()}
    assert by_operation == {
        "input": {"given"},
        "exp": {"t0"},
        "cos": {"t0", "stored"},
        "dot_general": {"call"},
        "result": {"given"},
        "sin": {"t1", "stored"},
    }


@given(st.lists(st.tuples(st.floats(10, 200), st.lists(st.integers(0, 99), max_size=3)), max_size=20))
def test_no_box_overlaps_another_or_an_edge_and_edges_point_down(boxes):
    widths = [width for width, _ in boxes]
    operands = [[each % number for each in own] if number else [] for number, (_, own) in enumerate(boxes)]
    layout = lay_out(widths, operands)
    spans = defaultdict(list)
    for layer, centre, width in zip(layout.layers, layout.centres, widths, strict=True):
        spans[layer].append((centre - width / 2, centre + width / 2))
    for row in spans.values():
        edges = [edge for span in sorted(row) for edge in span]
        assert edges == sorted(edges) and edges[0] > -1e-6 and edges[-1] < layout.width + 1e-6
    assert set(layout.routes) == {(operand, box) for box, own in enumerate(operands) for operand in own}
    for (operand, box), route in layout.routes.items():
        for layer, x in zip(range(layout.layers[operand] + 1, layout.layers[box]), route, strict=True):
            assert not any(left <= x <= right for left, right in spans[layer])
        assert layout.layers[operand] < layout.layers[box]


def test_a_split_and_a_merge_are_told_in_the_arrays_own_coordinates():
    domain = ft.jit(lambda x: x.reshape(8, 4, 16).max(2)).lower(f32(8, 64)).stages["domain"]
    assert "in0 [(a0 // 4), 16*(a0 % 4) + a1]" in text_of(tree_of(domain))
    assert sum("ribbon" in classes_of(path) for path in next(tree_of(domain).iter("svg")).iter("path")) == 3


def test_digits_land_where_the_index_puts_them():
    axis = Var("a", 24)
    swapped = of(axis) % 4 * 6 + of(axis) // 4
    assert {(each.low, each.high, each.low * each.scale) for each in digits_of(swapped)} == {(1, 4, 6), (4, 24, 1)}


def test_the_tables_give_each_accesss_strides_and_each_values_axes():
    stages = ft.jit(lambda x, b: x.T + b).lower(f32(48, 80), f32(48)).stages
    assert [(row[0], *row[3:5]) for row in rows_of(tree_of(stages["contiguity"]), "")] == [
        ("Access", "a0<80", "a1<48"),
        ("load in0", "1", "80"),
        ("load in1", "0", "1"),
        ("store out0", "48", "1"),
    ]
    assert ["v1: f32 = in1[a1]", "·", "●", "48"] in rows_of(tree_of(stages["broadcast"]), "")


@pytest.fixture(scope="module")
def tiled():
    low = ft.jit(lambda x, b: x + b).lower(f32(96, 200), f32(200))
    rows, row = next(low.stages["domain"].segments()).work.axes
    tilings = ft.Tiling((row,), block=3, rep=2, thread=20, lane=2), ft.Tiling((rows,), block=8, rep=2, thread=6)
    return low.reschedule({0: ft.Schedule(tilings)})


def test_the_thread_map_agrees_with_the_kernels_own_indices(tiled):
    (segment,) = tiled.stages["index"].segments()
    loops = segment.work.loops
    variables = loops.of_piece("thread") + loops.unrolled
    owners = {}
    for values in itertools.product(*(range(var.extent) for var in variables)):
        point = defaultdict(int, zip(variables, values, strict=True))
        thread = point[loops.var(1, "thread")] * 20 + point[loops.var(0, "thread")]
        owners[tuple(position.evaluate(point) for position in loops.positions)] = str(thread)

    (_, *columns), *rows = rows_of(tree_of(tiled.schedules[0]), "threads")
    cells = [(x, y, cell) for y, *row in rows for x, cell in zip(columns, row, strict=True) if cell.isdigit()]
    assert len(cells) > 50 and "119" in [cell for _, _, cell in cells]
    assert all(owners[int(end), int(y)] == cell for x, y, cell in cells for end in x.split(".."))


def test_a_warps_bytes_are_those_of_its_threads_elements(tiled):
    (segment,) = tiled.stages["index"].segments()
    vector = next(vector for vector in segment.work.vectors if vector.buffer.name == "out0")
    touches = [(touch.thread, touch.start, touch.length) for touch in first_touches(segment.work, vector)]
    assert touches == [(thread, 4 * (thread // 20 * 200 + thread % 20 * 2), 8) for thread in range(32)]
    assert "out0 32 threads, 256 bytes, in 8 sectors" in text_of(tree_of(segment.work))


def test_addresses_that_depend_on_the_data_are_not_drawn():
    (segment,) = ft.jit(lambda x, i: x[i]).lower(f32(4096), np.arange(512)).stages["index"].segments()
    assert [first_touches(segment.work, vector) is None for vector in segment.work.vectors].count(True) == 1


def test_cuda_is_whole_and_beside_the_line_that_it_came_from():
    def fn(x):
        y = jnp.sin(x)
        return jnp.cos(y)

    (kernel,) = ft.jit(fn).lower(f32(2**24)).kernels
    prelude, own = split_prelude(kernel.source)
    assert "struct Pack" in prelude and "struct Pack" not in own
    _, *rows = rows_of(tree_of(kernel), "beside")
    assert "\n".join(code for _, code in rows) == re.sub(r" *// test_display.py.*\n", "", own)
    (sine, cosine) = [(line, code) for line, code in rows if line]
    assert sine[0].endswith("y = jnp.sin(x)") and "sin" in sine[1] and "cos" not in sine[1]
    assert cosine[0].endswith("return jnp.cos(y)") and "cos" in cosine[1] and "store" not in cosine[1]


def test_a_difference_of_graphs_ignores_numbering_and_sees_operands():
    stages = ft.jit(lambda x, y: jnp.exp(x.T.T - y)).lower(f32(4, 8), f32(4, 8)).stages
    assert str(diff(stages["trace"], stages["simplify"])).split("\n")[0] == "2 removed, 1 with other operands"
    graph = stages["simplify"]
    assert text_of(tree_of(diff(graph, graph))) == "No change."
    nodes = [replace(node, operands=node.operands[::-1]) if isinstance(node, Map) else node for node in graph.nodes]
    swapped = diff(graph, replace(graph, nodes=tuple(nodes)))
    assert [line for line in str(swapped).split("\n")[1:] if line[0] != " "] == ["~ %2 = f32[4,8] sub %1, %0"]
    assert "other operands" in str(diff(graph, replace(graph, outputs=(2,))))


def test_a_difference_of_schedules_or_kernels_has_the_lines_that_changed(tiled):
    plain = ft.jit(lambda x, b: x + b).lower(f32(96, 200), f32(200))
    for name in ("schedule", "emit"):
        lines = str(diff(plain.stages[name], tiled.stages[name])).split("\n")
        assert any(line.startswith("+") and "20 threads x 2 elements" in line for line in lines)
    assert str(diff(plain.kernels[0], plain.kernels[0])).startswith("no change")
    side_by_side = text_of(tree_of(diff(plain.stages["domain"], plain.stages["contiguity"])))
    assert side_by_side.index("Before") < side_by_side.index("After") < side_by_side.index("Aligned to")


def test_a_big_program_stays_small_and_any_part_can_be_asked_for(tmp_path):
    def layers(x, w):
        for layer in range(150):
            x = jnp.tanh(x @ w) * (layer % 12 + 2) + jnp.sin(x)
        return x

    low = ft.jit(layers).lower(f32(64, 64), f32(64, 64))
    assert len(low.stages["trace"].nodes) > 700 and len(low.kernels) == 150
    for thing in (low, *map(show, low.stages.values())):
        assert len(thing._repr_html_()) < 200_000
        assert all(len(list(svg.iter("g"))) <= 100 for svg in tree_of(thing).iter("svg"))
    assert low.report(tmp_path / "report.html").stat().st_size < 1_500_000
    assert "Not shown: the launches" in text_of(tree_of(low.stages["index"]))
    assert "launch 149" in text_of(tree_of(show(low.stages["index"], launch=149)))
    middle = next(each for each in range(500, 600) if getattr(low.stages["trace"][each], "op", "") == "sin")
    near = boxes_of(tree_of(show(low.stages["trace"], node=middle)))
    assert [words.split()[0] for words, classes in near.items() if "stored" in classes] == [f"%{middle}"]
    assert all(math.isclose(int(words.split()[0][1:]), middle, abs_tol=60) for words in near if "tanh" in words)


def test_misuse_says_what_is_wrong(tiled, tmp_path):
    for call, error, words in [
        (lambda: show("domain"), TypeError, "a str cannot be shown"),
        (lambda: diff(tiled.stages, tiled.stages), TypeError, "pass a stage"),
        (lambda: show(tiled.stages["trace"], launch=0), TypeError, "a Graph has no launches"),
        (lambda: show(tiled.kernels[0], node=0), TypeError, "a Kernel has no nodes"),
        (lambda: show(tiled.stages["emit"], launch=1), IndexError, "no launch 1: this stage has 1"),
        (lambda: show(tiled.stages["emit"], node=-1), IndexError, "no node -1"),
        (lambda: show(tiled.stages["emit"], node=0, launch=0), TypeError, "not both"),
        (lambda: show(tiled.kernels[0]).save(tmp_path / "missing/page.html"), FileNotFoundError, "missing"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_view_is_saved_as_a_page(tiled, tmp_path):
    page = parsed(show(tiled.kernels[0]).save(tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "__global__" in text_of(page.find("html/body"))


def test_ipython_is_not_imported_for_those_who_do_not_use_it():
    code = "import sys, fusetrace as ft; ft.jit(abs).lower(1.0)._repr_html_(); sys.exit('IPython' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_loops_kernel_has_its_launchs_colour():
    low = ft.jit(lambda xs: jax.lax.scan(lambda h, x: (h * x + 1, None), 0.0, xs)[0]).lower(jnp.ones(100))
    (launch,) = launches_of(low.stages["emit"])
    assert any(getattr(low.stages["emit"].graph[each], "primitive", "") == "scan" for each in launch.computed)
    assert "XLA runs what is grey" not in low._repr_html_()
