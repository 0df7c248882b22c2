"""Prints a routine as a CUDA device function. All that it does has been decided by then."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusetrace.codegen.functions import combiner_name, reducer_name
from fusetrace.codegen.indices import IndexPrinter, digit_of
from fusetrace.codegen.scalar import expression, literal
from fusetrace.codegen.teams import open_ring, ring_calls, team_branch, tile_loop
from fusetrace.codegen.tensor_cores import dot_function, operand_type
from fusetrace.codegen.text import block, indented, when
from fusetrace.codegen.variables import Path, Variable, Variables, is_spelt_out, updated_pairs, updates_point_by_point
from fusetrace.ir.dtypes import BF16, F16, F32, F64, I32, U32, U64, DType
from fusetrace.ir.index import Index, Var, constant
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.kernel.values import Digit, Level, Space, Value, point_number, volume
from fusetrace.ir.nodes import Source, plain_monoid
from fusetrace.ir.tensor_cores import WARPGROUP

_ADDED_ATOMICALLY = (F16, BF16, F32, F64, I32, U32, U64)
_BARRIERS = {
    ops.Scope.BLOCK: "__syncthreads",
    ops.Scope.CLUSTER: "cluster_sync",
    ops.Scope.CLUSTER_ARRIVE: "cluster_arrive",
    ops.Scope.CLUSTER_WAIT: "cluster_wait",
}


def parameters(routine: Routine) -> list[tuple[str, str]]:
    """The type and name of each pointer that its function takes."""
    inputs = [(f"const {value.dtype}::storage*", value.name) for _, value in routine.inputs]
    return inputs + [(f"{value.dtype}::storage*", value.name) for value in routine.outputs]


def define_routine(name: str, routine: Routine) -> Iterator[str]:
    """The function takes the number of its block, then the size if it has one, and then its arrays."""
    numbers = ["block", *([routine.grid.size[0].name] if routine.grid.size else [])]
    counts = ", ".join(f"const {routine.index_type.register} {number}" for number in numbers)
    # The compiler may keep what it has read through a restricted pointer, even across a barrier.
    shared = {output.name for output in routine.outputs if output.is_phased or output == routine.grid.barrier}
    arrays = "".join(
        f",\n    {kind} {'__restrict__ ' * (each not in shared)}{each}" for kind, each in parameters(routine)
    )
    arrays += ",\n    const TensorMap* maps" * bool(routine.tensor_maps)
    yield from (f"// {line}" for line in routine.summary)
    yield f"DEVICE void {name}({counts}{arrays}) {{"
    yield from indented(_Printer(routine).lines())
    yield "}\n"


def uses_atomic_add(op: ops.StoreOp) -> bool:
    is_sum = op.combiner is not None and plain_monoid(op.combiner) == "add"
    return op.is_atomic and is_sum and op.operands[0].dtype in _ADDED_ATOMICALLY


def quoted(source: Source) -> str:
    """One comment line. Nothing in the user's text can end it early, or continue it onto the next line."""
    name = source.file.replace("\\", "/").rpartition("/")[2]
    text = f"{name}:{source.line} `{source.text.strip()[:160]}`"
    return "// " + "".join(char if " " <= char <= "~" else char.encode("unicode_escape").decode() for char in text)


