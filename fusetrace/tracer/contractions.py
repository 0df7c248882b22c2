"""Matrix products, as contractions."""

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Contract
from fusetrace.tracer.equation import Equation


def import_contraction(b: Builder, eq: Equation) -> int:
    summed, batch = eq.params["dimension_numbers"]
    next_own, loops = len(batch[0]), []
    for side, operand in enumerate(eq.operands):
        loop_of = {int(axis): number for number, axis in enumerate(batch[side])}
        loop_of |= {int(axis): len(eq.shape) + number for number, axis in enumerate(summed[side])}
        for axis in range(len(b[operand].shape)):
            if axis not in loop_of:
                loop_of[axis], next_own = next_own, next_own + 1
        loops.append(tuple(loop_of[axis] for axis in sorted(loop_of)))
    precision = eq.params["precision"]
    return b.add(
        Contract(shape=eq.shape, dtype=eq.dtype, operands=eq.operands, loops=(loops[0], loops[1]), precision=precision)
    )
