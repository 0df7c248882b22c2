"""Programs that crashed other fusion compilers, or got wrong answers from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.testing import check
from tests.programs import field_cases, field_cases_2, founding_cases

FIELD_CASES = field_cases.CASES | field_cases_2.CASES
FIELD_RTOL = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}


def lower_founding_case(name, rng):
    fn, args = founding_cases.CASES[name](rng)
    return ft.jit(fn, fallback="error").lower(*args, target="sm_90")


@pytest.mark.parametrize("name", founding_cases.CASES)
def test_founding_case_equals_jax_exactly(name, rng):
    fn, args = founding_cases.CASES[name](rng)
    check(fn, *args, exact=True)


def test_the_fp4_case_is_one_kernel_and_one_matmul(rng):
    low = lower_founding_case("block_scaled_fp4_matmul", rng)
    assert (len(low.kernels), low.library_calls) == (1, ["dot_general"])


def test_the_transposed_add_is_one_vectorised_kernel(rng):
    low = lower_founding_case("transposed_broadcast_add", rng)
    assert (len(low.kernels), low.library_calls, low.delegated) == (1, [], [])
    (segment,) = low.stages["schedule"].segments()
    assert max(tiling.lane for tiling in segment.work.schedule.tilings) == 8  # 16 bytes of float16.


@pytest.mark.parametrize("name", FIELD_CASES)
def test_field_case(name, rng):
    fn, args = FIELD_CASES[name](rng)
    results = check(fn, *args)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(fn)(*args)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            rtol = FIELD_RTOL.get(wanted.dtype.name, 0)
            np.testing.assert_allclose(np.asarray(got).astype(float), np.asarray(wanted).astype(float), rtol=rtol)
        else:
            np.testing.assert_array_equal(got, wanted)
