"""The ways in which a product's kernel can come by an operand."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import Guard, round_up
from fusetrace.ir.nodes import Constant, Input, Node, Pad, View, coordinates
from fusetrace.passes.segment.groups import Group
from fusetrace.passes.segment.neighbourhood import Neighbourhood, statistics
from fusetrace.passes.segment.subgraphs import Subgraph


@dataclass(frozen=True)
class Feed:
    operand: int
    """The node that the contraction then takes."""
    loaded: frozenset[int]
    """What its kernel loads for it."""
    computed: frozenset[int] = frozenset()
    """What that computes, although it has been in memory so far."""
    before: tuple[Subgraph, ...] = ()
    """New kernels that run first."""
    replaced: tuple[Group, ...] = ()


class Prologues:
    def __init__(self, around: Neighbourhood) -> None:
        self._around, self._nodes = around, around.nodes
        self._copies: dict[tuple[int, int], tuple[int, int]] = {}
        self._last_input = sum(isinstance(node, Input) for node in around.nodes) - 1

    def feeds(
        self, operand: int, summed_axis: int, calls: Collection[Group], *, may_inline: Callable[[Group], bool]
    ) -> Iterator[Feed]:
        """The first loads it as it lies, and computes only what XLA would have folded into one of these calls."""
        folded, node = self._around.kernel([operand]), self._nodes[operand]
        leaves = frozenset(folded.inputs if folded.body else [operand])
        yield Feed(operand, leaves)
        # The copy engine only takes aligned rows, and only 16-bit operands may lie across the sum.
        innermost = len(node.shape) - 1 if node.dtype.bits == 16 else summed_axis
        is_aligned = innermost == len(node.shape) - 1 and node.shape[-1] * node.dtype.bits % VECTOR_BITS == 0
        if not is_aligned or not all(isinstance(self._nodes[each], View) for each in folded.body):
            stored, view = (operand, operand) if is_aligned else self._aligned_copy(operand, innermost)
            copying = () if self._around.fuser.is_in_memory(stored) else (self._around.kernel([stored]),)
            yield Feed(view, frozenset([stored]), before=copying)
        main = max(leaves, key=lambda each: self._nodes[each].nbytes, default=None)
        producer = None if main is None else self._around.fuser.writer[main]
        if main is not None and producer and self._around.is_open(producer) and may_inline(producer):
            yield from (
                [] if self._around.is_needed_beyond(main, calls) else [self._inlined(operand, leaves, main, producer)]
            )

    def _inlined(self, operand: int, leaves: frozenset[int], main: int, producer: Group) -> Feed:
        """The producer keeps its folds and its other results."""
        around, work = self._around, producer.fusion.subgraph
        factors = statistics(self._nodes, work.body, [main], self._nodes[main].size)
        kept = sorted({*work.outputs, *factors} - {main})
        rest = (around.subgraphs.subgraph(kept, frozenset(work.inputs)),) if kept else ()
        inside = around.subgraphs.subgraph([main], frozenset((*work.inputs, *kept)))
        return Feed(operand, leaves.difference([main]).union(inside.inputs), frozenset(inside.body), rest, (producer,))

    def _aligned_copy(self, operand: int, innermost: int) -> tuple[int, int]:
        """An array with that axis innermost and padded to whole vectors, and the view of it that equals the operand."""
        if (operand, innermost) not in self._copies:
            node = self._nodes[operand]
            order = [*(axis for axis in range(len(node.shape)) if axis != innermost), innermost]
            vector, length = VECTOR_BITS // min(node.dtype.bits, 16), node.shape[innermost]
            shape = (*(node.shape[axis] for axis in order[:-1]), round_up(length, vector))
            index = tuple(coordinates(shape)[order.index(axis)] for axis in range(len(shape)))

            def add(new: Node) -> int:
                return self._around.subgraphs.append(
                    new.changed(source=node.source), max(operand, self._last_input) + 0.5
                )

            if shape[-1] == length:
                stored = add(View(shape=shape, dtype=node.dtype, operands=(operand,), index=index))
            else:
                operands = operand, add(Constant(shape=shape, dtype=node.dtype, bits=0))
                guards = (Guard(index[innermost], 0, length),)
                stored = add(Pad(shape=shape, dtype=node.dtype, operands=operands, index=index, guards=guards))
            back = tuple(coordinates(node.shape)[axis] for axis in order)
            self._copies[operand, innermost] = (
                stored,
                add(View(shape=node.shape, dtype=node.dtype, operands=(stored,), index=back)),
            )
        return self._copies[operand, innermost]
