"""Index expressions, and the memory that one warp touches with one instruction."""

from collections import defaultdict
from dataclasses import dataclass

from fusetrace.display.code import expression
from fusetrace.display.drawing import CHARACTER_WIDTH
from fusetrace.display.markup import Html, code_cell, figure, join, note, table, tag
from fusetrace.display.sections import access_name
from fusetrace.ir.addressed import Addressed, AddressedMatmul, VectorAccess
from fusetrace.ir.index import Guard, Index, Var
from fusetrace.ir.schedule import PIECES
from fusetrace.ir.section import ScatterStore, Store
from fusetrace.ir.target import WARP
from fusetrace.ir.words import counted, listed, shortened

_LINE_BYTES, _SECTOR_BYTES = 128, 32
_MOST_LINES, _MOST_PICTURES = 8, 4
_PIXELS_PER_BYTE, _ROW, _LABELS = 2.6, 17.0, 66.0


@dataclass(frozen=True)
class Touch:
    """The bytes that one thread moves with one instruction."""

    thread: int
    start: float
    length: float


def first_touches(addressed: Addressed, vector: VectorAccess) -> tuple[Touch, ...] | None:
    """Those of the vector's first instruction in the first warp of block 0. None if they depend on the data."""
    loops, schedule = addressed.loops, addressed.loops.schedule
    whole = Var("thread", schedule.threads)
    known = {whole, *loops.definitions(), *(var for piece in PIECES for var in loops.of_piece(piece))}
    known.update(var for tile in addressed.copies for var in tile.loops)
    if not vector.base.variables <= known:
        return None
    offset, width = (0, vector.realign) if vector.realign else vector.chunks[0]
    element = vector.buffer.dtype.bits / 8
    sizes = {loops.size.var: loops.size.value} if loops.size else {}
    touches = []
    for thread in range(min(WARP, schedule.threads)):
        point: dict[Var, int] = defaultdict(int, {whole: thread} | sizes)
        rest = thread
        for var in reversed(loops.of_piece("thread")):
            rest, point[var] = divmod(rest, var.extent)
        base = vector.base.evaluate(point)
        address = base - base % (vector.realign or 1) + offset
        if 0 <= address < vector.buffer.size and all(guard.holds(point) for guard in vector.guards):
            touches.append(Touch(thread, address * element, width * element))
    return tuple(touches)


