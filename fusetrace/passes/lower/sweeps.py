"""Writes a section as kernel IR: its work in order, as phases and serial loops.

A fold that does not cross the serial loop ends a *phase*. One that does ends a *sweep*: one run of the whole loop.
The result has no barrier yet, and its folds cross threads without saying how. The passes that follow see to that.
"""

from collections.abc import Container, Iterable, Sequence

from fusetrace.ir.kernel.ops import ConstantOp, CopyOp, KernelOp, LoopOp
from fusetrace.ir.kernel.routine import aligned
from fusetrace.ir.kernel.values import Layout, Space, Value
from fusetrace.ir.section import FoldValue, Literal, Load, Store
from fusetrace.passes.lower.context import Context, Place
from fusetrace.passes.lower.folds import FoldLowering, finished, lower_fold
from fusetrace.passes.lower.memory import copy_tile
from fusetrace.passes.lower.phases import Phases, Sink


class Sweeps:
    def __init__(self, context: Context, spare_bytes: float) -> None:
        """Kept values may take `spare_bytes` of shared memory."""
        self.context, self.section = context, context.section
        self._phases = Phases(self.context)
        families: dict[object, list[int]] = {}
        for value_id, fold in self.section.of_kind(FoldValue):
            families.setdefault(fold.family, []).append(value_id)
        self._families = list(families.values())
        self._spare_bytes = spare_bytes
        self._stashes: dict[Value, tuple[Value, dict[int, Place]]] = {}
        """By kept pack: its copy in shared memory, and the places of the section's values that are in it."""

    def body(self) -> list[KernelOp]:
        context, copies = self.context, self.context.addressed.copies
        body: list[KernelOp] = []
        for value_id, literal in self.section.of_kind(Literal):
            value = context.value(f"v{value_id}", literal.dtype, Layout())
            context.places[value_id] = Place(value)
            body.append(ConstantOp(results=(value,), bits=literal.bits))
        body += [op for copy in copies if not copy.is_store for op in copy_tile(context, copy)]
        body += self._sweeps()
        return body + [op for copy in copies if copy.is_store for op in copy_tile(context, copy)]

    def _by_depth(self, sinks: Iterable[Sink], *, serial: bool) -> list[list[Sink]]:
        """Groups the sinks by the longest chain of folds before them: of those within a step, or of the others."""
        depths = self.section.fold_depths(lambda value_id: self.context.is_serial(value_id) == serial)
        grouped: dict[int, list[Sink]] = {}
        for sink in sinks:
            grouped.setdefault(max(depths[member] for member in self._phases.members(sink)), []).append(sink)
        return [grouped[depth] for depth in sorted(grouped)]

    def _sweeps(self) -> list[KernelOp]:
        context = self.context
        sinks: list[Sink] = [lower_fold(context, ids) for ids in self._families if not context.is_serial(ids[0])]
        sinks += [
            each for each in context.addressed.vectors if isinstance(self.section.values[each.members[0][0]], Store)
        ]
        body: list[KernelOp] = []
        sweeps = self._by_depth(sinks, serial=False)
        for number, sweep in enumerate(sweeps, start=1):
            folds = [sink for sink in sweep if isinstance(sink, FoldLowering)]
            looping = [sink for sink in sweep if self._is_looping(sink)]
            body += [op for fold in folds for op in fold.start()]
            body += self._phases.phase([sink for sink in sweep if not self._is_looping(sink)])
            body += self._serial_loop(looping, is_last=number == len(sweeps)) if looping else []
            if folds and context.schedule.cluster > 1 and number < len(sweeps):
                body += self._phases.load_weights_early([sink for sink in sweeps[number] if not self._is_looping(sink)])
            body += finished(folds)
        return body

    def _is_looping(self, sink: Sink) -> bool:
        if isinstance(sink, FoldLowering):
            return bool(sink.steps)
        return any(map(self.context.is_serial, self._phases.members(sink)))

    def _serial_loop(self, sinks: Sequence[Sink], *, is_last: bool) -> list[KernelOp]:
        context, phases, values = self.context, self._phases, self.section.values
        stashed = {value_id for _, places in self._stashes.values() for value_id in places}
        roots = [operand for sink in sinks for operand in phases.operands(sink)]
        inside = self.section.upstream(roots, lambda each: each in stashed or not context.is_serial(each))
        used = {*roots, *(operand for value_id in inside for operand in values[value_id].operands)}
        invariants = phases.saved_behind(sorted(each for each in used if not context.is_serial(each)))
        inner = [lower_fold(context, ids) for ids in self._families if not set(ids).isdisjoint(inside)]
        before = phases.phase([], invariants) + [op for fold in inner for op in fold.start()]

        crossing = [sink for sink in (*inner, *sinks) if isinstance(sink, FoldLowering) and sink.steps]
        entries = [_renew_states(crossing) for _ in context.loops.serial]
        outer_places = dict(context.places)
        body = self._restore(used)
        prefetches = context.schedule.prefetch and len(context.serial) == 1
        if prefetches:
            # Their vectors then last for the whole step, whichever of its phases uses them.
            body += phases.loads(
                [each for each in inside if isinstance(values[each], Load) and not values[each].operands]
            )
        for group in self._by_depth([*inner, *sinks], serial=True):
            body += phases.phase(group) + finished([fold for fold in inner if fold in group])
        if context.schedule.keep_in_shared and not is_last:
            body += self._stash(stashed.union(outer_places))
        context.places.clear()
        context.places |= outer_places

        for var, (firsts, carries) in zip(reversed(context.loops.serial), reversed(entries), strict=True):
            nexts, lasts = _renew_states(crossing)
            loop = LoopOp(
                results=lasts, operands=firsts, carries=carries, nexts=nexts, digit=context.digits[var],
                guards=(context.loops.has_step(var),), body=tuple(body), depth=2 if prefetches else 1,
            )  # fmt: skip
            body = [loop]
        return before + body

    def _stash(self, older: Container[int]) -> list[KernelOp]:
        """Puts the kept values that this step has made into shared memory. What does not fit is made again instead."""
        context = self.context
        places = {each: place for each, place in context.places.items() if each not in older}
        owners = (*context.digits_of(context.loops.serial), context.grid.thread)
        body: list[KernelOp] = []
        for pack in dict.fromkeys(places[each].pack for each in context.schedule.kept if each in places):
            if pack is None:
                continue
            layout = Layout((*owners, *pack.layout.in_thread))
            stash = Value(context.names.fresh(f"{pack.name}_stash"), pack.element, layout, Space.SHARED, is_packed=True)
            if aligned(stash.nbytes) <= self._spare_bytes:
                self._spare_bytes -= aligned(stash.nbytes)
                self._stashes[pack] = stash, {each: place for each, place in places.items() if place.pack == pack}
                body.append(CopyOp(operands=(stash, pack)))
        return body

    def _restore(self, used: set[int]) -> list[KernelOp]:
        context = self.context
        body: list[KernelOp] = []
        for kept, (stash, places) in self._stashes.items():
            if used.isdisjoint(places):
                continue
            pack = context.like(kept)
            body.append(CopyOp(results=(pack,), operands=(stash,)))
            for value_id, place in places.items():
                if place.offset is None:
                    context.places[value_id] = Place(pack, pack)
                else:
                    body.append(context.extract(value_id, pack, place.offset))
        return body


def _renew_states(folds: Sequence[FoldLowering]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """At an edge of a loop, the folds' states get new values. Gives the old ones and the new."""
    old = tuple(value for fold in folds for value in fold.carried.values())
    for fold in folds:
        fold.carried = {name: fold.state(name) for name in fold.carried}
    return old, tuple(value for fold in folds for value in fold.carried.values())
