"""What the parts of lowering share: names, shared memory, and where each value can be found."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Guard, Index, Var
from fusetrace.ir.nodes import Graph, Reducer
from fusetrace.ir.section import Literal
from fusetrace.codegen.functions import combiner_name, reducer_name
from fusetrace.codegen.scalar import literal
from fusetrace.kernels.statements import Declare, pack_type
from fusetrace.passes.index import Addressed
from fusetrace.passes.index.loops import SIZE, is_piece

_SHARED_ALIGNMENT = 16


def c_index(index: Index) -> str:
    # No operand of a division is negative, so C's division agrees.
    return str(index).replace("//", "/")


def c_condition(guards: Iterable[Guard]) -> str:
    """Empty if the guards always hold."""
    tests = []
    for guard in guards:
        if size := [(atom, -factor) for atom, factor in guard.index.terms if str(atom) == SIZE]:
            bound = Index(tuple(size))
            tests.append(f"{c_index(guard.index + bound)} < {c_index(bound + guard.stop)}")
            continue
        if guard.stop - guard.start == 1:
            tests.append(f"{c_index(guard.index)} == {guard.start}")
            continue
        if guard.index.low < guard.start:
            tests.append(_unless_safe(guard.index * -1, -guard.start, f"{c_index(guard.index)} >= {guard.start}"))
        if guard.index.high >= guard.stop:
            tests.append(_unless_safe(guard.index, guard.stop - 1, f"{c_index(guard.index)} < {guard.stop}"))
    return " && ".join(tests)


def _unless_safe(index: Index, limit: int, test: str) -> str:
    """The test of `index <= limit`, skipped for the unrolled vectors that pass it whatever the thread."""
    for atom, factor in index.terms:
        if isinstance(atom, Var) and is_piece(atom, "rep") and len(index.terms) > 1:
            needed = -((limit - index.high) // abs(factor))
            if needed <= atom.high:
                return f"({atom} {f'<= {atom.high - needed}' if factor > 0 else f'>= {needed}'} || {test})"
    return test


def subscripts(level: Iterable[Var]) -> str:
    return "".join(f"[{var}]" for var in level)


def dimensions(level: Iterable[Var]) -> str:
    return "".join(f"[{var.extent}]" for var in level)


@dataclass(frozen=True)
class Pack:
    """A variable that holds elements as they lie in memory."""

    name: str
    dtype: DType
    count: int

    @property
    def words(self) -> int:
        return -(-self.count * self.dtype.bits // 32)

    def declare(self, value: str = "{}") -> Declare:
        return Declare(pack_type(self.dtype, self.count), self.name, value)


@dataclass(frozen=True)
class Place:
    """Where a value is: a C atom in terms of the loop variables of its level."""

    text: str
    pack: Pack | None = None


class Context:
    def __init__(self, addressed: Addressed) -> None:
        self.addressed = addressed
        self.section, self.loops, self.schedule = addressed.section, addressed.loops, addressed.scheduled.schedule
        self.serial = frozenset(self.loops.serial)
        self.places = {
            value_id: Place(literal(value.bits, value.dtype)) for value_id, value in self.section.of_kind(Literal)
        }
        self.shared_bytes = 0
        self.shared_arrays: list[Declare] = []
        self.reducers: dict[Reducer, None] = {}
        self.combiners: dict[Graph, None] = {}
        self._names: Counter[str] = Counter()

    def level(self, value_id: int) -> tuple[Var, ...]:
        """The unrolled variables that the value varies over."""
        return tuple(var for var in self.addressed.levels[value_id] if var not in self.serial)

    def in_nesting_order(self, variables: Iterable[Var]) -> tuple[Var, ...]:
        chosen = set(variables)
        return tuple(var for var in self.loops.unrolled if var in chosen)

    def is_serial(self, value_id: int) -> bool:
        return not self.serial.isdisjoint(self.addressed.levels[value_id])

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}_{self._names[stem]}"

    def shared(self, name: str, element_type: str, size: int) -> str:
        """Declares an array of `size` bytes in shared memory, at the top of the routine."""
        self.shared_arrays.append(Declare("auto*", name, f"({element_type}*)(smem + {self.shared_bytes})"))
        self.shared_bytes += -(-size // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        return name

    def reducer(self, reducer: Reducer) -> str:
        self.reducers[reducer] = None
        return reducer_name(reducer)

    def combiner(self, combiner: Graph) -> str:
        self.combiners[combiner] = None
        return combiner_name(combiner)
