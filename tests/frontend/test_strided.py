"""NumPy arguments are read by their real strides, with no copy on the host."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fusetrace as ft
from fusetrace.frontend.primitives import strided
from fusetrace.ir.dtypes import DTYPES

jit = functools.partial(ft.jit, fallback="error")
BASE = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)
VIEWS = {
    "permuted": BASE.transpose(2, 0, 1),
    "sliced with an offset": BASE[1:, ::2, 3:7],
    "negative": BASE[::-1, :, ::-2],
    "zero": np.broadcast_to(BASE[2, :, 1:2], (3, 6, 5)),
    "overlapping": np.lib.stride_tricks.sliding_window_view(BASE[0, 0], 3),
}


def input_shapes(f, *args, **kwargs):
    graph = f.lower(*args, **kwargs).stages["trace"]
    return [node.shape for node in graph.nodes if type(node).__name__ == "Input"]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_one_kernel_reads_the_view_where_it_lies(view):
    f = jit(lambda x: x + 1)
    np.testing.assert_array_equal(f(view), view + 1)
    assert len(f.lower(view).kernels) == 1
    (span,) = strided.pack(view).leaves
    assert np.shares_memory(span, view)
    assert input_shapes(f, view) == [span.shape]


@settings(max_examples=200)
@given(st.data())
def test_the_layout_finds_every_element_and_the_span_is_tight(data):
    view = BASE.transpose(data.draw(st.permutations(range(3))))
    view = np.asarray(view[data.draw(hnp.basic_indices(view.shape, allow_newaxis=True))])
    packed = strided.pack(view)
    if view.flags.c_contiguous:
        assert packed is view
        return
    (span,), (layout,) = packed.leaves, packed.layouts
    addresses = layout.offset + np.tensordot(layout.strides, np.indices(layout.shape), 1)
    np.testing.assert_array_equal(span[addresses], view)
    assert (addresses.min(), addresses.max()) == (0, span.size - 1)


def test_every_dtype(x64):
    views = [(np.arange(15) % 3 + 1).astype(dtype.numpy).reshape(3, 5)[::-1, 1::2].T for dtype in DTYPES]
    for result, view in zip(jit(lambda arrays: arrays)(views), views, strict=True):
        assert result.dtype == view.dtype
        np.testing.assert_array_equal(np.asarray(result).astype(float), view.astype(float))


def test_complex_views():
    view = (BASE[0] * (1 + 2j)).astype(np.complex64)[::-1].T
    np.testing.assert_array_equal(ft.jit(lambda x: x, fallback="error")(view), view)


def test_wide_dtypes_are_narrowed_as_by_jax():
    views = [BASE.astype(dtype)[0].T for dtype in (np.float64, np.int64)]
    for ours, theirs in zip(*(wrap(lambda arrays: arrays)(views) for wrap in (jit, jax.jit)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_array_equal(ours, theirs)


def test_anywhere_in_a_pytree_or_a_keyword():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        array: jax.Array

        def __post_init__(self):
            assert self.array.shape == (8, 6)

    f = jit(lambda tree, *, other: tree["a"][0].array * tree["b"] + other)
    a, other = BASE[0].T, BASE[1, ::-1].T
    tree = {"a": [Checked(a)], "b": 2.0}
    np.testing.assert_array_equal(f(tree, other=other), a * 2 + other)
    assert input_shapes(f, tree, other=other) == [(48,), (), (48,)]


def test_a_new_layout_is_a_new_program_but_a_new_offset_is_not():
    f = jit(lambda x: x + 1)
    for view in (BASE[0, :, :6], BASE[1, :, 2:], BASE[0, :, :6].T):
        np.testing.assert_array_equal(f(view), view + 1)
    assert f._jit._cache_size() == 2


def _record_field():
    records = np.zeros(5, [("value", np.float32), ("tag", np.uint8)])
    records["value"] = range(5)
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [_record_field(), np.arange(5, dtype=">f4"), np.arange(5 << 17, dtype=np.float32)[:: 1 << 17]],
    ids=["odd byte strides", "foreign byte order", "mostly gaps"],
)
def test_what_has_no_useful_span_is_compacted(view):
    f = jit(lambda x: x + 1)
    np.testing.assert_array_equal(f(view), view + 1)
    assert input_shapes(f, view) == [(5,)]


def test_static_arguments_are_left_alone():
    class Table(np.ndarray):
        __hash__ = object.__hash__

        def __eq__(self, other):
            return self is other

    table, seen = BASE[0].T.view(Table), []
    f = jit(lambda x, table: seen.append(table) or x, static_argnums=1)
    f(BASE[0].T, table), f(BASE[0].T, table=table)
    assert [each is table for each in seen] == [True, True]


def test_under_transformations_shardings_and_ahead_of_time():
    view, w = BASE[0].T, jnp.ones((8, 6))
    f = jit(lambda w, x: (w * x).sum())
    np.testing.assert_array_equal(jax.grad(f)(w, view), view)
    np.testing.assert_array_equal(jax.vmap(f, (0, None))(w[None], view), [view.sum()])
    assert f.lower(w, view).compile()(w, view) == view.sum()
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "a"), jax.P())
    assert jit(f, in_shardings=sharding, out_shardings=sharding)(w, view) == view.sum()
