"""Does bfloat16 arithmetic on two elements at once, which gives the same bits in half the instructions.

That pays around matrix products and in unpacking weights, where instructions and not memory set the pace. Other kernels
are left as they are, since a whole vector must then be in registers at each op.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusetrace.ir.dtypes import BF16, F64
from fusetrace.ir.kernel.ops import (
    AccumulateOp,
    BitField,
    DotOp,
    InsertOp,
    KernelOp,
    MapOp,
    PackOp,
    PairOp,
    RegionOp,
    UnrolledOp,
    walk,
)
from fusetrace.ir.kernel.routine import Names, Routine
from fusetrace.ir.kernel.values import Digit, Level, Value
from fusetrace.ir.target import Target, arch_number
from fusetrace.passes.kernel.bit_fields import Integers

PAIRED_OPS = ("add", "sub", "mul")
_SMALL = 128
"""A bfloat16's mantissa holds the integers below this."""
_UNROUNDED_OPS = ("select", "bitcast", "max", "min", "neg", "abs", "clamp")


def has_pairs(target: Target) -> bool:
    return arch_number(target.arch) >= 90


def pair_arithmetic(routine: Routine, target: Target) -> Routine:
    if not (has_pairs(target) and any(isinstance(op, DotOp) or _widens_integers(op) for op in walk(routine.body))):
        return routine
    return replace(routine, body=tuple(_Pairing(routine.body).region(routine.body)))


class _Pairing:
    def __init__(self, body: Sequence[KernelOp]) -> None:
        self._names = Names(body)
        self._integers = Integers(body)
        self._rounded: set[Value] = set()
        """The values that were left for a store to round, and now are rounded already; and the vectors of those."""

    def region(self, body: Sequence[KernelOp]) -> Iterator[KernelOp]:
        for op in body:
            if (
                isinstance(op, UnrolledOp)
                and _is_vector_loop(op)
                and any(_is_pairable(each, op.digit) for each in op.body)
            ):
                yield from self._split(op)
            elif isinstance(op, RegionOp):
                yield replace(op, body=tuple(self.region(op.body)))
            else:
                yield replace(op, rounds=False) if isinstance(op, PackOp) and op.operands[0] in self._rounded else op

    def _split(self, loop: UnrolledOp) -> Iterator[KernelOp]:
        """The loop, cut in pieces with the paired ops between them."""
        paired_reads = {value for op in loop.body if _is_pairable(op, loop.digit) for value in op.operands}
        ops = [new for op in loop.body for new in self._in_pairs(op, loop.digit, paired_reads)]

        def stays(op: KernelOp) -> bool:
            is_shared = not isinstance(op, AccumulateOp | InsertOp) and loop.digit not in op.result.layout.digits
            return not (isinstance(op, PairOp) or is_shared)

        for is_in_loop, neighbours in itertools.groupby(ops, stays):
            run = tuple(neighbours)
            yield from [replace(loop, body=run)] if is_in_loop else run

    def _in_pairs(self, op: KernelOp, digit: Digit, paired_reads: set[Value]) -> list[KernelOp]:
        if isinstance(op, InsertOp) and self._rounded.issuperset(op.operands):
            self._rounded.add(op.result)
        if not isinstance(op, MapOp) or op.result.dtype != BF16 or digit not in op.result.layout.digits:
            return [op]
        if op.op in PAIRED_OPS:
            self._rounded.add(op.result)
            return [PairOp(results=op.results, operands=op.operands, op=op.op, digit=digit, source=op.source)]
        if op.op == "convert" and (widening := self._widening(op, digit)):
            self._rounded.add(op.result)
            return [widening]
        if op.result not in paired_reads or op.op in _UNROUNDED_OPS or op.operands[-1].dtype == F64:
            return [op]
        unrounded = replace(op.result, name=self._names.fresh(f"{op.result.name}_wide"))
        rounding = PairOp(results=op.results, operands=(unrounded,), op="convert", digit=digit)
        return [replace(op, results=(unrounded,), is_rounded=False), rounding]

    def _widening(self, op: MapOp, digit: Digit) -> PairOp | None:
        """The cast of small integers, without the instruction for that, which is slow."""
        pair = PairOp(results=op.results, operands=op.operands, op=op.op, digit=digit)
        least, most = self._integers.bounds.get(op.operands[0], (0, _SMALL))
        field = self._integers.field(op.operands[0], digit)
        if field and abs(field.offset) <= _SMALL and not (field.is_signed and field.offset):
            bits = BitField(field.element.index, field.shift, field.width, field.is_signed)
            return replace(pair, operands=field.element.operands, least=field.offset, bits=bits)
        return replace(pair, least=least) if most - least < _SMALL and abs(least) <= _SMALL else None


def _is_vector_loop(loop: UnrolledOp) -> bool:
    is_innermost = all(op.results and not isinstance(op, RegionOp) for op in loop.body)
    return is_innermost and loop.digit.level is Level.VECTOR and loop.digit.var.extent % 2 == 0 and not loop.guards


def _is_pairable(op: KernelOp, digit: Digit) -> bool:
    if not (isinstance(op, MapOp) and op.result.dtype == BF16 and digit in op.result.layout.digits):
        return False
    return op.op in PAIRED_OPS or _widens_integers(op)


def _widens_integers(op: KernelOp) -> bool:
    return isinstance(op, MapOp) and op.op == "convert" and op.result.dtype == BF16 and op.operands[0].dtype.is_integer
