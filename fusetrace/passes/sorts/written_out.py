"""A sort as elementwise nodes, for the body of a loop's kernel."""

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Constant, coordinates
from fusetrace.ir.whole_kernels import Sort
from fusetrace.passes.reductions import shifted
from fusetrace.passes.sorts.network import column_bits, network


def written_out(builder: Builder, sort: Sort) -> int:
    """Each stage takes the lesser or the greater of an element and its partner."""
    words = builder[sort.operands[0]]
    length, greatest = (
        1 << column_bits(words.shape[-1]),
        Constant(shape=(), dtype=words.dtype, bits=2**words.dtype.bits - 1),
    )
    value = shifted(builder, sort.operands[0], greatest, len(words.shape) - 1, length, 0)
    shape = builder[value].shape
    *rows, column = coordinates(shape)
    for level, bit in network(length):
        is_second, descends = (column // (1 << each) % 2 for each in (bit, level))
        partner = builder.view(
            value,
            shape,
            (*rows, column // (2 << bit) * (2 << bit) + (1 - is_second) * (1 << bit) + column % (1 << bit)),
        )
        difference = builder.iota(shape, is_second - descends)
        takes_lesser = builder.compare("eq", difference, builder.full_like(difference, 0))
        value = builder.where(takes_lesser, builder.map("min", value, partner), builder.map("max", value, partner))
    kept = (*shape[:-1], sort.count)
    return builder.view(value, kept, coordinates(kept))
