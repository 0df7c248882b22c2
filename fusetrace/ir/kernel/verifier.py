"""Checks that a routine is well formed: its scopes, its types, its layouts and its memory spaces."""

from collections import ChainMap
from collections.abc import Iterable, Sequence

from fusetrace.ir.dtypes import BOOL, F32
from fusetrace.ir.index import Guard, Index, Var
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.printer import format_ops
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.kernel.values import Digit, Level, Space, Value, volume
from fusetrace.ir.nodes import Reducer
from fusetrace.ir.ops import OPS
from fusetrace.ir.verifier import VerificationError

_ELEMENTWISE = (ops.IotaOp, ops.MaskOp, ops.PositionOp, ops.MapOp)


def verify_routine(routine: Routine) -> None:
    """Raises `VerificationError`, which quotes the first op that breaks a rule."""
    _Verifier(routine).region(routine.body, ChainMap(), ())


class _Verifier:
    def __init__(self, routine: Routine) -> None:
        grid = routine.grid
        self._read_only = {value for _, value in routine.inputs}
        self._arrays = self._read_only.union(routine.outputs)
        self._given = {digit.var for digit in (*grid.digits, grid.thread)} | {var for var, _, _ in grid.minima}
        self._given.update([grid.size[0]] if grid.size else [])
        self._is_resident = grid.barrier is not None
        self._names: set[str] = set()

    def region(self, body: Sequence[ops.KernelOp], visible: ChainMap[str, Value], around: tuple[Digit, ...]) -> None:
        """`around` has the digits of the loops that the body is in."""
        for op in body:
            if problem := next(iter(self._problems(op, visible, around)), None):
                raise VerificationError(f"{problem}, in `{next(format_ops([op]))[0]}`")
            if isinstance(op, ops.TeamOp):
                self.region(op.body, visible.new_child(), (*around, op.digit, *op.digits))
            elif isinstance(op, ops.LoopOp):
                inner = visible.new_child()
                self._define(op.carries, inner)
                tiles = [digit for digit, _ in op.counts] if isinstance(op, ops.TileLoopOp) else []
                self.region(op.body, inner, (*around, op.digit, *tiles))
                if missing := [str(each) for each in op.nexts if inner.get(each.name) != each]:
                    raise VerificationError(f"a loop carries on {', '.join(missing)}, which it does not define")
            elif isinstance(op, ops.BranchOp):
                for arm in op.body:
                    self._arm(arm, op, visible.new_child(), around)
            elif isinstance(op, ops.UnrolledOp):
                self.region(op.body, visible, (*around, op.digit))
                self._hide_single_points(op, visible)
            self._define(op.results, visible)

    def _arm(
        self, arm: ops.KernelOp, branch: ops.BranchOp, visible: ChainMap[str, Value], around: tuple[Digit, ...]
    ) -> None:
        if not isinstance(arm, ops.ArmOp) or len(branch.body) != 2:
            raise VerificationError("a branch must have two arms")
        self.region(arm.body, visible, around)
        for given, result in zip(arm.nexts, branch.results, strict=True):
            if visible.get(given.name) != given or given.element != result.element:
                raise VerificationError(f"an arm gives {given} for {result}, and defines no such value")

    def _define(self, values: Iterable[Value], visible: ChainMap[str, Value]) -> None:
        for value in values:
            if value.name in self._names or value.space is not Space.REGISTERS:
                raise VerificationError(f"{value} is defined twice, or is defined and not in registers")
            self._names.add(value.name)
            visible[value.name] = value

    def _hide_single_points(self, loop: ops.UnrolledOp, visible: ChainMap[str, Value]) -> None:
        """A value that lacks the loop's digit is made anew at each point of it, unless the points build it together."""
        for op in ops.walk(loop.body):
            for value in () if isinstance(op, ops.FoldOp | ops.InsertOp) else op.results:
                if loop.digit not in value.layout.in_thread:
                    visible.pop(value.name, None)

    def _problems(self, op: ops.KernelOp, visible: ChainMap[str, Value], around: tuple[Digit, ...]) -> Iterable[str]:
        for value in op.reads:
            if value.space is Space.REGISTERS and visible.get(value.name) != value:
                yield f"{value} is not defined here"
            if value.space is Space.GLOBAL and value not in self._arrays:
                yield f"{value} is not a parameter"
        known = self._given | {digit.var for digit in around} | _bound_by(op)
        for index in _indices(op):
            yield from (f"nothing defines {var}" for var in index.variables - known)
        if isinstance(op, ops.BarrierOp | ops.LoopOp | ops.BranchOp | ops.RingOp | ops.DotOp) and any(
            digit.is_in_thread for digit in around
        ):
            yield "only straight-line work may be unrolled"
        if isinstance(op, ops.BarrierOp) and op.scope is ops.Scope.GRID and not self._is_resident:
            yield "only the blocks of a resident grid may wait for each other"
        if ops.written_array(op) in self._read_only:
            yield f"{op.operands[0]} is an input"
        yield from _layout_problems(op, around)
        yield from _type_problems(op)


def _bound_by(op: ops.KernelOp) -> set[Var]:
    """The variables that the op itself gives a meaning."""
    if isinstance(op, ops.RegionOp):
        return {op.digit.var}
    bound = {var for var, _ in op.positions} if isinstance(op, ops.IndexedOp) else set()
    if isinstance(op, ops.ExtractOp):
        bound.update(digit.var for digit in op.result.layout.in_thread)
    if isinstance(op, ops.StoreOp) and op.partial:
        bound.update(digit.var for digit in op.partial.digits)
    return bound


