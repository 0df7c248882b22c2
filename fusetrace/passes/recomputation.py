"""The one policy for whether a value is kept or computed again.

Keeping a value takes the time to move its bytes, and computing it again the time to issue its instructions. So each
place where a value could wait has a *budget*: the instructions for each element that cost as much as waiting there.
Among the values that are within it, `min_cut.cheapest_cut` keeps the fewest bytes.

The residuals of a gradient have no budget: `frontend.primitives.residuals` computes all elementwise work again.
"""

from enum import Enum

from fusetrace.ir.dtypes import DType
from fusetrace.ir.ops import OPS
from fusetrace.ir.section import Coordinate, Inside, Load, MapValue, Position, Section, Value
from fusetrace.ir.target import WARP, Target

LOAD_INSTRUCTIONS = 4
"""What a load from a cache counts as."""
ARRAY_INSTRUCTIONS = 2 * LOAD_INSTRUCTIONS
"""What each further array counts as, in a chain that is computed again: its load, its address and its registers."""
_SPARE_ISSUE_SLOTS = 0.73
"""The share of its instructions that a kernel at the speed of memory does not need for its own work."""


class Wait(Enum):
    """How a kept value would wait, as the bytes that this moves for each float32 element."""

    BETWEEN_KERNELS = 8
    """One kernel stores it, and another loads it."""
    FOR_MANY_READS = 2
    """Likewise, but each element is needed several times, and would be computed as often."""
    OUTSIDE_A_LOOP = 1
    """Each trip loads it, in place of what it is computed from, which is seldom much smaller."""


def budget(wait: Wait, target: Target) -> float:
    issued_per_us = target.sm_count * target.cycles_per_us * 4 * WARP
    per_byte = _SPARE_ISSUE_SLOTS * issued_per_us / target.bytes_per_us
    return float(wait.value) * min(max(per_byte, 4.0), 16.0)


def budgets_on_chip(target: Target) -> tuple[float, ...]:
    """For a value that waits in registers for a reduction. They cost occupancy, so the cost model tries each budget.

    The first repeats all but the costliest ops, the second keeps what `tanh`, `log` and the like give, and the last
    repeats only the plainest.
    """
    most = budget(Wait.BETWEEN_KERNELS, target)
    return most * 0.47, most * 0.11, 1.0


def op_instructions(op: str, dtype: DType) -> float:
    """About how many it takes to compute one element."""
    if op in ("convert", "neg", "abs"):
        return {4: 6.0, 8: 2.0}.get(dtype.bits, 0.0) if dtype.is_float else 1.0
    is_double = dtype.bits == 64 and op != "threefry"
    return OPS[op].cost * (2.0 if is_double else 1.0) + (dtype.bits < 32)


def instructions(value: Value) -> float:
    return op_instructions(value.op, value.dtype) if isinstance(value, MapValue) else 0.0


def is_cheaper_than_a_register(section: Section, value_id: int) -> bool:
    """Whether it is made from the thread's coordinates, or by widening an element that is loaded anyway."""
    value = section.values[value_id]
    widens = (
        isinstance(value, MapValue) and value.op == "convert" and isinstance(section.values[value.operands[0]], Load)
    )
    return widens or isinstance(value, Position | Coordinate | Inside)
