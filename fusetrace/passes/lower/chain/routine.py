"""A chain's two teams, as one routine."""

from fusetrace.ir.addressed import AddressedChain
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.dtypes import I32, I64
from fusetrace.ir.kernel.routine import Grid, Routine
from fusetrace.ir.section import Indexed, Load, Store
from fusetrace.ir.target import Target
from fusetrace.passes.chains.cost import chain_geometry
from fusetrace.passes.lower.chain.consumer import Consumer
from fusetrace.passes.lower.chain.producer import Producer
from fusetrace.passes.lower.chain.walk import Walk
from fusetrace.passes.lower.context import array

_NARROW_LIMIT = 2**30
"""Tiles reach past the ends of their axes, so 32-bit indices need some room."""


def lower_chain(addressed: AddressedChain, target: Target) -> Routine:
    scheduled, section = addressed.scheduled, addressed.section
    assert isinstance(section, ChainSection)
    geometry = chain_geometry(section, target)
    walk = Walk(addressed, geometry)
    is_wide = any(value.index.high >= _NARROW_LIMIT for _, value in section.of_kind(Indexed))
    return Routine(
        grid=Grid(min(geometry.turns, target.sm_count), geometry.threads, 1, digits=()),
        inputs=tuple(enumerate(map(array, section.inputs))),
        outputs=tuple(map(array, section.outputs)),
        index_type=I64 if is_wide else I32,
        body=(Consumer(walk).team(), Producer(addressed, walk).team()),
        summary=(f"a chain of products, in tiles of {geometry.rows} x {geometry.columns}",),
        registers=scheduled.registers,
        bytes_read=scheduled.contiguity.footprint(Load),
        kind="chain",
        bytes_written=scheduled.contiguity.footprint(Store),
    )
