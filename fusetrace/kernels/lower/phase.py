"""One phase: all the work between two barriers. Loads come first, then one loop nest for each level."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from fusetrace.ir.index import ZERO, Guard, Var
from fusetrace.ir.nodes import Source, position_var
from fusetrace.ir.section import Access, Apply, Coordinate, Inside, Load, Position, Store, Update
from fusetrace.kernels.lower.context import Context, Pack, Place, c_condition, c_index, dimensions, subscripts
from fusetrace.kernels.lower.folds import FoldCode
from fusetrace.kernels.lower.memory import (
    ISSUE_LOADS,
    ChunkWriter,
    Fetch,
    make_fetch,
    store_chunk,
    update_writer,
    window_stores,
)
from fusetrace.codegen.scalar import expression
from fusetrace.kernels.statements import Declare, Do, Loop, Quote, Statement, index_type, nest, when
from fusetrace.passes.index.loops import count_of, is_piece, number_of
from fusetrace.passes.index.vectorise import Window
from fusetrace.passes.schedule.keep import row_values, shared_loads

Sink = Window | FoldCode
"""A window of stores or of a scatter's updates, or a family of folds."""

_NestKey = tuple[int, tuple[Var, ...]]
"""How many loads deep its operands are, and its loop variables."""


@dataclass
class _Nest:
    saved: list[int] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)


