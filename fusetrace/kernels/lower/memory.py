"""Statements that move windows and tiles between memory and registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.dtypes import BF16, F16, F32, F64, I32, U32, U64
from fusetrace.ir.index import Index, Var, constant, open_guards
from fusetrace.ir.reducers import plain_monoid
from fusetrace.ir.section import Access, Update
from fusetrace.kernels.lower.context import Context, Pack, Place, c_condition, c_index
from fusetrace.kernels.statements import Do, If, Statement, nest, when
from fusetrace.passes.index.loops import RunTimeSize, count_of, number_of
from fusetrace.passes.index.staging import Tile
from fusetrace.passes.index.vectorise import Window, for_every_lane

ISSUE_LOADS = Do("issue_loads()")
_ADDED_ATOMICALLY = (F16, BF16, F32, F64, I32, U32, U64)


@dataclass(frozen=True)
class Fetch:
    """A window, loaded once for each point of `outer` into consecutive slots of one pack."""

    window: Window
    outer: tuple[Var, ...]
    pack: Pack
    size: RunTimeSize | None

    @property
    def slot(self) -> Index:
        return number_of(list(self.outer)) * (self.pack.count // count_of(self.outer))

    @property
    def instructions(self) -> int:
        return count_of(self.outer) * len(self.window.chunks)

    def places(self) -> dict[int, Place]:
        members = self.window.members
        return {
            value: Place(f"{self.pack.name}[{c_index(self.slot + offset)}]", self.pack) for value, offset in members
        }

    def loads(self, preamble: Sequence[Statement] = ()) -> list[Statement]:
        """`preamble` computes the run-time positions that the address needs."""
        window, chunks, base = self.window, self.window.chunks, self.window.base
        if window.realign:
            chunks = tuple((offset, window.realign) for offset in range(0, window.span + 1, window.realign))
            base -= base % window.realign
        calls = []
        for offset, width in chunks:
            address = base + offset
            arguments = f"{self.pack.name}, {c_index(self.slot + offset)}, {window.buffer.name}, {c_index(address)}"
            if window.is_exact or self._is_within_buffer(address, width):
                calls.append(Do(f"load<{width}>({arguments})"))
            else:
                count = self.size.of_buffer(window.buffer) if self.size else constant(window.buffer.size)
                calls.append(Do(f"load_within<{width}>({arguments}, {c_index(count)})"))
        return nest(self.outer, [*preamble, *when(c_condition(window.guards), calls)])

    def _is_within_buffer(self, address: Index, width: int) -> bool:
        """Whether that holds at this leading extent, and not by its luck."""
        is_luck = self.size is not None and self.size.is_ragged and self.window.buffer in self.size.buffers
        return address.low >= 0 and address.high + width <= self.window.buffer.size and not is_luck

    def realignment(self, preamble: Sequence[Statement] = ()) -> list[Statement]:
        """What must follow the loads. It waits for them, so it is best put after all of a phase's loads."""
        window = self.window
        if not window.realign:
            return []
        arguments = f"{self.pack.name}, {c_index(self.slot)}, {c_index(window.base % window.realign)}"
        return nest(self.outer, [*preamble, Do(f"realign<{window.realign}, {window.span}>({arguments})")])

    def at(self, values: dict[Var, Index], name: str) -> "Fetch":
        """The same loads for other values of the loop variables, into another pack."""
        guards = open_guards(guard.substitute(values) for guard in self.window.guards)
        window = replace(self.window, base=self.window.base.substitute(values), guards=guards)
        return replace(self, window=window, pack=replace(self.pack, name=name))


def make_fetch(context: Context, window: Window, outer: tuple[Var, ...], stem: str) -> Fetch:
    per_word = max(1, 32 // window.buffer.dtype.bits)
    slot = -(-(window.span + window.realign) // per_word) * per_word
    pack = Pack(context.name(stem), window.buffer.dtype, slot * count_of(outer))
    return Fetch(window, outer, pack, context.loops.size)


ChunkWriter = Callable[[int, str], Statement]
"""Writes this many elements, given the arguments `buffer, address, pack, offset`."""


def store_chunk(width: int, arguments: str) -> Statement:
    return Do(f"store<{width}>({arguments})")


def window_stores(
    window: Window, members: Sequence[Access], pack: str, slot: Index, write: ChunkWriter = store_chunk
) -> list[Statement]:
    """Whole chunks where every lane exists, and single elements where only some do."""

    def store(offset: Index, width: int) -> Statement:
        return write(width, f"{window.buffer.name}, {c_index(window.base + offset)}, {pack}, {c_index(slot + offset)}")

    whole = [store(Index((), offset), width) for offset, width in window.chunks]
    uneven = [guard for guard in members[0].guards if guard not in window.guards]
    if not uneven:
        return when(c_condition(window.guards), whole)
    singles = nest(window.lanes[::-1], when(c_condition(uneven), [store(offset, 1) for _, offset in window.members]))
    condition = c_condition(for_every_lane(uneven, window.lanes))
    return when(c_condition(window.guards), [If(condition, tuple(whole), tuple(singles))] if condition else whole)


def copy_tile(context: Context, tile: Tile) -> list[Statement]:
    source, target = (tile.inside, tile.outside) if tile.is_store else (tile.outside, tile.inside)
    fetch = make_fetch(context, source, tile.loops, f"{tile.inside.buffer.name}_copy")
    written = Access(
        dtype=target.buffer.dtype, buffer=target.buffer, guards=tile.guards if tile.is_store else target.guards
    )
    stores = window_stores(target, [written], fetch.pack.name, fetch.slot)
    return [fetch.pack.declare(), *fetch.loads(), *[ISSUE_LOADS] * (not tile.is_store), *nest(tile.loops, stores)]


def update_writer(context: Context, update: Update) -> ChunkWriter:
    """How a scatter's updates meet the elements that are there already."""
    if update.combiner is None:
        return store_chunk
    if not update.unique and plain_monoid(update.combiner) == "add" and update.dtype in _ADDED_ATOMICALLY:
        return lambda width, arguments: Do(f"atomic_add<{width}>({arguments})")
    function = "combine_in_place" if update.unique and update.dtype.bits >= 8 else "atomic_combine"
    combiner = context.combiner(update.combiner)
    return lambda width, arguments: Do(f"{function}<{width}, {combiner}>({arguments})")
