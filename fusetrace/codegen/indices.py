"""Index expressions and guards in C."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from fusetrace.ir.index import Atom, Guard, Index, Quotient, Var, format_sum, of
from fusetrace.ir.kernel.values import Digit


@dataclass(frozen=True)
class IndexPrinter:
    size: Var | None = None
    """The variable that is given at the launch. Its extent is only that of the traced call."""
    unrolled: Container[Var] = ()
    """The variables of the loops over a thread's vectors, which are constants to the compiler."""
    spellings: Mapping[Var, str] = field(default_factory=dict)
    """For the variables that do not go by their names."""

    def index(self, index: Index) -> str:
        return format_sum([(self._atom(atom), factor) for atom, factor in index.terms], index.constant)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.spellings.get(atom, atom.name)
        operand = self.index(atom.operand)
        # No operand of a division is negative, so C's division agrees with ours.
        symbol = "/" if isinstance(atom, Quotient) else "%"
        return f"({operand if atom.operand.is_bare else f'({operand})'} {symbol} {atom.divisor})"

    def condition(self, guards: Iterable[Guard]) -> str:
        """Empty if the guards always hold."""
        return " && ".join(test for guard in guards for test in self._tests(guard))

    def _tests(self, guard: Guard) -> list[str]:
        if self.size and (factor := guard.index.stride(self.size)):
            bound = Index(((self.size, -factor),))
            return [f"{self.index(guard.index + bound)} < {self.index(bound + guard.stop)}"]
        text, tests = self.index(guard.index), []
        if guard.stop - guard.start == 1:
            return [f"{text} == {guard.start}"]
        if guard.index.low < guard.start:
            tests.append(self._unless_safe(guard.index * -1, -guard.start, f"{text} >= {guard.start}"))
        if guard.index.high >= guard.stop:
            tests.append(self._unless_safe(guard.index, guard.stop - 1, f"{text} < {guard.stop}"))
        return tests

    def _unless_safe(self, index: Index, limit: int, test: str) -> str:
        """The test of `index <= limit`, skipped for the unrolled vectors that pass it whatever the thread."""
        for atom, factor in index.terms:
            if isinstance(atom, Var) and atom in self.unrolled and len(index.terms) > 1:
                needed = -((limit - index.high) // abs(factor))
                if needed <= atom.high:
                    return f"({atom} {f'<= {atom.high - needed}' if factor > 0 else f'>= {needed}'} || {test})"
        return test


def digit_of(whole: Var, digit: Digit) -> Index:
    """The outermost digit is not wrapped, since a launch may have more blocks than the traced one."""
    quotient = of(whole) // digit.stride
    return quotient if digit.stride * digit.var.extent >= whole.extent else quotient % digit.var.extent
