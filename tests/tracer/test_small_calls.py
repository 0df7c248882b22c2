"""In a loop, small solves and stencils are plain arithmetic, and the loop stays one kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.frontend.compilation.compiler import trace_graph
from fusetrace.frontend.options import Options
from fusetrace.ir.nodes import Call, Loop, all_nodes
from fusetrace.testing.checker.checking import check_and_lower


def assert_like_jax_in_a_loop(fn, *stacks):
    def each(*stacks):
        return lax.map(lambda args: fn(*args), stacks)

    graph = trace_graph(jax.make_jaxpr(each)(*stacks), Options())
    assert [type(node) for node in all_nodes(graph) if isinstance(node, Call)] == [Loop]
    ours, theirs = (jax.tree.leaves(jit(each)(*stacks)) for jit in (ft.jit(fallback="error"), jax.jit))
    for mine, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (6, 6), (3, 2, 4), (4, 2)])
def test_lu_has_jaxs_pivots_also_for_singular_matrices(shape, rng):
    matrices = rng.standard_normal((5, *shape), np.float32)
    matrices[1, ..., 0], matrices[2], matrices[3] = 0, 0, 1
    assert_like_jax_in_a_loop(lax.linalg.lu, matrices)


def test_cholesky_is_nan_unless_the_matrix_is_positive_definite(rng):
    roots = rng.standard_normal((4, 2, 5, 9), np.float32)
    matrices = roots @ roots.mT
    matrices[1, 0, 4, 4], matrices[2, 1] = -1, 0
    assert_like_jax_in_a_loop(jnp.linalg.cholesky, matrices)


def test_every_kind_of_triangular_solve(rng):
    def solves(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        kinds = [dict(zip(names, flags, strict=True)) for flags in itertools.product((False, True), repeat=4)]
        return [lax.linalg.triangular_solve(a, b if kind["left_side"] else b.T, **kind) for kind in kinds]

    a, b = rng.uniform(1, 2, (3, 3, 3)).astype(np.float32), rng.standard_normal((3, 3, 2), np.float32)
    assert_like_jax_in_a_loop(solves, a, b)


def test_stencils_with_strides_dilations_and_any_order_of_axes(rng):
    def stencils(x, taps):
        layout = "HNCW", "WIHO", "CWNH"
        odd = lax.conv_general_dilated(
            x[:, None, None],
            taps[:, None, :, None],
            (2, 1),
            [(1, 2), (-1, 3)],
            (1, 2),
            (2, 1),
            layout,
            precision="highest",
        )
        return odd, jnp.convolve(x[0], taps[0], "same", precision="highest")

    assert_like_jax_in_a_loop(stencils, *(rng.standard_normal(shape, np.float32) for shape in ((2, 9, 7), (2, 2, 3))))


def test_kalman_filters_with_a_solve_are_one_kernel(rng):
    def smooth(measurements):
        def step(state, measured):
            mean, covariance = state[0], state[1] + jnp.diag(measured**2)
            gain = jnp.linalg.solve(covariance + jnp.eye(3) + 0.1, covariance).T
            return (mean + gain @ (measured - mean), covariance - gain @ covariance), None

        return lax.scan(step, (jnp.zeros(3), jnp.eye(3)), measurements)[0]

    lowered = check_and_lower(jax.vmap(smooth), (rng.standard_normal((40, 12, 3), np.float32),))
    assert (len(lowered.kernels), lowered.library_calls) == (1, [])


def test_outside_a_loop_or_when_large_they_stay_library_calls():
    def factors(small, large):
        return jnp.linalg.cholesky(small), lax.map(jnp.linalg.cholesky, large)

    assert ft.jit(factors).lower(jnp.eye(3), jnp.ones((4, 7, 7))).library_calls.count("cholesky") == 2