def _sectors(touches: tuple[Touch, ...]) -> int:
    return len({touch.start // _SECTOR_BYTES for touch in touches})


def _picture(touches: tuple[Touch, ...]) -> Html:
    """Memory as rows of one cache line, of which only those that are touched are drawn."""
    threads: dict[tuple[float, float], list[int]] = defaultdict(list)
    for touch in touches:
        threads[touch.start, touch.length].append(touch.thread)
    every_line = sorted({int(start // _LINE_BYTES) for start, _ in threads})
    tops = {line: 1 + row * (_ROW + 3) for row, line in enumerate(every_line[:_MOST_LINES])}
    shapes = []
    for line, top in tops.items():
        shapes.append(tag("text.left.dim", f"{line * _LINE_BYTES}", x=0, y=top + 12))
        for sector in range(0, _LINE_BYTES, _SECTOR_BYTES):
            left, width = _LABELS + sector * _PIXELS_PER_BYTE, _SECTOR_BYTES * _PIXELS_PER_BYTE - 2
            shapes.append(tag("rect.line", x=left + 1, y=top, width=width, height=_ROW))
    for (start, length), sharers in threads.items():
        if (line := int(start // _LINE_BYTES)) in tops:
            left, width = _LABELS + start % _LINE_BYTES * _PIXELS_PER_BYTE, length * _PIXELS_PER_BYTE
            label = f"{sharers[0]}{'+' * (len(sharers) > 1)}"
            shapes.append(tag("rect.t0", x=left, y=tops[line], width=width, height=_ROW))
            if len(label) * CHARACTER_WIDTH < width:
                shapes.append(tag("text", label, x=left + width / 2, y=tops[line] + 12))
    height = len(tops) * (_ROW + 3)
    if len(every_line) > _MOST_LINES:
        rest = f"and {counted(len(every_line) - _MOST_LINES, 'more line')}"
        shapes.append(tag("text.left.dim", rest, x=_LABELS, y=height + 12))
        height += _ROW
    return figure(_LABELS + _LINE_BYTES * _PIXELS_PER_BYTE + 1, height, "the bytes that one warp touches", shapes)


def _pictures(addressed: Addressed, vectors: list[VectorAccess]) -> Html:
    alike: dict[tuple[Touch, ...], dict[str, None]] = {}
    for vector in vectors:
        if not vector.buffer.is_tile and (touches := first_touches(addressed, vector)):
            alike.setdefault(touches, {})[vector.buffer.name] = None
    cards = []
    for touches, names in list(alike.items())[:_MOST_PICTURES]:
        moved = len({touch.start for touch in touches}) * touches[0].length
        facts = f" {counted(len(touches), 'thread')}, {moved:g} bytes, in {counted(_sectors(touches), 'sector')}"
        cards.append(tag("div", tag("p", tag("code", tag("b", listed(names, 4))), facts), _picture(touches)))
    legend = note(
        "The first instruction of the first warp, with each thread's number on its bytes (+: others read them too). "
        f"A row is {_LINE_BYTES} bytes, and memory moves in sectors of {_SECTOR_BYTES}.",
        f" {len(alike) - _MOST_PICTURES} more patterns are not drawn." * (len(alike) > _MOST_PICTURES),
    )
    return join(tag("div.row", cards), legend) if cards else join()


def _row(is_store: bool, name: str, address: Index, guards: tuple[Guard, ...], moves: str) -> Html:
    test = " and ".join(map(str, guards))
    condition = tag("div", expression(shortened(f"if {test}", 300))) if test else None
    return tag(
        "tr",
        tag("td", access_name(is_store, name)),
        tag("td.number", moves),
        code_cell(expression(shortened(str(address), 300)), condition),
    )


def _in_order(addressed: Addressed) -> list[tuple[VectorAccess, bool]]:
    """Each vector access, and whether it is stored. Tiles are filled first, and emptied last."""
    vectors = [(each, isinstance(addressed.section.values[each.members[0][0]], Store)) for each in addressed.vectors]
    for tile in addressed.copies:
        if tile.is_store:
            vectors += [(tile.inside, False), (tile.outside, True)]
        else:
            vectors = [(tile.outside, False), (tile.inside, True), *vectors]
    return vectors


def index_view(addressed: Addressed) -> Html:
    loops = addressed.loops
    equations = [*loops.legend(), *(f"{axis} = {at!s}" for axis, at in loops.axis_values().items())]
    axes = [tag("tr", code_cell(expression(equation))) for equation in equations]
    vectors = _in_order(addressed)
    rows = []
    for vector, is_store in vectors:
        moves = f"{len(vector.chunks)} x {vector.width * vector.buffer.dtype.bits / 8:g} B"
        moves += ", realigned" * bool(vector.realign)
        rows.append(_row(is_store, vector.buffer.name, vector.base, vector.guards, moves))
    rows += [
        _row(True, update.buffer.name, update.index, update.guards, "scatter")
        for _, update in addressed.section.of_kind(ScatterStore)
    ]
    width = note("Indices have 64 bits.") if addressed.is_wide else None
    pictures = _pictures(addressed, [vector for vector, _ in vectors])
    return join(table([], axes, "listing"), table(["Access", "Moves", "At"], rows), width, pictures)


def product_index_view(addressed: AddressedMatmul) -> Html:
    """How each operand's tile is filled, and then the epilogue."""
    views = []
    for operand in addressed.operands:
        boxes = [tag("tr", code_cell(expression(str(box)))) for box in operand.boxes]
        who = "is loaded by threads" if operand.loader else "is fetched by the copy engine"
        views.append(tag("p", "The ", tag("b", operand.buffer.name), f" tile {who}."))
        views.append(index_view(operand.loader) if operand.loader else table([], boxes, "listing"))
    return join(*views, tag("p", "The ", tag("b", "epilogue"), " finishes each tile."), index_view(addressed.epilogue))
