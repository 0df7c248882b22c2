"""The ways in which our kernels could take the place of a matrix product and its neighbours, each with its time."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.dtypes import F32, I32
from fusetrace.ir.index import ceil_div, round_up
from fusetrace.ir.nodes import (
    Constant,
    Contract,
    Graph,
    Map,
    Node,
    PartialContract,
    Reduce,
)
from fusetrace.ir.program import Rejected
from fusetrace.ir.reducers import simple
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.tensor_cores import ROW_BYTES
from fusetrace.passes.matmul.cost import library_time
from fusetrace.passes.segment.epilogues import Epilogue, by_slices, epilogues
from fusetrace.passes.segment.groups import Fusion, Group
from fusetrace.passes.segment.limits import MOST_CALLS_BETWEEN
from fusetrace.passes.segment.neighbourhood import Neighbourhood, Product
from fusetrace.passes.segment.prologues import Feed, Prologues
from fusetrace.passes.segment.subgraphs import Subgraph

_MOST_READERS = 4
_MOST_PARTS, _LEAST_STEPS_PER_PART, _FULL_ENOUGH = 64, 4, 0.93


@dataclass(frozen=True)
class Proposal:
    """Kernels in place of some products and some of their neighbours."""

    products: tuple[Product, ...]
    edits: Mapping[int, Node]
    replaced: tuple[Group, ...]
    kernels: tuple[tuple[Subgraph, Scheduled], ...]
    ours: float
    theirs: float
    """The microseconds of the kernels, and of what they replace."""

    @property
    def gain(self) -> float:
        return self.theirs - self.ours


@dataclass(frozen=True)
class _Draft:
    """A proposal whose kernels have no schedules yet."""

    products: tuple[Product, ...]
    edits: Mapping[int, Node]
    replaced: tuple[Group, ...]
    kernels: tuple[Subgraph, ...]
    added_launches_us: float
    theirs: float
    most_gain: float


class Proposer:
    def __init__(self, around: Neighbourhood) -> None:
        self._around, self._prologues = around, Prologues(around)
        self._subgraphs, self._nodes, self._target = around.subgraphs, around.nodes, around.subgraphs.target
        self._partials: dict[int, tuple[int, int]] = {}
        self.obstacle = ""
        """Why the last proposal was impossible."""

    def best(self, product: Product, may_inline: Callable[[Group], bool], *, needs_gain: bool) -> Proposal | None:
        """The proposal that gains most. With `needs_gain`, it may be any one that loses, if all do.

        Searching for schedules takes most of the time, so those that could gain most are tried first.
        """
        best = None
        for draft in sorted(self._drafts(product, may_inline, needs_gain), key=lambda each: -each.most_gain):
            if best and draft.most_gain <= max(best.gain, 0 if needs_gain else -math.inf):
                break
            if (proposal := self._scheduled(draft)) and (best is None or proposal.gain > best.gain):
                best = proposal
        return best

    def _drafts(self, product: Product, may_inline: Callable[[Group], bool], needs_gain: bool) -> Iterator[_Draft]:
        around, alone = self._around, Epilogue(((product.head,),))
        epoch, readers = around.evaluations[product.call].epoch, around.readers(product.head)
        readers = [each for each in readers if around.is_open(each) and each.epoch - epoch <= MOST_CALLS_BETWEEN + 1]
        choices = self._feeds([product], may_inline)
        is_plain = not readers and all(len(feeds) == 1 for feeds in choices.values())
        if is_plain and needs_gain:
            self.obstacle = "there is nothing around it that its kernel could do too"
            return
        for feeds in _combinations(choices):
            for parts in (1, *self._part_counts(product)):
                yield from self._draft([product], feeds, alone, parts)
        for feeds in _combinations(choices):
            for epilogue in by_slices(around, product.head, readers):
                yield from self._draft([product], feeds, epilogue)
        for reader in readers[:_MOST_READERS]:
            twins = [
                each
                for each in self._around.products_read_by(reader)
                if each != product and self._are_twins(each, product)
            ]
            for products in ([product], [*twins[:1], product])[: 1 + bool(twins)]:
                ways = list(epilogues(around, [each.head for each in products], reader))
                for feeds, epilogue in itertools.product(_combinations(self._feeds(products, may_inline)), ways):
                    yield from self._draft(products, feeds, epilogue)

    def _are_twins(self, first: Product, second: Product) -> bool:
        """Whether they are alike but for one operand, as a gate and what it multiplies are."""
        one, other = first.contraction, second.contraction
        shares = any(left == right for left, right in zip(one.operands, other.operands, strict=True))
        return shares and one.changed(operands=()) == other.changed(operands=())

    def _feeds(
        self, products: Sequence[Product], may_inline: Callable[[Group], bool]
    ) -> dict[tuple[int, int], list[Feed]]:
        """By each operand and its summed axis."""
        calls = [self._around.evaluations[product.call] for product in products]
        keys = dict.fromkeys(key for product in products for key in _operand_keys(product))
        return {key: list(self._prologues.feeds(*key, calls, may_inline=may_inline)) for key in keys}

    def _part_counts(self, product: Product) -> list[int]:
        """Where there are too few tiles for the GPU: into how many parts the sum might be split."""
        (*batch, rows, columns, depth), sms = self._around.extents(product), self._target.sm_count
        formats = self._around.formats(product)
        assert formats is not None
        most = min(_MOST_PARTS, depth * formats[0].bits // (8 * ROW_BYTES * _LEAST_STEPS_PER_PART))
        counts = set()
        for short, long in ((128, 256), (128, 128)):
            tiles = math.prod(batch) * ceil_div(min(rows, columns), short) * ceil_div(max(rows, columns), long)
            fills = {parts: tiles * parts / round_up(tiles * parts, sms) for parts in range(1, most + 1)}
            if fills and tiles < 2 * sms:
                counts |= {max(fills, key=lambda parts: min(fills[parts], _FULL_ENOUGH)), min(most, sms // tiles)}
        return sorted(count for count in counts if count > 1)

    def _draft(
        self, products: Sequence[Product], feeds: Mapping[tuple[int, int], Feed], epilogue: Epilogue, parts: int = 1
    ) -> Iterator[_Draft]:
        """Nothing if it is impossible."""
        around = self._around
        neighbours = [*epilogue.replaced, *(group for feed in feeds.values() for group in feed.replaced)]
        calls = [around.evaluations[each] for product in products for each in (product.call, *product.chain)]
        if len(set(neighbours)) < len(neighbours):
            return
        edits: dict[int, Node] = {}
        for product in products:
            operands = tuple(feeds[key].operand for key in _operand_keys(product))
            edits |= self._edits(product, product.contraction.changed(operands=operands), parts)
        theirs = sum(map(self._library_time, products)) + sum(group.fusion.microseconds for group in neighbours)
        with self._edited(edits):
            wanted = self._kernels(products, list(feeds.values()), epilogue, parts)
            if (subgraphs := around.in_running_order(wanted, [*calls, *neighbours])) is None:
                self.obstacle = "what is fused with it would have to wait for its own result"
                return
            least = sum(map(self._subgraphs.least_time, subgraphs))
        launches = (len(subgraphs) - len(products) - len(neighbours)) * self._target.costs.launch_us
        replaced = (*calls, *neighbours)
        yield _Draft(tuple(products), edits, replaced, tuple(subgraphs), launches, theirs, theirs - least - launches)

    def _scheduled(self, draft: _Draft) -> Proposal | None:
        kernels = []
        with self._edited(draft.edits):
            for subgraph in draft.kernels:
                if isinstance(scheduled := self._subgraphs.schedule(subgraph, may_split=True), Rejected):
                    self.obstacle = scheduled.reason
                    return None
                kernels.append((subgraph, scheduled))
        ours = sum(scheduled.microseconds for _, scheduled in kernels) + draft.added_launches_us
        return Proposal(draft.products, draft.edits, draft.replaced, tuple(kernels), ours, draft.theirs)

    def _edits(self, product: Product, contraction: Contract, parts: int) -> dict[int, Node]:
        """The nodes that make the product's result, in place of XLA's call."""
        if parts == 1:
            return {product.result: contraction}
        dtype, source = F32 if contraction.dtype.is_float else I32, contraction.source
        if product.result not in self._partials:
            blank = Constant(shape=(), dtype=dtype, bits=0)
            first, second = (self._subgraphs.append(blank, product.result - back) for back in (0.5, 0.25))
            self._partials[product.result] = first, second
        partial, total = self._partials[product.result]
        summing = Reduce(
            shape=contraction.shape,
            dtype=dtype,
            operands=(partial,),
            reducer=simple("add", dtype),
            axes=(0,),
            source=source,
        )
        edits: dict[int, Node] = {
            partial: PartialContract(
                shape=(parts, *contraction.shape), dtype=dtype, operands=contraction.operands, loops=contraction.loops,
                precision=contraction.precision, source=source,
            )
        }  # fmt: skip
        if dtype == contraction.dtype:
            return edits | {product.result: summing}
        narrowing = Map(
            shape=contraction.shape, dtype=contraction.dtype, operands=(total,), op="convert", source=source
        )
        return edits | {total: summing, product.result: narrowing}

    @contextlib.contextmanager
    def _edited(self, edits: Mapping[int, Node]) -> Iterator[None]:
        former = {node_id: self._nodes[node_id] for node_id in edits}
        for node_id, node in edits.items():
            self._subgraphs.put(node_id, node)
        yield
        for node_id, node in former.items():
            self._subgraphs.put(node_id, node)

    def _kernels(
        self, products: Sequence[Product], feeds: Sequence[Feed], epilogue: Epilogue, parts: int
    ) -> list[Subgraph]:
        before = [*(kernel for feed in feeds for kernel in feed.before), *epilogue.before]
        loaded = {each for feed in feeds for each in feed.loaded} | {
            each for kernel in before for each in kernel.outputs
        }
        computed = {each for product in products for each in product.chain}.union(*(feed.computed for feed in feeds))
        computed.update(*(group.fusion.subgraph.body for group in epilogue.replaced))
        if parts > 1:
            partial = self._partials[products[0].result][0]
            finishing = self._around.kernel(epilogue.outputs[0], computed, {partial})
            return [*before, self._around.kernel([partial], computed, loaded), finishing]
        return [*before, *(self._around.kernel(each, computed, loaded) for each in epilogue.outputs), *epilogue.after]

    def _library_time(self, product: Product) -> float:
        """XLA either casts and scales an operand as it reads it, more slowly, or in a kernel of its own."""
        formats, target, operands = self._around.formats(product), self._target, product.contraction.operands
        assert formats is not None

        arrays = [self._nodes[each] for each in (*operands, product.result)]
        is_aligned = all(node.shape[-1] * node.dtype.bits % VECTOR_BITS == 0 for node in arrays)
        slowdown = 1 if is_aligned else 1 / target.costs.matmul.library_misaligned_share

        def time(nbytes: int, widened: int = 0) -> float:
            work = math.prod(self._around.extents(product)) * slowdown
            return library_time(work, formats[0].bits, nbytes + self._nodes[product.head].nbytes, target, widened)

        folded = [self._around.kernel([each]) for each in operands]
        computed = [work for work in folded if any(isinstance(self._nodes[each], Map) for each in work.body)]
        read = sum(self._nodes[each].nbytes for work in computed for each in work.inputs)
        written = sum(self._nodes[work.outputs[0]].nbytes for work in computed)
        whole = sum(self._nodes[each].nbytes for each in operands)
        if not computed:
            return time(whole)
        apart = time(whole) + (read + written) / target.bytes_per_us + len(computed) * target.costs.matmul.combine_us
        return min(apart, time(whole - written + read, sum(self._nodes[work.outputs[0]].size for work in computed)))

    def graph_of(self, proposal: Proposal) -> Graph:
        """All the work that the proposal is about, with its products as contractions."""
        kernels = [group.work.subgraph for group in proposal.replaced if isinstance(group.work, Fusion)]
        made = {
            *(each for kernel in kernels for each in kernel.body),
            *(each for product in proposal.products for each in product.chain),
        }
        outputs = [
            each
            for kernel, _ in proposal.kernels
            for each in kernel.outputs
            if each in made and self._around.is_needed_beyond(each, proposal.replaced)
        ]
        with self._edited({product.result: product.contraction for product in proposal.products}):
            inputs = {each for kernel in kernels for each in kernel.inputs} - made
            return self._subgraphs.graph(self._around.kernel(outputs, made, inputs))


def _operand_keys(product: Product) -> list[tuple[int, int]]:
    contraction = product.contraction
    pairs = zip(contraction.operands, contraction.loops, strict=True)
    return [(operand, loops.index(len(contraction.shape))) for operand, loops in pairs]


def _combinations(choices: Mapping[tuple[int, int], list[Feed]]) -> Iterator[dict[tuple[int, int], Feed]]:
    """Each operand's first way, and then each other way: for one operand, and for all that have such a way."""
    first = {key: feeds[0] for key, feeds in choices.items()}
    found = [first, *(first | {key: feed} for key, feeds in choices.items() for feed in feeds[1:])]
    found += [{key: feeds[min(place, len(feeds) - 1)] for key, feeds in choices.items()} for place in (1, 2)]
    return (each for number, each in enumerate(found) if each not in found[:number])
