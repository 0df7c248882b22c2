"""The team that fills a chain's rings."""

from collections.abc import Sequence

from fusetrace.ir.addressed import AddressedChain, Operand
from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import ZERO, Guard, Var, ceil_div, of, open_guards
from fusetrace.ir.kernel.ops import AsyncCopyOp, BoxCopyOp, Chunk, KernelOp, LoopOp, StoreOp, TeamOp, unrolled
from fusetrace.ir.kernel.values import Digit, Layout, Level
from fusetrace.ir.section import Load
from fusetrace.ir.tensor_cores import WARPGROUP
from fusetrace.passes.chains.parts import Fetched
from fusetrace.passes.lower.chain.points import Point
from fusetrace.passes.lower.chain.walk import Walk
from fusetrace.passes.lower.context import array

_ORDER = ("early", "both", "elements", "late")
"""That in which the consumers need the rings."""
_CHUNKS_IN_A_ROW = 8


class Producer:
    def __init__(self, addressed: AddressedChain, walk: Walk) -> None:
        self._walk, self._geometry, parts = walk, walk.geometry, walk.geometry.parts
        self._operands = dict(zip(parts.fetched.values(), addressed.operands, strict=True))
        needs_threads = bool(parts.staged) or not self._geometry.is_hopper
        self._thread = Digit(Var("thread", WARPGROUP if needs_threads else 1), Level.THREAD)

    def team(self) -> TeamOp:
        geometry = self._geometry
        return TeamOp(
            name="producer", first=geometry.threads - WARPGROUP, digit=self._thread, digits=(),
            registers=geometry.team_registers[1], body=(self._walk.in_tiles(self._tile),),
        )  # fmt: skip

    def _tile(self, tile: Point) -> list[KernelOp]:
        resident = self._fetching(tile, ["resident"])
        trips, step = self._walk.steps(tile)
        loading, storing = self._staging(step)
        copies = self._fetching(step, _ORDER)
        body = (*step.body, *loading, *copies, *storing)
        return [*resident, LoopOp(digit=self._walk.step, trips=trips, body=body, slot_trips=1)]

    def _fetching(self, point: Point, rings: Sequence[str]) -> list[KernelOp]:
        ops: list[KernelOp] = []
        for fetched in (each for ring in rings for each in self._operands if each.ring == ring):
            for position in point.section.values[fetched.load].operands:
                point.value(position)
            fetch = self._boxes if self._geometry.is_hopper else self._async_copies
            ops += fetch(point, fetched, self._operands[fetched])
        return ops

    def _boxes(self, point: Point, fetched: Fetched, operand: Operand) -> list[KernelOp]:
        ops: list[KernelOp] = []
        for box in operand.boxes:
            coordinates = tuple(map(point.located, box.coordinates))
            copy = BoxCopyOp(
                operands=(self._walk.shared[fetched.load], array(point.section.inputs[box.tensor_map.buffer])),
                tensor_map=box.tensor_map,
                coordinates=coordinates,
                index=box.address,
                guards=open_guards([Guard(of(self._thread.var), 0, 1)]),
            )
            ops.append(point.placed(copy, coordinates))
        return ops

    def _async_copies(self, point: Point, fetched: Fetched, operand: Operand) -> list[KernelOp]:
        """Eight threads copy each 128 bytes."""
        tile, thread, load = operand.tile, of(self._thread.var), point.section.values[fetched.load]
        assert isinstance(load, Load)
        vector, lines_at_once = VECTOR_BITS // tile.dtype.bits, WARPGROUP // _CHUNKS_IN_A_ROW
        slab, run = Var("slab", tile.depth // tile.row_length), Var("run", tile.lines // lines_at_once)
        line = of(run) * lines_at_once + thread // _CHUNKS_IN_A_ROW
        term = of(slab) * tile.row_length + thread % _CHUNKS_IN_A_ROW * vector
        outer, inner = point.at.get(fetched.outer, ZERO) + line, point.at.get(fetched.inner, ZERO) + term
        stored = fetched.stored_length(load)
        copy = AsyncCopyOp(
            operands=(self._walk.shared[fetched.load], array(load.buffer)),
            index=fetched.address.substitute(point.at | {fetched.outer: outer, fetched.inner: inner}),
            guards=open_guards([Guard(outer, 0, fetched.outer.extent), Guard(inner, 0, stored)]),
            address=tile.address(line, term),
        )
        return unrolled([Digit(slab, Level.REGISTER), Digit(run, Level.REGISTER)], [point.placed(copy)])

    def _staging(self, step: Point) -> tuple[list[KernelOp], list[KernelOp]]:
        """The loads of what varies only along the columns, and their stores to shared memory."""
        geometry, columns = self._geometry, self._geometry.section.columns
        if not geometry.parts.staged:
            return [], []
        run = Digit(Var("run", ceil_div(geometry.columns, WARPGROUP)), Level.REGISTER)
        column = of(run.var) * WARPGROUP + of(self._thread.var)
        point = step.inside({columns: step.at[columns] + column}, Layout((self._thread, run)))
        guards = open_guards([Guard(column, 0, geometry.columns)])
        stores = [
            StoreOp(
                operands=(self._walk.shared[load], point.load(load)), index=column, chunks=(Chunk(0, 1),), guards=guards
            )
            for load in geometry.parts.staged
        ]
        return point.ops(), unrolled([run], stores)
