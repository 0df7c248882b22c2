"""Removes sums that are zero in real arithmetic, such as the gradient of the maximum that a softmax subtracts.

Each value is written as a polynomial, in which a sum over the square is the sum of its monomials' sums.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction

from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import Var
from fusetrace.ir.section import MapValue, ReduceValue, Value
from fusetrace.passes.chains.values import Values

_Monomial = frozenset[tuple[Hashable, int]]
"""Unknowns with their powers. An unknown is a value's id, a mask, or the sum of a monomial."""
_Polynomial = dict[_Monomial, Fraction]
_MOST_TERMS = 24


def cancel_sums(values: Values, roots: Sequence[int]) -> list[int]:
    """`sum(e * (a / sum(e) - sum(e * a) / sum(e)**2))` becomes 0, and so does whatever that multiplies."""
    polynomials = _Polynomials(values)

    def rule(value: Value, operands: list[int]) -> int:
        zeros = [values.number(each) == 0 for each in operands]
        op = value.op if isinstance(value, MapValue) else "sum" if _is_sum(value) else ""
        if value.dtype == F32 and ((op in ("mul", "sum") and any(zeros)) or (op == "div" and zeros[0])):
            return values.literal(0)
        new = values.like(value, values, operands)
        may_cancel = op == "sum" or (op in ("add", "sub") and not values.is_square(new))
        is_zero = may_cancel and value.dtype == F32 and not polynomials.of(new)
        return values.literal(0) if is_zero and any(map(values.is_fold, values.upstream([new]))) else new

    return values.rewritten(roots, rule)


def _is_sum(value: Value) -> bool:
    return isinstance(value, ReduceValue) and value.reducer.is_sum


class _Polynomials:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._known: dict[int, _Polynomial] = {}
        self._varies: dict[Hashable, frozenset[Var]] = {}

    def of(self, value_id: int) -> _Polynomial:
        if value_id not in self._known:
            expanded = self._expanded(value_id)
            is_short = expanded is not None and len(expanded) <= _MOST_TERMS
            own = self._unknown(value_id, self._values.varies[value_id])
            self._known[value_id] = expanded if expanded is not None and is_short else own
        return self._known[value_id]

    def _unknown(self, name: Hashable, varies: frozenset[Var]) -> _Polynomial:
        self._varies[name] = varies
        return {frozenset([(name, 1)]): Fraction(1)}

    def _expanded(self, value_id: int) -> _Polynomial | None:
        values, value = self._values, self._values[value_id]
        if (number := values.number(value_id)) is not None:
            return _total([(frozenset(), Fraction(number))]) if math.isfinite(number) else None
        if isinstance(value, ReduceValue) and _is_sum(value):
            return _total([self._summed(*term, value.axes) for term in self.of(value.operands[0]).items()])
        if not isinstance(value, MapValue) or value.dtype != F32:
            return None
        first, last = value.operands[0], value.operands[-1]
        match value.op:
            case "add" | "sub":
                sign = 1 if value.op == "add" else -1
                return _total(
                    [*self.of(first).items(), *((term, sign * factor) for term, factor in self.of(last).items())]
                )
            case "neg":
                return {term: -factor for term, factor in self.of(first).items()}
            case "mul":
                return _product(self.of(first), self.of(last))
            case "div":
                return (inverse := _power(self.of(last), -1)) and _product(self.of(first), inverse)
            case "integer_pow":
                return _power(self.of(first), value.attrs[0])
            case "select" if values.number(last) == 0:
                return _product(self._unknown(("mask", first), values.varies[first]), self.of(value.operands[1]))
        return None

    def _summed(self, term: _Monomial, factor: Fraction, axes: Sequence[Var]) -> tuple[_Monomial, Fraction]:
        inside = frozenset(each for each in term if not self._varies[each[0]].isdisjoint(axes))
        name = "sum", tuple(axes), inside
        varies = frozenset().union(*(self._varies[unknown] for unknown, _ in inside)).difference(axes)
        ((monomial, _),) = _product({term - inside: factor}, self._unknown(name, varies)).items()
        return monomial, factor


def _total(terms: Sequence[tuple[_Monomial, Fraction]]) -> _Polynomial:
    total: _Polynomial = defaultdict(Fraction)
    for term, factor in terms:
        total[term] += factor
    return {term: factor for term, factor in total.items() if factor}


def _is_mask(unknown: Hashable) -> bool:
    return isinstance(unknown, tuple) and unknown[0] == "mask"


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    terms = []
    for (first, factor), (second, other) in itertools.product(left.items(), right.items()):
        powers = Counter(dict(first))
        powers.update(dict(second))
        term = frozenset((each, 1 if _is_mask(each) else power) for each, power in powers.items() if power)
        terms.append((term, factor * other))
    return _total(terms)


def _power(base: _Polynomial, exponent: int) -> _Polynomial | None:
    """Of a single term."""
    if len(base) != 1 or not exponent:
        return None
    ((term, factor),) = base.items()
    if any(_is_mask(unknown) for unknown, _ in term):
        return None
    return {frozenset((unknown, power * exponent) for unknown, power in term): factor**exponent}
