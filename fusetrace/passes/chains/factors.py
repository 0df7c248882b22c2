"""A value of the square as a product of factors, and back again in the order that takes the fewest instructions."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field, replace

from fusetrace.ir.dtypes import F32
from fusetrace.passes.chains.values import Values

_MOST_FACTORS = 12
_SAFE = 2.0**60
"""Constants are multiplied together only while their product is this far from overflow."""


@dataclass(frozen=True)
class Factors:
    constant: float = 1.0
    square: Counter[int] = field(default_factory=Counter)
    thin: Counter[int] = field(default_factory=Counter)
    masks: frozenset[int] = frozenset()
    """Where one is false the product is zero, whatever the other factors are."""

    def __mul__(self, other: "Factors") -> "Factors":
        constant = self.constant * other.constant
        return Factors(constant, self.square + other.square, self.thin + other.thin, self.masks | other.masks)

    def __and__(self, other: "Factors") -> "Factors":
        return Factors(1.0, self.square & other.square, self.thin & other.thin, self.masks & other.masks)

    def without(self, other: "Factors") -> "Factors":
        constant = self.constant / other.constant
        return Factors(constant, self.square - other.square, self.thin - other.thin, self.masks - other.masks)


class Factoriser:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._known: dict[int, Factors] = {}

    def of(self, value_id: int) -> Factors:
        if value_id not in self._known:
            found = self._factors(value_id)
            if found is None or found.square.total() > _MOST_FACTORS or not 1 / _SAFE < abs(found.constant) < _SAFE:
                found = Factors(**{"square" if self._values.is_square(value_id) else "thin": Counter([value_id])})  # type: ignore[arg-type]
            self._known[value_id] = found
        return self._known[value_id]

    def _factors(self, value_id: int) -> Factors | None:
        values, operands = self._values, self._values[value_id].operands
        if (number := values.number(value_id)) is not None:
            return Factors(number) if math.isfinite(number) else None
        match values.op(value_id) if values.is_square(value_id) and values[value_id].dtype == F32 else "":
            case "mul":
                return self.of(operands[0]) * self.of(operands[1])
            case "neg":
                return self.of(operands[0]) * Factors(-1.0)
            case "select" if values.number(operands[2]) == 0:
                return self.of(operands[1]) * Factors(masks=frozenset(operands[:1]))
            case "add" | "sub" as op:
                left, right = map(self.of, operands)
                shared = left & right
                if shared.square:
                    rest = values.map(op, self.built(left.without(shared)), self.built(right.without(shared)))
                    return shared * self.of(rest)
        return None

    def absorbing(self, factors: Factors) -> Factors:
        """`c * (a * x + b)` becomes `(c * a) * x + (c * b)`, for thin `a`, `b` and `c`. That saves an instruction."""
        values, thin = self._values, Factors(thin=factors.thin)
        for value_id in factors.square:
            if factors.thin and values.op(value_id) in ("add", "sub"):
                terms = list(map(self.of, values[value_id].operands))
                if all(term.thin and not term.masks for term in terms):
                    total = values.map(values.op(value_id), *(self.built(term * thin) for term in terms))
                    return replace(
                        factors, thin=Counter(), square=factors.square - Counter([value_id]) + Counter([total])
                    )
        return factors

    def built(self, factors: Factors) -> int:
        """Equal factors give the same value."""
        values = self._values
        multiply = functools.partial(values.map, "mul")
        thin = functools.reduce(multiply, sorted(factors.thin.elements()), values.literal(factors.constant))
        product = functools.reduce(multiply, [*sorted(factors.square.elements()), thin])
        for mask in sorted(factors.masks):
            product = values.map("select", mask, product, values.literal(0))
        return product
