"""A *sweep* shares out the points of one shape among a worker's threads, and stores or folds something at each."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusetrace.ir.index import ZERO, Guard, Index, Var, ceil_div, constant, of, unflatten
from fusetrace.ir.kernel.ops import TileLoopOp, Use, Via
from fusetrace.ir.kernel.values import Digit, Level, Value
from fusetrace.ir.nodes import Map, Reduce, Reducer, Scatter, Shape
from fusetrace.ir.target import WARP
from fusetrace.ir.whole_kernels import Worker
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.domain.reads import composed
from fusetrace.passes.loops.phases import Plan, local_axes
from fusetrace.passes.lower.elements import Elements
from fusetrace.passes.lower.emitter import Scalars, Unfusable
from fusetrace.passes.lower.homes import InMemory, InRegisters, points
from fusetrace.passes.lower.loop.memory import Memory, Side, on_side
from fusetrace.passes.lower.loop.team import Team, power_of_two_from

_INSTRUCTIONS_AT_ONCE = 200
"""A thread takes as many steps at once as have about this many, so that their loads overlap."""
_MOST_STEPS_AT_ONCE, _MOST_TERMS_AT_ONCE = 4, 32
_LONGEST_RUN = 64
"""Of totals that a thread adds one after another. Longer folds are loops within loops, which keeps them accurate."""
_LANES_DOWN_COLUMNS = 4
"""Where memory runs along the rows, a warp still reads whole sectors if so many of its threads share each."""
_LANES_ALONG_ROWS = 16

_Write = Callable[[], None]
_Visit = Callable[[Sequence[Index]], list[Scalars]]
"""Writes the work of some steps, and gives each fold's total over them."""


class Store(NamedTuple):
    """Puts the elements of `value` in `home`, which is laid out for the node `like`."""

    value: int
    like: int
    home: InMemory


class _Place(NamedTuple):
    """A thread's point of a sweep."""

    at: Coordinates
    exists: tuple[Guard, ...]


