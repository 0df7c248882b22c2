"""The addresses of a chain's tiles: which boxes of which arrays fill each."""

import math

from fusetrace.ir.addressed import AddressedChain, BoxCopy, Operand
from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.dtypes import U8
from fusetrace.ir.index import ZERO, Index, constant, of
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Buffer, Load
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import TensorMap
from fusetrace.passes.chains.cost import chain_geometry
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.chains.parts import Fetched


def index_chain(scheduled: Scheduled, target: Target) -> AddressedChain:
    assert isinstance(scheduled.section, ChainSection)
    geometry = chain_geometry(scheduled.section, target)
    return AddressedChain(scheduled, tuple(_operand(geometry, each) for each in geometry.parts.fetched.values()))


def _operand(geometry: Geometry, fetched: Fetched) -> Operand:
    """The coordinates are in terms of the section's axes. The rows and the columns stand for a tile's first."""
    section, tile, (inner, outer) = geometry.section, geometry.tile_of(fetched), (fetched.inner, fetched.outer)
    load = section.values[fetched.load]
    assert isinstance(load, Load)
    # The copy engine rounds float32s to tf32. What no product reads is therefore fetched as bytes.
    is_operand = any(
        fetched.load in (each.left, each.right) for each in (*geometry.parts.sources, *geometry.parts.sinks)
    )
    dtype = load.dtype if is_operand else U8
    scale, vector = load.dtype.bits // dtype.bits, VECTOR_BITS // load.dtype.bits

    # All other axes share one dimension, whose stride divides all of theirs.
    rest = Index(fetched.address.substitute({inner: ZERO, outer: ZERO}).terms)
    stride = math.gcd(*(factor for _, factor in rest.terms)) or vector
    tensor_map = TensorMap(
        section.inputs.index(load.buffer),
        dtype,
        offset=fetched.address.constant * scale,
        extents=(
            fetched.stored_length(load) * scale,
            outer.extent,
            rest.high // stride + 1,
        ),
        strides=(1, (fetched.address.stride(outer) or vector) * scale, stride * scale),
        box=(tile.row_length * scale, tile.lines),
    )
    first_inner, first_outer = (of(axis) if axis in section.square_axes else ZERO for axis in (inner, outer))
    boxes = (
        BoxCopy(
            fetched.load,
            tensor_map,
            ((first_inner + start) * scale, first_outer, rest // stride),
            tile.address(ZERO, constant(start)),
        )
        for start in range(0, tile.depth, tile.row_length)
    )
    return Operand(Buffer(f"tile{fetched.load}", load.dtype, tile.lines * tile.depth, is_tile=True), tile, tuple(boxes))
