"""The index simplifier and the guards are right at every point."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fusetrace.ir.index import Guard, Quotient, Remainder, Var, constant, flatten, of, unflatten, variable

VARS = (Var("a", 6), Var("b", 4), Var("c", 8))
GRID = dict(zip(VARS, np.array(list(itertools.product(*(range(var.extent) for var in VARS)))).T, strict=True))
SMALL = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48])

# Each is a pair: the simplified expression, and its values worked out with plain arithmetic.
LEAVES = st.one_of(
    st.sampled_from([(of(var), GRID[var]) for var in VARS]),
    st.integers(-40, 40).map(lambda value: (constant(value), np.full(len(GRID[VARS[0]]), value))),
)


def grow(smaller):
    return st.one_of(
        st.builds(lambda x, y, k: (x[0] * k + y[0], x[1] * k + y[1]), smaller, smaller, SMALL),
        st.builds(lambda x, y: (x[0] - y[0], x[1] - y[1]), smaller, smaller),
        st.builds(lambda x, k: (x[0] // k, x[1] // k), smaller, SMALL),
        st.builds(lambda x, k: (x[0] % k, x[1] % k), smaller, SMALL),
        st.builds(lambda x, k, m: (x[0] // k % m * k + x[0] % k, x[1] // k % m * k + x[1] % k), smaller, SMALL, SMALL),
    )


EXPRESSIONS = st.recursive(LEAVES, grow, max_leaves=6)


def divisions(index):
    for atom, _ in index.terms:
        if isinstance(atom, Quotient | Remainder):
            yield atom
            yield from divisions(atom.operand)


@settings(max_examples=1500)
@given(EXPRESSIONS)
def test_simplified_expressions_keep_their_values_and_bounds(pair):
    index, values = pair
    assert np.all(index.evaluate(GRID) == values)
    assert index.low <= values.min() and values.max() <= index.high
    assert all(np.min(atom.operand.evaluate(GRID)) >= 0 for atom in divisions(index))


@settings(max_examples=400)
@given(EXPRESSIONS, EXPRESSIONS)
def test_substitution_composes(outer, inner):
    replacement, values = inner[0] % 4, inner[1] % 4
    expected = outer[0].evaluate(GRID | {VARS[1]: values})
    assert np.all(outer[0].substitute({VARS[1]: replacement}).evaluate(GRID) == expected)


@settings(max_examples=1500)
@given(EXPRESSIONS, st.integers(-8, 8), st.integers(-2, 12), SMALL)
def test_coarsened_guards_hold_at_the_same_points(pair, start, length, unit):
    guard = Guard(pair[0], start * unit, (start + length) * unit)
    holds = guard.holds(GRID)
    assert np.all(guard.coarsened().holds(GRID) == holds)
    assert not guard.always or np.all(holds)
    assert not guard.never or not np.any(holds)


@settings(max_examples=400)
@given(EXPRESSIONS, SMALL)
def test_a_proved_residue_is_the_residue(pair, modulus):
    residue = pair[0].residue(modulus)
    assert residue is None or np.all(pair[1] % modulus == residue)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    position = variable("n", int(np.prod(shape)))
    assert flatten(unflatten(position, shape), shape) == position


def test_a_row_shifted_back_to_a_vector_is_provably_aligned():
    start = variable("row", 100) * 197
    assert (start - start % 8 + variable("thread", 32) * 8).residue(8) == 0
    assert start.residue(8) is None


def test_a_guard_drops_the_lanes_that_cannot_change_it():
    lane = variable("lane", 8)
    position = variable("thread", 32) * 8 + lane
    assert Guard(position, 0, 200).coarsened().index.variables.isdisjoint(lane.variables)
    assert not Guard(position, 0, 197).coarsened().index.variables.isdisjoint(lane.variables)
