"""No schedule that the scheduler offers needs more shared memory than it reckoned with."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.domain.find import find_domain
from fusetrace.passes.index.derive import derive_indices
from fusetrace.passes.kernel.shared_memory import allocate_shared_memory
from fusetrace.passes.lower.routine import lower
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.testing import check


def with_shared_bytes(count):
    return replace(target_for(resolve_backend("auto")), shared_bytes_per_block=count)


def parities(x):
    """Its fold varies over only the outer of two axes, and vectors straddle the ends of the inner."""
    bits = jnp.broadcast_to(x[None, :, None], (1025, 4, 9))
    folds = lax.reduce((bits, ~bits), (False, False), lambda a, b: (a[0] ^ b[0], a[1] | b[1]), (0,))
    return jnp.stack(folds).argmin(0)


def sums_in_two_passes(x):
    rows = x.sum(1)
    return rows - rows.max()


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"), [(parities, (4,), bool), (sums_in_two_passes, (600, 200), "float32")]
)
def test_the_estimate_is_an_upper_bound(fn, shape, dtype):
    low = ft.jit(fn).lower(jax.ShapeDtypeStruct(shape, dtype), target=ft.Target(sm_count=1))
    whole = analyse_contiguity(analyse_broadcast(find_domain(low.stages["arithmetic"])))
    needs = []
    for each in ranked_schedules(whole, low.target, breadth=30):
        if not each.schedule.keep_in_shared:
            needs.append(allocate_shared_memory(lower(derive_indices(each), low.target), low.target).shared_bytes)
            assert needs[-1] <= each.scratch_bytes, each.schedule
    assert max(needs) > 0


def test_vectors_that_straddle_two_axes_find_room_for_their_results(rng):
    check(parities, rng.random(4) < 0.5, target=with_shared_bytes(2048))


def test_kept_values_leave_room_for_later_folds(rng):
    def fn(x):
        shifted = x - x.max(1, keepdims=True)
        return [(shifted * factor).min(1) for factor in range(-12, 12)]

    x = jnp.asarray(rng.standard_normal((3, 512)), jnp.float32)
    low = ft.jit(fn).lower(x, target=with_shared_bytes(2560))
    columns, rows = (tiling.axes for tiling in low.schedules[0].tilings)
    tilings = ft.Tiling(columns, step=2, thread=256), ft.Tiling(rows, block=3)
    edited = low.reschedule({0: ft.Schedule(tilings, kept=low.schedules[0].kept, keep_in_shared=True)})
    np.testing.assert_array_equal(edited.compile()(x), fn(x))
