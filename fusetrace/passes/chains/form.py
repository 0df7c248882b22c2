"""The `chains` pass: puts a product in one kernel with the products that read its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import Var
from fusetrace.ir.nodes import Call, Contract, Graph, Reduce, loop_extents
from fusetrace.ir.target import WARP, Target
from fusetrace.passes.chains import rules
from fusetrace.passes.chains.cancelling import cancel_sums
from fusetrace.passes.chains.cost import Preference
from fusetrace.passes.chains.kernels import Kernels
from fusetrace.passes.chains.lifting import Lifted, lift
from fusetrace.passes.chains.pieces import without_added_columns
from fusetrace.passes.chains.regions import (
    DEPTHS,
    SHORTEST_SIDE,
    Finder,
    NeedsCut,
    Obstacle,
    Region,
    depth_of,
    format_of,
    obstacle_at,
    roots,
)
from fusetrace.passes.chains.values import Values
from fusetrace.passes.matmul.cost import library_time
from fusetrace.passes.recomputation import instructions
from fusetrace.passes.simplify.rewriting import with_replacements

RULES: tuple[Callable[[Values, Sequence[int]], list[int]], ...] = (
    rules.normalise,
    cancel_sums,
    rules.sum_rows_first,
    rules.shift_by_running_maxima,
    rules.move_factors_out,
    rules.swap_sums,
    rules.choose_instructions,
)
_DOUBT = 1.2
"""The median error of a chain's estimate."""
_PASS_US = 8.0
"""What a pass over the square costs besides its bytes: its launch, and copies that lay out the operands."""


def form_chains(graph: Graph, target: Target, prefers: Preference = lambda _: True) -> Graph:
    """Afterwards each region that can be one is a few `Chain`s. The first product of any other says why it is not."""
    if sum(isinstance(node, Contract) for node in graph.nodes) < 2:
        return graph
    graph = without_added_columns(graph)
    finder, obstacles = Finder(graph), {}
    found: list[tuple[Region, Lifted]] = []
    taken: set[int] = set()
    for root in roots(finder):
        try:
            if root not in taken:
                found.append(lifted_region(finder, root, taken))
                taken.update(found[-1][0].sources, found[-1][0].sinks)
        except Obstacle as obstacle:
            obstacles[root] = str(obstacle)

    builder, depths = _builder_of(graph), _depths(graph, [region for region, _ in found])
    replacements: dict[int, int] = {}
    for region, lifted in found:
        try:
            replacements |= _add_kernels(builder, graph, region, lifted, depths, target, prefers)
        except Obstacle as obstacle:
            obstacles[region.root] = str(obstacle)
    nodes = [
        node.changed(unchained=obstacles[each]) if each in obstacles else node
        for each, node in enumerate(builder.nodes)
    ]
    if not replacements:
        return replace(graph, nodes=tuple(nodes[: len(graph.nodes)]))
    return with_replacements(Graph(tuple(nodes), graph.outputs), replacements)


def lifted_region(finder: Finder, root: int, taken: set[int]) -> tuple[Region, Lifted]:
    node = finder.graph[root]
    assert isinstance(node, Contract)
    if format_of(finder.graph, node) is None:
        raise obstacle_at(node, "is not one that tensor cores take at the precision that it asks for")
    if (depth := depth_of(finder.graph, node)) not in DEPTHS:
        raise obstacle_at(node, f"sums {depth} terms, and a block can keep {DEPTHS[-1]} for each row")
    extents = [[extent] * (extent > 1) for extent in node.shape]
    while True:
        numbers = iter(range(sum(map(len, extents))))
        digits = [[Var(f"a{next(numbers)}", extent) for extent in own] for own in extents]
        try:
            region = finder.region(root, digits, taken)
            _require_a_second_product(finder.graph, region)
            return region, lift(finder, region)
        except NeedsCut as cut:
            axis, divisor = cut.args
            pieces = {axis: (axis.extent // divisor, divisor)}
            extents = [[piece for each in own for piece in pieces.get(each, (each.extent,))] for own in digits]


def _require_a_second_product(graph: Graph, region: Region) -> None:
    has_product = any(isinstance(graph[each], Contract) for each in region.sinks)
    if len(region.stored) > has_product:
        raise Obstacle(next(iter(region.stored.values())))
    if not has_product:
        raise obstacle_at(graph[region.root], "leads to no product that it could be chained with")


def _builder_of(graph: Graph) -> Builder:
    builder = Builder()
    builder.nodes += graph.nodes
    return builder


def _depths(graph: Graph, regions: Sequence[Region]) -> list[int]:
    """For each node, the longest series of sinks behind it. Sinks of one depth can share a kernel without a cycle."""
    sinks = {each for region in regions for each in (*region.sinks, *region.stored)}
    depths: list[int] = []
    for node_id, node in enumerate(graph.nodes):
        if isinstance(node, Call) and node.effectful:  # No kernel may draw it ahead of another.
            depths.append(max(depths, default=0) + 1)
        else:
            depths.append(max((depths[each] for each in node.operands), default=0) + (node_id in sinks))
    return depths


def _add_kernels(
    builder: Builder,
    graph: Graph,
    region: Region,
    lifted: Lifted,
    depths: Sequence[int],
    target: Target,
    prefers: Preference,
) -> dict[int, int]:
    results = [each.value for each in lifted.exports]
    for rule in RULES:
        results = rule(lifted.values, results)
    lifted.exports = [replace(each, value=value) for each, value in zip(lifted.exports, results, strict=True)]
    root = graph[region.root]
    assert isinstance(root, Contract)
    kernels = Kernels(builder, lifted, depths, root, target, prefers)
    replacements = kernels.add_all(tuple(region.stored.values()))
    apart = _time_apart(graph, region, lifted, target)
    if root.matmul == "auto" and kernels.microseconds * _DOUBT >= apart:
        raise obstacle_at(
            root, f"would take about {kernels.microseconds:.0f} us in a chain, and takes {apart:.0f} without"
        )
    return replacements


def _time_apart(graph: Graph, region: Region, lifted: Lifted, target: Target) -> float:
    """In microseconds: each product at a library's speed, and the work on the square.

    That work is an epilogue's, unless it has reductions. Then each source takes a pass over the square too.
    """
    time, root, costs = 0.0, graph[region.root], target.costs
    for node in map(graph.__getitem__, (*region.sources, *region.sinks)):
        if isinstance(node, Contract):
            operands, dtype = [graph[each] for each in node.operands], format_of(graph, node) or F32
            nbytes = sum(each.nbytes for each in (node, *operands))
            time += library_time(math.prod(loop_extents(node, operands)), dtype.bits, nbytes, target) + costs.launch_us
    values = lifted.values
    square = filter(values.is_square, values.upstream(each.value for each in lifted.exports))
    issued = root.size * sum(instructions(values[each]) for each in square) / WARP
    time += issued / (costs.issued_per_cycle * target.sm_count * target.cycles_per_us) / 2
    if any(isinstance(graph[each], Reduce) and graph[each].size * SHORTEST_SIDE <= root.size for each in region.sinks):
        return time + len(region.sources) * (2 * root.size * 4 / target.bytes_per_us + _PASS_US)
    # A single product would also take in the work on its result, for which a chain needs another kernel.
    last = {each.value: each.node for each in lifted.exports}.values()
    return time - sum(2 * graph[each].nbytes / target.bytes_per_us for each in last if each not in graph.outputs)
