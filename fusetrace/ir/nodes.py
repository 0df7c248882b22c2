"""The tensor graph. A node's id is its position, and its operands are the ids of earlier nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from fusetrace.ir.caching import HashedOnce, computed_once
from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Guard, Index, Var, ceil_div, of
from fusetrace.ir.printer import bracketed, clamped, format_graph, id_list

Shape = tuple[int, ...]
Matmul = Literal["auto", "fusetrace", "xla"]
"""Who computes a contraction. With "auto", it is whoever the cost model expects to be faster."""

_MONOIDS = ("add", "mul", "max", "min", "and", "or", "xor")


@dataclass(frozen=True)
class Source:
    """The line of the user's program that a node came from."""

    file: str
    line: int
    function: str
    text: str
    scope: str = field(default="", compare=False)
    """The `jax.named_scope`s around it, as "outer/inner". Layers that differ only in this still share their code."""
    module: str = field(default="", compare=False)
    """The classes whose `__call__` was running, from the user's inwards, as "Block/Linear"."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Node:
    """One row-major array. Two nodes that compute the same thing are equal, wherever they were written."""

    shape: Shape
    dtype: DType
    operands: tuple[int, ...] = ()
    source: Source | None = field(default=None, compare=False)

    @computed_once
    def size(self) -> int:
        return math.prod(self.shape)

    @computed_once
    def nbytes(self) -> int:
        return ceil_div(self.size * self.dtype.bits, 8)

    def changed(self, **changes: Any) -> Self:
        """With other `operands` or another `source`. It is many times faster than `dataclasses.replace`."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def expression(self) -> str:
        """What it computes, as text."""
        return f"{type(self).__name__.lower()} {id_list(self.operands)}"

    def typed_expression(self) -> str:
        return self.expression() if isinstance(self, Call) else f"{array_type(self)} {self.expression()}"

    def body_texts(self) -> Iterable[str]:
        return map(str, self.bodies) if isinstance(self, ControlFlow) else ()


@dataclass(frozen=True, kw_only=True)
class Input(Node):
    position: int
    is_carry: bool = False
    """In a loop's body: the output at the same position is its value in the next trip, and may take its buffer."""

    def expression(self) -> str:
        return f"{'carry' if self.is_carry else 'input'} {self.position}"


@dataclass(frozen=True, kw_only=True)
class Constant(Node):
    """The same value everywhere, as a bit pattern."""

    bits: int

    @property
    def value(self) -> Any:
        return self.dtype.from_bits(self.bits)

    def expression(self) -> str:
        return f"constant {self.value!s}"


@dataclass(frozen=True, kw_only=True)
class Unwritten(Constant):
    """In a segment's graph: the pieces of a final concatenation that other segments of its launch write."""


@dataclass(frozen=True, kw_only=True)
class Uninitialised(Constant):
    """An array whose contents do not matter, since a loop overwrites all of them."""

    def expression(self) -> str:
        return "uninitialised"


@dataclass(frozen=True, kw_only=True)
class Iota(Node):
    """An expression of the element's own coordinates. The dtype is an integer type that holds it."""

    index: Index

    def expression(self) -> str:
        return f"iota {self.index}"


@dataclass(frozen=True, kw_only=True)
class Map(Node):
    """A row of the op table, applied element by element. All operands have the node's shape."""

    op: str
    attrs: tuple[int, ...] = ()

    def expression(self) -> str:
        return f"{self.op}{bracketed(self.attrs) if self.attrs else ''} {id_list(self.operands)}"


@dataclass(frozen=True, kw_only=True)
class View(Node):
    """`operands[0][index]`, where `index` is in range at every coordinate of the result."""

    index: tuple[Index, ...]

    def expression(self) -> str:
        return f"view %{self.operands[0]}{bracketed(self.index)}"


@dataclass(frozen=True, kw_only=True)
class Gather(Node):
    """A view whose index also uses run-time positions: `operands[0][index]`.

    `operands[1 + k]` is an int32 or int64 array of the node's shape. Clamped to `[0, limits[k])`,
    it is the value of `position_var(k, limits[k])`.
    """

    index: tuple[Index, ...]
    limits: tuple[int, ...]

    def expression(self) -> str:
        return f"gather %{self.operands[0]}{bracketed(self.index)}{clamped(self.operands[1:], self.limits)}"


