"""One phase: the work from one fold's end to the next's. Its loads come first, and then its unrolled loop nests."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusetrace.ir.addressed import VectorAccess
from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.index import Guard, Var
from fusetrace.ir.kernel.ops import (
    FenceOp,
    InsertOp,
    IotaOp,
    KernelOp,
    MapOp,
    MaskOp,
    PackOp,
    PositionOp,
    UnrolledOp,
    unrolled,
)
from fusetrace.ir.kernel.values import Level, Value, volume
from fusetrace.ir.nodes import position_var
from fusetrace.ir.section import (
    Coordinate,
    FoldValue,
    Indexed,
    Inside,
    Literal,
    Load,
    MapValue,
    Position,
    ScatterStore,
    Store,
)
from fusetrace.passes.lower.context import Context, Place
from fusetrace.passes.lower.folds import FoldLowering
from fusetrace.passes.lower.memory import Positions, load, loaded_layout, realigned, store
from fusetrace.passes.recomputation import is_cheaper_than_a_register
from fusetrace.passes.schedule.keep import row_values, shared_loads

Sink = VectorAccess | FoldLowering
"""What a phase computes values for: a store, or a family of folds."""

_MOST_EARLY_REGISTERS = 16
"""For weights that are loaded before a fold's end. More would cost occupancy."""

_NestKey = tuple[int, tuple[Var, ...]]
"""How many loads deep its operands are, and its loop variables."""


@dataclass
class _Nest:
    saved: list[int] = field(default_factory=list)
    """The values that it leaves in registers for later nests."""
    sinks: list[Sink] = field(default_factory=list)


