"""Splits each reduction that is to cross blocks into a partial node and a combine, which merges like any kernel."""

from dataclasses import replace

from fusetrace.ir.nodes import Partial, Reduce
from fusetrace.ir.schedule import part_count
from fusetrace.ir.section import ReduceValue, StoreParts
from fusetrace.passes.segment.fusing import Fuser
from fusetrace.passes.segment.groups import Fusion, Group
from fusetrace.passes.segment.merging import Merger


def split_reductions(fuser: Fuser, merger: Merger) -> None:
    fuser.may_split = False
    combines = [combine for group in fuser.groups.kernels() for combine in _split(fuser, group)]
    for combine in combines:
        if combine in fuser.groups.alive:
            merger.grow(combine, may_postpone=False)


def _split(fuser: Fuser, group: Group) -> list[Group]:
    """Make the group write partial results, and add a kernel that combines each family of them."""
    if group.fusion.scheduled.section.terminal_reductions:
        group.work = fuser.refined(group.fusion)
    section, schedule = group.fusion.scheduled.section, group.fusion.scheduled.schedule
    outputs = dict(zip(section.outputs, group.fusion.subgraph.outputs, strict=True))
    families: dict[object, tuple[int, dict[int, None]]] = {}
    for _, store in section.of_kind(StoreParts):
        total, node = section.values[store.operands[0]], fuser.subgraphs.nodes[outputs[store.buffer]]
        if isinstance(total, ReduceValue) and isinstance(node, Reduce) and part_count(schedule, total) > 1:
            families.setdefault(node.family, (part_count(schedule, total), {}))[1][outputs[store.buffer]] = None
    if not families:
        return []
    kept = [output for output in outputs.values() if all(output not in nodes for _, nodes in families.values())]
    partials = [partial for parts, nodes in families.values() for partial in _partials(fuser, list(nodes), parts)]
    partial_fusion = fuser.with_outputs(replace(group.fusion, anchors=frozenset(kept)), kept + partials)
    assert isinstance(partial_fusion, Fusion), "a section that could be split can write its parts"
    group.work, group.is_final = partial_fusion, True
    group.boundaries += ("its reductions cross blocks, so a later kernel combines their partial results",)
    fuser.register(group)

    consumers, combines = list(group.consumers), []
    for _, nodes in families.values():
        fusion = fuser.fusion(frozenset(nodes))
        assert isinstance(fusion, Fusion), "a lone reduction always has a kernel"
        combines.append(fuser.groups.add(fusion, group.epoch, [group]))
        fuser.register(combines[-1])
    for consumer in consumers:
        work = consumer.work
        inputs = work.subgraph.inputs if isinstance(work, Fusion) else fuser.subgraphs.nodes[work.node].operands
        for combine in combines:
            if not combine.fusion.anchors.isdisjoint(inputs):
                fuser.groups.connect(combine, consumer)
    return combines


def _partials(fuser: Fuser, siblings: list[int], parts: int) -> list[int]:
    """Insert a partial node for each element of the reducer's tuple, and make the siblings reduce those."""
    node = fuser.subgraphs.nodes[siblings[0]]
    assert isinstance(node, Reduce)
    partials = [
        fuser.subgraphs.append(
            Partial(
                shape=(parts, *node.shape), dtype=identity.dtype, operands=node.operands, reducer=node.reducer,
                axes=node.axes, result=result, source=node.source,
            ),
            min(siblings) - 1 / (2 + result),
        )
        for result, identity in enumerate(node.reducer.identities)
    ]  # fmt: skip
    for sibling in siblings:
        combine = fuser.subgraphs.nodes[sibling]
        assert isinstance(combine, Reduce)
        fuser.subgraphs.put(sibling, replace(combine, operands=tuple(partials), axes=(0,)))
    return partials
