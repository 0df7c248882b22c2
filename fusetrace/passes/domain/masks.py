"""Skip the loads that a mask made of coordinates throws away, such as those above a causal diagonal."""

from dataclasses import replace

from fusetrace.ir.index import Guard, Index, Var, constant, open_guards
from fusetrace.ir.section import Coordinate, Literal, Load, MapValue, Section, Value

_SHORTEST_ROW_BYTES = 512
"""Memory is fetched in whole sectors, so in shorter rows too little would be skipped."""
_BOUNDS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
"""`(sign, least)`: the comparison of a and b is `sign * (a - b) >= least`."""


def guard_masked_loads(section: Section) -> Section:
    """Afterwards, a load along the innermost axis has the guards that hold wherever anything depends on it."""
    values = list(section.values)
    needed: dict[int, tuple[Guard, ...]] = {}
    for value_id in reversed(range(len(values))):
        value, guards = values[value_id], needed.get(value_id, ())
        if isinstance(value, Load) and (useful := _useful(guards, value, section.axes)):
            values[value_id] = replace(value, guards=open_guards([*value.guards, *useful]))
        is_select = isinstance(value, MapValue) and value.op == "select"
        for place, operand in enumerate(value.operands):
            # Only elementwise ops use their operands at the same point.
            own = guards if isinstance(value, MapValue) else ()
            own += _implied(values, value.operands[0], holds=place == 1) if is_select and place else ()
            needed[operand] = tuple(guard for guard in needed.get(operand, own) if guard in own)
    return replace(section, values=tuple(values))


def _useful(guards: tuple[Guard, ...], load: Load, axes: tuple[Var, ...]) -> list[Guard]:
    if not guards or not axes or load.index.stride(axes[-1]) != 1 or not load.variables >= set(axes):
        return []
    if axes[-1].extent * load.dtype.bits < 8 * _SHORTEST_ROW_BYTES:
        return []
    return [guard for guard in guards if guard.index.stride(axes[-1]) and guard.index.variables <= set(axes)]


def _implied(values: list[Value], condition: int, *, holds: bool) -> tuple[Guard, ...]:
    """Guards that hold wherever the condition has this value."""
    guards, pending = [], [(condition, holds)]
    for value_id, wanted in pending:
        test = values[value_id]
        if not isinstance(test, MapValue):
            continue
        if test.op in ("not", "and" if wanted else "or"):
            more = ((operand, wanted != (test.op == "not")) for operand in test.operands)
            pending += [each for each in more if each not in pending]
        elif test.op in _BOUNDS:
            left, right = (_as_index(values[operand]) for operand in test.operands)
            if left is not None and right is not None:
                sign, least = _BOUNDS[test.op]
                gap = (left - right) * sign - least if wanted else (right - left) * sign + least - 1
                guards.append(Guard(gap, 0, gap.high + 1))
    return tuple(guard for guard in guards if not guard.never and not guard.always)


def _as_index(value: Value) -> Index | None:
    if isinstance(value, Literal) and value.dtype.is_integer:
        return constant(int(value.dtype.from_bits(value.bits)))
    return value.index if isinstance(value, Coordinate) else None
