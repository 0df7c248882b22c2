"""Which C variable holds each value of a routine, and where that is declared.

A variable is declared in the innermost block that has all its uses. It is an array over those of its digits whose
loops are not yet open there. Constants and elements of vectors get no variable, and are spelt out where they are used.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusetrace.codegen.scalar import keeps_its_register
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.values import Digit, Space, Value

Path = tuple[int, ...]
"""An op's position in the routine's body, or else that of its outermost loop followed by its path within that."""


@dataclass
class Variable:
    value: Value
    """The first that it holds, which gives it its name and its type."""
    path: Path
    """The op before which it is declared."""
    around: tuple[Digit, ...]
    """The digits of the loops around the op that first writes it."""
    first: Value | None = None
    """What it must be set to where it is declared."""
    is_reassigned: bool = False

    @property
    def dimensions(self) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.value.layout.in_thread if digit not in self.around[: len(self.path) - 1])

    def extend_to(self, use: Path) -> None:
        """Moves its declaration out of the loops that this use is not in."""
        depth = next(
            (depth for depth, pair in enumerate(zip(self.path, use, strict=False)) if pair[0] != pair[1]), len(use) - 1
        )
        self.path = self.path[: depth + 1]


def is_spelt_out(op: ops.KernelOp) -> bool:
    if isinstance(op, ops.MapOp) and not isinstance(op, ops.PairOp):
        return op.op == "convert" and keeps_its_register(op.operands[0].dtype, op.result.dtype, rounded=op.is_rounded)
    return isinstance(op, ops.ConstantOp) or (isinstance(op, ops.ExtractOp) and not op.result.is_packed)


def updated_pairs(op: ops.KernelOp) -> list[tuple[Value, Value]]:
    """(result, operand) for each result that starts as that operand, and that the op then changes."""
    match op:
        case ops.AccumulateOp() | ops.ExtractOp():
            return [(op.result, op.operands[0])]
        case ops.DotOp() | ops.OrderOp() | ops.MapOp(overwrites=True):
            return [(op.result, op.operands[0])]
        case ops.AbsorbOp() | ops.AwaitOp():
            return list(zip(op.results, op.operands, strict=True))
        case ops.LoadOp():
            return [(op.result, otherwise) for otherwise in op.operands[1:]]
        case ops.ScanOp():
            return list(zip(op.results[1:], op.operands[1:], strict=False))
    return []


def updates_point_by_point(op: ops.KernelOp) -> bool:
    """Whether each point of its loops starts from the operand afresh. Otherwise they all change one copy of it."""
    return isinstance(op, ops.AbsorbOp) or (isinstance(op, ops.AccumulateOp) and not op.over)


class Variables:
    def __init__(self, body: Sequence[ops.KernelOp]) -> None:
        self.of: dict[Value, Variable] = {}
        self.spelt_out: dict[Value, ops.KernelOp] = {}
        self.inserted = {op.result for op in ops.walk(body) if isinstance(op, ops.InsertOp)}
        """The vectors that start as zeros."""
        self._use_counts = Counter(value for op in ops.walk(body) for value in _uses(op))
        self._region(body, (), (), set())
        self.declared_at: dict[Path, list[Variable]] = defaultdict(list)
        for value, variable in self.of.items():
            if variable.value == value:
                self.declared_at[variable.path].append(variable)

    def _region(self, body: Sequence[ops.KernelOp], outer: Path, around: tuple[Digit, ...], local: set[Value]) -> None:
        """`local` has the values that are made anew in each trip of the innermost serial loop."""
        for number, op in enumerate(body):
            path = (*outer, number)
            if is_spelt_out(op):
                self.spelt_out[op.result] = op
            elif isinstance(op, ops.UnrolledOp | ops.TeamOp):
                self._region(op.body, path, (*around, op.digit), local)
            elif isinstance(op, ops.LoopOp):
                self._loop(op, path, around)
            elif isinstance(op, ops.BranchOp):
                self._branch(op, path, around)
            else:
                self._op(op, path, around, local)
            local.update(op.results)

    def _loop(self, loop: ops.LoopOp, path: Path, around: tuple[Digit, ...]) -> None:
        for value in loop.reads:
            self._use(value, path)
        for first, carry, last in zip(loop.operands, loop.carries, loop.results, strict=True):
            self.of[carry] = self.of[last] = Variable(carry, path, around, first, is_reassigned=True)
        self._region(loop.body, path, (*around, loop.digit), set(loop.carries))
        for value in loop.nexts:
            self._use(value, (*path, len(loop.body)))

    def _branch(self, branch: ops.BranchOp, path: Path, around: tuple[Digit, ...]) -> None:
        self._use(branch.operands[0], path)
        self.of |= {result: Variable(result, path, around, is_reassigned=True) for result in branch.results}
        for number, arm in enumerate(branch.body):
            assert isinstance(arm, ops.ArmOp)
            self._region(arm.body, (*path, number), (*around, branch.digit, arm.digit), set())
            for value in arm.nexts:
                self._use(value, (*path, number, len(arm.body)))

    def _op(self, op: ops.KernelOp, path: Path, around: tuple[Digit, ...], local: set[Value]) -> None:
        for value in op.reads:
            self._use(value, path)
        nest = path[: sum(not digit.is_in_thread for digit in around) + 1]
        starts = dict(updated_pairs(op))
        for result in op.results:
            start = starts.get(result)
            if start is None:
                self.of[result] = Variable(result, path, around)
            elif start in local and self._can_overwrite(start, result):
                self.of[result] = self.of[start]
                self.of[result].is_reassigned = True
                self._use(result, path if updates_point_by_point(op) else nest)
            elif updates_point_by_point(op):
                self.of[result] = Variable(result, path, around, is_reassigned=True)
            else:
                self._use(start, nest)
                self.of[result] = Variable(result, nest, around, start, is_reassigned=True)

    def _can_overwrite(self, old: Value, new: Value) -> bool:
        return old in self.of and self._use_counts[old] == 1 and old.layout.in_thread == new.layout.in_thread

    def _use(self, value: Value, path: Path) -> None:
        if value in self.spelt_out:
            for operand in self.spelt_out[value].reads:
                self._use(operand, path)
        elif value.space is Space.REGISTERS:
            self.of[value].extend_to(path)


def _uses(op: ops.KernelOp) -> Iterator[Value]:
    yield from op.reads
    yield from op.nexts if isinstance(op, ops.LoopOp | ops.ArmOp) else ()
