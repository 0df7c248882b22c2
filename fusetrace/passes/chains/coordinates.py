"""Follows the square's axes through views. A node's *coordinates* say which of its elements is at each point."""

from collections.abc import Iterable, Sequence

from fusetrace.ir.index import ZERO, Index, Quotient, Remainder, Var, flatten, of
from fusetrace.ir.nodes import Node, Shape, View, axis_vars, coordinates

Coordinates = tuple[Index, ...]


def behind(view: View, at: Sequence[Index]) -> Coordinates:
    """Those of a view's operand."""
    own = dict(zip(axis_vars(view.shape), at, strict=True))
    return tuple(index.substitute(own) for index in view.index)


def beyond(view: View, operand: Node, at: Sequence[Index]) -> Coordinates | None:
    """Those of a view of a node that has these. None unless it has each element exactly once."""
    if view.size != operand.size:
        return None
    address, wanted = flatten(view.index, operand.shape), flatten(at, operand.shape)
    found = dict.fromkeys(axis_vars(view.shape), ZERO)
    for atom, factor in address.terms:
        digit = _as_digit(Index(((atom, 1),)))
        if digit is None or factor < 0:
            return None
        var, weight = digit
        found[var] += wanted // factor % (atom.high + 1) * weight
    return tuple(found.values()) if address.substitute(found) == wanted else None


def _as_digit(index: Index) -> tuple[Var, int] | None:
    """`(var, weight)`, if it is `var // weight`, perhaps modulo something."""
    if not index.terms or not index.is_bare:
        return None
    ((atom, _),) = index.terms
    if isinstance(atom, Var):
        return atom, 1
    inner = _as_digit(atom.operand)
    return inner and (inner[0], inner[1] * (atom.divisor if isinstance(atom, Quotient) else 1))


def axes_of(at: Sequence[Index], shape: Shape) -> dict[Var, Index] | None:
    """Each axis in terms of the node's own coordinates, from the outermost in memory."""
    if not all(index.is_linear and index.low == 0 for index in at):
        return None
    return {
        var: own // factor % var.extent
        for index, own in zip(at, coordinates(shape), strict=True)
        for var, factor in index.terms
        if isinstance(var, Var)
    }


def cut_in(indices: Iterable[Index], axes: Sequence[Var]) -> tuple[Var, int] | None:
    """An axis that some index divides evenly, with the divisor. As two axes, it would need no division."""
    for index in indices:
        for atom, _ in index.terms:
            if isinstance(atom, Quotient | Remainder):
                for var, factor in atom.operand.terms:
                    divisor = atom.divisor // factor if factor > 0 and atom.divisor % factor == 0 else 1
                    if isinstance(var, Var) and var in axes and 1 < divisor < var.extent and var.extent % divisor == 0:
                        return var, divisor
                if inner := cut_in([atom.operand], axes):
                    return inner
    return None


def variables_in(at: Iterable[Index], axes: Sequence[Var]) -> tuple[Var, ...]:
    used = frozenset().union(*(index.variables for index in at))
    return tuple(axis for axis in axes if axis in used)


def in_digits(axes: Sequence[Var]) -> Index:
    return flatten([of(axis) for axis in axes], [axis.extent for axis in axes])
