"""Writes a section as a routine of the kernel IR."""

from fusetrace.ir.addressed import Addressed, AddressedChain, AddressedMatmul
from fusetrace.ir.dtypes import I32, I64
from fusetrace.ir.index import of
from fusetrace.ir.kernel.routine import Names, Routine
from fusetrace.ir.loops import Loops
from fusetrace.ir.schedule import describe_tiling, tiling_name
from fusetrace.ir.section import Load, Store
from fusetrace.ir.target import Target
from fusetrace.passes.lower.chain.routine import lower_chain
from fusetrace.passes.lower.context import Context, array
from fusetrace.passes.lower.matmul import lower_matmul
from fusetrace.passes.lower.sweeps import Sweeps
from fusetrace.passes.schedule.leading import typical_share


def lower(addressed: Addressed | AddressedMatmul | AddressedChain, target: Target) -> Routine:
    if isinstance(addressed, AddressedChain):
        return lower_chain(addressed, target)
    if isinstance(addressed, AddressedMatmul):
        return lower_matmul(addressed, target)
    scheduled, section = addressed.scheduled, addressed.section
    lowering = Sweeps(Context(addressed, Names(), {}), target.shared_bytes_per_block - scheduled.scratch_bytes)
    loaded = {load.buffer for _, load in scheduled.section.of_kind(Load)}
    return Routine(
        grid=lowering.context.grid,
        inputs=tuple((position, array(buffer)) for position, buffer in enumerate(section.inputs) if buffer in loaded),
        outputs=tuple(map(array, section.outputs)),
        index_type=I64 if addressed.is_wide else I32,
        body=tuple(lowering.body()),
        summary=_summary(addressed.loops),
        registers=scheduled.registers,
        bytes_read=scheduled.contiguity.footprint(Load),
        bytes_written=scheduled.contiguity.footprint(Store),
        typical_share=typical_share(section) if lowering.context.grid.size else 1.0,
    )


def _summary(loops: Loops) -> tuple[str, ...]:
    """The schedule, without the numbers that are only known at the launch."""
    lines = str(loops.schedule).splitlines()
    if size := loops.size:
        tiling = describe_tiling(loops.schedule.tilings[size.tiling], str(of(size.var) * size.unit))
        lines[size.tiling] = f"{tiling_name(size.tiling)}: {tiling}"
    return tuple(lines)
