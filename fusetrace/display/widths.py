"""Why an access moves less than a full vector at a time, in words."""

from fusetrace.ir.section import Access, Update
from fusetrace.ir.words import counted
from fusetrace.passes.contiguity import VECTOR_BITS, Walk
from fusetrace.passes.schedule import Scheduled


def why_narrow(scheduled: Scheduled, walk: Walk, width: int) -> str:
    """The first obstacle, from the array's own layout to the schedule. `width` is in elements."""
    access = scheduled.contiguity.access(walk)
    varies = scheduled.contiguity.broadcast.varies[walk.value]
    size = access.dtype.bits / 8
    if isinstance(access, Update) and access.dtype.bits < 8:
        return "a scatter stores each 4-bit element by itself"
    if walk.footprint * 8 < VECTOR_BITS:
        return f"it uses only {counted(walk.footprint, 'byte')}"
    tilings = scheduled.schedule.tilings
    along = next((tiling for tiling in tilings if tiling.axes[-1] == walk.fastest), None)
    if tilings[0].axes[-1] not in varies and (along is None or along.lane == 1):
        return "one element serves a whole row"
    if walk.fastest is None:
        return _why_apart(scheduled, access, walk)
    if walk.step > 1:
        return f"the elements that it uses are {walk.step} apart"
    if walk.run * access.dtype.bits < VECTOR_BITS:
        return f"only {walk.run} elements lie side by side"
    if walk.alignment * access.dtype.bits < VECTOR_BITS and walk.alignment <= width:
        return f"its rows start at multiples of {walk.alignment * size:g} bytes; pad them to a multiple of 16"
    if along is None or (along is not tilings[0] and along.lane == 1):
        return "it is transposed against the kernel's other arrays, and a tile in shared memory would not pay"
    if along.lane <= width:
        return f"a schedule with vectors of {along.lane} is estimated to be faster than one with wider ones"
    return "it starts between two 16-byte boundaries, or a guard cuts its vectors"


def _why_apart(scheduled: Scheduled, access: Access, walk: Walk) -> str:
    if not access.variables <= set(scheduled.section.axes):
        return "each element's place comes from an array of indices"
    if strides := [abs(stride) for stride in walk.strides if stride]:
        return f"the elements that it uses are {min(strides)} apart"
    return "a reshape after a transpose or a slice leaves no constant stride"
