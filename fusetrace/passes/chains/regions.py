"""Finds the *region* of a product's result: the nodes that are made from it element by element, and where they end."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from fusetrace.ir.dtypes import BF16, F16, F32, DType
from fusetrace.ir.index import Var
from fusetrace.ir.nodes import Call, Concat, Contract, Gather, Graph, Map, Node, Reduce, View, loop_extents
from fusetrace.ir.tensor_cores import LONGEST_BOX, operand_formats
from fusetrace.passes.chains.coordinates import Coordinates, behind, beyond, cut_in, in_digits
from fusetrace.passes.reasons import describe
from fusetrace.passes.segment.limits import LEAST_CHAINED_MULTIPLY_ADDS, LEAST_MULTIPLY_ADDS

DEPTHS = range(8, LONGEST_BOX + 1)
"""Of a source's sum. A sink's results are no wider, since a thread holds a row of them in registers."""
NARROW = (BF16, F16)
SHORTEST_SIDE = 16
_MOST_NODES = 150
MONOIDS = ("add", "max", "min", "and", "or")


class Obstacle(Exception):
    """Why a product is not chained."""


class NeedsCut(Exception):
    """An axis must be cut in two, and the region found again."""


def obstacle_at(node: Node, problem: str) -> Obstacle:
    return Obstacle(describe(node, problem))


@dataclass
class Region:
    root: int
    axes: tuple[Var, ...]
    """Those of the square."""
    at: dict[int, Coordinates] = field(default_factory=dict)
    """For each node of the square."""
    sources: list[int] = field(default_factory=list)
    sinks: dict[int, int] = field(default_factory=dict)
    """The products, reductions and gathers that read the square, each with the node that it reads."""
    stored: dict[int, str] = field(default_factory=dict)
    """The nodes of the square that have to be in memory, and why."""


def narrowest(graph: Graph, node_id: int) -> DType:
    """The type that an operand was widened from."""
    node = graph[node_id]
    while isinstance(node, View):
        node = graph[node.operands[0]]
    is_widened = isinstance(node, Map) and node.op == "convert" and node.dtype == F32
    return graph[node.operands[0]].dtype if is_widened and graph[node.operands[0]].dtype in NARROW else node.dtype


def format_of(graph: Graph, node: Contract) -> DType | None:
    """The type in which a chain would multiply its operands."""
    left, right = (narrowest(graph, each) for each in node.operands)
    formats = operand_formats(left, right, node.dtype, node.precision)
    is_usual = formats is not None and formats[0] in (*NARROW, F32) and node.dtype in (*NARROW, F32)
    return formats[0] if formats and is_usual and node.matmul != "xla" else None


def depth_of(graph: Graph, node: Contract) -> int:
    return math.prod(loop_extents(node, [graph[each] for each in node.operands])[len(node.shape) :])


class Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.users, self._outputs = graph, graph.users(), set(graph.outputs)

    def leads_to_a_product(self, root: int) -> bool:
        """Through nodes of about its own size. This quick test spares most products any further work."""
        found = [root]
        for node_id in found:
            for user in self.users[node_id]:
                if isinstance(node := self.graph[user], Contract):
                    return True
                is_alike = node.size in (self.graph[root].size, self.graph[node_id].size) or isinstance(node, Concat)
                if is_alike and not isinstance(node, Call) and user not in found and len(found) < _MOST_NODES:
                    found.append(user)
        return False

    def region(self, root: int, digits: Sequence[Sequence[Var]], taken: Container[int]) -> Region:
        """`digits` has the axes that make up each of the root's own. The products in `taken` are in other regions."""
        region = Region(root, tuple(axis for own in digits for axis in own))
        pending = [(root, tuple(map(in_digits, digits)))]
        explored: set[int] = set()
        while pending:
            node_id, at = pending.pop()
            node = self.graph[node_id]
            if node_id in region.at:
                if region.at[node_id] != at:
                    raise obstacle_at(node, "pairs each element of the product with another of them")
                continue
            if cut := cut_in(at, region.axes):
                raise NeedsCut(*cut)
            region.at[node_id] = at
            if len(region.at) > _MOST_NODES:
                raise obstacle_at(node, f"follows more than {_MOST_NODES} operations on the product")
            if isinstance(node, Contract):
                region.sources.append(node_id)
            elif isinstance(node, Map):
                pending += self._sources_behind(node.operands, at, region, explored, taken)
            pending += self._readers(node_id, region, taken)
        if twice := set(region.sources).intersection(region.sinks):
            raise obstacle_at(self.graph[min(twice)], "both reads the elements between the products and adds to them")
        return region

    def _sources_behind(
        self, operands: Sequence[int], at: Coordinates, region: Region, explored: set[int], taken: Container[int]
    ) -> list[tuple[int, Coordinates]]:
        found, pending = [], [(each, at) for each in operands]
        while pending:
            node_id, at = pending.pop()
            node = self.graph[node_id]
            if node_id in explored or node_id in region.at or node.size != self.graph[region.root].size:
                continue
            explored.add(node_id)
            if isinstance(node, View):
                pending.append((node.operands[0], behind(node, at)))
            elif isinstance(node, Map):
                pending += [(each, at) for each in node.operands]
            elif isinstance(node, Contract) and node_id not in taken and depth_of(self.graph, node) in DEPTHS:
                found += [(node_id, at)] * (format_of(self.graph, node) is not None)
        return found

    def _readers(self, node_id: int, region: Region, taken: Container[int]) -> list[tuple[int, Coordinates]]:
        """Those that are in the square too. The others are noted in the region."""
        at, inside = region.at[node_id], []
        if node_id in self._outputs:
            region.stored[node_id] = describe(self.graph[node_id], "gives a result of the function")
        for user_id in self.users[node_id]:
            user = self.graph[user_id]
            if isinstance(user, Map):
                inside.append((user_id, at))
            elif isinstance(user, View) and (moved := beyond(user, self.graph[node_id], at)) is not None:
                inside.append((user_id, moved))
            elif self._is_sink(user, node_id) and user_id not in taken:
                if region.sinks.setdefault(user_id, node_id) != node_id or user.operands.count(node_id) > 1:
                    raise obstacle_at(user, "reads the elements between the products twice")
            else:
                region.stored[node_id] = describe(user, "needs the elements between the products in memory")
        return inside

    def _is_sink(self, user: Node, node_id: int) -> bool:
        if isinstance(user, View | Gather):
            return user.operands.count(node_id) == 1 and picked_axis(user, self.graph[node_id]) is not None
        if isinstance(user, Contract):
            return depth_of(self.graph, user) > 1
        return isinstance(user, Reduce) and user.reducer.op in MONOIDS