@dataclass(frozen=True, kw_only=True)
class Pad(Node):
    """`operands[0][index]` where all guards hold, and elsewhere `operands[1]`, which has the node's shape."""

    index: tuple[Index, ...]
    guards: tuple[Guard, ...]

    def expression(self) -> str:
        guards = " and ".join(map(str, self.guards)) or "True"
        return f"pad %{self.operands[0]}{bracketed(self.index)} if {guards} else %{self.operands[1]}"


@dataclass(frozen=True, kw_only=True)
class Concat(Node):
    axis: int

    def expression(self) -> str:
        return f"concat {id_list(self.operands)} along {self.axis}"


@dataclass(frozen=True)
class Reducer:
    """An associative way to combine two tuples of scalars into one.

    `body` is a graph of rank-0 inputs, constants and maps, from the left tuple and then the right one.
    A `Reduce` also needs it to be commutative.
    """

    name: str
    # Reducers are hashed very often, and their names tell nearly all of them apart.
    identities: tuple[Constant, ...] = field(hash=False)
    body: Graph = field(hash=False)
    ascending: Graph | None = field(default=None, hash=False)
    """A cheaper body, which may assume that the right tuple's last element is no less than the left's."""
    accumulates: bool = False
    """It adds, so in floats its rounding errors grow with the number of elements."""

    @computed_once
    def op(self) -> str | None:
        """The one op that its body is, if that is add, max or the like."""
        return plain_monoid(self.body)

    @property
    def is_sum(self) -> bool:
        return self.op == "add"

    @property
    def words(self) -> int:
        """The 32-bit registers that hold one tuple."""
        return sum(2 if identity.dtype.bits == 64 else 1 for identity in self.identities)


@dataclass(frozen=True, kw_only=True)
class Fold(Node):
    """Element `result` of the tuple that `reducer` makes from the operands, which share one shape.

    Folds that differ only in `result` are siblings, and are computed together.
    """

    reducer: Reducer
    axes: tuple[int, ...]
    result: int = 0

    @property
    def family(self) -> tuple[Reducer, tuple[int, ...], tuple[int, ...], type]:
        """The same for siblings."""
        return self.reducer, self.axes, self.operands, type(self)

    def expression(self) -> str:
        part = f".{self.result}" if len(self.operands) > 1 else ""
        fold = f"{type(self).__name__.lower()} {self.reducer.name}{part}"
        return f"{fold} {id_list(self.operands)} over {bracketed(self.axes)}"


@dataclass(frozen=True, kw_only=True)
class Reduce(Fold):
    """Folds `axes` (ascending) away."""


@dataclass(frozen=True, kw_only=True)
class Partial(Fold):
    """A reduction left unfinished: reducing its extra, leading axis finishes it.

    Which elements go into which part is the schedule's choice.
    """


@dataclass(frozen=True, kw_only=True)
class Scan(Fold):
    """The inclusive prefixes along the one axis in `axes`, from low coordinates to high."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Node):
    """`target` with `target[index] = combiner(target[index], update)` for each valid update.

    The operands are `(target, updates, valid, *positions)`; all but the target have the updates' shape.
    `index` uses the updates' coordinates and, as in `Gather`, the clamped positions. Without a
    combiner the update replaces the element. `unique` promises that no two valid updates collide.
    """

    index: tuple[Index, ...]
    limits: tuple[int, ...]
    combiner: Graph | None
    unique: bool

    def expression(self) -> str:
        target, updates, valid, *positions = self.operands
        combines = "+".join(node.op for node in self.combiner.nodes if isinstance(node, Map)) if self.combiner else ""
        update = f"%{target}{bracketed(self.index)} {combines}= %{updates} if %{valid}"
        return f"{'unique ' if self.unique else ''}scatter {update}{clamped(positions, self.limits)}"


@dataclass(frozen=True, kw_only=True)
class Contract(Node):
    """A sum of products of two operands, such as a matrix product. They are multiplied and summed in `dtype`, or wider.

    Its loops are the node's own axes followed by the summed ones. `loops[k]` gives the loop that each axis of
    operand `k` runs along. A summed loop is in both operands, and any other in at least one.
    """

    loops: tuple[tuple[int, ...], tuple[int, ...]]
    precision: Any = None
    """As `lax.dot_general` takes it. It is the least that the program asks for."""
    matmul: Matmul = "auto"
    """Who is to compute it."""
    reason: str = field(default="", compare=False)
    """In a segment: why it is ours and not XLA's."""
    unchained: str = field(default="", compare=False)
    """Why it shares no kernel with the product that its result leads to."""

    def expression(self) -> str:
        factors = zip(self.operands, self.loops, strict=True)
        return "contract " + " * ".join(f"%{each}{bracketed(f'i{loop}' for loop in own)}" for each, own in factors)


