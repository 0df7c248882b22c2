"""Loops and branches for random programs, nested up to three deep.

Every carry has one shape and type, so any expression of the carries may stand for any other. Trips are few and the
steps are tame, as a chaotic loop would leave no digits to check.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value

_DEEPEST = 3
_MOST_TRIPS = 33
_WIDEST_WEIGHTS = 64
_DTYPES = ("float32", "bfloat16", "float16", "float64", "int32", "complex64", "complex128")

# `a` and `b` are carries or slices, `i` counts trips, and `y`, `mask` and `weights` come from outside the loop.
_STEPS = (
    "{a} + {b}", "{a} - {y}", "{b} * jnp.sign({y}) - {a}", "jnp.where({mask}, {a}, {b} + 1)", "{b}",
    "{a} + {i}.astype({a}.dtype)", "jnp.broadcast_to({y}, {a}.shape) + {a} * ({i} == 1)",
)  # fmt: skip
_STEPS_ALONG_AXES = (
    "{a}[::-1] - {b}", "jnp.roll({a}, 1, -1) + {b}", "{a} - {b}[..., :1]", "{a}.at[{i} % len({a})].set({b}[0])",
    "{a}.at[..., 0].add(1)", "{a}.at[1:].set({a}[:-1])", "{a}.at[{i} % len({a})].add({a}[-1]) - {a}[::-1]",
    "{a} + {b}[{i} % len({b})]", "{a} - jnp.cumsum({b}, -1)[..., ::-1]", "{a} + {b}.sum(0)",
)  # fmt: skip
_ORDERED_STEPS = ("jnp.maximum({a}, {y})", "{a} - {b}.max()", "jnp.clip({a} * {b}, -3, 3)")
_ROUNDING_STEPS = (
    "jnp.tanh({a}) * {y}", "jnp.sin({a}) + {b} / 2", "{a} * 0.9 + {y}",
    "{a} + jax.random.uniform(jax.random.key({i}), {a}.shape).astype({a}.dtype)",
)  # fmt: skip
_ROUNDING_STEPS_ALONG_AXES = ("jax.nn.softmax({a}) + {b}", "{a} - {b}.mean(-1, keepdims=True)")


def loop(draft: ProgramBuilder, x: Value) -> str:
    """A loop or a branch that starts from `x`, runs over its rows, or is mapped over them; or its derivative."""
    if 0 in x.shape:
        raise Unsuitable
    x = x if x.dtype in _DTYPES else draft.cast(x, draft.rng.choice(("float32", "bfloat16", "int32")))
    form, row = draft.rng.randrange(4) if x.shape else 0, replace(x, shape=x.shape[1:])
    if form == 3:
        # Each row has a count of its own, so loops end at different trips and branches become selects.
        body = _Scope(draft, row, ("row",), ("count",)).control_flow()
        code = f"jax.vmap(lambda row, count: {body})(x, {draft.indices(x.shape[:1], 3)})"
    elif form == 2 and x.shape[0] <= _MOST_TRIPS:
        scan = _Scope(draft, row, ("x[0]", "x[-1]")).scan_over("x", x.shape[0])
        code = f"(lambda last, ys: jnp.concatenate([jnp.stack(last), ys]))(*{scan})"
    else:
        code = _Scope(draft, x, ("x",)).control_flow()
    if x.is_float and draft.one_in(4):
        if "while_loop" in code or draft.one_in(4):
            return f"jax.jvp(lambda x: {code}, [{x}], [{draft.like(x.shape, x.dtype)}])[1]"
        return f"jax.grad(lambda x: ({code}).sum())({x})"
    return f"(lambda x: {code})({x})"


@dataclass(frozen=True)
class _Scope:
    """The names that an expression inside some loops may use."""

    draft: ProgramBuilder
    carry: Value
    """Only its shape and type count."""
    arrays: tuple[str, ...]
    """Those of the carries' shape, the innermost loop's last."""
    counters: tuple[str, ...] = ()
    depth: int = 0

    def control_flow(self) -> str:
        """An expression of the carries' shape, with a loop or a branch outermost."""
        return self.draft.rng.choice((self.scan, self.scan, self.fori_loop, self.while_loop, self.branch))()

    def scan(self) -> str:
        trips = self.draft.rng.choice((3, 2, 4, 5, 1))
        xs = self.draft.like((trips, *self.carry.shape), self.carry.dtype).name if self.draft.one_in(2) else None
        result = self.draft.rng.choice(("last[0]", "sum(last)", "last[-1] - ys[0]", "ys.sum(0, ys.dtype)"))
        return f"(lambda last, ys: {result})(*{self.scan_over(xs, trips)})"

    def scan_over(self, xs: str | None, trips: int) -> str:
        """A scan that gives a tuple of carries, and one stacked result."""
        carries, starts = self._carries()
        counter, row = f"s{self.depth}[0]", f"s{self.depth}[1]"
        inner = self._inside((row, *carries) if xs else carries, counter)
        body = f"lambda c{self.depth}, s{self.depth}: ({inner.steps(len(carries))}, {inner.step()})"
        body = f"jax.checkpoint({body})" if self.draft.one_in(6) else body
        options = ", reverse=True" * self.draft.one_in(3) + ", unroll=2" * self.draft.one_in(8)
        return f"lax.scan({body}, {starts}, (jnp.arange({trips}, dtype=jnp.int32), {xs}){options})"

    def fori_loop(self) -> str:
        carries, starts = self._carries()
        body = self._inside(carries, f"jnp.int32(i{self.depth})").steps(len(carries))
        first, stop = self.draft.rng.choice(((0, 3), (1, 3), (0, 4), (2, 2)))
        return f"sum(lax.fori_loop({first}, {stop}, lambda i{self.depth}, c{self.depth}: {body}, {starts}))"

    def while_loop(self) -> str:
        carries, starts = self._carries()
        counter, state = f"c{self.depth}[-1]", f"c{self.depth}"
        test = f"{counter} < {self._counter()} % 4"
        if self.draft.one_in(3):
            test = f"({test}) & ({carries[0]}.real.min() < 1)"
        body = f"(*{self._inside(carries, counter).steps(len(carries))}, {counter} + 1)"
        return f"sum(lax.while_loop(lambda {state}: {test}, lambda {state}: {body}, (*{starts}, jnp.int32(0)))[:-1])"

    def branch(self) -> str:
        inner = self._inside((f"c{self.depth}",))
        count = self.draft.rng.choice((2, 2, 3))
        branches = ", ".join(f"lambda c{self.depth}: {inner.step() if at else inner.body()}" for at in range(count))
        if count == 3:
            return f"lax.switch({self._counter()}, [{branches}], {self._array()})"
        test = f"{self._array()}.real.ravel()[0] > 0" if self.draft.one_in(3) else f"{self._counter()} % 2 == 0"
        return f"lax.cond({test}, {branches}, {self._array()})"

    def steps(self, count: int) -> str:
        """A tuple of new carries."""
        return f"({', '.join([self.body(), *(self.step() for _ in range(count - 1))])},)"

    def body(self) -> str:
        if self.depth < _DEEPEST and self.draft.one_in(2 * self.depth):
            return self.control_flow() + f" - {self._array()}" * self.draft.one_in(2)
        return self.step()

    def step(self) -> str:
        """An expression of the carries' shape, with no control flow."""
        draft, carry = self.draft, self.carry
        may_round = carry.is_float and not draft.exact
        forms = _STEPS + _ORDERED_STEPS * (not carry.is_complex) + _ROUNDING_STEPS * may_round
        if carry.shape:
            forms += _STEPS_ALONG_AXES + _ROUNDING_STEPS_ALONG_AXES * may_round
            forms += ("jnp.sort({a}) - {b}",) * (not carry.is_complex)
            if carry.is_float and carry.shape[-1] <= _WIDEST_WEIGHTS:
                forms += ("jnp.tanh({a} @ {weights} / 8)" if may_round else "jnp.clip({a} @ {weights}, -3, 3)",) * 3
        form = draft.rng.choice(forms)
        operands: dict[str, Callable[[], object]] = {
            "a": self._array,
            "b": self._array,
            "i": self._counter,
            "y": lambda: draft.partner(carry),
            "mask": lambda: draft.partner(carry, "bool"),
            "weights": lambda: draft.like(carry.shape[-1:] * 2, carry.dtype),
        }
        return form.format(**{name: make() for name, make in operands.items() if f"{{{name}}}" in form})

    def _carries(self) -> tuple[tuple[str, ...], str]:
        """The names of a new loop's carries, and a tuple of their first values."""
        count = self.draft.rng.choice((1, 1, 2, 3))
        starts = [self._array(), *(self._start() for _ in range(count - 1))]
        return tuple(f"c{self.depth}[{number}]" for number in range(count)), f"({', '.join(starts)},)"

    def _start(self) -> str:
        return f"jnp.zeros_like({self._array()})" if self.draft.one_in(3) else self._array()

    def _inside(self, arrays: tuple[str, ...], *counters: str) -> "_Scope":
        return replace(self, arrays=self.arrays[-1:] + arrays, counters=self.counters + counters, depth=self.depth + 1)

    def _array(self) -> str:
        """Mostly one of the innermost loop's own, and now and then one from around it."""
        return self.draft.rng.choice(self.arrays[:1] + self.arrays[1:] * 3)

    def _counter(self) -> str:
        return self.draft.rng.choice(self.counters) if self.counters else self.draft.indices((), 3).name
