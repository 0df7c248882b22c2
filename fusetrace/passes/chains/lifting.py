"""Writes a region's nodes as scalar values over the square's axes.

Work on the square is done in float32, without the roundings to 16 bits that the program has between its ops.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.dtypes import BF16, F32, DType
from fusetrace.ir.index import ZERO, Index, Var, flatten, of, unflatten
from fusetrace.ir.nodes import (
    Constant,
    Contract,
    Gather,
    Iota,
    Map,
    Reduce,
    View,
    axis_vars,
    loop_extents,
    position_var,
)
from fusetrace.ir.section import Buffer, Coordinate, DotValue, Load, ReduceValue, Value
from fusetrace.ir.tensor_cores import is_default
from fusetrace.passes.chains.coordinates import Coordinates, axes_of, behind, beyond, cut_in, in_digits, variables_in
from fusetrace.passes.chains.regions import (
    DEPTHS,
    NARROW,
    Finder,
    NeedsCut,
    Region,
    depth_of,
    format_of,
    narrowest,
    obstacle_at,
    picked_axis,
)
from fusetrace.passes.chains.values import NO_ROWS, Values, depth_axis

_STEPWISE = ("bitcast", "nextafter", "floor", "ceil", "round", "rem", "eq", "ne", "reduce_precision")
"""Ops whose results would change by much more than a rounding, if their operands were not rounded."""
_DEEPEST = 60
"""Of the work on other data that is done again for each tile, such as a mask's."""
_SHORT = 128
"""An axis of fewer rows would leave part of a tile empty, so it is merged with its side's others."""


@dataclass(frozen=True)
class Export:
    """A node that the rest of the graph reads, and the value that replaces it."""

    node: int
    value: int
    axes: dict[Var, Index]
    """Each in terms of the node's coordinates, from the outermost in memory."""


@dataclass
class Lifted:
    values: Values
    axes: tuple[Var, ...]
    """Those of the square."""
    exports: list[Export]
    leaves: dict[Buffer, int]
    """The node that each buffer holds."""


def lift(finder: Finder, region: Region) -> Lifted:
    lifter = _Lifter(finder, region)
    lifted = Lifted(lifter.values, region.axes, lifter.exports(), lifter.leaves)
    values, root = lifted.values, lifter.values[lifter.value(region.root, region.at[region.root])]
    left, right = (values.varies[each] for each in root.operands)
    sides = [[axis for axis in region.axes if axis in own - other] for own, other in ((left, right), (right, left))]
    rows, columns = (_side(lifted, axes) for axes in sides)
    values.sides = rows, columns
    for value_id in values.upstream(each.value for each in lifted.exports):
        if isinstance(dot := values[value_id], DotValue) and not values.is_fold(value_id):
            own = sorted([side in values.varies[each] for side in values.sides] for each in dot.operands)
            if own != sorted([[rows != NO_ROWS, False], [False, columns != NO_ROWS]]):
                raise obstacle_at(finder.graph[region.root], "meets a product whose operands vary along other axes")
    return lifted


