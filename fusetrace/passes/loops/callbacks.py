"""Takes the callbacks of seldom-taken branches out of a loop's kernel, in one of two ways.

If a few scalars say in advance whether a trip makes one, the kernel stops before that trip, XLA runs it, and the kernel
goes on. Otherwise the kernel gives up where it meets one, and XLA runs the whole loop from its start.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, I32, NO_VALUE
from fusetrace.ir.nodes import Branch, Call, Constant, Graph, Input, Iota, Loop, Node, upstream
from fusetrace.ir.whole_kernels import Exit
from fusetrace.passes.control_flow.carries import input_count
from fusetrace.passes.simplify import Simplifier
from fusetrace.passes.simplify.rewriting import rewrite_calls, without_dead_nodes
from fusetrace.tracer.opaque import LIBRARY


def _calls_back(arm: Graph) -> bool:
    return any(isinstance(node, Call) and LIBRARY.get(node.primitive) == "callbacks" for node in arm.nodes)


def has_a_quiet_arm(branch: Branch) -> bool:
    """Whether some of its arms make a callback, and some do not."""
    return set(map(_calls_back, branch.bodies)) == {False, True}


def with_exit(builder: Builder, call: Call) -> Sequence[int] | None:
    """A rule for `rewrite_calls`: an `Exit`, and then the branch without the arms that make a callback."""
    if not (isinstance(call, Branch) and has_a_quiet_arm(call)):
        return None
    (index, *arguments), quiet = call.operands, [arm for arm in call.bodies if not _calls_back(arm)]
    for number in (number for number, arm in enumerate(call.bodies) if _calls_back(arm)):
        is_index = builder[index].dtype == BOOL and number == 1
        is_taken = index if is_index else builder.compare("eq", index, builder.full_like(index, number))
        builder.add(
            Exit(
                shape=(), dtype=NO_VALUE, operands=(is_taken,), primitive="exit", role="kernel", params="",
                serial=call.serial, effectful=True,
            )
        )  # fmt: skip
    if len(quiet) == 1:
        return builder.splice(quiet[0], arguments)
    return builder.control_flow(
        replace(call, bodies=tuple(quiet[0] if _calls_back(arm) else arm for arm in call.bodies))
    )


def stopping_at_callbacks(loop: Loop) -> Graph | None:
    """From the loop's operands to its results: a `while` around the quiet trips and one other. None if that cannot be.

    The last trip is always one of the others, so that there is one after every run of the kernel.
    """
    marked = rewrite_calls(loop.body, with_exit)
    conditions = [node.operands[0] for node in marked.nodes if isinstance(node, Exit)]
    deciding = (marked[each] for each in upstream(marked.nodes, conditions))
    if loop.trips is None or not conditions or not all(map(_is_known_in_advance, deciding)):
        return None
    nodes = tuple(replace(node, effectful=False) if isinstance(node, Exit) else node for node in marked.nodes)
    quiet, test = (without_dead_nodes(Graph(nodes, tuple(outputs))) for outputs in (marked.outputs, conditions))
    if any(isinstance(node, Call) and node.effectful for node in quiet.nodes):
        return None
    count, trips = loop.carry_count, loop.trips

    def is_before(builder: Builder, done: int, limit: int) -> int:
        return builder.compare("lt", done, builder.full_like(done, limit))

    def is_quiet(builder: Builder, done: int, values: Sequence[int]) -> int:
        stops = functools.reduce(functools.partial(builder.map, "or"), builder.splice(test, values))
        return builder.map("and", is_before(builder, done, trips - 1), builder.map("not", stops))

    def start_body() -> tuple[Builder, int, list[int]]:
        builder = Simplifier()
        _, done = (builder.input((), dtype, is_carry=True) for dtype in (BOOL, I32))
        inputs = loop.body.nodes[: input_count(loop.body)]
        return (
            builder,
            done,
            [builder.input(node.shape, node.dtype, is_carry=at < count) for at, node in enumerate(inputs)],
        )

    def as_while(operands: Sequence[int], body: Graph, **changes: object) -> Loop:
        return replace(loop, operands=tuple(operands), bodies=(body,), trips=None, primitive="while").changed(**changes)

    inner, done, values = start_body()
    done, values[:count] = inner.map("add", done, inner.full_like(done, 1)), inner.splice(quiet, values)
    quiet_trip = inner.graph([is_quiet(inner, done, values), done, *values[:count]])

    outer, done, values = start_body()
    quiet_trips = as_while((is_quiet(outer, done, values), done, *values), quiet_trip, effectful=False)
    _, done, *values[:count] = outer.control_flow(quiet_trips)
    done, carries = outer.map("add", done, outer.full_like(done, 1)), outer.splice(loop.body, values)
    body = outer.graph([is_before(outer, done, trips), done, *carries])

    whole = Builder()
    operands = [whole.input(node.shape, node.dtype) for node in loop.body.nodes[: input_count(loop.body)]]
    reason = "it only runs the trips that make a callback, and those between are one kernel"
    starts = whole.constant(True, (), BOOL), whole.constant(0, (), I32)
    return whole.graph(whole.control_flow(as_while((*starts, *operands), body, reason=reason))[2:])


def _is_known_in_advance(node: Node) -> bool:
    is_fixed = isinstance(node, Constant | Iota) or (isinstance(node, Input) and not node.is_carry)
    return is_fixed or (node.size == 1 and not isinstance(node, Call))
