"""Writes kernel IR one scalar at a time, for kernels whose threads each follow a graph: loops and sorts."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fusetrace.ir.dtypes import BOOL, I32, DType
from fusetrace.ir.index import Guard, Index, Var, constant, of, open_guards
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.routine import Names
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.ir.nodes import Constant, Graph, Map, Reducer, Source

MOST_OPS = 8000
"""A longer kernel would take seconds to compile."""
_SERIAL_TERMS = 8
_MOST_UNROLLED_TRIPS, _UNROLLED_OPS = 16, 256

Scalars = tuple[Value, ...]
OpT = TypeVar("OpT", bound=ops.KernelOp)


class Unfusable(Exception):
    """Ends the attempt to make a kernel, with the reason."""


class Emitter:
    """Each method adds an op, unless an equal one is in scope, and returns its value."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        """That of every value."""
        self.body: list[ops.KernelOp] = []
        self.names = Names()
        self.known: dict[Hashable, Any] = {}
        """What is in scope. No entry is ever replaced, so the newest are those of the innermost scope."""
        self.stem = "v"
        self.source: Source | None = None
        self.uses: list[ops.Use] = []
        """Those of the present phase."""
        self.count = 0
        self._positions: dict[Var, Value] = {}
        self._products: dict[Value, Scalars] = {}
        self._casts: set[Value] = set()

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[ops.KernelOp]]:
        """Collects the body of a region, whose values cannot be used afterwards."""
        outer, count = self.body, len(self.known)
        self.body = []
        yield self.body
        self.body = outer
        while len(self.known) > count:
            self.known.popitem()

    def fresh(self, element: DType | Reducer, stem: str = "") -> Value:
        return Value(self.names.fresh(stem or self.stem), element, self.layout)

    def add(self, op: OpT) -> OpT:
        self.count += 1
        if self.count > MOST_OPS:
            raise Unfusable(f"a thread's code would have more than {MOST_OPS} operations")
        if isinstance(op, ops.IndexedOp) and self._positions:
            used = op.index.variables.union(*(guard.index.variables for guard in op.guards))
            op = replace(
                op, positions=tuple((var, self._positions[var]) for var in sorted(used & self._positions.keys()))
            )
        self.body.append(op)
        return op

    def _shared(self, kind: type[ops.KernelOp], dtype: DType, **fields: Any) -> Value:
        key = kind, dtype, *fields.values()
        if key not in self.known:
            self.known[key] = self.add(kind(results=(self.fresh(dtype),), source=self.source, **fields)).result
        value: Value = self.known[key]
        return value

    # Scalars

    def constant(self, bits: int, dtype: DType) -> Value:
        return self._shared(ops.ConstantOp, dtype, bits=bits)

    def map(self, op: str, *operands: Value, dtype: DType | None = None, attrs: tuple[int, ...] = ()) -> Value:
        value = self._shared(ops.MapOp, dtype or operands[-1].dtype, op=op, operands=operands, attrs=attrs)
        if op == "product" and value.dtype.is_float:
            self._products[value] = operands
        elif op == "convert":
            self._casts.add(value)
        return value

    def iota(self, index: Index, dtype: DType = I32) -> Value:
        return self._shared(ops.IotaOp, dtype, index=index)

    def mask(self, guards: Sequence[Guard]) -> Value:
        return self._shared(ops.MaskOp, BOOL, guards=open_guards(guards))

    def where(self, guards: Sequence[Guard], inside: Value, outside: Value) -> Value:
        return self.map("select", self.mask(guards), inside, outside) if open_guards(guards) else inside

    def position(self, value: Value, limit: int) -> Index:
        """The value, clamped, as an index."""
        position = self._shared(ops.PositionOp, I32, operands=(value,), limit=limit)
        self._positions[Var(position.name, limit)] = position
        return of(Var(position.name, limit))

    # Memory

    def load(self, array: Value, index: Index, guards: Sequence[Guard] = ()) -> Value:
        if any(guard.never for guard in guards):
            return self.constant(0, array.dtype)
        results = (self.fresh(array.dtype),)
        return self.add(ops.LoadOp(results=results, operands=(array,), index=index, guards=open_guards(guards))).result

    def store(
        self, array: Value, index: Index, value: Value, guards: Sequence[Guard] = (), *masks: Value, **traits: Any
    ) -> None:
        if not any(guard.never for guard in guards):
            self.add(ops.StoreOp(operands=(array, value, *masks), index=index, guards=open_guards(guards), **traits))

    # Folds

    def apply(self, function: Graph, arguments: Sequence[Value]) -> Scalars:
        """A graph of scalars, such as a reducer's body."""
        values = list(arguments)
        for node in function.nodes[len(values) :]:
            if isinstance(node, Constant):
                values.append(self.constant(node.bits, node.dtype))
            else:
                assert isinstance(node, Map)
                operands = (values[each] for each in node.operands)
                values.append(self.map(node.op, *operands, dtype=node.dtype, attrs=node.attrs))
        return tuple(values[each] for each in function.outputs)

    def identities(self, reducer: Reducer) -> Scalars:
        return tuple(self.constant(each.bits, each.dtype) for each in reducer.identities)

    def fold(self, reducer: Reducer, terms: Sequence[Scalars]) -> Scalars:
        """As a tree of short runs, so that neither the rounding error nor the latency grows with every term."""
        if len(terms) > _SERIAL_TERMS:
            half = len(terms) // 2
            terms = [self.fold(reducer, terms[:half]), self.fold(reducer, terms[half:])]
        total = terms[0]
        for term in terms[1:]:
            if reducer.is_sum and term[0] in self._products:
                total = (self.map("fma", *self._products[term[0]], total[0]),)
            else:
                total = self.apply(reducer.body, (*total, *term))
        return total

    def fold_threads(self, folds: Sequence[tuple[Reducer, Scalars]], over: Digit, via: ops.Via | None) -> list[Scalars]:
        """For each of a thread's own totals, the fold of those that differ from it in one digit."""
        states, totals = [], []
        for reducer, own in folds:
            identity = self.add(ops.ConstantOp(results=(self.fresh(reducer, "identity"),))).result
            states.append(
                self.add(ops.AccumulateOp(results=(self.fresh(reducer, "state"),), operands=(identity, *own)))
            )
        for state in (each.result for each in states):  # As neighbours, they share their barriers.
            total = replace(self.fresh(state.element, "total"), layout=self.layout.without([over]))
            totals.append(self.add(ops.ReduceOp(results=(total,), operands=(state,), over=(over,), via=via)).result)
        return [
            tuple(
                self.add(ops.ExtractOp(results=(self.fresh(each.dtype),), operands=(total,), index=constant(at))).result
                for at, each in enumerate(total.reducer.identities)
            )
            for total in totals
        ]

    # Control

    def loop(
        self, var: Var, firsts: Sequence[Value], trip: Callable[[Scalars], Sequence[Value]], *, is_counted: bool = True
    ) -> Scalars:
        """The last carries. `trip` writes the body, and gives the next ones.

        Unless it is counted, it runs for as long as the first carry is true.
        """
        source, count = self.source, self.count
        carries = tuple(self.fresh(each.element, "carry") for each in firsts)
        with self.scope() as body:
            nexts = tuple(trip(carries))
            # The carries are assigned one after another, so none may read another's register.
            nexts = tuple(
                self.map("bitcast", new) if new != old and (new in carries or new in self._casts) else new
                for old, new in zip(carries, nexts, strict=True)
            )
        results = tuple(self.fresh(each.element, "last") for each in firsts)
        # A short trip mostly waits for its loads, and those of several trips can be on their way together.
        is_straight = is_counted and not any(isinstance(op, ops.RegionOp | ops.PhaseOp) for op in body)
        fitting = min(_MOST_UNROLLED_TRIPS, _UNROLLED_OPS // max(self.count - count, 1), var.extent)
        loop = (ops.LoopOp if is_counted else ops.WhileOp)(
            digit=Digit(var, Level.STEP), body=tuple(body), operands=tuple(firsts), carries=carries, nexts=nexts,
            results=results, source=source, unroll=1 << max(fitting, 1).bit_length() - 1 if is_straight else 1,
        )  # fmt: skip
        return self.add(loop).results

    def repeat(self, trips: int, firsts: Sequence[Value], trip: Callable[[Index, Scalars], Sequence[Value]]) -> Scalars:
        """The last carries of a counted loop. A single trip needs none."""
        if trips == 1:
            return tuple(trip(Index(), tuple(firsts)))
        var = Var(self.names.fresh("step"), trips)
        return self.loop(var, firsts, lambda carries: trip(of(var), carries))

    @contextlib.contextmanager
    def phase(self, scope: ops.Scope | None) -> Iterator[list[ops.Use]]:
        """Collects how the ops inside use memory. If threads share that, it notes this for the `barriers` pass."""
        start, self.uses = len(self.body), []
        yield self.uses
        if scope and self.uses:
            self.body.insert(start, ops.PhaseOp(uses=tuple(dict.fromkeys(self.uses)), scope=scope))

    def branch(
        self, condition: Value, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
    ) -> Scalars:
        arms = []
        for write in (if_true, if_false):
            with self.scope() as body:
                nexts = tuple(write())
            arms.append(ops.ArmOp(body=tuple(body), nexts=nexts))
        results = tuple(self.fresh(each.element, "chosen") for each in arms[0].nexts)
        return self.add(ops.BranchOp(results=results, operands=(condition,), body=tuple(arms))).results
