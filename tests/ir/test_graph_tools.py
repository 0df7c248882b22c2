"""The interpreter, the recognition of plain layouts, the verifier and the printer."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, F16, F32, I8, I32, NO_VALUE, U64, dtype_of
from fusetrace.ir.foldable_views import as_steps
from fusetrace.ir.index import Guard, constant, of, variable
from fusetrace.ir.interpreter import evaluate, interpret
from fusetrace.ir.nodes import (
    Call,
    Gather,
    Graph,
    Pad,
    Partial,
    Result,
    Scatter,
    Source,
    View,
    axis_vars,
    coordinates,
    position_var,
)
from fusetrace.ir.printer import format_node
from fusetrace.ir.reducers import simple
from fusetrace.ir.verifier import VerificationError, verify


class Chain:
    """Views of an array of distinct numbers, composed into one and also applied in NumPy."""

    def __init__(self, shape):
        self.source = self.array = np.arange(math.prod(shape)).reshape(shape)
        self.index = coordinates(shape)

    def then(self, primitive, *args):
        b = Builder()
        node = b[getattr(b, primitive)(b.input(self.array.shape, I32), *args)]
        if isinstance(node, View):
            inner = dict(zip(axis_vars(self.array.shape), node.index, strict=True))
            self.index = tuple(index.substitute(inner) for index in self.index)
        self.array = apply(self.array, primitive, node.shape, args[-1])
        return self

    @property
    def view(self):
        return View(shape=self.array.shape, dtype=I32, operands=(0,), index=self.index)


def apply(array, primitive, shape, axes):
    if primitive == "reshape":
        return array.reshape(shape)
    if primitive == "transpose":
        return array.transpose(axes)
    assert list(axes) == sorted(axes)
    extents = dict(zip(axes, array.shape, strict=True))
    return np.broadcast_to(array.reshape([extents.get(axis, 1) for axis in range(len(shape))]), shape)


@st.composite
def regrouped(draw, extents):
    """A shape made by merging neighbours among the extents, and adding axes of extent 1."""
    shape = []
    for extent in extents:
        shape += [1] * (draw(st.integers(0, 4)) == 0)
        shape.append(shape.pop() * extent if shape and draw(st.booleans()) else extent)
    return tuple(shape)


@settings(max_examples=300)
@given(st.data())
def test_a_reshaped_transposed_broadcast_is_recognised(data):
    extents = data.draw(st.lists(st.integers(1, 4), max_size=4))
    chain = Chain(data.draw(regrouped(extents))).then("reshape", extents)
    chain.then("transpose", data.draw(st.permutations(range(len(extents)))))
    if data.draw(st.booleans()):
        at, shape = data.draw(st.integers(0, len(extents))), chain.array.shape
        chain.then("broadcast", (*shape[:at], 3, *shape[at:]), [axis + (axis >= at) for axis in range(len(shape))])
    chain.then("reshape", data.draw(regrouped(chain.array.shape)))
    array = chain.source
    for step in as_steps(chain.view, chain.source.shape):
        array = apply(array, step.primitive, step.shape, step.axes)
        assert array.shape == step.shape
    np.testing.assert_array_equal(array, chain.array, strict=True)


@settings(max_examples=300)
@given(st.data())
def test_any_chain_of_views_verifies_and_is_never_given_wrong_steps(data):
    chain = Chain((24,))
    for _ in range(3):
        shape = data.draw(regrouped(data.draw(st.permutations([2, 2, 2, 3]))))
        chain.then("reshape", shape).then("transpose", data.draw(st.permutations(range(len(shape)))))
    b = Builder()
    b.input((24,), I32)
    verify(b.graph([b.add(chain.view)]))
    if (steps := as_steps(chain.view, (24,))) is not None:
        array = chain.source
        for step in steps:
            array = apply(array, step.primitive, step.shape, step.axes)
        np.testing.assert_array_equal(array, chain.array, strict=True)


@pytest.mark.parametrize(
    ("chain", "primitives"),
    [
        (Chain((4, 6)).then("reshape", (3, 8)).then("reshape", (4, 6)), []),
        (Chain((4, 6)).then("reshape", (6, 1, 4)), ["reshape"]),
        (Chain((1, 2, 3, 4)).then("transpose", (2, 3, 0, 1)), ["transpose"]),
        (Chain((1, 4)).then("broadcast", (2, 3, 4), (1, 2)), ["broadcast_in_dim"]),
        (Chain((2, 12)).then("reshape", (2, 3, 4)).then("transpose", (1, 0, 2)), ["reshape", "transpose"]),
        (Chain((2, 3, 4)).then("transpose", (1, 0, 2)).then("reshape", (4, 6)), ["transpose", "reshape"]),
        (Chain((2, 4)).then("broadcast", (2, 3, 4), (0, 2)).then("reshape", (6, 4)), ["broadcast_in_dim", "reshape"]),
    ],
)
def test_plain_views_become_the_fewest_primitives(chain, primitives):
    jaxpr = jax.make_jaxpr(lambda x: evaluate(chain.view, [x]))(chain.source)
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == primitives


def test_slices_reversals_and_diagonals_are_not_plain():
    (i,) = coordinates((4,))
    for index, source in [((i,), (5,)), ((i + 1,), (5,)), ((3 - i,), (4,)), ((i, i), (4, 4)), ((i * 2,), (8,))]:
        assert as_steps(View(shape=(4,), dtype=I32, operands=(0,), index=index), source) is None


def every_kind():
    b = Builder()
    x, at = b.input((2, 3), F32), b.input((2,), I32)
    b.source = Source("/home/user/model.py", 12, "f", "")
    (i,), p = coordinates((2,)), of(position_var(0, 3))
    taken = b.add(Gather(shape=(2,), dtype=F32, operands=(x, at), index=(i, p), limits=(3,)))
    valid = b.compare("lt", b.iota((2,), i * 2), at)
    add = simple("add", F32)
    scatter = Scatter(
        shape=(2, 3),
        dtype=F32,
        operands=(x, taken, valid, at),
        index=(i, p),
        limits=(3,),
        combiner=add.body,
        unique=True,
    )
    joined = b.concat([b.add(scatter), b.view(x, (1, 3), (constant(1), 2 - coordinates((1, 3))[1]))], 0)
    parts = b.add(Partial(shape=(2, 3), dtype=F32, operands=(joined,), reducer=simple("max", F32), axes=(0,)))
    prefixes = b.scan(add, b.reduce(simple("max", F32), [parts], [0]), 0)[0]
    (j,), fill = coordinates((4,)), b.constant(-1, (4,), F32)
    padded = b.add(Pad(shape=(4,), dtype=F32, operands=(prefixes, fill), index=(j - 1,), guards=(Guard(j, 1, 4),)))
    call = Call(
        shape=(), dtype=NO_VALUE, operands=(padded,), primitive="twice", role="fallback", params="by=2", serial=0,
        reason="no rule", bind=lambda v: [2 * v],
    )  # fmt: skip
    return b.graph([b.add(Result(shape=(4,), dtype=F32, operands=(b.add(call),), position=0)), parts])


def test_every_kind_of_node_is_interpreted():
    graph = every_kind()
    verify(graph)
    result, parts = interpret(graph, [np.array([[1, 2, 9], [4, 5, 6]], np.float32), np.array([7, 1], np.int32)])
    np.testing.assert_array_equal(parts, [[6, 5, 18], [-np.inf] * 3])
    np.testing.assert_array_equal(result, [-2, 12, 22, 58])
    with pytest.raises(ValueError, match="takes 2 arguments, but was given 1"):
        interpret(graph, [result])


@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_64_bit_values_live_with_x64_off(stage):
    b = Builder()
    wide = b.iota((2, 3), coordinates((2, 3))[1] * 2**40, U64)
    total = b.reduce(simple("add", U64), [b.transpose(wide, (1, 0))], [0])[0]
    graph = b.graph([b.convert(b.map("shift_right_logical", total, b.full_like(total, 40)), I32)])
    np.testing.assert_array_equal(stage(lambda: interpret(graph, []))()[0], [3, 3])


def test_every_kind_of_node_is_printed():
    lines = str(every_kind()).splitlines()
    assert lines[2].endswith("    # model.py:12")
    assert [line.removesuffix("    # model.py:12") for line in lines] == [
        "%0 = f32[2,3] input 0",
        "%1 = i32[2] input 1",
        "%2 = f32[2] gather %0[i0, p0], p0 = clamp(%1, 0, 2)",
        "%3 = i32[2] iota 2*i0",
        "%4 = pred[2] lt %3, %1",
        "%5 = f32[2,3] unique scatter %0[i0, p0] add= %2 if %4, p0 = clamp(%1, 0, 2)",
        "%6 = f32[1,3] view %0[1, -i1 + 2]",
        "%7 = f32[3,3] concat %5, %6 along 0",
        "%8 = f32[2,3] partial max %7 over [0]",
        "%9 = f32[3] reduce max %8 over [0]",
        "%10 = f32[3] scan add %9 over [0]",
        "%11 = f32[4] constant -1.0",
        "%12 = f32[4] pad %10[i0 - 1] if 1 <= i0 < 4 else %11",
        "%13 = fallback twice[by=2] %12 (no rule)",
        "%14 = f32[4] result 0 of %13",
        "return %14, %8",
    ]


def test_a_file_name_cannot_break_a_line():
    node = replace(every_kind()[0], source=Source("a\nb.py", 1, "f", ""))
    assert format_node(0, node) == "%0 = f32[2,3] input 0    # a\\nb.py:1"


I0, P0 = variable("i0", 2), variable("p0", 3)


@pytest.mark.parametrize(
    ("node_id", "change", "problem"),
    [
        (1, {"position": 0}, "inputs must come first"),
        (2, {"operands": (0, 5)}, "not an earlier node"),
        (2, {"operands": (0,)}, "1 operands, not 2"),
        (2, {"operands": (0, 0)}, r"position 0 is f32\[2, 3\]"),
        (2, {"index": (I0, P0 + 1)}, "fails at p0 = 2"),
        (2, {"index": (I0,)}, "1 indices for 2 axes"),
        (2, {"limits": (2,)}, "no variable p0 of extent 3"),
        (2, {"dtype": dtype_of(np.complex64)}, "foreign"),
        (3, {"dtype": I8, "index": I0 * 128}, "fails at i0 = 1"),
        (3, {"shape": (np.int64(2),)}, "not a natural number"),
        (4, {"op": "nothing"}, "no op 'nothing'"),
        (4, {"dtype": I32}, "lt of i32 is not i32"),
        (4, {"op": "pow"}, "pow does not take i32"),
        (4, {"operands": (2, 1)}, "operand 0 is f32"),
        (4, {"op": "bitcast", "operands": (1,), "dtype": F16}, "keep the width"),
        (5, {"operands": (0, 2, 1, 1)}, "the mask is i32"),
        (5, {"combiner": simple("or", BOOL).body}, "combiner has the wrong inputs"),
        (7, {"shape": (4, 3)}, "do not add up"),
        (8, {"shape": (0, 3)}, "at least one part"),
        (9, {"axes": (1,)}, r"the result is f32\[3\], not f32\[2\]"),
        (9, {"axes": (2,)}, "axes do not exist"),
        (9, {"result": 1}, "no result 1"),
        (10, {"axes": ()}, "one axis"),
        (11, {"bits": 2**32}, "do not fit"),
        (12, {"guards": ()}, "fails at i0 = 0"),
        (13, {"reason": ""}, "give its reason"),
        (14, {"operands": (12,)}, "must read one call"),
    ],
)
def test_the_verifier_names_a_wrong_node(node_id, change, problem):
    graph = every_kind()
    nodes = list(graph.nodes)
    nodes[node_id] = replace(nodes[node_id], **change)
    with pytest.raises(VerificationError, match=f"{problem}.*, in %{node_id} = "):
        verify(Graph(tuple(nodes), graph.outputs))


def test_the_verifier_checks_outputs():
    for output, problem in [(15, "not in the graph"), (13, "is a call")]:
        with pytest.raises(VerificationError, match=problem):
            verify(replace(every_kind(), outputs=(output,)))


def test_the_verifier_finds_one_stray_corner_of_a_huge_view():
    b = Builder()
    shape = (10**5, 10**5)
    flat = b.input((2 * 10**5 - 2,), F32)
    with pytest.raises(VerificationError, match="i0 = 99999, i1 = 99999"):
        verify(b.graph([b.view(flat, shape, [sum(coordinates(shape))])]))
