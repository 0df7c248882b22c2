"""Judge a function's results by what JAX computes on the CPU. docs/testing.md states the rules."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusetrace.frontend.primitives.call import left_to_xla
from fusetrace.testing.checker.elements import ULPS, Array, Ranges, as_reals, position, working_type
from fusetrace.testing.checker.float64 import evaluate_precisely, noisy_evaluator
from fusetrace.testing.checker.xla import has_rounding_library_call, jit_reference

NARROW_EVALUATIONS = 16
WIDE_EVALUATIONS = 64
"""The most evaluations with each kind of noise. Only a result that is about to fail needs them all."""


class Oracle:
    """Knows the right results of `fn(*args)`. It evaluates the function in a new way only when a verdict needs it."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], *, exact: bool = False) -> None:
        self._exact = exact
        self._cpu = jax.devices("cpu")[0]
        self._fn = fn
        with jax.default_device(self._cpu), left_to_xla(True):
            self._args = jax.tree.map(self._copy_to_cpu, tuple(args))
            self._expected = jit_reference(fn, args, exact=exact)(*self._args)
        self._jitted = _on_host(self._expected)
        self._by_device: dict[Any, list[list[Array]]] = {}
        self._by_seed: dict[int | None, list[Array]] = {}
        self._ranges: dict[tuple[int, Any], tuple[Ranges, Iterator[tuple[list[Array], bool]]]] = {}

    def objection(self, results: Any) -> str | None:
        """What is wrong with `results`, or None if they keep the accuracy promise."""
        tree: object = jax.tree.structure(results)
        expected_tree: object = jax.tree.structure(self._expected)
        if tree != expected_tree:
            return f"the result has the structure {tree}, and JAX's has {expected_tree}"
        for name, got, expected in zip(self._names, *map(jax.tree.leaves, (results, self._expected)), strict=True):
            if _type(got) != _type(expected):
                return f"{name} is {_type(got)}, and JAX's is {_type(expected)}"
        return self.objection_to_values(jax.tree.leaves(results))

    def objection_to_values(self, leaves: Sequence[Any]) -> str | None:
        """Like `objection`, for flattened results that have the right types. Complex ones may come as pairs."""
        # The evaluations in float64 mix types freely, whatever the user's program may do.
        with left_to_xla(True), jax.numpy_dtype_promotion("standard"):
            for number, (got, leaf) in enumerate(zip(_on_host(leaves), leaves, strict=True)):
                is_pairs = self._jitted[number].dtype.kind == "c" and got.dtype.kind != "c"
                values = np.ascontiguousarray(got).view(self._jitted[number].dtype)[..., 0] if is_pairs else got
                if problem := self._judge(number, values, self._library_device(leaf)):
                    return f"{self._names[number]} {problem}"
        return None

    def objection_to_arguments(self, args: Sequence[Any]) -> str | None:
        """Which of the arguments has changed since the oracle was made, if any that was not donated has."""
        for (path, now), before in zip(
            jax.tree.leaves_with_path(tuple(args)), jax.tree.leaves(self._args), strict=True
        ):
            if not (isinstance(now, jax.Array) and now.is_deleted()):
                (got,), (expected,) = _on_host(self._copy_to_cpu(now)), _on_host(before)
                if (changed := ~_identical(got, expected)).any():
                    return _describe_elements(f"args{jax.tree_util.keystr(path)} was changed", changed, got, expected)
        return None

    def _copy_to_cpu(self, leaf: Any) -> Any:
        """A copy, since the function under test may donate the original, or overwrite it by mistake."""
        if isinstance(leaf, jax.Array) and any(device.platform != "cpu" for device in leaf.devices()):
            return jax.device_put(leaf, self._cpu)
        return jax.device_put(leaf.copy() if isinstance(leaf, np.ndarray) else leaf, may_alias=False)

    def _library_device(self, result: Any) -> Any:
        """The device that made a float result, unless it is the references' own or there are several."""
        if not isinstance(result, jax.Array) or not jnp.issubdtype(result.dtype, jnp.inexact):
            return None
        device, *others = result.devices()
        return None if others or device == self._cpu else device

    def _judge(self, number: int, got: Array, device: Any) -> str | None:
        jitted = self._jitted[number]
        unequal = ~_identical(got, jitted)
        if not unequal.any():
            return None
        if self._exact:
            return _describe_elements("differs from JAX's", unequal, got, jitted)
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            return self._judge_whole(number, device, functools.partial(_judge_integers, got))
        precise = self._precise[number]
        return self._judge_whole(
            number, device, lambda by_jax, noisy: _judge_floats(got, by_jax + noisy, precise)
        ) or self._judge_elements(number, got, device)

    def _judge_whole(
        self, number: int, device: Any, judge: Callable[[list[Array], list[Array]], str | None]
    ) -> str | None:
        """Asks `judge`, with more of JAX's own values and of noisy ones each time, until it has no objection."""
        by_jax, noisy = [self._jitted[number]], list[Array]()
        if (problem := judge(by_jax, noisy)) is None:
            return None
        # Narrow ops often land exactly halfway. Noise moves those, where a kernel rounds them to even.
        noisy.append(self._with_narrow_noise(None)[number])
        for seeds in _doubling_batches(NARROW_EVALUATIONS):
            noisy += [self._with_narrow_noise(seed)[number] for seed in seeds]
            if (problem := judge(by_jax, noisy)) is None:
                return None
        for others in self._other_ways_of_jax(number, device):
            by_jax += others
            if (problem := judge(by_jax, noisy)) is None:
                return None
        return problem

    def _judge_elements(self, number: int, got: Array, device: Any) -> str | None:
        """Widens the elements' ranges by more evaluations, until they hold `got` or there are no more."""
        if (number, device) not in self._ranges:
            ranges = Ranges(self._precise[number], got.dtype)
            ranges.add(self._jitted[number], by_jax=True)
            self._ranges[number, device] = ranges, self._evidence_on_elements(number, device)
        ranges, evidence = self._ranges[number, device]
        while (problem := ranges.objection(got)) and (batch := next(evidence, None)):
            evaluations, by_jax = batch
            for evaluation in evaluations:
                ranges.add(evaluation, by_jax=by_jax)
        return problem

    def _evidence_on_elements(self, number: int, device: Any) -> Iterator[tuple[list[Array], bool]]:
        """Batches of evaluations of one result, the cheapest first, each with whether they are JAX's own."""
        yield [self._with_narrow_noise(None)[number]], False
        on_gpu = device is not None and device.platform == "gpu"
        for seed in range(0, WIDE_EVALUATIONS, 2):
            with jax.default_device(self._cpu):
                pair = _on_host([self._noisy(each, wide=True, on_gpu=on_gpu)[number] for each in (seed, seed + 1)])
            yield pair, False
        yield [self._with_narrow_noise(seed)[number] for seed in range(NARROW_EVALUATIONS)], False
        yield from ((batch, True) for batch in self._other_ways_of_jax(number, device))

    def _other_ways_of_jax(self, number: int, device: Any) -> Iterator[list[Array]]:
        """Batches of JAX's values of one result, besides the first reference."""
        # These use YNNPACK. A NaN that it drops must not excuse one that we drop.
        jitted, precise = self._jitted[number], self._precise[number]
        surely_nan = (jitted != jitted) & (precise != precise)
        yield [np.where(surely_nan, jitted, results[number]) for results in self._jitted_by_default]
        yield [np.where(surely_nan, jitted, self._op_by_op[number])]
        # A library call is XLA's work, and a GPU's may be several times less accurate than the CPU's.
        if device is not None and has_rounding_library_call(self._jaxpr):
            yield [np.where(surely_nan, jitted, results[number]) for results in self._evaluated_on(device)]

    def _with_narrow_noise(self, seed: int | None) -> list[Array]:
        if seed not in self._by_seed:
            with jax.default_device(self._cpu):
                self._by_seed[seed] = _on_host(self._noisy(seed))
        return self._by_seed[seed]

    def _evaluated_on(self, device: Any) -> list[list[Array]]:
        """JAX's results there, jitted and op by op."""
        if device not in self._by_device:
            args = jax.device_put(self._args, device)
            with jax.default_device(device):
                jitted = _on_host(jax.jit(self._fn)(*args))
                with jax.disable_jit():
                    self._by_device[device] = [jitted, _on_host(self._fn(*args))]
        return self._by_device[device]

    @functools.cached_property
    def _names(self) -> list[str]:
        return [f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(self._expected)]

    @functools.cached_property
    def _jitted_by_default(self) -> list[list[Array]]:
        """Its matmuls are those that the emulator's programs get, and some of them accumulate in bfloat16.

        It gives no results if XLA forms a product that the CPU has no code for.
        """
        try:
            with jax.default_device(self._cpu):
                return [_on_host(jax.jit(self._fn)(*self._args))]
        except jax.errors.JaxRuntimeError as error:
            if "UNIMPLEMENTED" not in str(error):
                raise
            return []

    @functools.cached_property
    def _op_by_op(self) -> list[Array]:
        with jax.default_device(self._cpu), jax.disable_jit():
            return _on_host(self._fn(*self._args))

    @functools.cached_property
    def _jaxpr(self) -> Any:
        return jax.make_jaxpr(self._fn)(*self._args)

    @functools.cached_property
    def _precise(self) -> list[Array]:
        with jax.default_device(self._cpu):
            return _on_host(evaluate_precisely(self._jaxpr, jax.tree.leaves(self._args)))

    @functools.cached_property
    def _noisy(self) -> Callable[..., list[Any]]:
        return noisy_evaluator(self._jaxpr, jax.tree.leaves(self._args))


