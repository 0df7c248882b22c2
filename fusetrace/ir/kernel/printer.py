"""The kernel IR as text, one line for each op: `%v3: f32[x_thread<128, x_element<4] = exp %v2`."""

from collections.abc import Iterable, Iterator

from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Guard
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.values import Space, Value


def format_ops(body: Iterable[ops.KernelOp], indent: str = "") -> Iterator[tuple[str, ops.KernelOp]]:
    """Each line, with the op that it belongs to."""
    for op in body:
        results = f"{', '.join(map(typed, op.results))} = " if op.results else ""
        yield f"{indent}{results}{_expression(op)}{_conditions(op)}{':' * isinstance(op, ops.RegionOp)}", op
        if isinstance(op, ops.RegionOp):
            yield from format_ops(op.body, indent + "  ")
        if isinstance(op, ops.LoopOp | ops.ArmOp) and op.nexts:
            yield f"{indent}  next {_listed(op.nexts)}", op


def typed(value: Value) -> str:
    element = value.element if isinstance(value.element, DType) else f"state<{value.element.name}>"
    space = "" if value.space is Space.REGISTERS else f" in {value.space.value}"
    ring = f", in {value.ring.slots} slots" if value.ring else ""
    return (
        f"{value}: {'packed ' * value.is_packed}{'swizzled ' * bool(value.tile)}{element}[{value.layout}]{space}{ring}"
    )


def _expression(op: ops.KernelOp) -> str:
    operands = _listed(op.operands)
    match op:
        case ops.UnsetOp():
            return "unset"
        case ops.ConstantOp():
            return (
                f"constant {op.result.element.from_bits(op.bits)!s}"
                if isinstance(op.result.element, DType)
                else "identity"
            )
        case ops.IotaOp():
            return f"iota {op.index}"
        case ops.MaskOp():
            return "mask"
        case ops.PositionOp():
            return f"position {operands} below {op.limit}"
        case ops.PairOp():
            operands += (
                f"[{op.bits.element}], {op.bits.width} bits from {op.bits.shift}, plus {op.least}," if op.bits else ""
            )
            return f"{op.op} {operands} in pairs along {op.digit.var}"
        case ops.MapOp():
            return f"{op.op}{list(op.attrs) if op.attrs else ''} {operands}{' unrounded' * (not op.is_rounded)}"
        case ops.ExtractOp():
            return f"extract {operands}[{op.index}{':' * op.result.is_packed}]"
        case ops.InsertOp():
            return "insert " + _listed(f"{each} at {at}" for each, at in zip(op.operands, op.offsets, strict=True))
        case ops.PackOp():
            return f"{'round and ' * op.rounds}pack {operands}"
        case ops.ExchangeOp():
            return f"exchange the words of {operands} with {op.digit}"
        case ops.OrderOp():
            return f"order the elements of {operands} that are {op.distance} apart"
        case ops.LoadOp():
            return f"load {op.operands[0]}[{op.index}]{_chunks(op.chunks)}" + "".join(
                f" or {each}" for each in op.operands[1:]
            )
        case ops.StoreOp():
            return _store(op)
        case ops.CopyOp():
            return f"copy {op.operands[-1]}" + f" into {op.operands[0]}" * (not op.results)
        case ops.AsyncCopyOp():
            return f"start copy {op.operands[1]}[{op.index}] into {op.operands[0]}[{op.address}]"
        case ops.BoxCopyOp():
            return f"start copy box {op.operands[1]}({_listed(op.coordinates)}) into {op.operands[0]}[{op.index}]"
        case ops.DotOp():
            sums, left, right = op.operands
            return f"{'start ' * bool(op.warpgroup_columns)}dot {left}[{op.row}:], {right}[{op.column}:] onto {sums}"
        case ops.AwaitOp():
            return f"await {operands or f'all but {op.pending}'}"
        case ops.RingOp():
            state = "empty" if op.fills == isinstance(op, ops.AcquireOp) else "full"
            return f"{'acquire' if isinstance(op, ops.AcquireOp) else 'release'} {state} {op.ring.name}"
        case ops.OpenRingOp():
            return f"open {op.ring.name} for {op.fillers} fillers and {op.drainers} drainers"
        case ops.TeamOp():
            registers = f", with {op.registers} registers" * bool(op.registers)
            return f"team {op.name} of {op.digit} from {op.first}{registers}"
        case ops.TileLoopOp():
            counts = _listed(f"{digit.var}<{count}" for digit, count in op.counts) or "one"
            return f"tiles {counts}" + f" in bands of {op.band}" * (op.band > 1)
        case ops.FoldOp():
            return _fold(op)
        case ops.AbsorbOp():
            return f"absorb {op.operands[1]} into {op.operands[0]}"
        case ops.UnrolledOp():
            return f"unrolled {op.digit}"
        case ops.LoopOp():
            carries = _listed(f"{carry} = {first}" for carry, first in zip(op.carries, op.operands, strict=True))
            limit = f" while {op.carries[0]}" if isinstance(op, ops.WhileOp) else f"<{op.trips or op.digit.var.extent}"
            head = f"loop {op.digit.var}{limit}"
            return head + f" carrying {carries}" * bool(carries) + f" at depth {op.depth}" * (op.depth > 1)
        case ops.BranchOp():
            return f"branch on {operands}"
        case ops.ArmOp():
            return "arm"
        case ops.ExitOp():
            return f"exit if {operands}"
        case ops.PhaseOp():
            uses = dict.fromkeys(f"{'writes' if use.writes else 'reads'} {use.array}" for use in op.uses)
            return f"phase that {_listed(uses)}"
        case ops.BarrierOp():
            return f"barrier {op.scope.value}"
        case ops.FenceOp():
            return f"fence {operands or 'loads'}"
    return f"{type(op).__name__} {operands}"


def _store(op: ops.StoreOp) -> str:
    memory, stored, *masks = op.operands
    verb = "store" if op.combiner is None else "combine atomically" if op.is_atomic else "combine"
    rank = f" of rank {op.rank}" if memory.space is Space.CLUSTER else ""
    partial = f", or its elements with {_all(op.partial.exists)}" if op.partial else ""
    where = "".join(f" where {mask}" for mask in masks)
    return f"{verb} {stored} into {memory}[{op.index}]{rank}{_chunks(op.chunks)}{partial}{where}"


def _fold(op: ops.FoldOp) -> str:
    over = f" over {_listed(op.over)}" if op.over else ""
    first, *others = op.operands
    if isinstance(op, ops.AccumulateOp):
        return f"accumulate {(' * ' if op.is_dot else ', ').join(map(str, others))} into {first}{over}"
    place = f"[{op.index}:]" if first.is_in_shared_memory else ""
    start = f" from {_listed(others)}" if others else ""
    via = f" via {op.via.value}" if isinstance(op, ops.ReduceOp | ops.ScanOp) and op.via else ""
    return f"{'scan' if isinstance(op, ops.ScanOp) else 'reduce'} {first}{place}{over}{start}{via}"


def _conditions(op: ops.KernelOp) -> str:
    if isinstance(op, ops.RegionOp):
        return f" while {_all(op.guards)}" if op.guards else ""
    if not isinstance(op, ops.IndexedOp):
        return ""
    return f" if {_all(op.guards)}" * bool(op.guards) + "".join(f", {var} = {value}" for var, value in op.positions)


def _chunks(chunks: tuple[ops.Chunk, ...]) -> str:
    return " by " + " + ".join(str(chunk.width) for chunk in chunks) if chunks else ""


def _all(guards: Iterable[Guard]) -> str:
    return " and ".join(map(str, guards))


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
