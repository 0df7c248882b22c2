"""Complex matrix products of which half is not needed: one operand is real, or only the result's real part is read.

Each is one real product of half the work, in which the last axis of 2 is one more free or contracted axis. Any other
complex product is a library call on the complex buffers.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Constant, Map, View
from fusetrace.ir.pairs import is_complex
from fusetrace.tracer.complex.values import join, joined_parts, split
from fusetrace.tracer.equation import Equation, Inexpressible


class _Operand(NamedTuple):
    real: int
    imag: int | None
    """None if it is known to be zero."""
    batch: list[int]
    contracted: list[int]
    free: list[int]
    copied: int
    """The elements that are in memory as complex numbers, which a kernel must copy for a real product to read them."""


def dot_general(b: Builder, eq: Equation) -> int:
    """A real product is chosen only where it also saves more bytes than the copies that it may need would move."""
    if is_complex(eq.eqn.outvars[0].aval) and eq.params["out_sharding"] is None:
        left, right = _operand(b, eq, 0), _operand(b, eq, 1)
        result_size = math.prod(eq.logical_shape)
        for first, second in ((left, right), (right, left)):
            if first.imag is None and b[first.real].size >= result_size + second.copied:
                return _real_by_complex(b, eq, first, second, is_swapped=first is right)
        if result_size >= 2 * (left.copied + right.copied) and _only_real_part_is_read(eq):
            real = _real_part(b, eq, left, right)
            return join(b, [real, b.full_like(real, 0)])
    raise Inexpressible("it is a library call")


def _operand(b: Builder, eq: Equation, position: int) -> _Operand:
    node, aval = eq.operands[position], eq.operand_aval(position)
    contracted, batch = ([int(axis) for axis in axes[position]] for axes in eq.params["dimension_numbers"])
    free = [axis for axis in range(aval.ndim) if axis not in batch + contracted]
    if not is_complex(aval):
        return _Operand(b.convert(node, eq.dtype), None, batch, contracted, free, 0)
    real, imag = (b.convert(part, eq.dtype) for part in split(b, node))
    copied = 0 if joined_parts(b, node) else aval.size
    return _Operand(real, None if _is_zero(b, imag) else imag, batch, contracted, free, copied)


def _is_zero(b: Builder, node_id: int) -> bool:
    node = b[node_id]
    while isinstance(node, View) or (isinstance(node, Map) and node.op in ("convert", "neg")):
        node = b[node.operands[0]]
    return isinstance(node, Constant) and bool(node.value == 0)


def _only_real_part_is_read(eq: Equation) -> bool:
    def reads_real_part(eqn: Any) -> bool:
        return eqn.primitive.name in ("real", "convert_element_type") and not is_complex(eqn.outvars[0].aval)

    def is_among(atoms: Sequence[Any]) -> bool:
        return any(atom is eq.eqn.outvars[0] for atom in atoms)

    readers = (eqn for eqn in eq.jaxpr.eqns if is_among(eqn.invars))
    return not is_among(eq.jaxpr.outvars) and all(map(reads_real_part, readers))


def _pairs(b: Builder, operand: _Operand, order: Sequence[int], conjugate: bool = False) -> int:
    """The operand with its axes in this order, and then its two parts."""
    imag = b.full_like(operand.real, 0) if operand.imag is None else operand.imag
    return join(b, [b.transpose(part, order) for part in (operand.real, b.map("neg", imag) if conjugate else imag)])


def _product(eq: Equation, operands: Sequence[int], contracted: Any, batch: Any) -> int:
    product = partial(lax.dot_general, dimension_numbers=(contracted, batch), precision=eq.params["precision"])
    return eq.decompose(product, operands)[0]


def _real_by_complex(b: Builder, eq: Equation, first: _Operand, second: _Operand, is_swapped: bool) -> int:
    pairs = _pairs(b, second, second.batch + second.contracted + second.free)
    batch, contracted = len(second.batch), len(second.contracted)
    result = _product(
        eq, [first.real, pairs], (first.contracted, range(batch, batch + contracted)), (first.batch, range(batch))
    )
    order, middle = list(range(len(eq.logical_shape))), batch + len(first.free)
    if is_swapped:
        order = order[:batch] + order[middle:] + order[batch:middle]
    return join(b, [b.transpose(part, order) for part in split(b, result)])


def _real_part(b: Builder, eq: Equation, left: _Operand, right: _Operand) -> int:
    """The real part of z w is the inner product of their pairs, once one of them is conjugated."""
    smaller = left if b[left.real].size < b[right.real].size else right
    operands = [_pairs(b, each, each.batch + each.free + each.contracted, each is smaller) for each in (left, right)]
    contracted = [range(len(b[each].shape) - len(left.contracted) - 1, len(b[each].shape)) for each in operands]
    return _product(eq, operands, contracted, [range(len(left.batch))] * 2)