def _doubling_batches(count: int) -> Iterator[range]:
    """The numbers below `count`, a power of two, in batches that each double the total."""
    yield range(1)
    for exponent in range(count.bit_length() - 1):
        yield range(2**exponent, 2 ** (exponent + 1))


def _judge_integers(got: Array, by_jax: list[Array], noisy: list[Array]) -> str | None:
    """Exact, except at elements that rounding noise in the floats behind them can move."""
    wrong = np.logical_and.reduce([got != other for other in by_jax + noisy])
    if noisy:
        others = np.stack(noisy).astype(np.float64)
        low, high, value = others.min(0), others.max(0), got.astype(np.float64)
        spread = high - low
        wrong &= ~((spread > 0) & (low - spread <= value) & (value <= high + spread))
    return _describe_elements("differs from JAX's", wrong, got, by_jax[0]) if wrong.any() else None


def _judge_floats(got: Array, others: list[Array], precise: Array) -> str | None:
    """NaN and infinities are where another evaluation has them, and the error is at most twice the largest one."""
    info = working_type(got.dtype)
    value, truth, peers = as_reals(got), as_reals(precise), [as_reals(other) for other in others]
    misplaced = np.logical_and.reduce([_category(value) != _category(peer) for peer in peers])
    # The true 0/0 is NaN, even where rounding errors leave JAX a finite quotient.
    misplaced &= np.isfinite(truth) | (_category(value) != _category(truth))
    if misplaced.any():
        return _describe_elements("has NaN or inf where JAX has not, or the reverse,", misplaced, value, peers[0])

    measured = np.logical_and.reduce([np.isfinite(array) for array in (value, *peers)])
    truth = np.where(np.isfinite(truth), truth, peers[0])

    def distance(array: Array) -> float:
        return _norm(array[measured] - truth[measured])

    size = _norm(truth[measured])
    subnormals = float(info.smallest_normal) * math.sqrt(value.size)  # JAX flushes them to zero.
    allowed = 2 * max(map(distance, peers)) + ULPS * float(info.eps) * size + subnormals
    if distance(value) <= allowed:
        return None
    scale, kind = (size, "relative") if size else (1.0, "absolute")
    worst = position(np.argmax(np.abs(np.where(measured, value, 0) - np.where(measured, truth, 0))), value)
    return (
        f"has an L2 error ({kind}) of {distance(value) / scale:.3g}, where JAX's is {distance(peers[0]) / scale:.3g} "
        f"and {allowed / scale:.3g} is allowed; at {list(worst)} it is {value[worst]}, and should be {truth[worst]}"
    )


