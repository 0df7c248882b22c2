"""Index expressions: a constant plus integer multiples of bounded variables, `e // k` and `e % k`.

Every operation returns a simplified expression that has the same value at every point. Division
rounds down, and the operand of a `Quotient` or `Remainder` is never negative, so C's `/` and `%` agree.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusetrace.ir.caching import computed_once


class Var(NamedTuple):
    """A variable that takes the values 0 to `extent - 1`. It is a tuple because nothing is hashed more often."""

    name: str
    extent: int

    @property
    def high(self) -> int:
        return self.extent - 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    operand: Index
    divisor: int

    @computed_once
    def high(self) -> int:
        return self.operand.high // self.divisor

    def __str__(self) -> str:
        return f"({self.operand.grouped()} // {self.divisor})"


@dataclass(frozen=True)
class Remainder:
    operand: Index
    divisor: int

    @computed_once
    def high(self) -> int:
        step = math.gcd(self.divisor, *(factor for _, factor in self.operand.terms))
        return self.divisor - step + self.operand.constant % step

    def __str__(self) -> str:
        return f"({self.operand.grouped()} % {self.divisor})"


Atom = Var | Quotient | Remainder
"""Every atom lies between 0 and its `high`."""


@dataclass(frozen=True)
class Index:
    """`constant + sum(factor * atom)`. Build one with `variable`, `constant` and the operators."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.constant)  # Without the hash, which differs in another process.

    @computed_once
    def _hash(self) -> int:
        return hash((self.terms, self.constant))

    @computed_once
    def low(self) -> int:
        return self.constant + sum(factor * atom.high for atom, factor in self.terms if factor < 0)

    @computed_once
    def high(self) -> int:
        return self.constant + sum(factor * atom.high for atom, factor in self.terms if factor > 0)

    @computed_once
    def variables(self) -> frozenset[Var]:
        found: list[Var] = []
        for atom, _ in self.terms:
            found += [atom] if isinstance(atom, Var) else atom.operand.variables
        return frozenset(found)

    @computed_once
    def _text(self) -> str:
        return format_sum([(str(atom), factor) for atom, factor in self.terms], self.constant)

    @computed_once
    def term_count(self) -> int:
        """With those under divisions, as often as they are written."""
        return sum(1 if isinstance(atom, Var) else 1 + atom.operand.term_count for atom, _ in self.terms)

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return weighted_sum(((self, 1), (other, 1)))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        return Index(tuple([(atom, old * factor) for atom, old in self.terms]), self.constant * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = _take_multiples(self, divisor)
        if rest.high < divisor:
            return whole
        if digits := _split_low_digits(rest, divisor):
            upper, _, step = digits
            return whole + upper // (divisor // step)
        for atom, factor in rest.terms:
            if isinstance(atom, Quotient) and factor == 1:
                others = rest - Index(((atom, 1),))
                return whole + (atom.operand + others * atom.divisor) // (atom.divisor * divisor)
        match rest:
            case Index(((Remainder(operand, modulus), 1),), 0) if modulus % divisor == 0:
                return whole + operand // divisor % (modulus // divisor)
        return whole + Index(((Quotient(rest, divisor), 1),))

    def __mod__(self, divisor: int) -> Index:
        _, rest = _take_multiples(self, divisor)
        if rest.high < divisor:
            return rest
        if digits := _split_low_digits(rest, divisor):
            upper, lower, step = digits
            return upper % (divisor // step) * step + lower
        for atom, factor in rest.terms:
            if isinstance(atom, Remainder) and atom.divisor * factor % divisor == 0:
                return (rest - Index(((atom, factor),)) + atom.operand * factor) % divisor
        return Index(((Remainder(rest, divisor), 1),))

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        """This expression with the given variables replaced, all at once."""
        if values.keys().isdisjoint(self.variables):
            return self
        parts = [(_substitute_atom(atom, values), factor) for atom, factor in self.terms]
        if len(parts) == 1:
            return parts[0][0] * parts[0][1] + self.constant
        return weighted_sum(parts) + self.constant

    def evaluate(self, point: Mapping[Var, Any]) -> Any:
        """The value at a point. The coordinates may be integers or arrays of them."""
        total: Any = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, Var):
                value = point[atom]
            elif isinstance(atom, Quotient):
                value = atom.operand.evaluate(point) // atom.divisor
            else:
                value = atom.operand.evaluate(point) % atom.divisor
            total = total + factor * value
        return total

    def stride(self, var: Var) -> int | None:
        """What one step of `var` adds, or None if that differs from step to step."""
        stride = 0
        for atom, factor in self.terms:
            if atom == var:
                stride = factor
            elif not isinstance(atom, Var) and var in atom.operand.variables:
                return None
        return stride

    def residue(self, modulus: int) -> int | None:
        """The value modulo `modulus`, if that is provably the same at every point."""
        rest = self % modulus
        return None if rest.terms else rest.constant

    @property
    def is_bare(self) -> bool:
        """Whether it is one atom or one number, and so needs no brackets."""
        return not self.terms or (self.constant == 0 and len(self.terms) == 1 and self.terms[0][1] == 1)

    def grouped(self) -> str:
        return str(self) if self.is_bare else f"({self})"

    def __str__(self) -> str:
        return self._text


ZERO = Index()


def constant(value: int) -> Index:
    return Index((), value)


def variable(name: str, extent: int) -> Index:
    """A new variable. One that can only be 0 is the constant 0: an axis of extent 1 does not exist."""
    return of(Var(name, extent))


@functools.lru_cache(maxsize=4096)
def of(var: Var) -> Index:
    return Index(((var, 1),)) if var.extent > 1 else ZERO


def variables_of(atom: Atom) -> frozenset[Var]:
    return frozenset((atom,)) if isinstance(atom, Var) else atom.operand.variables


def format_sum(terms: Sequence[tuple[str, int]], offset: int) -> str:
    signed = [(factor < 0, text if abs(factor) == 1 else f"{abs(factor)}*{text}") for text, factor in terms]
    if offset or not signed:
        signed.append((offset < 0, str(abs(offset))))
    joined = "".join(f" {'-' if negative else '+'} {text}" for negative, text in signed)
    return ("-" if signed[0][0] else "") + joined[3:]


def weighted_sum(parts: Iterable[tuple[Index, int]]) -> Index:
    """The sum of `index * weight` over the parts."""
    factors: dict[Atom, int] = {}
    offset = 0
    for index, weight in parts:
        offset += index.constant * weight
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    terms = [term for term in factors.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-abs(term[1]), str(term[0])))
        return _rejoin_digits(Index(tuple(terms), offset))
    return Index(tuple(terms), offset)


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of an element."""
    return weighted_sum(zip(coordinates, row_major_strides(shape), strict=True))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of a row-major position. The outermost is not wrapped, so overruns show in it."""
    coordinates, outermost = [], True
    for extent, stride in zip(shape, row_major_strides(shape), strict=True):
        if extent <= 1 or stride == 0:
            coordinates.append(ZERO)
            continue
        coordinates.append(position // stride if outermost else position // stride % extent)
        outermost = False
    return tuple(coordinates)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Guard:
    """The condition `start <= index < stop`."""

    index: Index
    start: int
    stop: int

    @property
    def always(self) -> bool:
        return self.start <= self.index.low and self.index.high < self.stop

    @property
    def never(self) -> bool:
        return self.index.high < self.start or self.index.low >= self.stop or self.start >= self.stop

    def substitute(self, values: Mapping[Var, Index]) -> Guard:
        return Guard(self.index.substitute(values), self.start, self.stop)

    def coarsened(self) -> Guard:
        """The same condition without the low digits that cannot change its outcome."""
        index = Index(self.index.terms)
        start, stop = self.start - self.index.constant, self.stop - self.index.constant
        live = [edge for edge in (start, stop) if index.low < edge <= index.high]
        for _, factor in index.terms:
            step = math.gcd(factor, *live)
            upper, lower = _take_multiples(index, step)
            if step > 1 and lower.terms and lower.high < step and not self.never:
                first = start // step if start in live else upper.low
                return Guard(upper * step, first * step, stop if stop in live else (upper.high + 1) * step)
        return self

    def holds(self, point: Mapping[Var, Any]) -> Any:
        value = self.index.evaluate(point)
        return (self.start <= value) & (value < self.stop)

    def __str__(self) -> str:
        return f"{self.start} <= " * (self.start > self.index.low or self.start >= 0) + f"{self.index} < {self.stop}"


def open_guards(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    """The guards that can fail, once each."""
    return tuple(dict.fromkeys(guard.coarsened() for guard in guards if not guard.always))


def _substitute_atom(atom: Atom, values: Mapping[Var, Index]) -> Index:
    if isinstance(atom, Var):
        return values.get(atom) or Index(((atom, 1),))
    operand = atom.operand.substitute(values)
    return operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor


def _take_multiples(index: Index, divisor: int) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == whole*divisor + rest` and `0 <= rest.low < divisor`."""
    whole = tuple((atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0)
    rest = Index(tuple(term for term in index.terms if term[1] % divisor), index.constant)
    carried = rest.low // divisor
    return Index(whole, carried), rest - carried * divisor


def _split_low_digits(index: Index, divisor: int) -> tuple[Index, Index, int] | None:
    """`(upper, lower, step)` with `index == upper*step + lower`, `0 <= lower < step` and step | divisor."""
    step = divisor
    for _, factor in index.terms:
        step = math.gcd(step, factor)
        if step == 1:
            break
        upper, lower = _take_multiples(index, step)
        if lower.high < step:
            return upper, lower, step
    return None


def _rejoin_digits(index: Index) -> Index:
    """Apply `k*(e // k) + e % k == e` and `k*(e // k % m) + e % k == e % (k*m)`."""
    for atom, factor in index.terms:
        if not isinstance(atom, Remainder):
            continue
        upper_factor = factor * atom.divisor
        neighbours = [other for other, weight in index.terms if weight == upper_factor]
        if all(isinstance(other, Var) for other in neighbours):
            continue
        quotient = atom.operand // atom.divisor
        rest = Index(tuple(term for term in index.terms if term[0] != atom), index.constant)
        for other in neighbours:
            upper = Index(((other, 1),))
            if quotient.terms == upper.terms:
                return weighted_sum(((rest, 1), (quotient, -upper_factor), (atom.operand, factor)))
            if isinstance(other, Remainder) and quotient % other.divisor == upper:
                joined = atom.operand % (atom.divisor * other.divisor)
                return weighted_sum(((rest, 1), (upper, -upper_factor), (joined, factor)))
    return index
