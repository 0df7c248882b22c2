"""Why an access moves less than a full vector at a time, in words."""

from fusetrace.ir.analyses import VECTOR_BITS, AccessPattern
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Access, ScatterStore
from fusetrace.ir.words import counted


def why_narrow(scheduled: Scheduled, pattern: AccessPattern, width: int) -> str:
    """The first obstacle, from the array's own layout to the schedule. `width` is in elements."""
    access = scheduled.contiguity.access(pattern)
    varies = scheduled.broadcast.varies[pattern.value]
    size = access.dtype.bits / 8
    if isinstance(access, ScatterStore) and access.dtype.bits < 8:
        return "a scatter stores each 4-bit element by itself"
    if pattern.footprint * 8 < VECTOR_BITS:
        return f"it uses only {counted(pattern.footprint, 'byte')}"
    tilings = scheduled.schedule.tilings
    along = next((tiling for tiling in tilings if tiling.axes[-1] == pattern.fastest), None)
    if tilings[0].axes[-1] not in varies and (along is None or along.lane == 1):
        return "one element serves a whole row"
    if pattern.fastest is None:
        return _why_apart(scheduled, access, pattern)
    if pattern.step > 1:
        return f"the elements that it uses are {pattern.step} apart"
    if pattern.run * access.dtype.bits < VECTOR_BITS:
        return f"only {pattern.run} elements lie side by side"
    if pattern.alignment * access.dtype.bits < VECTOR_BITS and pattern.alignment <= width:
        return f"its rows start at multiples of {pattern.alignment * size:g} bytes; pad them to a multiple of 16"
    if along is None or (along is not tilings[0] and along.lane == 1):
        return "it is transposed against the kernel's other arrays, and a tile in shared memory would not pay"
    if along.lane <= width:
        return f"a schedule with vectors of {along.lane} is estimated to be faster than one with wider ones"
    return "it starts between two 16-byte boundaries, or a guard cuts its vectors"


def _why_apart(scheduled: Scheduled, access: Access, pattern: AccessPattern) -> str:
    if not access.variables <= set(scheduled.section.axes):
        return "each element's place comes from an array of indices"
    if strides := [abs(stride) for stride in pattern.strides if stride]:
        return f"the elements that it uses are {min(strides)} apart"
    return "a reshape after a transpose or a slice leaves no constant stride"
