"""Order a section's work into phases and serial loops, as kernel IR.

A fold that does not cross the serial loop ends a *phase*. One that does ends a *pass* of the whole loop.
"""

from collections.abc import Iterable, Iterator, Sequence

from fusetrace.ir.index import ZERO, of, unflatten, variable
from fusetrace.ir.section import Folded, Load, Store
from fusetrace.ir.target import Target
from fusetrace.kernels.lower.context import Context, Pack, Place, c_condition, c_index
from fusetrace.kernels.lower.folds import FoldCode, interleave
from fusetrace.kernels.lower.memory import ISSUE_LOADS, copy_tile
from fusetrace.kernels.lower.phase import Phases, Sink
from fusetrace.kernels.statements import Barrier, Declare, Do, If, Loop, Routine, Statement, index_type, when
from fusetrace.passes.index import Addressed
from fusetrace.passes.index.loops import count_of, number_of
from fusetrace.passes.index.staging import THREAD
from fusetrace.passes.index.vectorise import Window

BLOCK = "block"


def lower(addressed: Addressed, target: Target) -> Routine:
    room = target.shared_bytes_per_block
    while True:
        lowering = _Lowering(addressed, room)
        routine = lowering.routine()
        if routine.shared_bytes <= target.shared_bytes_per_block or not lowering.stashes:
            return routine
        # Later folds need the space, so the last of the kept values must do without it.
        room = lowering.end_of_stashes - 1


