"""A load that a mask of coordinates throws away is not made, and no other is skipped."""

import jax
import jax.numpy as jnp
import pytest

import fusetrace as ft
from fusetrace.ir.section import Load
from fusetrace.testing import check

ROW, COLUMN = (lambda x, axis=axis: jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (1, 2))

# (function, how many loads get a guard)
PROGRAMS = {
    "causal softmax": (lambda x, y: jax.nn.softmax(jnp.where(jnp.tril(jnp.ones(x.shape[1:], bool)), x / 8, -1e30)), 1),
    "either side": (lambda x, y: jnp.where(ROW(x) > COLUMN(x), x, jnp.exp(y)), 2),
    "a band": (lambda x, y: jnp.where((COLUMN(x) >= ROW(x)) & (COLUMN(x) < 101), x * y, 0).sum(2), 2),
    "outside a band": (lambda x, y: jnp.where((COLUMN(x) >= ROW(x)) & (COLUMN(x) < 101), 0, x), 0),
    "neither": (lambda x, y: jnp.where(~(COLUMN(x) <= 7) | (y > 0), 1, x), 1),
    "also needed elsewhere": (lambda x, y: jnp.triu(x) + x.max(2, keepdims=True), 0),
    "under opposite masks": (lambda x, y: jnp.triu(x) - jnp.tril(x), 0),
}


@pytest.mark.parametrize("columns", [133, 256])
@pytest.mark.parametrize("name", PROGRAMS)
def test_only_unneeded_elements_are_skipped(name, columns, rng):
    fn, guarded = PROGRAMS[name]
    x, y = jnp.asarray(rng.standard_normal((2, 2, 131, columns)), jnp.float32)
    sections = [segment.work for segment in ft.jit(fn).lower(x, y).stages["domain"].segments()]
    assert sum(bool(load.guards) for section in sections for _, load in section.of_kind(Load)) == guarded
    check(fn, x, y)


def test_a_single_element_may_be_loaded_under_a_guard():
    check(lambda x, position: jnp.roll(x, -1)[position], jnp.arange(256.0), jnp.int32(255))