class Phases:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.values = context.section.values
        self.windows = {value_id: window for window in context.addressed.windows for value_id, _ in window.members}
        self.kept = frozenset(context.schedule.kept)
        broadcast = context.addressed.scheduled.contiguity.broadcast
        self.shared_loads = shared_loads(broadcast)
        self.passing = row_values(broadcast) - self.kept
        """Values of a row that are dropped at the end of their phase."""
        self.uses = [0] * len(self.values)
        for value in self.values:
            for operand in value.operands:
                self.uses[operand] += 1
        self._quoted: Source | None = None

    def members(self, sink: Sink) -> list[int]:
        if isinstance(sink, Window):
            return [value_id for value_id, _ in sink.members]
        return list(sink.value_ids)

    def operands(self, sink: Sink) -> list[int]:
        return self._data(sink) + self._whereabouts(sink)

    def _data(self, sink: Sink) -> list[int]:
        """What the sink takes in at each point."""
        if isinstance(sink, FoldCode):
            return list(sink.operands)
        data: list[int] = []
        for member in self.members(sink):
            unrounded = self._unrounded(member)
            data += self.values[member].operands[:1] if unrounded is None else unrounded.operands
        return data

    def _whereabouts(self, sink: Sink) -> list[int]:
        """For a scatter: whether a window is written, and then its positions. All its elements share them."""
        return [] if isinstance(sink, FoldCode) else list(self.values[sink.members[0][0]].operands[1:])

    def _unrounded(self, store_id: int) -> Apply | None:
        """The op whose rounding the store can do itself, while it packs."""
        operand = self.values[store_id].operands[0]
        value = self.values[operand]
        is_lone = (
            self.uses[operand] == 1
            and self.context.addressed.levels[operand] == self.context.addressed.levels[store_id]
        )
        if not (isinstance(value, Apply) and value.dtype.is_float and value.dtype.bits < 32 and is_lone):
            return None
        return value if value.op not in ("select", "bitcast") and operand not in self.context.places else None

    def is_cheap(self, value_id: int) -> bool:
        """Whether each loop nest that needs the value had better compute it than find it in a register."""
        value = self.values[value_id]
        if not self.context.level(value_id) or value_id in self.kept:
            return False
        widens = isinstance(value, Apply) and value.op == "convert" and isinstance(self.values[value.operands[0]], Load)
        return widens or isinstance(value, Position | Coordinate | Inside)

    def saved_behind(self, value_ids: Iterable[int]) -> list[int]:
        """These values, with each cheap one replaced by those that it is computed from."""
        saved, pending = [], list(value_ids)
        while pending:
            value_id = pending.pop()
            if value_id not in self.context.places and self.is_cheap(value_id):
                pending += self.values[value_id].operands
            else:
                saved.append(value_id)
        return saved

    def fetch(self, window: Window) -> Fetch:
        positions = self.values[window.members[0][0]].operands
        used = window.base.variables.union(
            *(guard.index.variables for guard in window.guards), *map(self.context.level, positions)
        )
        return make_fetch(self.context, window, self.context.in_nesting_order(used), f"{window.buffer.name}_data")

    def emit(self, sinks: Sequence[Sink], wanted: Collection[int] = ()) -> list[Statement]:
        """Feed the sinks, and leave the `wanted` values in place. Every fold behind them must be finished."""
        context, places = self.context, self.context.places
        roots = [*wanted, *(operand for sink in sinks for operand in self.operands(sink))]
        needed = context.section.upstream(roots, places.__contains__)
        statements = self._pins([*roots, *(operand for each in needed for operand in self.values[each].operands)])

        depths: dict[int, int] = defaultdict(int)
        for value_id in needed:
            value = self.values[value_id]
            depths[value_id] = max((depths[operand] for operand in value.operands), default=0) + isinstance(value, Load)
        deepest = max(depths.values(), default=0)
        # Only what a load waits for needs to be computed before all loads are on their way.
        early = set(
            context.section.upstream(
                [each for load in needed if isinstance(self.values[load], Load) for each in self.values[load].operands],
                places.__contains__,
            )
        )
        keys = {each: (depths[each] if each in early else deepest, context.level(each)) for each in needed}

        nests: dict[_NestKey, _Nest] = defaultdict(_Nest)
        saved = {*wanted, *(each for each in needed if each in self.kept or not context.level(each))}
        for sink in sinks:
            key = (
                deepest,
                sink.level
                if isinstance(sink, FoldCode)
                else context.in_nesting_order(var for each in self.members(sink) for var in context.level(each)),
            )
            nests[key].sinks.append(sink)
            saved.update(each for each in self.saved_behind(self.operands(sink)) if keys.get(each, key) != key)
        for value_id in needed:
            if not self.is_cheap(value_id):
                is_load = isinstance(self.values[value_id], Load)
                behind = self.saved_behind(self.values[value_id].operands)
                saved.update(each for each in behind if is_load or keys.get(each) != keys[value_id])
        for value_id in needed:
            if value_id in saved and not isinstance(self.values[value_id], Load):
                nests[keys[value_id]].saved.append(value_id)

        before = set(places)
        for depth in range(deepest + 1):
            statements += self._loads(
                [each for each in needed if isinstance(self.values[each], Load) and depths[each] == depth]
            )
            for key in sorted((key for key in nests if key[0] == depth), key=lambda key: len(key[1])):
                statements += self._nest(key[1], nests[key])
        for value_id in (places.keys() - before) & self.passing - set(wanted):
            if context.level(value_id):
                del places[value_id]
        return statements

    def _pins(self, used: Iterable[int]) -> list[Statement]:
        """Narrow values from an earlier phase are unpacked afresh, or the compiler would keep both forms."""
        places = (self.context.places.get(value_id) for value_id in used)
        packs = dict.fromkeys(place.pack for place in places if place and place.pack)
        return [Do(f"{pack.name}.stay_packed()") for pack in packs if pack.dtype.bits < 32 and pack.words > 1]

    def _loads(self, value_ids: Sequence[int]) -> list[Statement]:
        loads: list[Statement] = []
        afterwards: list[Statement] = []
        streamed = 0
        for window in dict.fromkeys(self.windows[value_id] for value_id in value_ids):
            fetch = self.fetch(window)
            streamed += fetch.instructions if self._is_streamed(window) else 0
            positions, _ = self._compute(self.values[window.members[0][0]].operands)
            loads += [fetch.pack.declare(), *fetch.loads(positions)]
            afterwards += fetch.realignment(positions)
            self.context.places |= fetch.places()
        return loads + [ISSUE_LOADS] * (streamed > 1) + afterwards

    def _is_streamed(self, window: Window) -> bool:
        """Whether it comes from far away, unlike a weight that many threads share or a tile."""
        return window.members[0][0] not in self.shared_loads and not window.buffer.is_tile

    def _compute(self, roots: Sequence[int]) -> tuple[list[Statement], dict[int, str]]:
        """Statements that compute the roots at one point, and the atom of each value that they name."""
        places = self.context.places
        computed = self.context.section.upstream(roots, places.__contains__)
        statements = self._name_positions([*roots, *(each for user in computed for each in self.values[user].operands)])
        atoms = _Atoms(places)
        for value_id in computed:
            value = self.values[value_id]
            kind = value.dtype.register
            if isinstance(value, Apply):
                text = self._apply(value, atoms)
                if value.op == "convert" and text == atoms[value.operands[0]]:
                    atoms[value_id] = text
                    continue
                statements += self._quote(value.source)
            elif isinstance(value, Position):
                kind, operand = index_type(self.context.addressed), atoms[value.operands[0]]
                # In the other order, this is what `runtime.miscompiles` looks for.
                text = f"{operand} >= {value.limit} ? {value.limit - 1} : {operand} < 0 ? 0 : {operand}"
            elif isinstance(value, Coordinate):
                text = c_index(value.index)
            else:
                assert isinstance(value, Inside), "loads and folds are in place before anything uses them"
                text = c_condition(value.guards) or "true"
            stem = position_var(value_id, 0).name if isinstance(value, Position) else f"v{value_id}"
            atoms[value_id] = stem
            statements.append(Declare(f"const {kind}", stem, text))
        return statements, atoms

    def _name_positions(self, used: Iterable[int]) -> list[Statement]:
        """An index refers to a position by its name, which one that was kept has lost."""
        places, kind = self.context.places, index_type(self.context.addressed)
        return [
            Declare(f"const {kind}", position_var(each, 0).name, places[each].text)
            for each in dict.fromkeys(used)
            if isinstance(self.values[each], Position) and each in places and self.context.level(each)
        ]

    def _apply(self, value: Apply, atoms: dict[int, str], *, rounded: bool = True) -> str:
        dtypes = [self.values[operand].dtype for operand in value.operands]
        return expression(
            value.op, [atoms[each] for each in value.operands], dtypes, value.dtype, value.attrs, rounded=rounded
        )

    def _quote(self, source: Source | None) -> list[Statement]:
        if source is None or source == self._quoted:
            return []
        self._quoted = source
        return [Quote(source)]

    def _nest(self, level: tuple[Var, ...], work: _Nest) -> list[Statement]:
        self._quoted = None
        body, atoms = self._compute([*work.saved, *(each for sink in work.sinks for each in self._data(sink))])
        # By depth: what goes before, and after, the loop over that variable.
        openings: dict[int, list[Statement]] = defaultdict(list)
        closings: dict[int, list[Statement]] = defaultdict(list)
        exits = self._exits(level, work)
        for guard, depth in exits.items():
            openings[depth] += when(f"!({c_condition([guard])})", [Do("break")])
        for value_id in work.saved:
            body += self._save(value_id, atoms[value_id], level, openings[0])
        for sink in work.sinks:
            body += self._quote(self.values[self.members(sink)[0]].source)
            if isinstance(sink, FoldCode):
                openings[0] += sink.start_step()
                body += sink.take([atoms[operand] for operand in sink.operands], exits)
                closings[0] += sink.end_step()
            else:
                depth = min((level.index(var) for var in sink.lanes), default=len(level))
                extra = tuple(var for var in level[depth:] if var not in sink.lanes)
                body += self._store(sink, extra, atoms, openings[depth], closings[depth])
        body = [*openings[len(level)], *body, *closings[len(level)]]
        for depth in reversed(range(len(level))):
            body = [*openings[depth], Loop(level[depth], tuple(body)), *closings[depth]]
        return body

    def _exits(self, level: tuple[Var, ...], work: _Nest) -> dict[Guard, int]:
        """The guards past which a loop over vectors has nothing left to do, each with the depth of that loop's body.

        Testing them for each element would give a branch for each, and hide from the compiler how many came before.
        """
        folds = [sink for sink in work.sinks if isinstance(sink, FoldCode) and not sink.is_scan]
        stores = [sink for sink in work.sinks if isinstance(sink, Window)]
        if work.saved or not folds or len(folds) + len(stores) < len(work.sinks):
            return {}
        exits = {}
        conditions = [*(fold.guards for fold in folds), *(store.guards for store in stores)]
        for guard in folds[0].guards:
            var = next((var for var in reversed(level) if var in guard.index.variables), None)
            if var is None or not is_piece(var, "rep") or not all(guard in guards for guards in conditions):
                continue
            if guard.index.low >= guard.start and (guard.index.stride(var) or 0) > 0:
                exits[guard] = level.index(var) + 1
        return exits

    def _save(self, value_id: int, atom: str, level: tuple[Var, ...], declarations: list[Statement]) -> list[Statement]:
        dtype, places = self.values[value_id].dtype, self.context.places
        if value_id in self.kept:
            pack = Pack(self.context.name(f"kept{value_id}"), dtype, count_of(level))
            declarations.append(pack.declare())
            place = c_index(number_of(list(level)))
            places[value_id] = Place(f"{pack.name}[{place}]", pack)
            return [Do(f"{pack.name}.set({place}, {atom})")]
        if not level:
            places[value_id] = Place(atom)
            return []
        name = self.context.name(f"saved{value_id}")
        declarations.append(Declare(dtype.register, name + dimensions(level)))
        places[value_id] = Place(name + subscripts(level))
        return [Do(f"{places[value_id].text} = {atom}")]

    def _store(
        self,
        window: Window,
        extra: tuple[Var, ...],
        atoms: dict[int, str],
        opening: list[Statement],
        closing: list[Statement],
    ) -> list[Statement]:
        """Collects the window's elements, and stores them once its lanes have all been visited."""
        dtype, name = window.buffer.dtype, self.context.name(f"{window.buffer.name}_values")
        opening.append(Declare(dtype.register, f"{name}{dimensions(extra)}[{window.span}]", "{}"))
        row, function = name + subscripts(extra), "packed"
        assignments: list[Statement] = []
        stores: list[Access] = []
        for value_id, offset in window.members:
            store, unrounded = self.values[value_id], self._unrounded(value_id)
            assert isinstance(store, Store)
            stores.append(store)
            function = "rounded" if unrounded else function
            text = self._apply(unrounded, atoms, rounded=False) if unrounded else atoms[store.operands[0]]
            assignments.append(Do(f"{row}[{c_index(offset)}] = {text}"))
        pack = Declare("const auto", f"{name}_bits", f"{function}<{dtype}>({row})")
        writes = window_stores(window, stores, pack.name, ZERO, self._chunk_writer(stores[0]))
        if whereabouts := self._whereabouts(window):
            statements, known = self._compute(whereabouts)
            writes = when("" if known[whereabouts[0]] == "true" else known[whereabouts[0]], writes)
            writes = when("true" if statements else "", [*statements, *writes])
        closing += nest(extra, [pack, *writes])
        return assignments

    def _chunk_writer(self, store: Access) -> ChunkWriter:
        return update_writer(self.context, store) if isinstance(store, Update) else store_chunk


class _Atoms(dict[int, str]):
    """The names of a loop body's own values, and behind them the places of all others."""

    def __init__(self, places: dict[int, Place]) -> None:
        self._places = places

    def __missing__(self, value_id: int) -> str:
        return self._places[value_id].text
