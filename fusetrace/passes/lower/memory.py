"""The loads and stores of vector accesses, and the copies between global memory and tiles."""

from collections.abc import Sequence

from fusetrace.ir.addressed import StagedCopy, VectorAccess
from fusetrace.ir.index import Guard, Var, constant, round_up
from fusetrace.ir.kernel.ops import Chunk, ExtractOp, FenceOp, KernelOp, LoadOp, PartialVector, StoreOp, unrolled
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.passes.index.vectorise import for_every_element
from fusetrace.passes.lower.context import Context

Positions = tuple[tuple[Var, Value], ...]


def loaded_layout(vector: VectorAccess, outer: Layout) -> Layout:
    """Each vector takes whole words, with room to be shifted into place."""
    per_word = max(1, 32 // vector.buffer.dtype.bits)
    return outer.with_vector(round_up(vector.span + vector.realign, per_word))


def load(context: Context, vector: VectorAccess, result: Value, positions: Positions = ()) -> LoadOp:
    """A vector that may start anywhere is loaded as the aligned chunks around it, and `realigned` cuts it out."""
    chunks, base, buffer, size = vector.chunks, vector.base, vector.buffer, context.loops.size
    if vector.realign:
        chunks = tuple((offset, vector.realign) for offset in range(0, vector.span + 1, vector.realign))
        base -= base % vector.realign
    # The code serves other batch sizes too, so being in bounds at the traced one proves nothing.
    size_varies = size is not None and size.is_ragged and buffer in size.buffers

    def may_overrun(offset: int, width: int) -> bool:
        is_inside = base.low + offset >= 0 and base.high + offset + width <= buffer.size and not size_varies
        return not (vector.is_exact or is_inside)

    return LoadOp(
        results=(result,),
        operands=(context.array(buffer),),
        index=base,
        guards=vector.guards,
        positions=positions,
        chunks=tuple(Chunk(offset, width, may_overrun(offset, width)) for offset, width in chunks),
        size=size.of_buffer(buffer) if size else constant(buffer.size),
    )


def realigned(vector: VectorAccess, loaded: Value, result: Value, positions: Positions) -> ExtractOp:
    shift = vector.base % vector.realign
    return ExtractOp(results=(result,), operands=(loaded,), index=shift, positions=positions, alignment=vector.realign)


def store(
    context: Context, vector: VectorAccess, stored: Value, guards: Sequence[Guard], elements: Sequence[Digit]
) -> StoreOp:
    """`guards` say which elements exist, and `elements` are the digits that move within the vector."""
    uneven = tuple(guard for guard in guards if guard not in vector.guards)
    is_whole = for_every_element(uneven, vector.elements)
    offsets = tuple(offset for _, offset in vector.members)
    return StoreOp(
        operands=(context.array(vector.buffer), stored),
        index=vector.base,
        guards=vector.guards,
        chunks=tuple(Chunk(offset, width) for offset, width in vector.chunks),
        partial=PartialVector(is_whole, tuple(reversed(elements)), offsets, uneven) if is_whole else None,
    )


def copy_tile(context: Context, copy: StagedCopy) -> list[KernelOp]:
    """The block fills a tile from global memory, or empties it there, in a layout that follows global memory."""
    source, target = (copy.inside, copy.outside) if copy.is_store else (copy.outside, copy.inside)
    rounds = tuple(Digit(var, Level.REGISTER) for var in copy.loops)
    in_grid = context.layout([context.grid.thread.var, *copy.outside.base.variables])
    layout = loaded_layout(source, Layout((*in_grid.digits, *rounds)))
    moved = context.value(f"{copy.inside.buffer.name}_copy", source.buffer.dtype, layout, is_packed=True)
    elements = [Digit(var, Level.VECTOR) for var in target.elements]
    writing = store(context, target, moved, copy.guards if copy.is_store else target.guards, elements)
    fence = [] if copy.is_store else [FenceOp()]
    return [*unrolled(rounds, [load(context, source, moved)]), *fence, *unrolled(rounds, [writing])]