class _Printer:
    def __init__(self, routine: Routine) -> None:
        self._routine, self._counter = routine, routine.index_type.register
        self._variables = Variables(routine.body)
        loops = (op.digit for op in ops.walk(routine.body) if isinstance(op, ops.UnrolledOp))
        vectors = {digit.var for digit in loops if digit.level is Level.REGISTER}
        self._indices = IndexPrinter(routine.grid.size[0] if routine.grid.size else None, vectors)
        self._undeclared: set[Value] = set()
        """The results of the present op that its first assignment declares."""
        self._team: ops.TeamOp | None = None

    def lines(self) -> Iterator[str]:
        grid, index = self._routine.grid, self._indices.index
        has_teams = isinstance(self._routine.body[-1], ops.TeamOp)
        yield (
            "const int warp = warp_number();"
            if has_teams
            else f"const {self._counter} {grid.thread.var} = threadIdx.x;"
        )
        for digit in grid.digits:
            whole = grid.thread.var if digit.level is Level.THREAD else Var("block", grid.blocks)
            yield f"const {self._counter} {digit.var} = {index(digit_of(whole, digit))};"
        for var, first, second in grid.minima:
            yield f"const {self._counter} {var} = {index(first)} < {index(second)} ? {index(first)} : {index(second)};"
        for value, offset in self._routine.allocations:
            yield f"auto* {value.name} = ({_stored_type(value)}*)(smem + {offset});"
        if grid.barrier:
            yield f"GridBarrier grid{{{grid.barrier.name}}};"
        yield from self._region(self._routine.body, ())

    # Variables

    def _text(self, value: Value) -> str:
        """The value's element at the present point of the loops."""
        match self._variables.spelt_out.get(value):
            case ops.ConstantOp(bits=bits):
                is_scalar = isinstance(value.element, DType)
                return literal(bits, value.dtype) if is_scalar else f"{reducer_name(value.reducer)}::identity()"
            case ops.ExtractOp(operands=(vectors,), index=index) if vectors.is_packed:
                return f"{self._name(vectors)}[{self._indices.index(self._vector_start(vectors) + index)}]"
            case ops.ExtractOp(operands=(states,), index=index):
                return f"{self._text(states)}.v{index.constant}"
            case ops.MapOp(operands=(operand,)):
                return self._text(operand)
        dimensions = self._variables.of[value].dimensions
        if value.is_packed:
            return f"{self._name(value)}[{self._indices.index(point_number(dimensions))}]"
        return self._name(value) + _subscripts(dimensions)

    def _name(self, value: Value) -> str:
        return self._variables.of[value].value.name

    def _array(self, array: Value) -> str:
        """In a ring, the copy in the slot that was acquired last."""
        return f"{array.name} + {array.ring.name}.slot * {volume(array.layout.digits)}" if array.ring else array.name

    def _address(self, array: Value, indices: IndexPrinter, index: Index) -> str:
        return f"swizzled<{array.dtype}>({indices.index(index)})" if array.tile else indices.index(index)

    def _vector_start(self, pack: Value) -> Index:
        *outer, element = self._variables.of[pack].dimensions
        return point_number(outer) * element.var.extent

    def _row(self, vectors: Value) -> str:
        """The array of the present vector's elements."""
        return self._name(vectors) + _subscripts(self._variables.of[vectors].dimensions[:-1])

    def _declare(self, variable: Variable, op: ops.KernelOp) -> Iterator[str]:
        value, dimensions, first = variable.value, variable.dimensions, variable.first
        if first and isinstance(self._variables.spelt_out.get(first), ops.UnsetOp):
            first = None
        if value.is_packed and isinstance(op, ops.PackOp) and dimensions:
            self._undeclared.add(value)
        elif value.is_packed:
            yield f"Pack<{value.dtype}, {volume(dimensions)}> {value.name} = {self._name(first) if first else '{}'};"
        elif dimensions:
            extents = "".join(f"[{digit.var.extent}]" for digit in dimensions)
            yield f"{_register_type(value)} {value.name}{extents}{' = {}' * (value in self._variables.inserted)};"
            yield from self._copy(value, first) if first else ()
        elif first:
            yield f"{_register_type(value)} {value.name} = {self._text(first)};"
        elif value in op.results and not isinstance(op, ops.RegionOp):
            self._undeclared.add(value)
        else:
            yield f"{_register_type(value)} {value.name};"

    def _assign(self, value: Value, text: str, *, is_final: bool = True) -> str:
        if value not in self._undeclared:
            return f"{self._text(value)} = {text};"
        self._undeclared.remove(value)
        is_constant = is_final and not self._variables.of[value].is_reassigned
        return f"{'const ' * is_constant}{_register_type(value)} {value.name} = {text};"

    def _copy(self, target: Value, source: Value) -> Iterator[str]:
        """All of the target's elements."""
        if self._variables.of.get(source) is self._variables.of[target]:
            return
        if target.is_packed:
            yield f"{self._name(target)} = {self._name(source)};"
        else:
            yield from self._loops(target.layout.in_thread, [f"{self._text(target)} = {self._text(source)};"])

    def _indices_of(self, op: ops.IndexedOp) -> IndexPrinter:
        """A position is widened first, so that no product with a stride overflows."""
        wide = self._routine.index_type
        spellings = {
            var: f"({wide.register})" * (value.dtype != wide) + self._text(value) for var, value in op.positions
        }
        return replace(self._indices, spellings=spellings) if spellings else self._indices

    # Control

    def _region(self, body: Sequence[ops.KernelOp], outer: Path) -> Iterator[str]:
        last_quoted = None
        for number, op in enumerate(body):
            if is_spelt_out(op) or isinstance(op, ops.PhaseOp):
                continue
            if op.source and op.source != last_quoted:
                yield quoted(last_quoted := op.source)
            for variable in self._variables.declared_at.get((*outer, number), ()):
                yield from self._declare(variable, op)
            if isinstance(op, ops.RegionOp):
                yield from self._loop(op, (*outer, number))
                last_quoted = None
            else:
                yield from self._op(op)

    def _loop(self, op: ops.RegionOp, path: Path) -> Iterator[str]:
        if isinstance(op, ops.TeamOp):
            self._team = op
            yield from team_branch(op, self._routine, self._region(op.body, path))
            return
        if isinstance(op, ops.BranchOp):
            first, second = (self._arm(op, number, path) for number in range(2))
            taken = block(f"if ({self._text(op.operands[0])})", first)
            yield from taken[:-1] + block("} else", second) if second else taken
            return
        var, condition, body = op.digit.var, self._indices.condition(op.guards), list(self._region(op.body, path))
        if isinstance(op, ops.TileLoopOp):
            yield from tile_loop(op, self._counter, self._indices, body)
            return
        if isinstance(op, ops.UnrolledOp):
            yield from self._loops([op.digit], [f"if (!({condition})) break;"] * bool(condition) + body)
            return
        assert isinstance(op, ops.LoopOp)
        body += [line for pair in zip(op.carries, op.nexts, strict=True) for line in self._copy(*pair)]
        yield f"#pragma unroll {op.unroll}"
        if isinstance(op, ops.WhileOp):
            yield from block(f"while ({self._text(op.carries[0])})", body)
            return
        condition = condition or f"{var} < {self._text(op.trips) if op.trips else var.extent}"
        yield from block(f"for ({self._counter} {var} = 0; {condition}; ++{var})", body)

    def _arm(self, branch: ops.BranchOp, number: int, path: Path) -> list[str]:
        arm = branch.body[number]
        assert isinstance(arm, ops.ArmOp)
        lines = list(self._region(arm.body, (*path, number)))
        return lines + [line for pair in zip(branch.results, arm.nexts, strict=True) for line in self._copy(*pair)]

    def _loops(self, digits: Sequence[Digit], body: Iterable[str]) -> list[str]:
        lines = list(body)
        for var in (digit.var for digit in reversed(digits)):
            lines = [
                "#pragma unroll",
                *block(f"for ({self._counter} {var} = 0; {var} < {var.extent}; ++{var})", lines),
            ]
        return lines

    # Ops

    def _op(self, op: ops.KernelOp) -> Iterable[str]:
        match op:
            case ops.PairOp():
                return [self._in_pairs(op)]
            case ops.MapOp():
                operands, dtypes = [self._text(each) for each in op.operands], [each.dtype for each in op.operands]
                text = expression(op.op, operands, dtypes, op.result.dtype, op.attrs, rounded=op.is_rounded)
                return [self._assign(op.result, text)]
            case ops.IotaOp():
                return [self._assign(op.result, self._indices_of(op).index(op.index))]
            case ops.MaskOp():
                return [self._assign(op.result, self._indices_of(op).condition(op.guards) or "true")]
            case ops.PositionOp():
                operand = self._text(op.operands[0])
                # ptxas miscompiles some clamps that test in the other order; see `runtime.miscompiles`.
                return [
                    self._assign(op.result, f"{operand} >= {op.limit} ? {op.limit - 1} : {operand} < 0 ? 0 : {operand}")
                ]
            case ops.ExtractOp():
                index, span = self._indices_of(op).index, op.result.layout.digits[-1].var.extent - op.alignment
                arguments = f"{self._name(op.result)}, {index(self._vector_start(op.result))}, {index(op.index)}"
                return [f"realign<{op.alignment}, {span}>({arguments});"]
            case ops.InsertOp():
                pairs = zip(op.offsets, op.operands, strict=True)
                return [
                    f"{self._row(op.result)}[{self._indices.index(at)}] = {self._text(each)};" for at, each in pairs
                ]
            case ops.PackOp():
                return [self._pack(op)]
            case ops.ExchangeOp():
                return [f"{self._name(op.result)} = exchanged_in_quads({self._name(op.operands[0])});"]
            case ops.OrderOp():
                return [f"order_pairs<{op.distance}>({self._name(op.result)});"]
            case ops.ExitOp():
                return when(self._text(op.operands[0]), ["return;"])
            case ops.LoadOp():
                return self._load(op)
            case ops.StoreOp():
                return self._store(op)
            case ops.CopyOp():
                stash, pack = (*op.operands, *op.results)
                step, saves = (
                    self._indices.index(point_number(stash.layout.at(Level.STEP))),
                    str(not op.results).lower(),
                )
                return [f"stash<{self._routine.grid.threads}, {saves}>({self._name(pack)}, {stash.name}, {step});"]
            case ops.AccumulateOp():
                return self._accumulate(op)
            case ops.AbsorbOp():
                return [*self._start_updates(op), *when(self._indices.condition(op.guards), self._absorb(*op.results))]
            case ops.ReduceOp():
                return self._reduce(op)
            case ops.ScanOp():
                return self._scan(op)
            case ops.AsyncCopyOp() | ops.BoxCopyOp():
                return self._start_copy(op)
            case ops.DotOp() | ops.AwaitOp():
                return self._dot(op)
            case ops.OpenRingOp():
                return open_ring(op)
            case ops.AcquireOp() | ops.ReleaseOp():
                return when(self._indices.condition(op.guards), ring_calls(op))
            case ops.BarrierOp(scope=ops.Scope.GRID):
                return ["grid_sync(grid);"]
            case ops.BarrierOp() if self._team:
                return [f"team_barrier({1 + self._team.first // WARPGROUP}, {self._team.digit.var.extent});"]
            case ops.BarrierOp():
                return [f"{_BARRIERS[op.scope]}();"]
            case ops.FenceOp():
                return [f"{self._name(pack)}.stay_packed();" for pack in op.operands] or ["issue_loads();"]
        raise TypeError(f"there is no CUDA C for a {type(op).__name__}")

    def _in_pairs(self, op: ops.PairOp) -> str:
        place, function, kind = f"[&](int {op.digit.var})", f"{op.op}_pair", "float"
        if op.least is not None:
            function, kind = f"from_7_bits_pair<{op.least}>", "int"
        if op.bits:
            (pack,), index = op.operands, self._indices.index
            function = "from_signed_bytes" if op.bits.is_signed else f"from_fields<{op.bits.width}, {op.least}>"
            element = self._vector_start(pack) + op.bits.element
            texts = [f"halves_at({self._name(pack)}, {index(element)}, {index(op.bits.shift)})"]
        else:
            texts = list(map(self._text, op.operands))
        operands = [f"{place} -> {kind} {{ return {text}; }}" for text in texts]
        result = f"{place} -> float& {{ return {self._text(op.result)}; }}"
        return f"in_pairs<{op.digit.var.extent}, {function}>({result}, {', '.join(operands)});"

    def _pack(self, op: ops.PackOp) -> str:
        (operand,), pack = op.operands, op.result
        if pack in self._undeclared:
            self._undeclared.remove(pack)
            return (
                f"const auto {pack.name} = {'rounded' if op.rounds else 'packed'}<{pack.dtype}>({self._row(operand)});"
            )
        place = self._indices.index(point_number(self._variables.of[pack].dimensions))
        return f"{self._name(pack)}.set({place}, {self._text(operand)});"

    def _load(self, op: ops.LoadOp) -> list[str]:
        indices, pack, calls = self._indices_of(op), op.result, []
        if not op.chunks:
            text = f"load_scalar<{pack.dtype}>({op.operands[0].name}, {indices.index(op.index)})"
            condition = indices.condition(op.guards)
            return [self._assign(pack, f"{condition} ? {text} : {literal(0, pack.dtype)}" if condition else text)]
        for offset, width, may_overrun in op.chunks:
            target = f"{self._name(pack)}, {indices.index(self._vector_start(pack) + offset)}"
            address = self._address(op.operands[0], indices, op.index + offset)
            arguments = f"{target}, {self._array(op.operands[0])}, {address}"
            if may_overrun:
                calls.append(f"load_within<{width}>({arguments}, {indices.index(op.size)});")
            else:
                calls.append(f"load<{width}>({arguments});")
        return when(indices.condition(op.guards), calls)

    def _store(self, op: ops.StoreOp) -> list[str]:
        indices, (memory, stored, *masks) = self._indices_of(op), op.operands
        condition = " && ".join(filter(None, [*map(self._text, masks), indices.condition(op.guards)]))
        if not stored.is_packed and isinstance(stored.element, DType):
            place, scalar = f"{memory.name}, {indices.index(op.index)}", f"single<{stored.dtype}>({self._text(stored)})"
            return when(condition, [f"{_store_function(op, 1)}({place}, {scalar}, 0);"])
        if not stored.is_packed:
            slot = f"{memory.name}[{indices.index(op.index)}]"
            slot = f"*cluster_peer(&{slot}, {indices.index(op.rank)})" if memory.space is Space.CLUSTER else slot
            return when(condition, [f"{slot} = {_stored_type(memory)}::of({self._text(stored)});"])

        def write(offset: Index, width: int) -> str:
            source = f"{self._name(stored)}, {indices.index(self._vector_start(stored) + offset)}"
            target = f"{self._array(memory)}, {self._address(memory, indices, op.index + offset)}"
            return f"{_store_function(op, width)}({target}, {source});"

        lines = [write(constant(chunk.offset), chunk.width) for chunk in op.chunks]
        if op.partial:
            singles = when(indices.condition(op.partial.exists), [write(offset, 1) for offset in op.partial.offsets])
            whole = block(f"if ({indices.condition(op.partial.is_whole)})", lines)
            lines = [*whole[:-1], *block("} else", self._loops(op.partial.digits, singles))]
        return when(condition, lines)

    # Matrix products

    def _start_copy(self, op: ops.AsyncCopyOp | ops.BoxCopyOp) -> list[str]:
        (tile, source), indices = op.operands, self._indices_of(op)
        index, condition = indices.index, indices.condition(op.guards)
        if isinstance(op, ops.AsyncCopyOp):
            target = f"shared_address({self._array(tile)} + {self._address(tile, self._indices, op.address)})"
            return [f"copy_async({target}, {source.name} + ({index(op.index)}), {condition or 'true'});"]
        assert tile.ring is not None
        nbytes, ring = math.prod(op.tensor_map.box) * op.tensor_map.dtype.bits // 8, tile.ring.name
        target = f"{self._array(tile)} + {index(op.index)}, maps[{self._routine.tensor_maps.index(op.tensor_map)}]"
        coordinates = ", ".join(map(index, op.coordinates))
        return when(condition, [f"fetch_box<{nbytes}>({target}, {ring}.full({ring}.slot), {coordinates});"])

    def _dot(self, op: ops.DotOp | ops.AwaitOp) -> list[str]:
        sums = [f"&{self._name(result)}[0][0][0][0]" for result in op.results]
        if isinstance(op, ops.AwaitOp):
            counts = (volume(result.layout.in_thread) for result in op.results)
            pins = (f"pin_sums<{count}>({each});" for count, each in zip(counts, sums, strict=True))
            return [f"wgmma_wait<{op.pending}>();", *pins]
        arguments = []
        for value, line, is_flipped in zip(op.operands[1:], (op.row, op.column), op.flipped, strict=True):
            if value.tile:
                place = f"shared_address({self._array(value)}), int({self._indices.index(line)})"
                arguments.append(f"{operand_type(value.tile.flipped if is_flipped else value.tile)}{{{place}}}")
            else:
                arguments.append(f"Fragments<{op.operands[2].dtype}, {op.depth}>(&{self._name(value)}[0][0][0][0])")
        if op.warpgroup_columns:
            never = any(guard.never for guard in op.guards)
            arguments.append("false" if never else self._indices.condition(op.guards) or "true")
        return [f"{dot_function(op)}({sums[0]}, {', '.join(arguments)});"]

    # Folds

    def _start_updates(self, op: ops.KernelOp) -> list[str]:
        """Sets the results that have variables of their own to the operands that they start as."""
        pairs = updated_pairs(op) if updates_point_by_point(op) else []
        own = [(new, old) for new, old in pairs if self._variables.of.get(old) is not self._variables.of[new]]
        return [self._assign(new, self._text(old)) for new, old in own]

    def _accumulate(self, op: ops.AccumulateOp) -> list[str]:
        lines = self._start_updates(op)
        reducer, state, condition = (
            reducer_name(op.result.reducer),
            self._text(op.result),
            self._indices.condition(op.guards),
        )
        parts = ", ".join(map(self._text, op.operands[1:]))
        element = f"{{{parts}}}" if isinstance(op.operands[1].element, DType) else parts
        if op.is_dot:
            return lines + when(
                condition, [f"{state}.v0 = fma{'f' * (op.operands[1].dtype == F32)}({parts}, {state}.v0);"]
            )
        if op.is_ascending:
            return lines + when(condition, [f"{state} = {reducer}::combine_ascending({state}, {element});"])
        if condition and (len(op.operands) > 2 or op.results[1:]):
            # Too long to be predicated: a branch for every element would cost more than taking in the identity.
            condition, element = "", f"{condition} ? {reducer}::State{element} : {reducer}::identity()"
        lines += when(condition, [f"{state} = {reducer}::combine({state}, {element});"])
        return lines + [self._assign(prefixes, state) for prefixes in op.results[1:]]

    def _absorb(self, total: Value, rest: Value) -> list[str]:
        reducer, into, moved = reducer_name(total.reducer), self._text(total), self._text(rest)
        if total.reducer.is_sum:
            return [f"absorb({into}.v0, {moved}.v0);"]
        return [f"{into} = {reducer}::combine({into}, {moved});", f"{moved} = {reducer}::identity();"]

    def _reduce(self, op: ops.ReduceOp) -> list[str]:
        reducer, operand = reducer_name(op.result.reducer), op.operands[0]
        if op.via is ops.Via.SHUFFLES:
            text = self._text(operand)
            for digit in op.over:
                text = f"warp_fold<{reducer}, {digit.stride}, {digit.var.extent}>({text})"
            return [self._assign(op.result, text)]
        (digit,), slots = op.over, f"&{operand.name}[{self._indices.index(op.index)}]"
        if op.via is ops.Via.SLOTS_BY_WARP:
            text = f"warp_fold_slots<{reducer}, {digit.var.extent}>({slots})"
        else:
            text = f"fold_slots<{reducer}, {digit.var.extent}, {digit.stride}>({slots})"
        condition = self._indices.condition(op.guards)
        return [self._assign(op.result, f"{condition} ? {text} : {reducer}::identity()" if condition else text)]

    def _scan(self, op: ops.ScanOp) -> list[str]:
        reducer, operand, (starts, total, *errors) = reducer_name(op.result.reducer), op.operands[0], op.results
        if op.via is ops.Via.SHUFFLES:
            (digit,), copying = op.over, self._assign(total, self._text(operand), is_final=False)
            return [
                copying,
                self._assign(starts, f"warp_scan<{reducer}, {digit.stride}, {digit.var.extent}>({self._text(total)})"),
            ]
        carry, index = self._text(total), self._indices.index

        def scanning_into(state: str) -> str:
            slots = f"&{operand.name}[{index(op.index)}]"
            return f"scan_slots<{reducer}, {op.over[-1].var.extent}>({state}, {slots}, {index(op.own)})"

        if op.via is ops.Via.REGISTERS:
            lines, added = [self._assign(starts, carry)], self._text(operand)
        elif errors:
            added = f"{starts.name}_sum"
            lines = [
                f"auto {added} = {reducer}::identity();",
                self._assign(starts, f"{reducer}::combine({carry}, {scanning_into(added)})"),
            ]
        else:
            return [self._assign(starts, scanning_into(carry))]
        into = self._text(errors[0]) if errors else carry
        lines.append(f"{into} = {reducer}::combine({into}, {added});")
        return lines + (self._absorb(total, errors[0]) if errors else [])


def _store_function(op: ops.StoreOp, width: int) -> str:
    if op.combiner is None:
        return f"store<{width}>"
    if uses_atomic_add(op):
        return f"atomic_add<{width}>"
    return f"{'atomic_combine' if op.is_atomic else 'combine_in_place'}<{width}, {combiner_name(op.combiner)}>"


def _register_type(value: Value) -> str:
    return value.element.register if isinstance(value.element, DType) else f"{reducer_name(value.element)}::State"


def _stored_type(value: Value) -> str:
    if value.is_per_thread:
        return "unsigned"
    return f"{value.element}::storage" if isinstance(value.element, DType) else f"Slot<{reducer_name(value.element)}>"


def _subscripts(digits: Iterable[Digit]) -> str:
    return "".join(f"[{digit.var}]" for digit in digits)