def _norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.linalg.norm(values / largest)) if 0 < largest < math.inf else largest


def _category(values: Array) -> Array:
    """0 for a finite value, ±1 for an infinity, 2 for NaN."""
    return np.where(np.isnan(values), 2, np.where(np.isinf(values), np.sign(values), 0))


def _identical(a: Array, b: Array) -> Array:
    """Element by element. All NaNs are alike, and the two zeros are not."""
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.asarray(a == b)
    x, y = as_reals(a), as_reals(b)
    same = ((x == y) & (np.signbit(x) == np.signbit(y))) | (np.isnan(x) & np.isnan(y))
    return np.asarray(same.all(-1) if a.dtype.kind == "c" else same)


def _describe_elements(problem: str, wrong: Array, got: Array, expected: Array) -> str:
    first = position(np.argmax(wrong), wrong)
    return (
        f"{problem} at {np.count_nonzero(wrong)} of {wrong.size} elements; "
        f"at {list(first)} it is {got[first]}, and should be {expected[first]}"
    )


def _type(value: Any) -> str:
    aval = jax.typeof(value)
    return f"{'weak ' if aval.weak_type else ''}{aval.dtype}{list(aval.shape)}"


def _on_host(tree: Any) -> list[Array]:
    def fetch(leaf: Any) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return np.asarray(jax.random.key_data(leaf))
        return np.zeros(leaf.shape, bool) if leaf.dtype == jax.dtypes.float0 else np.asarray(leaf)

    return [fetch(leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)) for leaf in jax.tree.leaves(tree)]
