"""A growing set of axes that can be split, reversed and identified with each other.

Every loop (an output, a reduction, a scan) is a *scope*. Axes that share a scope must stay distinct;
any other two of one extent may be made the same without changing a value. So the choices made here
decide only how much work is shared, never whether the result is right.
"""

import math
from collections.abc import Iterable, Sequence

from fusetrace.ir.index import ZERO, Guard, Index, Var, flatten, of, unflatten

Coordinates = tuple[Index, ...]

_MOST_UNROLLED = 8
"""The largest axis that is written out point by point to decide a guard."""
_MOST_UNROLLED_POINTS = 16
_LONGEST_SHORT = 4
_WIDE_PART = 32
_MOST_TERMS = 27
_LEAST_FILL = 0.75
"""The share of a longer axis that a shorter one must fill to run along it."""


class Axes:
    def __init__(self) -> None:
        self.scopes: dict[Var, set[int]] = {}
        """The axes that still exist, with the scopes that loop over each."""
        self.unrolled: set[Var] = set()
        """Small axes that get no loop: their work is written out for each point."""
        self.products: set[int] = set()
        """The scopes of contractions. Tensor cores need their axes whole, so those are not unrolled any more."""
        self.limits: list[tuple[Guard, set[int]]] = []
        """Guards that keep scopes within their own extent, where they borrow longer axes."""
        self._replaced: dict[Var, Index] = {}
        self._count = 0

    def fresh(self, extent: int, scopes: Iterable[int]) -> Index:
        if extent == 1:
            return ZERO
        self._count += 1
        var = Var(f"t{self._count}", extent)
        self.scopes[var] = set(scopes)
        return of(var)

    def resolve(self, index: Index) -> Index:
        """The index in terms of the axes that still exist."""
        if self._replaced.keys().isdisjoint(index.variables):
            return index
        for var in index.variables & self._replaced.keys():
            # Remembered, since a long kernel replaces one axis by the next hundreds of times.
            while not self._replaced.keys().isdisjoint(self._replaced[var].variables):
                self._replaced[var] = self._replaced[var].substitute(self._replaced)
        return index.substitute(self._replaced)

    def resolve_all(self, coordinates: Iterable[Index]) -> Coordinates:
        return tuple([self.resolve(index) for index in coordinates])

    def enter(self, scope: int, coordinates: Coordinates) -> None:
        for index in self.resolve_all(coordinates):
            for var in index.variables & self.scopes.keys():
                self.scopes[var].add(scope)

    def split(self, var: Var, inner: int) -> None:
        scopes = self.scopes.pop(var)
        self._replaced[var] = self.fresh(var.extent // inner, scopes) * inner + self.fresh(inner, scopes)
        if var in self.unrolled:
            self.unrolled.remove(var)
            self.unrolled.update(self._replaced[var].variables)

    def reverse(self, var: Var) -> None:
        self._replace(var, var.high - self.fresh(var.extent, self.scopes[var]))

    def _replace(self, var: Var, index: Index) -> None:
        scopes = self.scopes.pop(var)
        self._replaced[var] = index
        for other in index.variables:
            self.scopes[other] |= scopes
        if var in self.unrolled:
            self.unrolled.remove(var)
            self.unrolled.update(index.variables)

    def _split_at(self, var: Var, factor: int, boundary: int) -> bool:
        """Split `factor * var` into the digits below `boundary` and those above, if it has both."""
        inner, left_over = divmod(boundary, abs(factor))
        if var not in self.scopes or left_over or not 1 < inner < var.extent or var.extent % inner:
            return False
        self.split(var, inner)
        return True

    def straighten(self, index: Index) -> Index:
        """Split axes until no `//` or `%` is left that a split can remove."""
        index = self.resolve(index)
        while self._split_under_division(index):
            index = self.resolve(index)
        return index

    def _split_under_division(self, index: Index) -> bool:
        for atom, _ in index.terms:
            if isinstance(atom, Var):
                continue
            if self._split_under_division(atom.operand):
                return True
            for var, factor in atom.operand.terms:
                if isinstance(var, Var) and self._split_at(var, factor, atom.divisor):
                    return True
        return False

    def share_a_scope(self, coordinates: Iterable[Coordinates]) -> bool:
        """Whether one loop runs over all their axes, so that no two of those can be identified."""
        axes = {var for at in coordinates for index in at for var in index.variables if var in self.scopes}
        return not axes or bool(set.intersection(*(self.scopes[var] for var in axes)))

    def identify(self, first: Coordinates, second: Coordinates) -> None:
        """Make two ways of reaching one node the same, up to constant offsets, as far as possible."""
        for left, right in zip(first, second, strict=True):
            while left.terms != right.terms and self._match_digits(self.resolve(left), self.resolve(right)):
                pass

    def _match_digits(self, left: Index, right: Index) -> bool:
        ours, theirs = (
            [(var, factor) for var, factor in own.terms if isinstance(var, Var) and (var, factor) not in other.terms]
            for own, other in ((left, right), (right, left))
        )
        for var, factor in ours:
            for other, other_factor in theirs:
                if var not in self.scopes or other not in self.scopes or self.scopes[var] & self.scopes[other]:
                    continue
                if factor == other_factor and var.extent == other.extent:
                    self._replace(other, of(var))
                    return True
                for edge in (abs(other_factor), abs(other_factor) * other.extent):
                    if self._split_at(var, factor, edge):
                        return True
                for edge in (abs(factor), abs(factor) * var.extent):
                    if self._split_at(other, other_factor, edge):
                        return True
        return self._match_within(left, right) or self._match_within(right, left)

    def _match_within(self, longer: Index, shorter: Index) -> bool:
        """Let an axis run along most of a longer one, under a guard, as where a result is padded."""
        match longer.terms, shorter.terms:
            case ((Var() as var, 1),), ((Var() as other, 1),) if {var, other} <= self.scopes.keys() - self.unrolled:
                start = shorter.constant - longer.constant
                fits = 0 <= start <= var.extent - other.extent and var.extent > other.extent
                if fits and other.extent >= _LEAST_FILL * var.extent and not self.scopes[var] & self.scopes[other]:
                    self.limits.append((Guard(of(var) - start, 0, other.extent), set(self.scopes[other])))
                    self._replace(other, of(var) - start)
                    return True
        return False

    def unroll_for(self, guards: Sequence[Guard]) -> None:
        """Where the guards cut an axis into a few equal parts, unroll those, so that no guard is left to test."""
        for guard in self._open(guards):
            edges = [edge - guard.index.constant for edge in (guard.start, guard.stop)]
            var, factor = guard.index.terms[0]
            if isinstance(var, Var) and factor > 0:
                step = math.gcd(factor * var.extent, *edges)
                # Many narrow parts would leave neighbouring threads far apart in memory.
                if factor * var.extent <= (_MOST_UNROLLED if step >= _WIDE_PART else _LONGEST_SHORT) * step:
                    self._split_at(var, factor, step)
        for guard in self._open(guards):
            deciding = guard.index.variables
            fits = _volume(deciding) <= _MOST_UNROLLED and _volume(self.unrolled | deciding) <= _MOST_UNROLLED_POINTS
            if fits and all(map(self._may_unroll, deciding)):
                self.unrolled |= deciding

    def unroll(self, coordinates: Coordinates, most_terms: int = _MOST_TERMS) -> None:
        """Unroll the axes of these coordinates, unless too many points are unrolled already."""
        axes = {var for index in coordinates for var in self.resolve(index).variables if var in self.scopes}
        if _volume(self.unrolled | axes) <= most_terms and all(map(self._may_unroll, axes)):
            self.unrolled |= axes

    def unroll_if_short(self, var: Var) -> None:
        if self._may_unroll(var) and _volume(self.unrolled | {var}) <= _LONGEST_SHORT:
            self.unrolled.add(var)

    def _may_unroll(self, var: Var) -> bool:
        return var in self.scopes and self.products.isdisjoint(self.scopes[var])

    def _open(self, guards: Sequence[Guard]) -> list[Guard]:
        resolved = (Guard(self.straighten(guard.index), guard.start, guard.stop) for guard in guards)
        return [guard.coarsened() for guard in resolved if not guard.always and not guard.never]

    def gather_into_one_nest(self) -> bool:
        """Map every axis onto those of the largest scope. False if some scope does not fit in it."""
        members: dict[int, list[Var]] = {}
        for var, scopes in self.scopes.items():
            for scope in scopes if var not in self.unrolled else ():
                members.setdefault(scope, []).append(var)
        nest = max(members.values(), key=_volume, default=[])
        strays: dict[frozenset[int], list[Var]] = {}
        for var, scopes in self.scopes.items():
            if var not in nest and var not in self.unrolled:
                strays.setdefault(frozenset(scopes), []).append(var)
        return all(self._borrow(group, nest) for group in strays.values())

    def _borrow(self, strays: list[Var], nest: list[Var]) -> bool:
        scopes = set(self.scopes[strays[0]])
        free = [var for var in nest if not self.scopes[var] & scopes]
        needed = _volume(strays)
        lenders = [var for var in free if var.extent == needed][-1:]
        while _volume(lenders) < needed:
            if not free:
                return False
            lenders.insert(0, free.pop())
        position = flatten([of(var) for var in lenders], [var.extent for var in lenders])
        for var, index in zip(strays, unflatten(position, [var.extent for var in strays]), strict=True):
            self._replace(var, index)
        self.limits.append((Guard(position, 0, needed), scopes))
        return True


def _volume(axes: Iterable[Var]) -> int:
    return math.prod(var.extent for var in axes)
