"""Gathers, scatters and dynamic slices: windows of an array that start at run-time positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from jax.lax import GatherScatterMode

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, I32, I64
from fusetrace.ir.index import ZERO, Index, constant, of
from fusetrace.ir.nodes import Gather, Graph, Scatter, Shape, coordinates, position_var
from fusetrace.tracer.elementwise import checked_map
from fusetrace.tracer.equation import Equation, Inexpressible, Rule
from fusetrace.tracer.reductions import op_for


@dataclass(frozen=True)
class Layout:
    """A gather's or a scatter's dimension numbers. The "slices" are the gathered result, or the updates."""

    window_axes: Sequence[int]
    """The slices' axes that run along a window. Their other axes match those of the indices."""
    collapsed_axes: Sequence[int]
    """The array's axes along which a window is one element, and which the slices lack."""
    indexed_axes: Sequence[int]
    """The array's axis for each component of an index vector."""
    batch_axes: Sequence[int]
    indices_batch_axes: Sequence[int]


@dataclass(frozen=True)
class Start:
    """Where the windows start along one axis of the array."""

    axis: int
    limit: int
    """The number of starts that keep a window inside the array."""
    positions: int
    """A node of int32 or int64 with one element for each window."""


@dataclass(frozen=True)
class Access:
    """The element of an array that each element of the slices stands for."""

    shape: Shape
    offsets: Sequence[Index]
    """For each axis of the array, the coordinate before the window's start is added."""
    starts: Sequence[Start]
    window_numbering_axes: Sequence[int]
    """The slices' axes that the starts' own axes become."""

    @property
    def moving(self) -> list[Start]:
        """A start that can only be 0 needs no position."""
        return [start for start in self.starts if start.limit > 1]

    @property
    def limits(self) -> tuple[int, ...]:
        return tuple(start.limit for start in self.moving)

    @property
    def index(self) -> tuple[Index, ...]:
        index = list(self.offsets)
        for number, start in enumerate(self.moving):
            index[start.axis] += of(position_var(number, start.limit))
        return tuple(index)

    def positions(self, b: Builder) -> list[int]:
        return [b.broadcast(start.positions, self.shape, self.window_numbering_axes) for start in self.moving]

    def inside(self, b: Builder) -> int:
        """Whether an element's whole window lies in the array."""
        tests = []
        for start in self.starts:
            tests.append(b.compare("ge", start.positions, b.full_like(start.positions, 0)))
            tests.append(b.compare("lt", start.positions, b.full_like(start.positions, start.limit)))
        if not tests:
            return b.constant(True, self.shape, BOOL)
        return b.broadcast(reduce(lambda x, y: b.map("and", x, y), tests), self.shape, self.window_numbering_axes)


def _start(b: Builder, axis: int, limit: int, indices: int) -> Start:
    """Indices of any integer type become signed ones that are in range exactly when they were."""
    dtype = b[indices].dtype
    signed = I64 if dtype.bits == 64 or limit >= 2**31 else I32
    if dtype.kind == "uint" and dtype.bits == signed.bits:
        indices = b.map("min", indices, b.full_like(indices, limit))
    return Start(axis, limit, b.convert(indices, signed))


def _indexed_access(b: Builder, array: int, indices: int, shape: Shape, logical_rank: int, layout: Layout) -> Access:
    own, array_shape = coordinates(shape), b[array].shape
    window_axes = [*layout.window_axes, *range(logical_rank, len(shape))]
    numbering_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    spanned = [axis for axis in range(len(array_shape)) if axis not in (*layout.collapsed_axes, *layout.batch_axes)]
    offsets, sizes = [ZERO] * len(array_shape), [1] * len(array_shape)
    for axis, window_axis in zip(spanned, window_axes, strict=True):
        offsets[axis], sizes[axis] = own[window_axis], shape[window_axis]
    for axis, indices_axis in zip(layout.batch_axes, layout.indices_batch_axes, strict=True):
        offsets[axis] = own[numbering_axes[indices_axis]]
    starts, windows = [], b[indices].shape[:-1]
    for number, axis in enumerate(layout.indexed_axes):
        component = b.view(indices, windows, (*coordinates(windows), constant(number)))
        starts.append(_start(b, int(axis), array_shape[axis] - sizes[axis] + 1, component))
    return Access(shape, offsets, starts, numbering_axes)