class Sweeps:
    def __init__(self, plan: Plan, team: Team, elements: Elements, memory: Memory, in_batch: Coordinates) -> None:
        self._plan, self._flat, self._team, self._memory, self._in_batch = plan, plan.flat, team, memory, in_batch
        self._elements, self._emitter = elements, elements.emitter
        (self._thread,) = self._emitter.layout.digits
        self._lane = ZERO if team.worker is Worker.THREAD else of(self._thread.var)
        self._point: tuple[Shape, Coordinates] | None = None
        """The extents of the present sweep, and the point that is being written."""
        self._read: dict[Value, set[int]] = defaultdict(set)
        """The nodes that the present sweep has read from each array."""
        self.side: Side | None = None
        """That of the innermost loop."""
        elements.on_read = self._on_read

    def given(self, axes: Mapping[int, int]) -> dict[int, Index]:
        """The worker's own coordinates along the axes that are in the batch."""
        return {axis: self._in_batch[place] for axis, place in axes.items()}

    def _on_read(self, node_id: int, at: Coordinates) -> Hashable:
        home = self._elements.homes[node_id]
        assert isinstance(home, InMemory)
        self._memory.note_read(home, node_id)
        self._read[home.array].add(node_id)
        is_read_by_all = self._team.scope is not None and self._point == ((), ())
        return None if is_read_by_all else self._owner(at)

    def _owner(self, at: Coordinates) -> Hashable:
        """Accesses whose thread follows from an element's coordinates in the same way have the same owner."""
        if self._point is None or not set(self._point[1]) <= set(at):
            return None
        return self._point[0], tuple(map(at.index, self._point[1]))

    def run(self, stores: Sequence[Store], swept: Sequence[int]) -> None:
        """`swept` has scatters, whose targets are in place, and reductions. Work of one shape shares a sweep."""
        plan, flat = self._plan, self._flat
        families: dict[Hashable, list[int]] = defaultdict(list)
        for node_id in swept:
            families[getattr(flat[node_id], "family", node_id)].append(node_id)
        by_extents: dict[Shape, tuple[list[Store], list[list[int]]]] = defaultdict(lambda: ([], []))
        for family in families.values():
            if isinstance(flat[family[0]], Reduce) and family[0] not in plan.small:
                self._by_rows(family)
            else:
                shape = flat.access_shape(family[0])
                by_extents[tuple(shape[axis] for axis in plan.access_spread(family[0]))][1].append(family)
        for store in stores:
            by_extents[tuple(flat[store.like].shape[axis] for axis in plan.spread(store.like))][0].append(store)
        # Stores mostly overwrite carries, which the others may read.
        in_order = sorted(by_extents.items(), key=lambda item: bool(item[1][0]))
        for finish in [self._sweep(extents, *work) for extents, work in in_order]:
            finish()

    # One point for each thread

    def _sweep(self, extents: Shape, stores: Sequence[Store], families: Sequence[list[int]]) -> Callable[[], None]:
        """Gives what finishes the folds. In a grid that must wait for all blocks, so it follows all the sweeps."""
        flat, team, size = self._flat, self._team, math.prod(extents)
        scatters = [
            Store(each, each, self._memory.home(each)) for each, *_ in families if isinstance(flat[each], Scatter)
        ]
        folds = [family for family in families if isinstance(flat[family[0]], Reduce)]
        totals = [(family[0], at) for family in folds for at in self._kept_points(family[0])]
        reducers = [self._reduce(node_id).reducer for node_id, _ in totals]
        blocks = min(team.sharing_blocks, ceil_div(size, team.lanes))
        work = [(each.value, self._plan.local_size(each.like)) for each in stores]
        work += [(family[0], self._plan.access_size(family[0])) for family in families]
        weight = sum((self._plan.weights[node_id] + 1) * count for node_id, count in work) / size

        def visit(first: Index, steps: Sequence[Index]) -> list[Scalars]:
            writes: list[_Write] = []
            terms: list[list[Scalars]] = [[] for _ in totals]
            for number in (first + step * (blocks * team.lanes) for step in steps):
                place = _Place(unflatten(number, extents), (Guard(number, 0, size),))
                self._point = extents, place.at
                writes += (write for store in stores for write in self._stored(store, place))
                writes += (write for scatter in scatters for write in self._scattered(scatter, place))
                for own, (node_id, at) in zip(terms, totals, strict=True):
                    spread = dict(zip(self._plan.access_spread(node_id), place.at, strict=True))
                    own += self._terms(node_id, at, spread, place.exists)
            self._point = None
            for write in writes:  # After all the loads, since they may overwrite what those read.
                write()
            return list(map(self._emitter.fold, reducers, terms))

        with self._writing([*stores, *scatters]), self._blocks(blocks) as block:
            first, count = block * team.lanes + self._lane, ceil_div(size, blocks * team.lanes)
            own = self._steps(count, _at_once(weight, _MOST_STEPS_AT_ONCE), reducers, functools.partial(visit, first))
            if team.worker is not Worker.THREAD:
                own = self._emitter.fold_threads(list(zip(reducers, own, strict=True)), self._thread, None)
            parts = (
                self._parts([each for total in own for each in total], block, blocks)
                if team.worker is Worker.GRID
                else []
            )

        def finish() -> None:
            whole = iter(self._joined(reducers, parts) if parts else own)
            for family in folds:
                values, shape = [next(whole) for _ in self._kept_points(family[0])], flat[family[0]].shape
                for node_id in family:
                    axes, result = local_axes(shape, self._plan.batch.of(node_id)), self._reduce(node_id).result
                    self._elements.homes[node_id] = InRegisters(axes, shape, tuple(each[result] for each in values))

        return finish

    def _stored(self, store: Store, place: _Place) -> Iterator[_Write]:
        given = self.given(self._plan.batch.of(store.like))
        given |= dict(zip(self._plan.spread(store.like), place.at, strict=True))
        for at in points(store.home.shape, given):
            value = self._elements.value(store.value, at)
            yield functools.partial(store.home.write, self._emitter, at, value, place.exists, self._owner(at))

    def _scattered(self, store: Store, place: _Place) -> Iterator[_Write]:
        node, shape, spread = (
            self._flat[store.value],
            self._flat.access_shape(store.value),
            self._plan.access_spread(store.value),
        )
        assert isinstance(node, Scatter)
        may_collide = self._plan.may_collide(store.value, spread)
        if may_collide and node.combiner is None:
            raise Unfusable(f"several threads might set one element at {node.source}")
        if may_collide and node.dtype.bits == 8 and self._plan.local_size(store.value) % 4:
            raise Unfusable(
                f"an atomic update of a byte at {node.source} takes a whole word, and would leave its array"
            )
        given = self.given(self._plan.batch.of_access(store.value)) | dict(zip(spread, place.at, strict=True))
        for point in points(shape, given):
            update, is_valid, *starts = self._elements.values(node.operands[1:], point)
            at = composed(node, shape, point, list(map(self._emitter.position, starts, node.limits)))
            yield functools.partial(
                store.home.write, self._emitter, at, update, place.exists, self._owner(at), [is_valid],
                combiner=node.combiner, is_atomic=may_collide,
            )  # fmt: skip

    @contextlib.contextmanager
    def _writing(self, stores: Sequence[Store]) -> Iterator[None]:
        """A phase that fills these homes. It must not read an element of one that another thread writes."""
        self._read.clear()
        with self._emitter.phase(self._team.scope) as uses:
            yield
        for value, like, home in stores:
            if _is_a_race([use for use in uses if use.array == home.array and use.copy in home.copies]):
                self._memory.overwritten |= self._read[home.array]
            if value == like and self._plan.has_own_sweep(value) and value not in self._elements.homes:
                if isinstance(self._flat[value], Scatter):
                    self._memory.require(home, self._flat[value].operands[0], value)
                self._elements.homes[value] = home
            self._memory.note_write(home, value)

    @contextlib.contextmanager
    def _blocks(self, count: int) -> Iterator[Index]:
        """The number of a share of a grid's work. Blocks take the shares in turns, so any number of them will do."""
        if self._team.worker is not Worker.GRID:
            yield ZERO
            return
        turn, share = (Var(self._emitter.names.fresh(stem), count) for stem in ("turn", "share"))
        with self._emitter.scope() as body:
            yield of(share)
        counts = ((Digit(share, Level.BLOCK), constant(count)),)
        self._emitter.add(TileLoopOp(digit=Digit(turn, Level.STEP), body=tuple(body), counts=counts))

    def _steps(
        self, count: int, at_once: int, reducers: Sequence[Reducer], visit: _Visit, first: Index = ZERO
    ) -> list[Scalars]:
        """Visits at least `count` steps from the first on, and gives the totals."""
        if count <= at_once:
            return visit([first + step for step in range(count)])
        emitter, inner = self._emitter, ceil_div(count, ceil_div(count, at_once))
        at_once = inner
        while reducers and count > inner * _LONGEST_RUN:
            inner *= _LONGEST_RUN

        def trip(step: Index, carries: Scalars) -> list[Value]:
            totals = zip(
                reducers,
                _grouped(carries, reducers),
                self._steps(inner, at_once, reducers, visit, first + step * inner),
                strict=True,
            )
            return [each for reducer, old, new in totals for each in emitter.apply(reducer.body, (*old, *new))]

        identities = [each for reducer in reducers for each in emitter.identities(reducer)]
        return _grouped(emitter.repeat(ceil_div(count, inner), identities, trip), reducers)

    # Folds

    def _reduce(self, node_id: int) -> Reduce:
        node = self._flat[node_id]
        assert isinstance(node, Reduce)
        return node

    def _kept_points(self, node_id: int, spread: Mapping[int, Index] = {}) -> list[Coordinates]:
        return list(points(self._flat[node_id].shape, {**self.given(self._plan.batch.of(node_id)), **spread}))

    def _terms(
        self, node_id: int, kept: Coordinates, folded: Mapping[int, Index], exists: Sequence[Guard]
    ) -> Iterator[Scalars]:
        """Those of one element of a reduction that have the given coordinates along some of the folded axes."""
        node, shape, emitter = self._reduce(node_id), self._flat.access_shape(node_id), self._emitter
        given = dict(zip((axis for axis in range(len(shape)) if axis not in node.axes), kept, strict=True))
        for point in points(shape, {**self.given(self._plan.batch.of_access(node_id)), **given, **folded}):
            pairs = zip(self._elements.values(node.operands, point), emitter.identities(node.reducer), strict=True)
            yield tuple(emitter.where(exists, *pair) for pair in pairs)

    def _parts(self, totals: Sequence[Value], block: Index, blocks: int) -> list[tuple[InMemory, Index]]:
        """Stores one share's totals, and gives each one's array and row.

        In a loop there are two copies, so that no trip waits for the last one's readers.
        """
        homes, rows = {}, []
        for dtype, count in Counter(each.dtype for each in totals).items():
            home = self._memory.allocate((count, blocks), dtype, [0, 1], 2 if self.side else 1)
            homes[dtype] = on_side(home, self.side, 0) if self.side else home
        for number, value in enumerate(totals):
            rows.append(constant(sum(each.dtype == value.dtype for each in totals[:number])))
            homes[value.dtype].write(self._emitter, (rows[-1], block), value, [Guard(self._lane, 0, 1)])
        return [(homes[value.dtype], row) for value, row in zip(totals, rows, strict=True)]

    def _joined(self, reducers: Sequence[Reducer], parts: Sequence[tuple[InMemory, Index]]) -> list[Scalars]:
        """Each warp folds all the shares' totals, in the same order."""
        emitter, (_, blocks), remaining, own = self._emitter, parts[0][0].shape, iter(parts), []
        with emitter.phase(self._team.scope):
            for reducer in reducers:
                places = [(*next(remaining), identity) for identity in emitter.identities(reducer)]
                terms = [
                    tuple(
                        emitter.where([Guard(block, 0, blocks)], home.read(emitter, (row, block)), identity)
                        for home, row, identity in places
                    )
                    for block in (self._lane % WARP + first for first in range(0, blocks, WARP))
                ]
                own.append((reducer, emitter.fold(reducer, terms)))
        return emitter.fold_threads(own, _lanes(WARP, 1), Via.SHUFFLES)

    def _by_rows(self, family: Sequence[int]) -> None:
        """A reduction with many results. Each is a *row*, which some threads of one warp share."""
        plan, team, emitter, node_id = self._plan, self._team, self._emitter, family[0]
        node, shape, spread = self._reduce(node_id), self._flat.access_shape(node_id), plan.spread(node_id)
        extents, depth = [node.shape[axis] for axis in spread], [shape[axis] for axis in node.axes]
        rows, length = math.prod(extents), math.prod(depth)
        lanes, lane, own_row = self._row_lanes(node_id, rows, length)
        per_block = team.lanes // lanes.var.extent
        blocks = min(team.sharing_blocks, ceil_div(rows, per_block))
        stores = [Store(each, each, self._memory.home(each)) for each in family]

        def fold_row(row: Index) -> list[Scalars]:
            kept = self._kept_points(node_id, dict(zip(spread, unflatten(row, extents), strict=True)))

            def visit(steps: Sequence[Index]) -> list[Scalars]:
                numbers = [step * lanes.var.extent + lane for step in steps]
                places = [
                    (dict(zip(node.axes, unflatten(each, depth), strict=True)), [Guard(each, 0, length)])
                    for each in numbers
                ]
                terms = ([term for place in places for term in self._terms(node_id, at, *place)] for at in kept)
                return [emitter.fold(node.reducer, each) for each in terms]

            at_once = _at_once(plan.weights[node_id] * len(kept), _MOST_TERMS_AT_ONCE)
            totals = self._steps(ceil_div(length, lanes.var.extent), at_once, [node.reducer] * len(kept), visit)
            if lanes.var.extent > 1:
                totals = emitter.fold_threads([(node.reducer, each) for each in totals], lanes, Via.SHUFFLES)
            for at, total in zip(kept, totals, strict=True):
                for store in stores:
                    value = total[self._reduce(store.value).result]
                    store.home.write(emitter, at, value, [Guard(row, 0, rows), Guard(lane, 0, 1)])
            return []

        with self._writing(stores), self._blocks(blocks) as block:
            first, stride = block * per_block + own_row, blocks * per_block
            self._steps(ceil_div(rows, stride), 1, [], lambda steps: fold_row(first + steps[0] * stride))

    def _row_lanes(self, node_id: int, rows: int, length: int) -> tuple[Digit, Index, Index]:
        """The threads that share a row, this thread's number among them, and its row's number within the block."""
        team, thread = self._team, self._lane
        idle = power_of_two_from(team.lanes * team.sharing_blocks // rows + 1) // 2
        most = min(team.lanes, WARP, power_of_two_from(length // 4))
        if self._is_contiguous_along_terms(node_id):
            count = min(max(idle, _LANES_ALONG_ROWS), most)
            return _lanes(count, 1), thread % count, thread // count
        count = max(1, min(idle, most))
        if length > count * _MOST_TERMS_AT_ONCE:  # Otherwise NVIDIA's compiler can keep the invariants in registers.
            count = min(count, max(_LANES_DOWN_COLUMNS, WARP // power_of_two_from(rows)))
        side_by_side = WARP // count
        row = thread // WARP * side_by_side + thread % side_by_side
        return _lanes(count, side_by_side), thread % WARP // side_by_side, row

    def _is_contiguous_along_terms(self, node_id: int) -> bool:
        """Whether the last axis of the largest array behind a reduction is one that it folds."""
        flat, read = self._flat, self._flat.reads[node_id][0]
        along = read.along
        while isinstance(flat[read.source], Map) and self._plan.is_lazy(read.source):
            read = max(flat.reads[read.source], key=lambda each: flat[each.source].size * bool(each.along))
            along = {axis: along[own] for axis, own in read.along.items() if own in along}
        return not along or along[max(along)] in self._reduce(node_id).axes


def _lanes(count: int, stride: int) -> Digit:
    return Digit(Var("lane", count), Level.THREAD, stride)


def _at_once(weight: float, most: int) -> int:
    return max(1, min(most, int(_INSTRUCTIONS_AT_ONCE / (weight + 1))))


def _grouped(scalars: Scalars, reducers: Sequence[Reducer]) -> list[Scalars]:
    remaining = iter(scalars)
    return [tuple(next(remaining) for _ in reducer.identities) for reducer in reducers]


def _is_a_race(uses: Sequence[Use]) -> bool:
    """Among the uses of one array in one sweep. Its writes are all of one node, and do not get in each other's way."""
    writers, readers = ({use.owner for use in uses if use.writes == writes} for writes in (True, False))
    return bool(readers) and (None in writers or len(writers | readers) > 1)