class _Lowering:
    def __init__(self, addressed: Addressed, room: int) -> None:
        """Kept values are stashed only in the first `room` bytes of shared memory."""
        self.context, self.room, self.end_of_stashes = Context(addressed), room, 0
        self.phases = Phases(self.context)
        self.section = addressed.section
        families: dict[object, list[int]] = {}
        for value_id, fold in self.section.of_kind(Folded):
            families.setdefault(fold.family, []).append(value_id)
        self.siblings = {value_ids[0]: value_ids for value_ids in families.values()}
        self.stashes: dict[Pack, tuple[str, dict[int, Place]]] = {}

    def routine(self) -> Routine:
        context, addressed = self.context, self.context.addressed
        body: list[Statement] = []
        for tile in addressed.tiles:
            buffer = tile.inside.buffer
            context.shared(buffer.name, f"{buffer.dtype}::storage", buffer.size * buffer.dtype.bits // 8)
        if loads := [tile for tile in addressed.tiles if not tile.is_store]:
            body += [*(statement for tile in loads for statement in copy_tile(context, tile)), Barrier("block")]
        body += self._passes()
        if stores := [tile for tile in addressed.tiles if tile.is_store]:
            body += [Barrier("block"), *(statement for tile in stores for statement in copy_tile(context, tile))]
        if context.schedule.cluster > 1:
            body = [Do("cluster_arrive()"), *_waiting_for_peers(body)]
        statements = (*self._coordinates(), *context.shared_arrays, *body)
        return Routine(addressed, statements, context.shared_bytes, tuple(context.reducers), tuple(context.combiners))

    def _coordinates(self) -> Iterator[Statement]:
        loops, kind = self.context.loops, f"const {index_type(self.context.addressed)}"
        yield Declare(kind, THREAD, "threadIdx.x")
        for name, pieces in (
            (BLOCK, loops.of_piece("block") + loops.of_piece("rank")),
            (THREAD, loops.of_piece("thread")),
        ):
            digits = unflatten(variable(name, count_of(pieces)), [var.extent for var in pieces])
            yield from (Declare(kind, var.name, c_index(digit)) for var, digit in zip(pieces, digits, strict=True))
        yield from (Declare(kind, var.name, formula) for var, formula in loops.definitions().items())

    def _depths(self, *, serial: bool) -> list[int]:
        """For each value, the longest chain of folds before it: of those within a step, or of the others."""
        values = self.section.values
        ends_phase = [
            isinstance(value, Folded) and self.context.is_serial(each) == serial for each, value in enumerate(values)
        ]
        depths: list[int] = []
        for value in values:
            depths.append(max((depths[operand] + ends_phase[operand] for operand in value.operands), default=0))
        return depths

    def _by_depth(self, sinks: Iterable[Sink], *, serial: bool) -> list[list[Sink]]:
        depths = self._depths(serial=serial)
        grouped: dict[int, list[Sink]] = {}
        for sink in sinks:
            grouped.setdefault(max(depths[member] for member in self.phases.members(sink)), []).append(sink)
        return [grouped[depth] for depth in sorted(grouped)]

    def _passes(self) -> list[Statement]:
        context = self.context
        sinks: list[Sink] = [
            FoldCode(context, ids) for first, ids in self.siblings.items() if not context.is_serial(first)
        ]
        sinks += [
            each for each in context.addressed.windows if isinstance(self.section.values[each.members[0][0]], Store)
        ]
        statements: list[Statement] = []
        passes = self._by_depth(sinks, serial=False)
        for group in passes:
            folds = [sink for sink in group if isinstance(sink, FoldCode)]
            looping = [sink for sink in group if self._is_looping(sink)]
            statements += [statement for fold in folds for statement in fold.start()]
            statements += self.phases.emit([sink for sink in group if sink not in looping])
            if looping:
                statements += self._serial_loop(looping, is_last=group is passes[-1])
            statements += self._finish(folds)
        return statements

    def _is_looping(self, sink: Sink) -> bool:
        if isinstance(sink, FoldCode):
            return sink.crosses_steps
        return any(map(self.context.is_serial, self.phases.members(sink)))

    def _finish(self, folds: Sequence[FoldCode]) -> list[Statement]:
        for fold in folds:
            self.context.places |= fold.places()
        return interleave([fold.finish() for fold in folds])

    def _serial_loop(self, sinks: Sequence[Sink], *, is_last: bool) -> list[Statement]:
        context, values = self.context, self.section.values
        stashed = {value_id for _, places in self.stashes.values() for value_id in places}
        roots = [operand for sink in sinks for operand in self.phases.operands(sink)]
        inside = self.section.upstream(roots, lambda each: each in stashed or not context.is_serial(each))
        used = {*roots, *(operand for value_id in inside for operand in values[value_id].operands)}
        before = self.phases.emit(
            [], self.phases.saved_behind(sorted(each for each in used if not context.is_serial(each)))
        )

        outer_places = dict(context.places)
        body = self._restore(used)
        if context.schedule.prefetch and len(context.serial) == 1:
            loads = [each for each in inside if isinstance(values[each], Load) and not values[each].operands]
            body += self._prefetch(dict.fromkeys(self.phases.windows[each] for each in loads), before)
        inner = [FoldCode(context, ids) for ids in self.siblings.values() if not set(ids).isdisjoint(inside)]
        for group in self._by_depth([*inner, *sinks], serial=True):
            folds = [sink for sink in group if isinstance(sink, FoldCode) and sink in inner]
            for fold in folds:
                (before if fold.crosses_steps else body).extend(fold.start())
            body += self.phases.emit(group) + self._finish(folds)
        if context.schedule.keep_in_shared and not is_last:
            body += self._stash(outer_places)
        context.places.clear()
        context.places |= outer_places

        body += _closing_barrier(body)
        for var in reversed(context.loops.serial):
            # A guard that holds at every trip is empty as a condition, and a loop has to end.
            condition = c_condition([context.loops.has_step(var)]) or f"{var} < {var.extent}"
            body = [Loop(var, tuple(body), condition)]
        return before + body

    def _prefetch(self, windows: Iterable[Window], before: list[Statement]) -> list[Statement]:
        (step,) = self.context.serial
        current: list[Statement] = []
        ahead: list[Statement] = []
        afterwards: list[Statement] = []
        for window in windows:
            fetch = self.phases.fetch(window)
            first, following = (fetch.at({step: index}, f"{fetch.pack.name}_next") for index in (ZERO, of(step) + 1))
            before += [first.pack.declare(), *first.loads()]
            current.append(fetch.pack.declare(first.pack.name))
            # Chunks of less than a word are merged into the pack, which must be empty for that.
            ahead += [Do(f"{first.pack.name} = {{}}")] * (
                not window.is_exact or window.width * window.buffer.dtype.bits < 32 or len(window.chunks) > 1
            )
            ahead += following.loads()
            afterwards += fetch.realignment()
            self.context.places |= fetch.places()
        return [*current, *when(c_condition([self.context.loops.has_step(step, 1)]), ahead), ISSUE_LOADS, *afterwards]

    def _stash_call(self, pack: Pack, shared: str, *, save: bool) -> Do:
        step = c_index(number_of(self.context.loops.serial))
        return Do(f"stash<{self.context.schedule.threads}, {str(save).lower()}>({pack.name}, {shared}, {step})")

    def _stash(self, outer_places: dict[int, Place]) -> list[Statement]:
        """Put the kept values of this step into shared memory. What does not fit is made again instead."""
        context, statements = self.context, []
        places = {each: place for each, place in context.places.items() if each not in outer_places}
        for pack in dict.fromkeys(places[each].pack for each in context.schedule.kept if each in places):
            size = 4 * (pack.words if pack else 0) * context.schedule.threads * count_of(context.loops.serial)
            if pack and pack not in self.stashes and context.shared_bytes + size <= self.room:
                self.end_of_stashes = context.shared_bytes + size
                shared = context.shared(f"{pack.name}_stash", "unsigned", size)
                self.stashes[pack] = shared, {each: place for each, place in places.items() if place.pack == pack}
                statements.append(self._stash_call(pack, shared, save=True))
        return list(statements)

    def _restore(self, used: set[int]) -> list[Statement]:
        statements: list[Statement] = []
        for pack, (shared, places) in self.stashes.items():
            if not used.isdisjoint(places):
                statements += [pack.declare(), self._stash_call(pack, shared, save=False)]
                self.context.places |= places
        return statements


def _closing_barrier(body: Sequence[Statement]) -> list[Statement]:
    """The next step must not write a slot that a thread still reads. A second barrier in the step sees to that."""
    barriers = [statement for statement in body if isinstance(statement, Barrier)]
    widest = [barrier for barrier in barriers if barrier.scope == "cluster"] or barriers
    return list(widest) if len(widest) == 1 else []


def _writes_to_peer(statement: Statement) -> bool:
    if isinstance(statement, Loop | If):
        return any(map(_writes_to_peer, statement.body))
    return isinstance(statement, Do) and statement.expression.startswith("*cluster_peer")


def _waiting_for_peers(body: list[Statement]) -> list[Statement]:
    """A block may write to its peers only once they have started. It waits for that as late as it can."""
    first = next((number for number, statement in enumerate(body) if _writes_to_peer(statement)), len(body))
    return [*body[:first], Do("cluster_wait()"), *body[first:]]