@dataclass(frozen=True, kw_only=True)
class PartialContract(Contract):
    """A contraction left unfinished: summing its extra, leading axis finishes it. That axis is none of its loops.

    Which terms go into which part is the schedule's choice.
    """

    @property
    def whole(self) -> Contract:
        return Contract(
            shape=self.shape[1:], dtype=self.dtype, operands=self.operands, loops=self.loops, precision=self.precision
        )

    def expression(self) -> str:
        return f"partial {super().expression()}"


def _has_no_binding(*operands: Any) -> Sequence[Any]:
    raise TypeError("this call is run through its bodies")


@dataclass(frozen=True, kw_only=True)
class Call(Node):
    """Something that JAX runs. It has no value of its own: `Result` nodes read its results.

    A "library" call is XLA's by design and a "fallback" is work that our kernels cannot do. A "free"
    call does no work on the device (a constant array, a sharding annotation). A "kernel" is ours after all,
    and is a call only so that nothing fuses with it.
    """

    primitive: str
    role: Literal["library", "fallback", "free", "kernel"]
    params: str
    """The primitive's parameters as text that is the same in every process."""
    serial: int
    """Tells calls apart, so that two are never taken for one."""
    effectful: bool = False
    reason: str = ""
    """Why a fallback is one, or why a matrix product or a loop is XLA's or ours."""
    complex_operands: tuple[int, ...] = ()
    """The positions of the operands whose pairs of reals are complex numbers to JAX."""
    bind: Callable[..., Sequence[Any]] = field(default=_has_no_binding, compare=False, repr=False)
    """Runs it on JAX arrays."""

    def expression(self) -> str:
        role = f"{'effectful ' if self.effectful else ''}{self.role}"
        params, reason = f"[{self.params}]" if self.params else "", f" ({self.reason})" if self.reason else ""
        return f"{role} {self.primitive}{params} {id_list(self.operands)}".rstrip() + reason


@dataclass(frozen=True, kw_only=True)
class ProductCall(Call):
    """XLA's matrix product, in place of a contraction."""

    contraction: Contract
    """What its result is. It has no operands of its own."""


@dataclass(frozen=True, kw_only=True)
class ControlFlow(Call):
    """A call whose work is graphs of ours. XLA only decides how often each runs."""

    bodies: tuple[Graph, ...] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class Loop(ControlFlow):
    """Its operands are the carries' first values and then the invariants, and its results the carries' last values.

    The one body takes the carries and the invariants, and gives the next carries. A scan's counter and its stacked
    results are carries too, and the arrays that it slices are invariants.
    """

    trips: int | None
    """If None, it runs for as long as its first carry, a boolean, is true."""
    is_masked: bool = False
    """That carry is the `any` of the second, a mask of the members of a batch that a trip changes."""

    @property
    def body(self) -> Graph:
        return self.bodies[0]

    @property
    def carry_count(self) -> int:
        return len(self.body.outputs)

    def expression(self) -> str:
        length = "while carry 0" if self.trips is None else f"{self.trips} times"
        carries, invariants = self.operands[: self.carry_count], self.operands[self.carry_count :]
        return f"loop {length}, carrying {bracketed(f'%{each}' for each in carries)} {id_list(invariants)}"


@dataclass(frozen=True, kw_only=True)
class Branch(ControlFlow):
    """Runs the body that `operands[0]` chooses, a boolean or an integer in range. The others are its inputs."""

    def expression(self) -> str:
        return f"branch on %{self.operands[0]} {id_list(self.operands[1:])}"


