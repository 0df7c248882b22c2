"""Choose the coordinates of a segment's outputs and reductions, so that they share as much as they can.

Each output starts with axes of its own. Their coordinates are pulled back through the graph, and
wherever two of them meet at a node, their axes are identified.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusetrace.ir.index import Guard, Index, Var, flatten, of, open_guards, variable
from fusetrace.ir.nodes import (
    Concat,
    Contract,
    Fold,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Pad,
    Partial,
    PartialContract,
    Scan,
    Scatter,
    Shape,
    Unwritten,
    View,
    loop_extents,
)
from fusetrace.ir.program import Rejected
from fusetrace.passes.domain.axes import Axes, Coordinates
from fusetrace.passes.domain.reads import (
    around,
    at_point,
    branches,
    composed,
    factor_coordinates,
    is_too_long_to_compose,
    unrolled_points,
)
from fusetrace.passes.simplify.shapes import varying_axes

_SHORT_AXIS = 5
"""Reductions along axes this short, such as pooling windows, are written out term by term."""
_MOST_ROWS = 8
_MOST_PARTS = 4
_MOST_PRODUCTS = 64
"""The most products that a thread writes out for each element that it loads."""
_MOST_COPIES = 64
"""How many different coordinates one computed node may be wanted at."""


@dataclass(frozen=True)
class Nest:
    """The coordinates that an output or a reduction runs over, where the guards hold."""

    at: Coordinates
    guards: tuple[Guard, ...]

    def at_point(self, point: dict[Var, Index]) -> "Nest":
        return Nest(at_point(self.at, point), open_guards(guard.substitute(point) for guard in self.guards))


@dataclass(frozen=True)
class Alignment:
    axes: tuple[Var, ...]
    unrolled: frozenset[Var]
    outputs: tuple[Nest, ...]
    reductions: Mapping[int, Nest]
    """By node id; the coordinates are those of the reduced or summed axes."""


def written_part(graph: Graph, output: Concat) -> tuple[int, int] | None:
    """If other segments write the rest of this output: the piece that this one writes, and where it starts."""
    pieces = [piece for piece in output.operands if not isinstance(graph[piece], Unwritten)]
    if len(pieces) == len(output.operands):
        return None
    before = output.operands[: output.operands.index(pieces[0])]
    return pieces[0], sum(graph[piece].shape[output.axis] for piece in before)


def loop_shape(graph: Graph, output: Node) -> Shape:
    """The shape that is looped over to write an output."""
    if isinstance(output, Concat) and (part := written_part(graph, output)):
        return graph[part[0]].shape
    if isinstance(output, Scatter):
        return graph[output.operands[1]].shape
    return output.shape[1:] if isinstance(output, Partial) else output.shape


def _is_product(graph: Graph, fold: Node) -> bool:
    term = graph[fold.operands[0]]
    return isinstance(fold, Fold) and isinstance(term, Map) and term.op == "product"


def align(body: Graph) -> Alignment | Rejected:
    if any(isinstance(body[operand], Scatter) for node in body.nodes for operand in node.operands):
        return Rejected("a scatter's result is only there once its kernel has ended")
    return _Aligner(body).run()


class _Aligner:
    def __init__(self, body: Graph) -> None:
        self.body = body
        self.axes = Axes()
        self.wanted: dict[int, list[Coordinates]] = defaultdict(list)
        self.loops: list[Coordinates] = []
        """The coordinates of each scope, which is the loop of an output or of a fold. The outputs' come first."""
        self.reduction_scopes: dict[int, int] = {}
        self.loads: list[tuple[Shape, Coordinates]] = []
        firsts: dict[object, int] = {}
        self.first_sibling = {
            node_id: firsts.setdefault(node.family, node_id)
            for node_id, node in enumerate(body.nodes)
            if isinstance(node, Fold)
        } | {node_id: node_id for node_id, node in enumerate(body.nodes) if isinstance(node, Contract)}

    def run(self) -> Alignment | Rejected:
        for output in self.body.outputs:
            node = self.body[output]
            part = written_part(self.body, node) if isinstance(node, Concat) else None
            self.wanted[part[0] if part else output].append(self.loops[self._new_scope(loop_shape(self.body, node))])
        for node_id in reversed(range(len(self.body.nodes))):
            if self.first_sibling.get(node_id, node_id) != node_id:
                self.wanted[self.first_sibling[node_id]] += self.wanted.pop(node_id, [])
            copies = self._meet(self.wanted.pop(node_id, []))
            if len(copies) > _MOST_COPIES and self.body[node_id].operands:
                return Rejected(f"one value would be computed at {len(copies)} different places")
            if isinstance(self.body[node_id], Contract):
                self._unroll_uneven_axes(copies)
            for at in copies:
                self._pull(node_id, self.axes.resolve_all(at))
        self._unroll_short_transposed_axes()
        self._unroll_packed_axes()
        if not self.axes.gather_into_one_nest():
            return Rejected("its loops have shapes that do not fit into each other")
        return Alignment(
            tuple(var for var in self.axes.scopes if var not in self.axes.unrolled),
            frozenset(self.axes.unrolled),
            tuple(self._loop(scope) for scope in range(len(self.body.outputs))),
            {
                node_id: self._loop(self.reduction_scopes[first])
                for node_id, first in self.first_sibling.items()
                if first in self.reduction_scopes
            },
        )

    def _unroll_short_transposed_axes(self) -> None:
        """An axis such as an image's colours, innermost in one large array but not in all, goes within the thread."""
        if any(isinstance(node, Fold | Scatter | Contract) for node in self.body.nodes):
            return
        outputs = (loop_shape(self.body, self.body[output]) for output in self.body.outputs)
        accesses = [*zip(outputs, self.loops, strict=True), *self.loads]
        addresses = [flatten(self.axes.resolve_all(at), shape) for shape, at in accesses]
        large = [address for address in addresses if address.variables >= self.axes.scopes.keys()]
        for var in list(self.axes.scopes) if len(self.axes.scopes) > 1 else ():
            strides = {address.stride(var) for address in large}
            if len(strides) > 1 and strides & {1, -1}:
                self.axes.unroll_if_short(var)

    def _unroll_uneven_axes(self, copies: list[Coordinates]) -> None:
        """A product that is read in halves, and also whole by a reduction, is then made only as those halves."""
        used = [frozenset().union(*(index.variables for index in at)) for at in copies]
        for var in sorted(frozenset().union(*used)):
            if not all(var in each for each in used) and var.extent <= _MOST_PARTS:
                self.axes.unroll((of(var),))

    def _unroll_packed_axes(self) -> None:
        """Unrolls a short summed axis that a product's largest array lacks, such as a weight's place in its word."""
        scopes = {scope for each, scope in self.reduction_scopes.items() if _is_product(self.body, self.body[each])}
        if not scopes or not self.loads:
            return
        shape, at = max(self.loads, key=lambda load: math.prod(load[0]))
        used = flatten(self.axes.resolve_all(at), shape).variables
        for var, own in list(self.axes.scopes.items()):
            if var.extent <= _MOST_ROWS and own <= scopes and var not in used:
                self.axes.unroll((of(var),), most_terms=_MOST_PRODUCTS)

    def _new_scope(self, shape: Shape) -> int:
        scope = len(self.loops)
        self.loops.append(tuple(self.axes.fresh(extent, [scope]) for extent in shape))
        return scope

    def _loop(self, scope: int) -> Nest:
        limits = (guard for guard, scopes in self.axes.limits if scope in scopes)
        guards = open_guards(replace(guard, index=self.axes.resolve(guard.index)) for guard in limits)
        return Nest(self.axes.resolve_all(self.loops[scope]), guards)

    def _meet(self, wanted: list[Coordinates]) -> list[Coordinates]:
        copies = list(dict.fromkeys(map(self.axes.resolve_all, wanted)))
        if len(copies) == 1 or self.axes.share_a_scope(copies):
            return copies
        for number, at in enumerate(copies):
            for earlier in dict.fromkeys(copies[:1] + copies[max(number - 2, 0) : number]):
                self.axes.identify(earlier, at)
        return list(dict.fromkeys(map(self.axes.resolve_all, copies)))

    def _want(self, node_id: int, at: Coordinates) -> None:
        self.wanted[node_id].append(tuple(map(self.axes.straighten, at)))

    def _pull(self, node_id: int, at: Coordinates) -> None:
        node = self.body[node_id]
        match node:
            case Input():
                self.loads.append((node.shape, at))
            case Map():
                for operand in node.operands:
                    self.wanted[operand].append(at)
            case View():
                if is_too_long_to_compose(node, at):
                    at = tuple(variable(f"p{node_id}_{axis}", extent) for axis, extent in enumerate(node.shape))
                self._want(node.operands[0], composed(node, node.shape, at))
            case Gather():
                # Positions are no axes, so they are never split or identified.
                positions = [variable(f"p{node_id}_{number}", limit) for number, limit in enumerate(node.limits)]
                self._want(node.operands[0], composed(node, node.shape, at, positions))
                for operand in node.operands[1:]:
                    self.wanted[operand].append(at)
            case Scatter():
                for operand in node.operands[1:]:
                    self.wanted[operand].append(at)
            case Pad() | Concat():
                self._pull_branches(node, at)
            case Scan():
                for var, factor in at[node.axes[0]].terms:
                    if factor < 0 and isinstance(var, Var) and var in self.axes.scopes:
                        self.axes.reverse(var)
                for operand in node.operands:
                    self.wanted[operand].append(at)
            case Fold():
                self._pull_reduction(node_id, node, at)
            case Contract():
                self._pull_contraction(node_id, node, at)

    def _pull_contraction(self, node_id: int, node: Contract, at: Coordinates) -> None:
        if node_id not in self.reduction_scopes:
            extents = loop_extents(node, [self.body[operand] for operand in node.operands])
            self.reduction_scopes[node_id] = self._new_scope(extents[len(at) - isinstance(node, PartialContract) :])
        scope = self.reduction_scopes[node_id]
        self.axes.enter(scope, at)
        self.axes.products.add(scope)
        for operand, inside in factor_coordinates(node, at, self.loops[scope]):
            self.wanted[operand].append(inside)

    def _pull_branches(self, node: Pad | Concat, at: Coordinates) -> None:
        self.axes.unroll_for([guard for guards, _, _ in branches(self.body, node, at) for guard in guards])
        at = self.axes.resolve_all(at)
        deciding = [guard.index for guards, _, _ in branches(self.body, node, at) for guard in open_guards(guards)]
        for point in unrolled_points(self.axes.unrolled, deciding):
            for _, operand, inside in branches(self.body, node, at_point(at, point)):
                self._want(operand, inside)

    def _few_rows(self, node: Fold) -> list[int]:
        """Of a sum of products: the result's short axes that only the smaller factor has.

        One thread computes all their results, so each element of the larger factor is loaded once.
        """
        product = self.body[node.operands[0]]
        if not _is_product(self.body, node):
            return []
        spans = (varying_axes(self.body[factor]) for factor in product.operands)
        larger = max(spans, key=lambda axes: math.prod(product.shape[axis] for axis in axes))
        kept = [axis for axis in range(len(product.shape)) if axis not in node.axes]
        rows = [axis for axis in kept if axis not in larger]
        is_few = math.prod(product.shape[axis] for axis in rows) <= _MOST_ROWS
        return [kept.index(axis) for axis in rows] if is_few else []

    def _pull_reduction(self, node_id: int, node: Fold, at: Coordinates) -> None:
        if node_id not in self.reduction_scopes:
            shape = self.body[node.operands[0]].shape
            self.reduction_scopes[node_id] = self._new_scope(tuple(shape[axis] for axis in node.axes))
            if all(shape[axis] <= _SHORT_AXIS for axis in node.axes) and not isinstance(node, Partial):
                self.axes.unroll(self.loops[-1])
        for axis in self._few_rows(node):
            self.axes.unroll((at[axis],))
        at = self.axes.resolve_all(at)
        scope = self.reduction_scopes[node_id]
        self.axes.enter(scope, at)
        for operand in node.operands:
            self.wanted[operand].append(around(at, self.loops[scope], node.axes))
