"""Which axes each value varies over. Along all others it is broadcast, and is computed only once."""

from fusetrace.ir.analyses import Broadcast
from fusetrace.ir.index import Var
from fusetrace.ir.section import DotValue, Indexed, ReduceValue, ScanValue, Section, Store


def analyse_broadcast(section: Section) -> Broadcast:
    varies: list[tuple[Var, ...]] = []
    for value in section.values:
        axes = {axis for operand in value.operands for axis in varies[operand]}
        if isinstance(value, Indexed):
            axes |= value.variables
        if isinstance(value, ReduceValue | DotValue):
            axes -= set(value.axes)
        elif isinstance(value, Store | ScanValue):
            axes |= set(value.axes)
        varies.append(tuple(axis for axis in section.axes if axis in axes))
    return Broadcast(section, tuple(varies))
