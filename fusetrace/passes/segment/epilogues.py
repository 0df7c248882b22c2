"""The ways in which a kernel that reads a product can give some or all of its work to the product's kernel."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fusetrace.ir.nodes import Fold, Gather, Map, View, upstream
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.segment.groups import Group
from fusetrace.passes.segment.neighbourhood import Neighbourhood, downstream, statistics
from fusetrace.passes.segment.subgraphs import Subgraph


@dataclass(frozen=True)
class Epilogue:
    outputs: tuple[tuple[int, ...], ...]
    """Of each kernel that computes the product, or the part of it that it needs."""
    replaced: tuple[Group, ...] = ()
    before: tuple[Subgraph, ...] = ()
    after: tuple[Subgraph, ...] = ()
    """What is left of the replaced kernels."""


def epilogues(around: Neighbourhood, heads: Collection[int], reader: Group) -> Iterator[Epilogue]:
    """For the products with these heads, all of which the kernel reads."""
    nodes, work = around.nodes, reader.fusion.subgraph
    dependent = downstream(nodes, work.body, heads)
    needed = [head for head in heads if around.is_needed_beyond(head, [reader])]
    unrelated = [each for each in work.body if each not in dependent]
    beside = [each for node_id in dependent - set(heads) for each in nodes[node_id].operands if each not in dependent]
    factors = statistics(nodes, unrelated, beside, max(nodes[head].size for head in heads))
    early = sorted({*factors, *(each for each in work.outputs if each not in dependent)})
    before = (around.subgraphs.subgraph(early, frozenset(work.inputs)),) if early else ()
    outputs = [each for each in work.outputs if each in dependent]
    if early and not any(isinstance(nodes[each], Fold) for each in unrelated):
        yield Epilogue(((*needed, *work.outputs),), (reader,))
    yield Epilogue(((*needed, *outputs),), (reader,), before)

    folds = [each for each in work.body if each in dependent and isinstance(nodes[each], Fold)]
    late = downstream(
        nodes, work.body, (user for each in folds for user in around.subgraphs.users[each] if user in dependent)
    )
    elementwise = dependent - late - set(folds)
    first_folds = [each for each in folds if each not in late]
    for moved in ([], first_folds) if first_folds else ():
        stored = {*needed, *moved, *elementwise.intersection(outputs)}
        if not (left := [each for each in outputs if each not in stored]):
            continue
        operands = {each: nodes[each].operands for each in upstream(nodes, left, {*work.inputs, *early, *moved})}
        prices = {each: nodes[each].nbytes for each in (*work.inputs, *early, *moved)}
        prices |= {
            each: nodes[each].nbytes * (1 if each in stored else 2)
            for each in elementwise
            if each in heads or isinstance(nodes[each], Map)
        }
        loaded = frozenset(cheapest_cut(operands, prices, left))
        stored |= loaded & dependent
        if stored != set(heads):
            yield Epilogue((tuple(sorted(stored)),), (reader,), before, _remainder(around, left, loaded))


def _remainder(around: Neighbourhood, outputs: Sequence[int], loaded: frozenset[int]) -> tuple[Subgraph, ...]:
    """Results that pick out a few elements get their own kernel, so that the other may overwrite the product."""
    largest = max(around.nodes[each].size for each in outputs)

    def only_picks(output: int) -> bool:
        body = [around.nodes[each] for each in upstream(around.nodes, [output], loaded)]
        is_small = around.nodes[output].size < largest and not any(isinstance(node, Fold) for node in body)
        return is_small and any(isinstance(node, Gather) for node in body)

    kinds = ([each for each in outputs if only_picks(each) == picks] for picks in (True, False))
    return tuple(around.subgraphs.subgraph(kind, loaded) for kind in kinds if kind)


def by_slices(around: Neighbourhood, head: int, readers: Sequence[Group]) -> Iterator[Epilogue]:
    """If the product is only read in slices, as queries, keys and values are, a kernel for each can make its own."""
    nodes, outputs = around.nodes, []
    for reader in readers:
        work = reader.fusion.subgraph
        slices = [nodes[each] for each in work.body if head in nodes[each].operands]
        dependent = downstream(nodes, work.body, [head])
        if not all(isinstance(each, View) and each.size < nodes[head].size for each in slices) or not dependent >= set(
            work.outputs
        ):
            return
        families: list[tuple[list[int], set[int]]] = []
        for output in work.outputs:
            members, behind = [output], dependent.intersection(upstream(nodes, [output], work.inputs))
            for family in [family for family in families if not behind.isdisjoint(family[1])]:
                families.remove(family)
                members, behind = family[0] + members, family[1] | behind
            families.append((members, behind))
        outputs += [tuple(members) for members, _ in families]
    if len(outputs) > 1 and not around.is_needed_beyond(head, readers):
        yield Epilogue(tuple(outputs), tuple(readers))
