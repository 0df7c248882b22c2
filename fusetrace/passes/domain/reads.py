"""Where a node reads its operands, given the coordinates at which it is wanted."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from fusetrace.ir.index import Guard, Index, Var, constant
from fusetrace.ir.nodes import (
    Concat,
    Contract,
    Gather,
    Graph,
    Pad,
    PartialContract,
    Scatter,
    Shape,
    View,
    axis_vars,
    position_var,
)
from fusetrace.passes.domain.axes import Coordinates

_LONGEST_COMPOSED = 24

Branch = tuple[tuple[Guard, ...], int, Coordinates]
"""If the guards hold, the value is this operand at these coordinates."""


def is_too_long_to_compose(view: View, at: Coordinates) -> bool:
    """A reshape repeats its coordinates under `//` and `%`, so a chain of them would double its text at each link.

    Such coordinates are computed into run-time positions first, which the view then refers to by name.
    """
    return sum(index.term_count for index in at) > _LONGEST_COMPOSED and not all(each.is_linear for each in view.index)


def composed(
    node: View | Pad | Gather | Scatter, shape: Shape, at: Coordinates, positions: Sequence[Index] = ()
) -> Coordinates:
    """The node's `index`, with `at` for the coordinates of `shape` and with its run-time positions."""
    limits = node.limits if isinstance(node, Gather | Scatter) else ()
    variables = (*axis_vars(shape), *(position_var(number, limit) for number, limit in enumerate(limits)))
    return _substituted(node.index, variables, (*at, *positions))


@functools.lru_cache(maxsize=4096)
def _substituted(indices: Coordinates, variables: tuple[Var, ...], values: Coordinates) -> Coordinates:
    """The segmenter asks about many overlapping subgraphs, so the same substitutions come up again and again."""
    substitution = dict(zip(variables, values, strict=True))
    return tuple(index.substitute(substitution) for index in indices)


def branches(graph: Graph, node: Pad | Concat, at: Coordinates) -> list[Branch]:
    """The alternatives that can be reached, in the order in which they are tried. The last is the default."""
    if isinstance(node, Pad):
        tested = _substituted(tuple(guard.index for guard in node.guards), axis_vars(node.shape), at)
        guards = tuple(Guard(index, guard.start, guard.stop) for index, guard in zip(tested, node.guards, strict=True))
        options = [(guards, node.operands[0], composed(node, node.shape, at)), ((), node.operands[1], at)]
    else:
        options, start = [], 0
        for piece in node.operands:
            stop = start + graph[piece].shape[node.axis]
            inside = tuple(index - start if axis == node.axis else index for axis, index in enumerate(at))
            options.append(((Guard(at[node.axis], start, stop),), piece, inside))
            start = stop
    reachable: list[Branch] = []
    for option in options:
        if not any(guard.never for guard in option[0]):
            reachable.append(option)
            if all(guard.always for guard in option[0]):
                break
    return reachable or options[-1:]


def unrolled_points(unrolled: Collection[Var], at: Sequence[Index]) -> Iterator[dict[Var, Index]]:
    """Every assignment to the unrolled axes that the coordinates use."""
    used = sorted({var for index in at for var in index.variables if var in unrolled}, key=str)
    for point in itertools.product(*(range(var.extent) for var in used)):
        yield {var: constant(value) for var, value in zip(used, point, strict=True)}


def at_point(at: Coordinates, point: dict[Var, Index]) -> Coordinates:
    return tuple(index.substitute(point) for index in at)


def around(kept: Coordinates, folded: Coordinates, axes: Sequence[int]) -> Coordinates:
    """The coordinates of a reduction's operand."""
    inner, outer = iter(folded), iter(kept)
    return tuple(next(inner if axis in axes else outer) for axis in range(len(kept) + len(folded)))


def factor_coordinates(node: Contract, at: Coordinates, summed: Coordinates) -> list[tuple[int, Coordinates]]:
    """Each operand of a contraction, with its coordinates."""
    loops = (*(at[1:] if isinstance(node, PartialContract) else at), *summed)
    return [(each, tuple(loops[loop] for loop in own)) for each, own in zip(node.operands, node.loops, strict=True)]
