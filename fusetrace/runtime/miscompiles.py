"""PTX that ptxas is known to optimise wrongly. Such a kernel is assembled without optimisation."""

import re

from fusetrace.ir.target import arch_number

_EXTREME = re.compile(r"\b(min|max)(\.relu)?\.s32\s+(%r\d+), (\S+), (\S+);")
_EQUALITY = re.compile(r"\bsetp\.(?:eq|ne)\.[sub]32\s+%p\d+, (\S+), (\S+);")


def has_rectified_extremes(arch: str) -> bool:
    """Whether the architecture has the instruction that `compares_a_rectified_extreme` is about."""
    return arch_number(arch) >= 90


def compares_a_rectified_extreme(ptx: str) -> bool:
    """Whether it tests `max(min(a, b), 0)`, or `max(max(a, b), 0)`, for equality with `a` or `b`.

    From sm_90 on, one instruction does both steps, and can also tell which of `a` and `b` it chose. ptxas 13.0 takes
    that for the answer to the test, so that `max(min(4, 7), 0) == 7` holds.
    """
    found = _EXTREME.findall(ptx)
    operands = {result: (a, b) for _, _, result, a, b in found}
    suspects = {frozenset((result, each)) for _, is_rectified, result, *pair in found if is_rectified for each in pair}
    for kind, _, result, a, b in found:
        if kind == "max" and "0" in (a, b):
            suspects |= {frozenset((result, each)) for each in operands.get(a if b == "0" else b, ())}
    return any(frozenset(pair) in suspects for pair in _EQUALITY.findall(ptx))
