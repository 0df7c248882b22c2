"""However kernels are merged, each value that one loads is stored by an earlier one."""

from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.frontend.compilation.compiler import trace_graph
from fusetrace.frontend.options import Options
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import ReduceValue
from fusetrace.passes.planner import Planner
from fusetrace.passes.segment.segmenter import segment
from fusetrace.passes.verify import verify_segments
from fusetrace.testing import RandomArray, check

LONG = 512
"""Arrays are so large that storing a value competes with computing it again."""


def verified_segments(fn, shapes, estimate):
    """The kernels of `fn`, when `estimate(section)` is taken for the time of each."""

    class Misjudging(Planner):
        def schedule(self, contiguity, **options):
            chosen = super().schedule(contiguity, **options)
            return (
                chosen if isinstance(chosen, Rejected) else replace(chosen, microseconds=estimate(contiguity.section))
            )

    target = ft.Target()
    jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    *_, graph = ft.Pipeline.default().until("arithmetic").run(trace_graph(jaxpr, Options()), target).values()
    program = segment(graph, target, Misjudging(target))
    verify_segments(program, target)
    return list(program.segments())


def test_a_merge_keeps_storing_what_another_kernel_loads():
    def fn(x, a, b, c):
        # The second result's kernel loads the sum. The third's has `mixed` stored, the sum's only other use.
        mixed = jnp.where(a > 0, x.sum(2), b) * c
        return mixed + 1, (mixed * jnp.where(a > 0, c, b)).sum(0), mixed.max(1), x.max(2)

    def long_reductions_stay_alone(section):
        is_long = any(axis.extent == LONG for _, total in section.of_kind(ReduceValue) for axis in total.axes)
        return 1000 if is_long and (len(section.outputs) > 1 or len(list(section.of_kind(ReduceValue))) > 1) else 10

    segments = verified_segments(fn, [(LONG, LONG, 64), *[(LONG, LONG)] * 3], long_reductions_stay_alone)
    assert sum(0 in each.inputs for each in segments) == 1, "the two reductions of x were to merge"


def test_a_value_that_is_no_longer_stored_is_not_loaded():
    def fn(a, b, c, mask):
        # `flags` is stored for a kernel that then merges with its writer, and a later merge needs it again.
        quotient, rows, flags = a / (jnp.abs(b) + 1), a.reshape(c.shape), c.astype(bool)
        chosen = jnp.where(flags, rows, c)
        rolled = jnp.roll(chosen, 4, 2)
        normal = (chosen - chosen.mean(0, keepdims=True)) * lax.rsqrt(chosen.var(0, keepdims=True) + 1e-3)
        folded = lax.reduce((flags, ~flags), (False, False), lambda p, q: (p[0] ^ q[0], p[1] | q[1]), (1,))
        return quotient, rolled, normal, mask & jnp.stack(folded)

    a, b = (RandomArray((129, 9, 31), "float16", seed=seed).make() for seed in (0, 60))
    c = RandomArray((129, 9, 1, 31), "float16", seed=65, strides=(630, 70, 0, 1)).make()
    mask = RandomArray((2, 129, 1, 31), "bool", seed=21).make()
    check(fn, a, b, c, mask, target=ft.Target(threads_per_block=128, cluster_size=2, bytes_per_us=30000.0))


def test_a_refused_merge_does_not_lose_a_store_that_was_asked_for():
    def fn(a, b, c, d, e, g):
        # Two kernels compute `shared`. The last result's kernel asks each of them to store a mask.
        first, shared, third = a > c, a > b, d > e
        return (
            jnp.where(shared, third, 2.0).max(1),
            (jnp.where(first, a, b) * jnp.where(shared, b, c)).sum(1),
            (d * e * g).min(1),
            (jnp.where(first, g, 1.0) + jnp.where(shared, g, 2.0) + jnp.where(third, g, 3.0)).sum(1),
        )

    def no_merge_and_no_single_mask(section):
        reducers = [total.reducer.name for _, total in section.of_kind(ReduceValue)]
        return 1000 if len(reducers) > 1 or (reducers == ["max"] and len(section.outputs) == 2) else 10

    segments = verified_segments(fn, [(1024, 1024)] * 6, no_merge_and_no_single_mask)
    assert [len(each.outputs) for each in segments if len(each.outputs) > 1] == [3, 2]


def test_a_view_may_be_both_folded_into_a_matmul_and_stored():
    x, w = (RandomArray((8, 8), "float32", seed=seed).make() for seed in (0, 1))
    check(lambda x, rows, w: (x.T @ w, x.at[rows].add(x.T)), x, jnp.arange(8)[::-1], w)


def test_a_cast_may_be_both_folded_into_a_matmul_and_stored():
    def fn(x, w):
        narrow = x.astype(w.dtype)
        sums = lax.sort(narrow.astype(jnp.float32).sum(1))
        return lax.dot(narrow, w, preferred_element_type=jnp.float32), narrow.astype(jnp.float32) * sums

    x, w = (jax.ShapeDtypeStruct((2048, 2048), dtype) for dtype in (jnp.float32, jnp.float8_e4m3fn))
    program = ft.jit(fn, fallback="error").lower(x, w, target="sm_90").stages["segment"]
    verify_segments(program, ft.Target())
    assert any(program.graph[output].dtype.bits == 8 for each in program.segments() for output in each.outputs)


TANGLING_OPS = [
    (1, lambda axis, x: x.sum(axis, keepdims=True)),
    (1, lambda axis, x: x.max(axis, keepdims=True)),
    (1, lambda _, x: x > 0),
    (1, lambda _, x: x.astype(jnp.bfloat16)),
    (2, lambda _, x, y: x + y),
    (2, lambda _, x, y: x * y),
    (3, lambda _, x, y, z: jnp.where(x, y, z)),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_estimates_cut_a_graph_of_shared_values_in_order(seed):
    rng = Random(seed)

    def fn(*args):
        values, unused = list(args), set()
        for _ in range(rng.randint(8, 30)):
            arity, op = rng.choice(TANGLING_OPS)
            picks = [rng.randrange(rng.choice((0, len(values) - 4)), len(values)) for _ in range(arity)]
            unused = unused.difference(picks) | {len(values)}
            values.append(op(rng.randrange(3), *(values[pick] for pick in picks)))
        return [value for number, value in enumerate(values) if number in unused or rng.random() < 0.1]

    shapes = [(LONG, LONG, 64), *[(LONG, LONG, 1)] * 3]
    assert verified_segments(fn, shapes, lambda section: len(section.values) ** 1.2 * rng.uniform(0.5, 2))