class Phases:
    def __init__(self, context: Context) -> None:
        self.context, self.values = context, context.section.values
        self._vectors = {value_id: vector for vector in context.addressed.vectors for value_id, _ in vector.members}
        self._kept = frozenset(context.schedule.kept)
        broadcast = context.addressed.scheduled.broadcast
        self._shared_loads = shared_loads(broadcast)
        self._dropped = row_values(broadcast) - self._kept
        """The values of a row that do not outlast their phase."""
        self._uses = Counter(operand for value in self.values for operand in value.operands)

    def members(self, sink: Sink) -> list[int]:
        return list(sink.value_ids) if isinstance(sink, FoldLowering) else [value_id for value_id, _ in sink.members]

    def operands(self, sink: Sink) -> list[int]:
        return self._data(sink) + self._placement(sink)

    def _data(self, sink: Sink) -> list[int]:
        """What the sink takes in at each point."""
        if isinstance(sink, FoldLowering):
            return list(sink.operands)
        data: list[int] = []
        for member in self.members(sink):
            unrounded = self._unrounded(member)
            data += self.values[member].operands[:1] if unrounded is None else unrounded.operands
        return data

    def _placement(self, sink: Sink) -> list[int]:
        """For a scatter: whether a vector is written, and then its positions. All its elements share them."""
        return [] if isinstance(sink, FoldLowering) else list(self.values[sink.members[0][0]].operands[1:])

    def _unrounded(self, store_id: int) -> MapValue | None:
        """The op whose rounding the store can do itself, while it packs."""
        operand, levels = self.values[store_id].operands[0], self.context.addressed.levels
        value = self.values[operand]
        is_only_stored = self._uses[operand] == 1 and levels[operand] == levels[store_id]
        if not (isinstance(value, MapValue) and value.dtype.is_float and value.dtype.bits < 32 and is_only_stored):
            return None
        return value if value.op not in ("select", "bitcast") and operand not in self.context.places else None

    def _is_recomputed(self, value_id: int) -> bool:
        """Whether each loop nest that needs the value computes it, where it could have been left in registers."""
        is_array = bool(self.context.in_thread(value_id))
        return is_array and value_id not in self._kept and is_cheaper_than_a_register(self.context.section, value_id)

    def saved_behind(self, value_ids: Iterable[int]) -> list[int]:
        """These values, with each recomputed one replaced by those that it is computed from."""
        value_ids, places = list(value_ids), self.context.places
        recomputed = self.context.section.upstream(
            value_ids, lambda each: each in places or not self._is_recomputed(each)
        )
        used = (*value_ids, *(operand for each in recomputed for operand in self.values[each].operands))
        return [value_id for value_id in used if value_id not in recomputed]

    def phase(self, sinks: Sequence[Sink], wanted: Collection[int] = ()) -> list[KernelOp]:
        """Feeds the sinks, and leaves the `wanted` values in registers. Every fold behind them must be finished."""
        context, places = self.context, self.context.places
        roots = [*wanted, *(operand for sink in sinks for operand in self.operands(sink))]
        needed = context.section.upstream(roots, places.__contains__)
        body = self._keep_packed([*roots, *(operand for each in needed for operand in self.values[each].operands)])

        depths: dict[int, int] = defaultdict(int)
        for value_id in needed:
            value = self.values[value_id]
            depths[value_id] = max((depths[operand] for operand in value.operands), default=0) + isinstance(value, Load)
        deepest = max(depths.values(), default=0)
        nests = self._nests(sinks, wanted, needed, depths, deepest)

        earlier = set(places)
        for depth in range(deepest + 1):
            body += self.loads(
                [each for each in needed if isinstance(self.values[each], Load) and depths[each] == depth]
            )
            for key in sorted((key for key in nests if key[0] == depth), key=lambda key: len(key[1])):
                body += self._nest(key[1], nests[key])
        for value_id in (places.keys() - earlier) & self._dropped - set(wanted):
            if context.in_thread(value_id):
                del places[value_id]
        return body

    def _nests(
        self, sinks: Sequence[Sink], wanted: Collection[int], needed: list[int], depths: Mapping[int, int], deepest: int
    ) -> dict[_NestKey, _Nest]:
        """Puts each value in the nest of its own digits. It is saved if another nest or a load needs it."""
        context, values = self.context, self.values
        positions = [
            each for load_id in needed if isinstance(values[load_id], Load) for each in values[load_id].operands
        ]
        # Only what a load waits for needs to be computed before all loads are on their way.
        early = set(context.section.upstream(positions, context.places.__contains__))
        keys = {each: (depths[each] if each in early else deepest, context.in_thread(each)) for each in needed}

        nests: dict[_NestKey, _Nest] = defaultdict(_Nest)
        saved = {*wanted, *(each for each in needed if each in self._kept or not context.in_thread(each))}
        for sink in sinks:
            key = deepest, self._variables(sink)
            nests[key].sinks.append(sink)
            saved.update(each for each in self.saved_behind(self.operands(sink)) if keys.get(each, key) != key)
        for value_id in needed:
            if not self._is_recomputed(value_id):
                is_load, behind = isinstance(values[value_id], Load), self.saved_behind(values[value_id].operands)
                saved.update(each for each in behind if is_load or keys.get(each) != keys[value_id])
        for value_id in needed:
            if value_id in saved and not isinstance(values[value_id], Load):
                nests[keys[value_id]].saved.append(value_id)
        return nests

    def _variables(self, sink: Sink) -> tuple[Var, ...]:
        if isinstance(sink, FoldLowering):
            return sink.in_thread
        return self.context.in_nesting_order(var for each in self.members(sink) for var in self.context.in_thread(each))

    def _keep_packed(self, used: Iterable[int]) -> list[KernelOp]:
        """Narrow values from an earlier phase are unpacked afresh, or NVIDIA's compiler would keep both forms."""
        places = (self.context.places.get(value_id) for value_id in used)
        packs = dict.fromkeys(place.pack for place in places if place and place.pack)
        narrow = tuple(
            pack for pack in packs if volume(pack.layout.in_thread) * pack.dtype.bits > 32 and pack.dtype.bits < 32
        )
        return [FenceOp(operands=narrow)] if narrow else []

    def loads(self, value_ids: Sequence[int]) -> list[KernelOp]:
        """Issues all these loads before it waits for any."""
        context = self.context
        issuing: list[KernelOp] = []
        afterwards: list[KernelOp] = []
        from_afar = 0
        for vector in dict.fromkeys(self._vectors[value_id] for value_id in value_ids):
            first = vector.members[0][0]
            operands = self.values[first].operands
            computing, known = self._compute(operands)
            used = vector.base.variables.union(*(guard.index.variables for guard in vector.guards))
            outer = context.layout(used, map(known.__getitem__, operands))
            name, layout = f"{vector.buffer.name}_data", loaded_layout(vector, outer)
            pack = context.value(name, vector.buffer.dtype, layout, is_packed=True)
            issuing += unrolled(
                outer.in_thread, [*computing, load(context, vector, pack, self._positions(operands, known))]
            )
            if vector.realign:
                computing, known = self._compute(operands)
                loaded, pack = pack, context.like(pack, name)
                shift = realigned(vector, loaded, pack, self._positions(operands, known))
                afterwards += unrolled(outer.in_thread, [*computing, shift])
            afterwards += [context.extract(value_id, pack, offset) for value_id, offset in vector.members]
            # A tile, or a weight that many threads share, is near, and is best loaded where it is used.
            if first not in self._shared_loads and not vector.buffer.is_tile:
                from_afar += volume(outer.in_thread) * len(vector.chunks)
        return issuing + [FenceOp()] * (from_afar > 1) + afterwards

    def load_weights_early(self, sinks: Sequence[Sink]) -> list[KernelOp]:
        """Issues the few loads that the sinks need besides their rows, while the cluster waits for a fold.

        After that wait they would miss in L1, and every warp of the block would stall for them at once.
        """
        context, values = self.context, self.values
        roots = [operand for sink in sinks for operand in self.operands(sink)]
        needed = context.section.upstream(
            roots, lambda each: each in context.places or isinstance(values[each], FoldValue)
        )
        weights = [
            each
            for each in needed
            if each in self._shared_loads and not values[each].operands and not self._vectors[each].buffer.is_tile
        ]
        bits = sum(volume(context.digits_of(context.in_thread(each))) * values[each].dtype.bits for each in weights)
        return [*self.loads(weights), FenceOp()] if 0 < bits <= 32 * _MOST_EARLY_REGISTERS else []

    def _positions(self, value_ids: Iterable[int], known: Mapping[int, Value]) -> Positions:
        pairs = ((value_id, self.values[value_id]) for value_id in value_ids)
        return tuple(
            (position_var(each, value.limit), known[each]) for each, value in pairs if isinstance(value, Position)
        )

    def _compute(self, roots: Sequence[int]) -> tuple[list[KernelOp], dict[int, Value]]:
        """The ops that compute the roots, and the values of the roots and of all that those ops make or use."""
        context, places = self.context, self.context.places
        computed = context.section.upstream(roots, places.__contains__)
        used = (*roots, *(operand for each in computed for operand in self.values[each].operands))
        known = {value_id: places[value_id].value for value_id in used if value_id in places}
        body = []
        for value_id in computed:
            body.append(self._op(value_id, known))
            known[value_id] = body[-1].result
        return body, known

    def _op(self, value_id: int, known: Mapping[int, Value], *, is_rounded: bool = True) -> KernelOp:
        context, value = self.context, self.values[value_id]
        operands = tuple(known[operand] for operand in value.operands)
        varying = (*context.in_thread(value_id), *(value.variables if isinstance(value, Indexed) else ()))
        results = (context.value(f"v{value_id}", value.dtype, context.layout(varying, operands)),)
        match value:
            case MapValue(op=op, attrs=attrs, source=source):
                return MapOp(
                    results=results, operands=operands, op=op, attrs=attrs, is_rounded=is_rounded, source=source
                )
            case Position():
                return PositionOp(results=results, operands=operands, limit=value.limit)
            case Coordinate():
                return IotaOp(results=results, index=value.index, positions=self._positions(value.operands, known))
        assert isinstance(value, Inside), "loads and folds are in place before anything uses them"
        return MaskOp(results=results, guards=value.guards, positions=self._positions(value.operands, known))

    def _nest(self, variables: tuple[Var, ...], nest: _Nest) -> list[KernelOp]:
        body, known = self._compute([*nest.saved, *(each for sink in nest.sinks for each in self._data(sink))])
        following: dict[int, list[KernelOp]] = defaultdict(list)
        """By depth: what comes after the loop over that variable."""
        exits = self._exits(variables, nest)
        for value_id in nest.saved:
            body += self._save(value_id, known[value_id])
        for sink in nest.sinks:
            if isinstance(sink, FoldLowering):
                body.append(sink.take([known[operand] for operand in sink.operands], exits))
                following[0] += sink.end_step()
            else:
                depth = min((variables.index(var) for var in sink.elements), default=len(variables))
                body += self._gather_vectors(sink, variables, known)
                others = [var for var in variables[depth:] if var not in sink.elements]
                following[depth] += unrolled(self.context.digits_of(others), self._store(sink, body[-1].result))
        body += following[len(variables)]
        for depth, digit in reversed(list(enumerate(self.context.digits_of(variables)))):
            guards = tuple(guard for guard, var in exits.items() if var == digit.var)
            body = [UnrolledOp(digit=digit, body=tuple(body), guards=guards), *following[depth]]
        return body

    def _exits(self, variables: tuple[Var, ...], nest: _Nest) -> dict[Guard, Var]:
        """The guards past which a loop over vectors has nothing left to do, each with the variable of that loop.

        Testing them for each element would give a branch for each, and hide from the compiler how many came before.
        """
        folds = [sink for sink in nest.sinks if isinstance(sink, FoldLowering)]
        if nest.saved or not folds or any(fold.is_scan for fold in folds):
            return {}
        exits = {}
        for guard in folds[0].guards:
            var = next((var for var in reversed(variables) if var in guard.index.variables), None)
            if var is None or self.context.digits[var].level is not Level.REGISTER:
                continue
            only_rises = guard.index.low >= guard.start and (guard.index.stride(var) or 0) > 0
            if only_rises and all(guard in sink.guards for sink in nest.sinks):
                exits[guard] = var
        return exits

    def _save(self, value_id: int, value: Value) -> list[KernelOp]:
        """A value that waits for a reduction does so packed."""
        if value_id not in self._kept:
            self.context.places[value_id] = Place(value)
            return []
        pack = self.context.value(f"kept{value_id}", value.element, value.layout, is_packed=True)
        self.context.places[value_id] = Place(pack, pack)
        return [PackOp(results=(pack,), operands=(value,))]

    def _gather_vectors(
        self, vector: VectorAccess, variables: Sequence[Var], known: Mapping[int, Value]
    ) -> list[KernelOp]:
        """The last op makes the vectors that are to be stored."""
        context = self.context
        body: list[KernelOp] = []
        elements = []
        for store_id, _ in vector.members:
            stored = self.values[store_id].operands[0]
            if self._unrounded(store_id):
                body.append(self._op(stored, known, is_rounded=False))
                elements.append(body[-1].result)
            else:
                elements.append(known[stored])
        layout = (
            context.layout(variables, elements).without(context.digits_of(vector.elements)).with_vector(vector.span)
        )
        vectors = context.value(f"{vector.buffer.name}_values", vector.buffer.dtype, layout)
        offsets, source = tuple(offset for _, offset in vector.members), self.values[vector.members[0][0]].source
        return [*body, InsertOp(results=(vectors,), operands=tuple(elements), offsets=offsets, source=source)]

    def _store(self, vector: VectorAccess, vectors: Value) -> list[KernelOp]:
        context, first = self.context, self.values[vector.members[0][0]]
        assert isinstance(first, Store)
        pack = context.value(f"{vector.buffer.name}_bits", vectors.element, vectors.layout, is_packed=True)
        packing = PackOp(results=(pack,), operands=(vectors,), rounds=any(map(self._unrounded, self.members(vector))))
        writing = store(context, vector, pack, first.guards, context.digits_of(vector.elements))
        if not isinstance(first, ScatterStore):
            return [packing, writing]
        is_valid, *positions = placement = self._placement(vector)
        computing, known = self._compute(placement)
        always = self.values[is_valid] == Literal(dtype=BOOL, bits=1)
        writing = replace(
            writing,
            operands=writing.operands + (() if always else (known[is_valid],)),
            positions=self._positions(positions, known),
            combiner=first.combiner,
            # Two 4-bit elements share a byte, so even their unique updates may meet.
            is_atomic=first.combiner is not None and (not first.unique or first.dtype.bits < 8),
        )
        return [packing, *computing, writing]