def roots(finder: Finder) -> list[int]:
    """The products whose results might stay on chip, the largest first."""
    graph, found = finder.graph, []
    for node_id, node in enumerate(graph.nodes):
        if isinstance(node, Contract) and node.matmul != "xla" and node.dtype.is_float and node.size:
            depth, longest = depth_of(graph, node), max(node.shape, default=1)
            least = least_multiply_adds(format_of(graph, node))
            is_large = node.matmul == "fusetrace" or node.size * depth >= least
            is_shallow = DEPTHS[0] <= depth <= max(DEPTHS[-1], min(2 * DEPTHS[-1], longest // 2))
            if is_large and is_shallow and longest >= SHORTEST_SIDE and finder.leads_to_a_product(node_id):
                found.append(node_id)
    return sorted(found, key=lambda each: -graph[each].size)


def least_multiply_adds(dtype: DType | None) -> int:
    """Of a first product in this format, for a chain to be worth its compilation."""
    return LEAST_CHAINED_MULTIPLY_ADDS if dtype in NARROW else LEAST_MULTIPLY_ADDS


def picked_axis(node: View | Gather, operand: Node) -> int | None:
    """If the node takes one element of each line of its operand, such as a label's logit: the axis of those lines."""
    own = [Var(f"i{axis}", extent) for axis, extent in enumerate(node.shape) if extent > 1]
    for axis in reversed(range(len(operand.shape))):
        others = [index for number, index in enumerate(node.index) if number != axis and operand.shape[number] > 1]
        covers = sorted(map(str, others)) == sorted(map(str, own)) and node.size * operand.shape[axis] == operand.size
        is_plain = (node.index[axis].is_bare and node.index[axis].is_linear) or isinstance(node, View)
        if covers and is_plain and operand.shape[axis] > 1 and node.dtype in (*NARROW, F32):
            return axis
    return None
