"""The groups around XLA's matrix products: who reads and writes each node, and how kernels take their place."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass

from fusetrace.ir.nodes import (
    Call,
    Contract,
    Fold,
    Graph,
    Input,
    Map,
    Node,
    ProductCall,
    Result,
    Scatter,
    View,
    loop_extents,
    upstream,
)
from fusetrace.ir.program import Evaluate
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.tensor_cores import Formats, operand_formats
from fusetrace.passes.segment.fusing import Fuser
from fusetrace.passes.segment.groups import Fusion, Group
from fusetrace.passes.segment.roles import Roles
from fusetrace.passes.segment.subgraphs import Subgraph


@dataclass(frozen=True)
class Product:
    call: int
    chain: tuple[int, ...]
    """Its result, and then the casts, bias add and transposes that XLA would fold into it."""
    contraction: Contract

    @property
    def result(self) -> int:
        return self.chain[0]

    @property
    def head(self) -> int:
        """The node that the rest of the program reads."""
        return self.chain[-1]


class Neighbourhood:
    def __init__(self, graph: Graph, roles: Roles, fuser: Fuser, evaluations: dict[int, Group]) -> None:
        self.fuser, self.subgraphs, self.groups, self.nodes = (
            fuser,
            fuser.subgraphs,
            fuser.groups,
            fuser.subgraphs.nodes,
        )
        self.evaluations, self._roles = evaluations, roles
        self._pinned = {*graph.outputs, *(each for saved in roles.snapshots.values() for each in saved)}
        self._pinned.update(node.operands[0] for node in graph.nodes if isinstance(node, Scatter))

    def product(self, call: int) -> Product:
        node = self.nodes[call]
        assert isinstance(node, ProductCall)
        chain = [self.subgraphs.users[call][0]]
        while chain[-1] not in self._pinned and len(readers := self.readers(chain[-1])) == 1:
            step = readers[0].work
            if not (isinstance(step, Evaluate) and isinstance(self.nodes[step.node], Map | View)):
                break
            chain.append(step.node)
        while isinstance(self.nodes[chain[-1]], View) and self._is_free_view(chain[-1]):
            chain.pop()
        return Product(call, tuple(chain), node.contraction.changed(operands=node.operands))

    def _is_free_view(self, node_id: int) -> bool:
        """Whether it only reshapes, or is only read by XLA's other work, which takes it in any order."""
        return set(self._roles.evaluated[node_id].delegated) <= {"reshape"} or node_id not in self._pinned

    def formats(self, product: Product) -> Formats | None:
        left, right = (self.nodes[each].dtype for each in product.contraction.operands)
        return operand_formats(left, right, product.contraction.dtype, product.contraction.precision)

    def extents(self, product: Product) -> tuple[int, ...]:
        return loop_extents(product.contraction, [self.nodes[each] for each in product.contraction.operands])

    def products_read_by(self, group: Group) -> list[Product]:
        """Those that are still XLA's."""
        found = []
        for node_id in self.reads(group):
            behind = [node_id]
            for each in behind:
                is_folded = each in self.evaluations and not isinstance(self.nodes[each], Call)
                behind += self.nodes[each].operands * is_folded
            products = (self.product(each) for each in behind if isinstance(self.nodes[each], ProductCall))
            found += [product for product in products if product.head == node_id]
        return found

    def reads(self, group: Group) -> tuple[int, ...]:
        return group.work.subgraph.inputs if isinstance(group.work, Fusion) else self.nodes[group.work.node].operands

    def readers(self, node_id: int) -> list[Group]:
        makers = dict.fromkeys(filter(None, (self.evaluations.get(node_id), self.fuser.writer.get(node_id))))
        return [group for maker in makers for group in maker.consumers if node_id in self.reads(group)]

    def is_needed_beyond(self, node_id: int, groups: Container[Group]) -> bool:
        """Whether anything but these groups needs the node, perhaps through views that XLA makes."""

        def needs(reader: Group) -> bool:
            is_folded = isinstance(reader.work, Evaluate) and bool(reader.work.delegated)
            return reader not in groups and (not is_folded or self.is_needed_beyond(reader.work.node, groups))  # type: ignore[union-attr]

        return node_id in self._pinned or any(map(needs, self.readers(node_id)))

    def is_open(self, group: Group) -> bool:
        """Whether it is a kernel whose work may move into a product's."""
        if not isinstance(group.work, Fusion) or group.is_final:
            return False
        return not any(isinstance(self.nodes[each], Scatter) for each in group.work.subgraph.body)

    def kernel(self, outputs: Collection[int], computed: Container[int] = (), loaded: Container[int] = ()) -> Subgraph:
        """It loads those nodes, and whatever else is in memory and is not to be `computed`."""
        stop = _Where(lambda each: each in loaded or (each not in computed and self.fuser.is_in_memory(each)))
        inside = upstream(self.nodes, outputs, stop)
        used = (*outputs, *(each for node_id in inside for each in self.nodes[node_id].operands))
        inputs = frozenset(each for each in used if each in stop)
        return self.subgraphs.subgraph(list(outputs), inputs)

    def in_running_order(self, kernels: Sequence[Subgraph], replaced: Collection[Group]) -> list[Subgraph] | None:
        """None if one of the kernels would read what only the replaced groups make, or what waits for those."""
        writers = {each: self.fuser.writer.get(each) for kernel in kernels for each in kernel.inputs}
        if self.groups.leads_to(replaced, {writer for writer in writers.values() if writer and writer not in replaced}):
            return None
        missing = {each for each, writer in writers.items() if writer in replaced}
        missing.update(each for kernel in kernels for each in kernel.outputs)
        waiting, ordered = list(dict.fromkeys(kernels)), []  # Both operands may ask for the same copy.
        while ready := next((kernel for kernel in waiting if missing.isdisjoint(kernel.inputs)), None):
            waiting.remove(ready)
            ordered.append(ready)
            missing.difference_update(ready.outputs)
        made = [each for kernel in ordered for each in kernel.outputs]
        return None if waiting or len(set(made)) < len(made) else ordered

    def replace(self, replaced: Sequence[Group], kernels: Sequence[tuple[Subgraph, Scheduled]]) -> list[Group]:
        """The kernels come in an order in which they can run."""
        fuser, epoch = self.fuser, max(group.epoch for group in replaced)
        consumers = dict.fromkeys(each for group in replaced for each in group.consumers if each not in replaced)
        for group in replaced:
            self._remove(group)
        added = []
        for subgraph, scheduled in kernels:
            anchors = frozenset(
                (*subgraph.outputs, *(each for each in subgraph.body if isinstance(self.nodes[each], Fold)))
            )
            group = self.groups.add(
                Fusion(anchors, subgraph, scheduled, scheduled.microseconds), epoch, fuser.producers(subgraph)
            )
            group.is_final = scheduled.schedule.tiles is not None
            fuser.register(group)
            fuser.required.update(self._pinned.intersection(subgraph.outputs))
            added.append(group)
        for consumer in consumers:
            for node_id in self.reads(consumer):
                if (writer := fuser.writer.get(node_id)) in added:
                    self.groups.connect(writer, consumer)
                    fuser.required.update([node_id] * isinstance(consumer.work, Evaluate))
        self._drop_unread()
        return added

    def _remove(self, group: Group) -> None:
        self.groups.remove(group)
        if isinstance(group.work, Evaluate):
            del self.evaluations[group.work.node], self._roles.evaluated[group.work.node]
        made = (
            [group.work.node]
            if isinstance(group.work, Evaluate)
            else [*group.work.anchors, *group.work.subgraph.outputs]
        )
        for node_id in made:
            if self.fuser.writer.get(node_id) is group:
                del self.fuser.writer[node_id]

    def _drop_unread(self) -> None:
        """The views, casts and constants that XLA was to make for products and kernels that have gone."""
        pending = [group for group in self.evaluations.values() if not group.consumers]
        for group in pending:
            step = group.work
            is_helper = isinstance(step, Evaluate) and not isinstance(self.nodes[step.node], Input | Call | Result)
            if is_helper and group in self.groups.alive and not group.consumers and step.node not in self._pinned:  # type: ignore[union-attr]
                pending += group.producers
                self._remove(group)


@dataclass(frozen=True)
class _Where:
    """The nodes for which a test holds."""

    holds: Callable[[int], bool]

    def __contains__(self, node_id: object) -> bool:
        return isinstance(node_id, int) and self.holds(node_id)


def downstream(nodes: Sequence[Node], body: Iterable[int], roots: Iterable[int]) -> set[int]:
    """The roots, and the nodes of a body that are computed from them."""
    found = set(roots)
    for node_id in body:
        found.update([node_id] * (not found.isdisjoint(nodes[node_id].operands)))
    return found


def statistics(nodes: Sequence[Node], body: Sequence[int], roots: Iterable[int], size: int) -> list[int]:
    """The last small values behind the roots that need one of the body's folds, such as a norm's factor."""
    folded = downstream(nodes, body, (each for each in body if isinstance(nodes[each], Fold)))
    small = {
        each
        for each in folded
        if isinstance(nodes[each], Fold) or (nodes[each].size * 8 <= size and not isinstance(nodes[each], View))
    }
    inside = upstream(nodes, roots, _Where(lambda each: each in small or each not in folded))
    return sorted(small.intersection([*roots, *(each for node_id in inside for each in nodes[node_id].operands)]))
