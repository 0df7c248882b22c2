"""Launches in the CUDA graphs that XLA makes of loops' bodies. Without a GPU the same programs check the emulator."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusetrace.runtime import backends, bridge, shortcut
from tests.runtime.handwritten import apply, handwritten
from tests.runtime.test_runtime import DOUBLE, cluster_sum, ramp

ADD_SIZE = handwritten("add_size", "out[i] += (long long)buffers.at[2];", sizes=(3,))


def in_a_graph(fn):
    """A loop that applies `fn` to each row, with a graph however few its commands are."""
    return jax.jit(lambda rows: jax.lax.map(fn, rows), compiler_options={"xla_gpu_graph_min_graph_size": 1})


def assert_follows_new_buffers(fn, expected, size):
    f, inputs = in_a_graph(fn), [jnp.asarray(ramp(2 * size).reshape(2, size) + offset) for offset in range(5)]
    results = [f(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, [expected(row) for row in np.asarray(x)])


def test_a_launch_waits_for_xlas_kernel_and_the_next_waits_for_it():
    def fn(x):
        large = jnp.broadcast_to(x, (1 << 14, 1000)) + jnp.arange(1 << 14, dtype=np.float32)[:, None]
        return apply(DOUBLE, large.max(0)) + 1

    assert_follows_new_buffers(fn, lambda x: 2 * (x + (1 << 14) - 1) + 1, 1000)


def test_launches_that_share_a_cubin_keep_their_own_sizes_and_shared_memory():
    most = backends.target_for("auto").shared_bytes_per_block
    kernels = [dataclasses.replace(ADD_SIZE, sizes=(n,), shared_bytes=size) for n, size in ((5, most), (70, 16))]

    def fn(x):
        for kernel in kernels:
            x = apply(kernel, x, in_place=True)
        return x

    assert_follows_new_buffers(fn, lambda x: x + 75, 32)


@pytest.mark.parametrize("cluster", [8, 16])
def test_clusters(cluster):
    target = backends.target_for("auto")
    if target.cluster_size < 8 or (cluster > 8 and target.arch not in ("sm_90", "sm_100")):
        pytest.skip(f"{target.arch} has no clusters of {cluster}")

    def expected(x):
        return x.reshape(2, cluster, 64).sum(1, keepdims=True).repeat(cluster, 1).ravel()

    assert_follows_new_buffers(lambda x: apply(cluster_sum(cluster), x), expected, 2 * cluster * 64)


def test_more_than_4_kb_of_parameters():
    body = "float sum = 0; for (int k = 0; k < 600; ++k) sum += ((const float*)buffers.at[k])[i]; out[i] = sum;"
    kernel, result = handwritten("many", body, buffers=601), jax.ShapeDtypeStruct((32,), np.float32)
    assert_follows_new_buffers(
        lambda x: bridge.launch(kernel, [x] * 600, [result], [], "auto")[0], lambda x: 600 * x, 32
    )


def test_a_loop_that_updates_its_carry_in_place():
    def fn(x):
        return jax.lax.fori_loop(
            0, 50, lambda _, x: apply(ADD_SIZE, apply(ADD_SIZE, x, in_place=True) - 1, in_place=True), x
        )

    assert_follows_new_buffers(fn, lambda x: x + 250, 32)


@pytest.mark.gpu
def test_pythons_handler_stands_behind_the_graphs():
    kernel = dataclasses.replace(DOUBLE, grid=(14, 1, 1))
    with mock.patch.object(shortcut, "add"):
        assert_follows_new_buffers(lambda x: apply(kernel, x), lambda x: 2 * x, 1000)