def _indices(op: ops.KernelOp) -> list[Index]:
    guards: tuple[Guard, ...] = op.guards if isinstance(op, ops.IndexedOp | ops.RegionOp) else ()
    indices = [op.index] if isinstance(op, ops.IndexedOp) else []
    if isinstance(op, ops.StoreOp):
        indices += [op.rank, *(op.partial.offsets if op.partial else ())]
        guards += (*op.partial.is_whole, *op.partial.exists) if op.partial else ()
    elif isinstance(op, ops.InsertOp):
        indices += op.offsets
    elif isinstance(op, ops.BoxCopyOp):
        indices += op.coordinates
    elif isinstance(op, ops.AsyncCopyOp):
        indices.append(op.address)
    elif isinstance(op, ops.DotOp):
        indices += [op.row, op.column]
    return indices + [guard.index for guard in guards]


def _layout_problems(op: ops.KernelOp, around: tuple[Digit, ...]) -> Iterable[str]:
    if isinstance(op, (*_ELEMENTWISE, ops.AccumulateOp, ops.AbsorbOp)):
        own = {*op.result.layout.digits, *(op.over if isinstance(op, ops.FoldOp) else ())}
        for value in () if isinstance(op, ops.PairOp) and op.bits else op.reads:
            yield from (
                f"the result lacks the digit {each} of {value}" for each in value.layout.digits if each not in own
            )
        looped = (*around, op.digit) if isinstance(op, ops.PairOp) else around
        yield from (f"no loop runs over {each}" for each in own if each.is_in_thread and each not in looped)
    if isinstance(op, ops.AccumulateOp | ops.ReduceOp):
        yield from (f"the result still has {each}" for each in op.over if each in op.result.layout.digits)
        if any(digit.is_in_thread != isinstance(op, ops.AccumulateOp) for digit in op.over):
            yield "a thread accumulates its own elements, and threads reduce each other's"
    if isinstance(op, ops.LoopOp):
        for first, carry, following, last in zip(op.operands, op.carries, op.nexts, op.results, strict=True):
            if (
                not set(first.layout.digits) <= set(carry.layout.digits)
                or not carry.layout == following.layout == last.layout
            ):
                yield f"the layout of {carry} changes"


def _type_problems(op: ops.KernelOp) -> Iterable[str]:
    elements = [value.element for value in op.operands]
    match op:
        case ops.MapOp():
            row, last = OPS[op.op], op.operands[-1].dtype
            wanted = [BOOL if op.op == "select" else last] + [last] * (row.arity - 1)
            if elements != wanted or not row.supports(last):
                yield f"{op.op} does not take these operands"
            if not row.casts and op.result.element != (row.result or last):
                yield f"{op.op} gives another type"
        case ops.LoadOp() | ops.StoreOp():
            yield from _access_problems(op)
        case ops.AsyncCopyOp() | ops.BoxCopyOp():
            if not op.operands[0].tile or op.operands[1].space is not Space.GLOBAL or elements[0] != elements[1]:
                yield "it must fill a tile from a global array of the same type"
        case ops.DotOp():
            sums, left, right = op.operands
            depths = [
                each.tile.lines if is_flipped else each.tile.depth
                for each, is_flipped in zip((left, right), op.flipped, strict=True)
                if each.tile
            ]
            if not left.tile and (left.element, 2 * volume(left.layout.in_thread)) != (F32, op.depth):
                yield "its left operand is neither a tile nor a strip of sums"
            if not right.tile or op.depth > min(depths):
                yield "its tiles do not have so many terms"
            if (sums.element, len(op.result.layout.in_thread)) != (op.result.element, 4):
                yield "its sums do not have the layout of tensor cores"
        case ops.AccumulateOp():
            reducer = op.result.reducer
            scalars = [identity.dtype for identity in reducer.identities] * (1 + op.is_dot)
            if elements not in ([reducer, reducer], [reducer, *scalars]):
                yield f"{reducer.name} does not take these operands"
        case ops.ReduceOp() | ops.ScanOp() | ops.AbsorbOp():
            if not isinstance(elements[0], Reducer) or any(
                each.element != elements[0] for each in (*op.operands, *op.results)
            ):
                yield "its operands and results must be states of one reducer"
        case ops.AwaitOp():
            if [each.element for each in op.results] != elements:
                yield "it changes the type of the elements"
        case ops.PackOp() | ops.InsertOp() | ops.CopyOp() | ops.ExchangeOp() | ops.OrderOp():
            if any(each.element != elements[0] for each in (*op.operands, *op.results)):
                yield "it changes the type of the elements"
        case ops.LoopOp():
            if any([each.element for each in values] != elements for values in (op.carries, op.nexts, op.results)):
                yield "the type of a carry changes"
    if isinstance(op, ops.WhileOp | ops.ExitOp | ops.BranchOp) and elements[:1] != [BOOL]:
        yield "its condition is no boolean"


def _access_problems(op: ops.LoadOp | ops.StoreOp) -> Iterable[str]:
    memory, moved = op.operands[0], op.result if isinstance(op, ops.LoadOp) else op.operands[1]
    if memory.space is Space.REGISTERS or not memory.layout.at(Level.ADDRESS):
        yield f"{memory} has no addresses"
    if moved.element != memory.element or moved.is_packed != bool(op.chunks):
        yield f"{moved} does not lie in registers as {memory} does in memory"
    for chunk in op.chunks:
        if chunk.offset + chunk.width > moved.layout.digits[-1].var.extent:
            yield f"a chunk is outside the vectors of {moved}"
        if (op.index + chunk.offset).residue(chunk.width) != 0:
            yield "a chunk is not aligned"