def _side(lifted: Lifted, axes: Sequence[Var]) -> Var:
    """The axis to tile along, of those that only one operand has."""
    values, longest = lifted.values, max(axes, key=lambda axis: axis.extent, default=NO_ROWS)
    folds = [values[each] for each in values.upstream(each.value for each in lifted.exports) if values.is_fold(each)]
    summed = (set(axes).intersection(fold.axes) for fold in folds if isinstance(fold, ReduceValue | DotValue))
    if len(axes) < 2 or longest.extent >= _SHORT or any(0 < len(each) < len(axes) for each in summed):
        return longest
    merged = Var(longest.name, math.prod(axis.extent for axis in axes))
    at = dict(zip(axes, unflatten(of(merged), [axis.extent for axis in axes]), strict=True))

    def renamed(own: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(merged if axis == longest else axis for axis in own if axis == longest or axis not in axes)

    def rule(value: Value, operands: list[int]) -> int:
        value = replace(value, axes=renamed(value.axes)) if isinstance(value, ReduceValue | DotValue) else value
        return values.like(value, values, operands, at)

    def moved(export: Export, value: int) -> Export:
        index = in_digits(axes).substitute(export.axes)
        return Export(export.node, value, {axis: export.axes.get(axis, index) for axis in renamed(list(export.axes))})

    roots = values.rewritten([each.value for each in lifted.exports], rule)
    lifted.exports, lifted.axes = list(map(moved, lifted.exports, roots)), renamed(lifted.axes)
    return merged


class _Lifter:
    def __init__(self, finder: Finder, region: Region) -> None:
        self._graph, self._users, self._region = finder.graph, finder.users, region
        self.values = Values()
        self.leaves: dict[Buffer, int] = {}
        self._known: dict[tuple[int, Coordinates], int] = {}
        self._depth = 0
        root = self._graph[region.root]
        assert isinstance(root, Contract)
        self._own = [
            set(variables_in((region.at[region.root][loop] for loop in set(own) - set(other)), region.axes))
            for own, other in (root.loops, root.loops[::-1])
        ]
        """The axes that only the root's left operand has, and only its right."""
        self._kept = {sink: self._coordinates_of(sink) for sink in region.sinks}
        self._statistics = [sink for sink in region.sinks if not isinstance(self._graph[sink], Contract)]
        """The reductions of the square, and what is made from them without growing."""
        for node_id in self._statistics:
            for user in self._users[node_id]:
                node, is_new = self._graph[user], user not in self._statistics and user not in region.at
                stays_small = isinstance(node, Map) and self._users[user] and node.size < root.size
                self._statistics += [user] * bool(is_new and (isinstance(node, View) or stays_small))

    # The sinks

    def exports(self) -> list[Export]:
        graph, region = self._graph, self._region
        totals = {sink: self._total(sink) for sink in region.sinks}
        lifted = {node_id for node_id, _ in self._known} - set(self.leaves.values())

        @functools.cache
        def is_read(node_id: int) -> bool:
            users = (user for user in self._users[node_id] if user not in region.at)
            return node_id not in lifted or node_id in graph.outputs or any(map(is_read, users))

        read = (sink for sink in totals if is_read(sink))
        exports = [each for sink in read for each in self._exports(sink, self._kept[sink], totals[sink], lifted)]
        for node_id in region.stored:
            value = self.value(node_id, region.at[node_id])
            if self.values[value].dtype != F32:
                raise obstacle_at(graph[node_id], "is needed in memory, and is no float")
            exports += self._exports(node_id, region.at[node_id], self.values.reduce("add", value, ()), set(region.at))
        return exports

    def _exports(self, node_id: int, at: Coordinates, value: int, inside: set[int]) -> list[Export]:
        """The kernel stores the value in the type and the order of the last. Another chain may read an earlier one."""
        graph, path, exports = self._graph, self._viewed(node_id) | self._onward(node_id, at, inside), []
        for dtype in dict.fromkeys(graph[each].dtype for each in path):
            value = self.values.convert(value, dtype)
        for each, own in path.items():
            if (axes := axes_of(own, graph[each].shape)) is None:
                raise obstacle_at(graph[node_id], "has axes that cut across those of the product")
            exports += [Export(each, value, axes)] * (graph[each].dtype == self.values[value].dtype)
        return exports

    def _viewed(self, node_id: int) -> dict[int, Coordinates]:
        """The nodes of the square that this one is a view of, from the first. Other chains read through views."""
        node, at = self._graph[node_id], self._region.at
        if not (isinstance(node, View) and node_id in at and node.operands[0] in at):
            return {}
        return self._viewed(node.operands[0]) | {node.operands[0]: at[node.operands[0]]}

    def _onward(self, node_id: int, at: Coordinates, inside: set[int]) -> dict[int, Coordinates]:
        """The node, and the views and narrowing casts that alone read it."""
        path = {node_id: at}
        while len(users := self._users[node_id]) == 1 and node_id not in self._graph.outputs and users[0] not in inside:
            node, user = self._graph[node_id], self._graph[users[0]]
            if isinstance(user, View) and (moved := beyond(user, node, at)) and axes_of(moved, user.shape):
                at = moved
            elif not (isinstance(user, Map) and user.op == "convert" and node.dtype == F32 and user.dtype in NARROW):
                break
            node_id = users[0]
            path[node_id] = at
        return path

    def _loops(self, sink: int, node: Contract) -> tuple[dict[int, Index], int]:
        """The coordinate along each of a product's loops, and which operand is not the square."""
        side = node.operands.index(self._region.sinks[sink])
        loops = dict(zip(node.loops[side], self._region.at[node.operands[side]], strict=True))
        free = [loop for loop in node.loops[1 - side] if loop not in loops]
        widths = [node.shape[loop] for loop in free if node.shape[loop] > 1]
        if len(widths) > 1 or math.prod(widths) > DEPTHS[-1]:
            raise obstacle_at(
                node, f"gives {math.prod(widths)} results for each row, and a thread can hold {DEPTHS[-1]}"
            )
        return loops | {loop: of(depth_axis(node.shape[loop])) for loop in free}, 1 - side

    def _coordinates_of(self, sink: int) -> Coordinates:
        node, read = self._graph[sink], self._region.sinks[sink]
        at = self._region.at[read]
        if isinstance(node, Contract):
            loops, _ = self._loops(sink, node)
            return tuple(loops[loop] for loop in range(len(node.shape)))
        if isinstance(node, Reduce):
            return tuple(index for axis, index in enumerate(at) if axis not in node.axes)
        assert isinstance(node, View | Gather)
        picked = picked_axis(node, self._graph[read])
        known = {index: at[axis] for axis, index in enumerate(node.index) if axis != picked}
        return tuple(known.get(of(var), ZERO) if var.extent > 1 else ZERO for var in axis_vars(node.shape))

    def _total(self, sink: int) -> int:
        if (sink, self._kept[sink]) not in self._known:
            self._known[sink, self._kept[sink]] = self._folded(sink)
        return self._known[sink, self._kept[sink]]

    def _folded(self, sink: int) -> int:
        values, node, read = self.values, self._graph[sink], self._region.sinks[sink]
        at, kept = self._region.at[read], variables_in(self._kept[sink], self._region.axes)
        if not all(index.is_linear for index in at):
            raise obstacle_at(node, "has axes that cut across those of the product")
        square, axes = self.value(read, at), tuple(axis for axis in self._region.axes if axis not in kept)
        values.source = node.source
        if isinstance(node, Reduce):
            return values.reduce(str(node.reducer.op), square, axes)
        if isinstance(node, View | Gather):
            axis = picked_axis(node, self._graph[read]) or 0
            index = self._index_behind(node, self._kept[sink])[axis]
            wanted = values.indexed(Coordinate(dtype=values[values.coordinate(at[axis])].dtype, index=index))
            if operands := values[wanted].operands:
                wanted = operands[0]
            is_picked = values.map("eq", values.coordinate(at[axis]), wanted)
            return values.reduce("add", values.map("select", is_picked, square, values.literal(0)), axes)
        assert isinstance(node, Contract)
        return self._product(sink, node, square, axes)

    def _product(self, sink: int, node: Contract, square: int, axes: tuple[Var, ...]) -> int:
        values, (loops, side), dtype = self.values, self._loops(sink, node), format_of(self._graph, node)
        if dtype is None or values[square].dtype != F32:
            raise obstacle_at(node, "is not one that tensor cores take at the precision that it asks for")
        other = self._factor(node, side, loops)
        values.source = node.source
        if len(variables_in(self._kept[sink], self._region.axes)) == sum(len(each.terms) for each in self._kept[sink]):
            return values.reduce("add", values.map("mul", square, values.convert(other, F32)), axes)
        # With a 16-bit operand and a 16-bit result, rounding the square likewise adds no more than the result's error.
        result = self._graph[max(self._onward(sink, self._kept[sink], set()))].dtype
        if dtype == F32 and is_default(node.precision) and narrowest(self._graph, node.operands[side]) == result:
            dtype = result
        return values.add(DotValue(dtype=F32, operands=(square, other), axes=axes, formats=(dtype, dtype)))

    # The square, and what it reads

    def value(self, node_id: int, at: Coordinates) -> int:
        """It is a float32 where the node is a narrow float of the square."""
        if (node_id, at) not in self._known:
            self._depth += 1
            self._known[node_id, at] = self._value(node_id, at)
            self._depth -= 1
        return self._known[node_id, at]

    def _value(self, node_id: int, at: Coordinates) -> int:
        values, node = self.values, self._graph[node_id]
        if node_id in self._kept:
            is_own = at == self._kept[node_id] and not isinstance(node, Contract)
            return self._folded(node_id) if is_own else self._leaf(node_id, at)
        match node:
            case Constant():
                return values.literal(node.value, node.dtype)
            case Iota():
                index = node.index.substitute(dict(zip(axis_vars(node.shape), at, strict=True)))
                return values.convert(values.coordinate(index), node.dtype)
            case View():
                return self.value(node.operands[0], behind(node, at))
            case Contract() if node_id in self._region.at:
                return self._source(node, at)
            case Map() if node_id in self._region.at or node_id in self._statistics or self._is_worth_repeating(at):
                return self._map(node_id, node, [self.value(each, at) for each in node.operands])
        return self._leaf(node_id, at)

    def _is_worth_repeating(self, at: Coordinates) -> bool:
        """Whether storing it would store something square."""
        used = variables_in(at, self._region.axes)
        return self._depth < _DEEPEST and all(not own.isdisjoint(used) for own in self._own)

    def _map(self, node_id: int, node: Map, operands: list[int]) -> int:
        values, dtypes = self.values, [self._graph[each].dtype for each in node.operands]
        values.source = node.source
        is_widened = any(values[each].dtype != dtype for each, dtype in zip(operands, dtypes, strict=True))
        if not (is_widened or node_id in self._region.at or node_id in self._statistics):
            return values.map(node.op, *operands, dtype=node.dtype, attrs=node.attrs)
        result = F32 if node.dtype in NARROW else node.dtype
        if node.op == "reduce_precision" and node.attrs == _format_bits(node.dtype):
            return operands[0]
        if node.op in _STEPWISE or (node.op == "convert" and not node.dtype.is_float):
            rounded = map(values.convert, operands, dtypes)
            return values.convert(values.map(node.op, *rounded, dtype=node.dtype, attrs=node.attrs), result)
        wide = [values.convert(each, F32) if values[each].dtype in NARROW else each for each in operands]
        if node.op == "convert":
            return values.convert(wide[0], result)
        op = "fast_tanh" if (node.op, node.dtype) == ("tanh", BF16) else node.op
        return values.map(op, *wide, dtype=result, attrs=node.attrs)

    def _source(self, node: Contract, at: Coordinates) -> int:
        depth, dtype = depth_axis(depth_of(self._graph, node)), format_of(self._graph, node)
        summed = loop_extents(node, [self._graph[each] for each in node.operands])[len(at) :]
        loops = (*at, *unflatten(of(depth), summed))
        factors = tuple(self._factor(node, side, dict(enumerate(loops))) for side in (0, 1))
        assert dtype is not None
        return self.values.add(
            DotValue(dtype=F32, operands=factors, axes=(depth,), formats=(dtype, dtype), source=node.source)
        )

    def _factor(self, node: Contract, side: int, loops: dict[int, Index]) -> int:
        """An operand of a product. It may be broadcast along batch axes, and along any other it is stored in full."""
        own, at = node.loops[side], tuple(loops[loop] for loop in node.loops[side])
        value = self._operand(node.operands[side], at)
        needed = (loops[loop] for loop in own if loop >= len(node.shape) or loop not in node.loops[1 - side])
        is_whole = all(index.variables <= self.values.varies[value] for index in needed)
        return value if is_whole else self._leaf(node.operands[side], at)

    def _operand(self, node_id: int, at: Coordinates) -> int:
        """In the type that it is stored in."""
        node = self._graph[node_id]
        if node_id in self._region.at:
            raise obstacle_at(node, "is an operand of a product that it also meets")
        if isinstance(node, View):
            return self._operand(node.operands[0], behind(node, at))
        if isinstance(node, Map) and narrowest(self._graph, node_id) != node.dtype:
            return self._operand(node.operands[0], at)
        if cut := cut_in([flatten(at, node.shape)], self._region.axes):
            raise NeedsCut(*cut)
        return self._leaf(node_id, at)

    def _leaf(self, node_id: int, at: Coordinates) -> int:
        node = self._graph[node_id]
        if isinstance(node, Gather) and node_id not in self._kept and all(map(self._is_uniform, node.operands[1:])):
            return self._leaf_behind(node.operands[0], self._index_behind(node, at))
        buffer = Buffer(f"%{node_id}", node.dtype, node.size)
        self.leaves[buffer] = node_id
        return self.values.indexed(Load(dtype=node.dtype, buffer=buffer, index=flatten(at, node.shape)))

    def _leaf_behind(self, node_id: int, at: Coordinates) -> int:
        node = self._graph[node_id]
        return (
            self._leaf_behind(node.operands[0], behind(node, at)) if isinstance(node, View) else self._leaf(node_id, at)
        )

    def _is_uniform(self, position: int) -> bool:
        """As the start of a dynamic slice is. The slice can then be read where it lies."""
        node = self._graph[position]
        return isinstance(node, View) and not any(index.terms for index in node.index)

    def _index_behind(self, node: View | Gather, at: Coordinates) -> Coordinates:
        own = dict(zip(axis_vars(node.shape), at, strict=True))
        for number, limit in enumerate(node.limits if isinstance(node, Gather) else ()):
            own[position_var(number, limit)] = self.values.position(self.value(node.operands[1 + number], at), limit)
        return tuple(index.substitute(own) for index in node.index)


def _format_bits(dtype: DType) -> tuple[int, int]:
    """Of its exponent and its mantissa."""
    return {"bfloat16": (8, 7), "float16": (5, 10), "float32": (8, 23)}.get(dtype.name, (0, 0))