@dataclass(frozen=True, kw_only=True)
class Result(Node):
    """Result `position` of the call in `operands[0]`."""

    position: int

    def expression(self) -> str:
        return f"result {self.position} of %{self.operands[0]}"


@dataclass(frozen=True, eq=False)
class Graph(HashedOnce):
    """Nodes in an order in which they can run. The inputs come first, in the order of their positions."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __getitem__(self, node_id: int) -> Node:
        return self.nodes[node_id]

    def __str__(self) -> str:
        return format_graph(self.nodes, self.outputs)

    @computed_once
    def sources(self) -> tuple[Source | None, ...]:
        return tuple(node.source for node in self.nodes)

    def users(self) -> list[list[int]]:
        """For each node, the nodes that read it, once per use."""
        users: list[list[int]] = [[] for _ in self.nodes]
        for node_id, node in enumerate(self.nodes):
            for operand in node.operands:
                users[operand].append(node_id)
        return users


def plain_monoid(body: Graph) -> str | None:
    """The op of a combining function that is nothing but one add, max or the like."""
    last = body[body.outputs[0]]
    if len(body.outputs) == 1 and isinstance(last, Map) and sorted(last.operands) == [0, 1] and last.op in _MONOIDS:
        return last.op
    return None


def loop_extents(contract: Contract, operands: Sequence[Node]) -> Shape:
    """The extent of each of its loops."""
    extents = {
        loop: extent
        for loops, operand in zip(contract.loops, operands, strict=True)
        for loop, extent in zip(loops, operand.shape, strict=True)
    }
    return tuple(extents[loop] for loop in sorted(extents))


def axis_vars(shape: Sequence[int]) -> tuple[Var, ...]:
    """The variables that stand for a node's own coordinates in its `index` and `guards`."""
    return _axis_vars(tuple(shape))


@functools.lru_cache(maxsize=1024)
def _axis_vars(shape: Shape) -> tuple[Var, ...]:
    return tuple(Var(f"i{axis}", extent) for axis, extent in enumerate(shape))


def coordinates(shape: Sequence[int]) -> tuple[Index, ...]:
    """The identity index."""
    return tuple(map(of, axis_vars(shape)))


def position_var(number: int, limit: int) -> Var:
    return Var(f"p{number}", limit)


def carry_pairs(graph: Graph) -> list[tuple[int, int]]:
    """In a loop's body: the next value and the input of each carry."""
    inputs = zip(graph.outputs, graph.nodes, strict=False)
    return [(output, node.position) for output, node in inputs if isinstance(node, Input) and node.is_carry]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Its nodes, and those in the bodies of its loops and branches."""
    for node in graph.nodes:
        yield node
        for body in node.bodies if isinstance(node, ControlFlow) else ():
            yield from all_nodes(body)


def with_calls(graph: Graph, change: Callable[[Call], Call]) -> Graph:
    """The graph with `change` applied to each call that JAX runs, at any depth."""

    def changed(node: Node) -> Node:
        if isinstance(node, ControlFlow):
            return replace(node, bodies=tuple(with_calls(body, change) for body in node.bodies))
        return change(node) if isinstance(node, Call) else node

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def scopes_of(nodes: Sequence[Node], outputs: Iterable[int], inputs: Iterable[int]) -> list[str]:
    """The innermost named scopes of the work that makes `outputs` from `inputs`, in program order."""
    sources = (nodes[node_id].source for node_id in upstream(nodes, outputs, set(inputs)))
    scopes = dict.fromkeys(source.scope for source in sources if source and source.scope)
    enclosing = {scope[:end] for scope in scopes for end, char in enumerate(scope) if char == "/"}
    return [scope for scope in scopes if scope not in enclosing]


def upstream(nodes: Sequence[Node], roots: Iterable[int], stop: Container[int] = ()) -> list[int]:
    """The roots and all that they are computed from, by number. It leaves out `stop`, and does not look behind it."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        node_id = pending.pop()
        if node_id not in found and node_id not in stop:
            found.add(node_id)
            pending.extend(nodes[node_id].operands)
    return sorted(found)


def array_type(node: Node) -> str:
    return f"{node.dtype}[{','.join(map(str, node.shape))}]"