def _sliced_access(b: Builder, array: int, scalars: Sequence[int], shape: Shape) -> Access:
    starts = [_start(b, axis, b[array].shape[axis] - shape[axis] + 1, scalar) for axis, scalar in enumerate(scalars)]
    return Access(shape, coordinates(shape), starts, ())


def read(b: Builder, array: int, access: Access) -> int:
    if not access.moving:
        return b.view(array, access.shape, access.index)
    operands = (array, *access.positions(b))
    return b.add(
        Gather(shape=access.shape, dtype=b[array].dtype, operands=operands, index=access.index, limits=access.limits)
    )


def write(
    b: Builder, array: int, updates: int, valid: int, access: Access, combiner: Graph | None, unique: bool
) -> int:
    return b.add(
        Scatter(
            shape=b[array].shape,
            dtype=b[array].dtype,
            operands=(array, updates, valid, *access.positions(b)),
            index=access.index,
            limits=access.limits,
            combiner=combiner,
            unique=unique,
        )
    )


def gather(b: Builder, eq: Equation) -> int:
    array, indices = eq.operands
    fills = eq.params["mode"] == GatherScatterMode.FILL_OR_DROP
    fill_value = eq.params["fill_value"] if fills else 0
    if b[array].size == 0:
        return b.constant(fill_value, eq.shape, eq.dtype)
    numbers = eq.params["dimension_numbers"]
    layout = Layout(
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        numbers.operand_batching_dims,
        numbers.start_indices_batching_dims,
    )
    access = _indexed_access(b, array, indices, eq.shape, len(eq.logical_shape), layout)
    values = read(b, array, access)
    return b.where(access.inside(b), values, b.full_like(values, fill_value)) if fills else values


def scatter(b: Builder, eq: Equation) -> int:
    array, _, updates = eq.operands
    if b[updates].size == 0:
        return array
    access, valid, unique = scatter_access(b, eq, array, updates)
    return write(b, array, updates, valid, access, _combiner(eq), unique)


def scatter_access(b: Builder, eq: Equation, array: int, updates: int) -> tuple[Access, int, bool]:
    """Where a scatter's updates go, which of them are valid, and whether no two go to one element."""
    indices, numbers = eq.operands[1], eq.params["dimension_numbers"]
    layout = Layout(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    access = _indexed_access(b, array, indices, b[updates].shape, eq.operand_aval(2).ndim, layout)
    clips = eq.params["mode"] == GatherScatterMode.CLIP
    valid = b.constant(True, access.shape, BOOL) if clips else access.inside(b)
    # Windows with different batch coordinates never meet. Clipping can make distinct indices collide.
    alone = all(extent == 1 or axis in layout.indices_batch_axes for axis, extent in enumerate(b[indices].shape[:-1]))
    return access, valid, alone or (eq.params["unique_indices"] and not clips)


def _combiner(eq: Equation) -> Graph | None:
    if eq.name != "scatter":
        body = Builder()
        old, update = body.input((), eq.dtype), body.input((), eq.dtype)
        return body.graph([checked_map(body, op_for(eq.name.removeprefix("scatter-"), eq.dtype), old, update)])
    if eq.params["update_jaxpr"] is None:
        return None
    if eq.params["update_consts"]:
        raise Inexpressible("its combining function closes over arrays")
    graph = eq.importer.scalar_graph(eq.params["update_jaxpr"], [eq.dtype] * 2)
    return None if graph.outputs == (1,) else graph


def dynamic_slice(b: Builder, eq: Equation) -> int:
    array, *scalars = eq.operands
    return read(b, array, _sliced_access(b, array, scalars, eq.shape))


def dynamic_update_slice(b: Builder, eq: Equation) -> int:
    array, updates, *scalars = eq.operands
    if b[updates].size in (0, b[array].size):
        return updates if b[updates].size else array
    access = _sliced_access(b, array, scalars, b[updates].shape)
    return write(b, array, updates, b.constant(True, access.shape, BOOL), access, None, True)


RULES: dict[str, Rule] = {
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "gather": gather,
    "scatter": scatter,
    **{f"scatter-{op}": scatter for op in ("add", "sub", "mul", "min", "max")},
}
