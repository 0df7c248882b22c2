"""Matrix products, and the convolutions that are matrix products, as contractions."""

import itertools
from collections.abc import Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import ZERO
from fusetrace.ir.nodes import Contract, coordinates
from fusetrace.tracer.equation import Equation, Inexpressible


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
    return _contract(b, eq, eq.operands, loops)


def import_convolution(b: Builder, eq: Equation) -> int:
    """Along each spatial axis either the window has one element or, as in that one's gradient, it has one place."""
    params, (image, window) = eq.params, (b[each].shape for each in eq.operands)
    image_axes, window_axes, result_axes = params["dimension_numbers"]
    is_simple = params["feature_group_count"] == params["batch_group_count"] == 1 and set(params["lhs_dilation"]) <= {1}
    if not is_simple or 0 in (*image, *window, *eq.shape) or eq.importer.matmul == "xla":
        raise Inexpressible("it is not a matrix product")
    rank = len(eq.shape)
    # For each axis of the image: its loop, how many places it is read at, the first of them, and their step.
    reads = {
        image_axes[0]: (result_axes[0], image[image_axes[0]], 0, 1),
        image_axes[1]: (rank, image[image_axes[1]], 0, 1),
    }
    window_loops = {window_axes[0]: result_axes[1], window_axes[1]: rank}
    for number, (in_image, in_window, in_result) in enumerate(
        zip(image_axes[2:], window_axes[2:], result_axes[2:], strict=True)
    ):
        start = -params["padding"][number][0]
        if window[in_window] == 1:
            reads[in_image] = in_result, eq.shape[in_result], start, params["window_strides"][number]
        elif eq.shape[in_result] == 1:
            window_loops[in_window] = max(window_loops.values()) + 1
            reads[in_image] = window_loops[in_window], window[in_window], start, params["rhs_dilation"][number]
        else:
            raise Inexpressible("its windows overlap or slide")
        _, count, _, step = reads[in_image]
        if start < 0 or start + (count - 1) * step >= image[in_image]:
            raise Inexpressible("it reads its padding")
    image_loops, counts, starts, steps = zip(*(reads[axis] for axis in range(rank)), strict=True)
    if eq.importer.matmul == "auto" and not _is_a_matrix(
        [loop >= rank for loop, count in zip(image_loops, counts, strict=True) if count > 1]
    ):
        raise Inexpressible("its image would have to be transposed")
    at = [start + index * step for start, index, step in zip(starts, coordinates(counts), steps, strict=True)]
    # The window takes on the result's axes that the image lacks. All have an extent of 1, as have those that it drops.
    unclaimed = [axis for axis in range(rank) if axis not in (*image_loops, *window_loops.values())]
    kept = sorted(window_loops)
    shape = [*(window[axis] for axis in kept), *[1] * len(unclaimed)]
    index = dict(zip(kept, coordinates(shape), strict=False))
    operands = (
        b.view(eq.operands[0], counts, at),
        b.view(eq.operands[1], shape, [index.get(axis, ZERO) for axis in range(rank)]),
    )
    return _contract(b, eq, operands, [image_loops, (*map(window_loops.__getitem__, kept), *unclaimed)])


def _is_a_matrix(are_summed: Sequence[bool]) -> bool:
    """Whether the summed axes are all before the others, or all after them."""
    return len(list(itertools.groupby(are_summed))) <= 2


def _contract(b: Builder, eq: Equation, operands: tuple[int, ...], loops: Sequence[tuple[int, ...]]) -> int:
    return b.add(
        Contract(
            shape=eq.shape, dtype=eq.dtype, operands=operands, loops=(loops[0], loops[1]),
            precision=eq.params["precision"], matmul=eq.importer.matmul,
        )
    )  # fmt: skip
