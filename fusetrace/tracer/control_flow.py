"""Scans, while loops and conditionals, as nodes that hold graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, I32, I64, NO_VALUE
from fusetrace.ir.nodes import Branch, Call, ControlFlow, Graph, Loop, Uninitialised
from fusetrace.ir.reducers import simple
from fusetrace.tracer.avals import physical_dtype, physical_shape
from fusetrace.tracer.equation import Equation, Importer, Rule

_MOST_UNROLLED_EQUATIONS = 2000
"""A scan's `unroll` is followed up to this many equations in its body; more would take too long to compile."""

_BuildBody = Callable[["Importer", list[int]], Sequence[int]]


def _body(eq: Equation, operands: Sequence[int], carry_count: int, build: _BuildBody) -> Graph:
    inner, outer = eq.importer.nested(), eq.importer.builder
    inputs = [
        inner.builder.input(outer[operand].shape, outer[operand].dtype, is_carry=position < carry_count)
        for position, operand in enumerate(operands)
    ]
    inner.builder.source = outer.source
    return inner.builder.graph(build(inner, inputs))


def _add(
    eq: Equation, kind: type[ControlFlow], operands: Sequence[int], bodies: Sequence[Graph], **fields: Any
) -> list[int]:
    effectful = any(isinstance(node, Call) and node.effectful for body in bodies for node in body.nodes)
    node = kind(
        shape=(), dtype=NO_VALUE, operands=tuple(operands), primitive=eq.name, role="library", params="",
        serial=next(eq.importer.serials), effectful=effectful, bodies=tuple(bodies), **fields,
    )  # fmt: skip
    return eq.importer.builder.control_flow(node)


def scan(b: Builder, eq: Equation) -> list[int]:
    jaxpr, length = eq.params["jaxpr"], int(eq.params["length"])
    # JAX's versions record these counts differently, but what is sliced or stacked always has one more axis.
    slice_count = sum(outer.aval.ndim > inner.ndim for outer, inner in zip(eq.eqn.invars, jaxpr.in_avals, strict=True))
    carry_count = sum(var.aval.ndim == inner.ndim for var, inner in zip(eq.eqn.outvars, jaxpr.out_avals, strict=True))
    const_count = len(eq.operands) - carry_count - slice_count
    consts, carries = eq.operands[:const_count], eq.operands[const_count : const_count + carry_count]
    stacks = [
        b.add(Uninitialised(shape=physical_shape(var.aval), dtype=physical_dtype(var.aval), bits=0))
        for var in eq.eqn.outvars[carry_count:]
    ]
    state, sliced = [*carries, *stacks], eq.operands[const_count + carry_count :]
    if length == 0:
        return state
    unroll = min(int(eq.params["unroll"]) or length, length, max(1, _MOST_UNROLLED_EQUATIONS // (len(jaxpr.eqns) + 1)))
    whole = length - length % unroll
    for done, count, group in ((0, whole, unroll), (whole, length - whole, length - whole)):
        if count:
            first = length - done - group if eq.params["reverse"] else done
            counter = b.constant(first, (), I32 if length < 2**30 else I64)
            operands = [counter, *state, *consts, *sliced]
            body = _body(eq, operands, 1 + len(state), _scan_trip(eq, group, carry_count, len(stacks), const_count))
            _, *state = _add(eq, Loop, operands, [body], trips=count // group)
    return state


def _scan_trip(eq: Equation, group: int, carry_count: int, stack_count: int, const_count: int) -> _BuildBody:
    """One trip takes `group` steps of the scan. Its counter is the lowest row that they read and write."""

    def build(inner: Importer, inputs: list[int]) -> list[int]:
        b, (counter, *rest) = inner.builder, inputs
        carries, stacks = rest[:carry_count], rest[carry_count : carry_count + stack_count]
        invariants = rest[carry_count + stack_count :]
        consts, sliced = invariants[:const_count], invariants[const_count:]
        order = range(group)[:: -1 if eq.params["reverse"] else 1]
        results: dict[int, list[int]] = {}
        for step in order:
            row = b.map("add", counter, b.full_like(counter, step)) if step else counter
            slices = [b.reshape(b.rows(array, row, 1), b[array].shape[1:]) for array in sliced]
            outputs = inner.inline(eq.params["jaxpr"], [*consts, *carries, *slices])
            carries = outputs[:carry_count]
            results[step] = [b.reshape(each, (1, *b[each].shape)) for each in outputs[carry_count:]]
        written = [
            b.with_rows(stack, counter, b.concat([results[step][number] for step in range(group)], 0))
            for number, stack in enumerate(stacks)
        ]
        return [b.map("add", counter, b.full_like(counter, group * order.step)), *carries, *written]

    return build


def while_loop(b: Builder, eq: Equation) -> list[int]:
    """The condition is computed at the end of each trip, where it fuses with the body, and once before the first.

    Under `vmap` it has an element for each member of the batch, and those that have finished keep their carries.
    """
    cond_count, body_count = eq.params["cond_nconsts"], eq.params["body_nconsts"]
    consts, carries = eq.operands[: cond_count + body_count], eq.operands[cond_count + body_count :]

    def conditions(importer: Importer, consts: Sequence[int], carries: Sequence[int]) -> list[int]:
        """Whether to go on, and under `vmap` also which members do."""
        (running,) = importer.inline(eq.params["cond_jaxpr"], [*consts[:cond_count], *carries])
        if rank := len(importer.builder[running].shape):
            return [*importer.builder.reduce(simple("or", BOOL), [running], range(rank)), running]
        return [running]

    flags = conditions(eq.importer, consts, carries)

    def build(inner: Importer, inputs: list[int]) -> list[int]:
        count = len(flags) + len(carries)
        old, own_consts, running = inputs[len(flags) : count], inputs[count:], inputs[len(flags) - 1]
        new = inner.inline(eq.params["body_jaxpr"], [*own_consts[cond_count:], *old])
        if axes := range(len(inner.builder[running].shape)):
            masks = [inner.builder.broadcast(running, inner.builder[each].shape, axes) for each in old]
            new = [inner.builder.where(*choice) for choice in zip(masks, new, old, strict=True)]
        return [*conditions(inner, own_consts, new), *new]

    operands = [*flags, *carries, *consts]
    body = _body(eq, operands, len(flags) + len(carries), build)
    return _add(eq, Loop, operands, [body], trips=None, is_masked=len(flags) > 1)[len(flags) :]


def conditional(b: Builder, eq: Equation) -> list[int]:
    branches, arguments = eq.params["branches"], eq.operands[1:]
    bodies = [_body(eq, arguments, 0, lambda inner, inputs, j=each: inner.inline(j, inputs)) for each in branches]  # type: ignore[misc]
    return _add(eq, Branch, eq.operands, bodies)


def branch_for_platform(eq: Equation) -> Any:
    """The branch of a `lax.platform_dependent` that will run, or None for any other equation.

    The other branches are not even traced into the graph, since they may hold primitives that exist only elsewhere.
    """
    platforms, ours = eq.params.get("branches_platforms"), eq.importer.platform
    if eq.name != "cond" or platforms is None:
        return None
    named = (branch for branch, names in zip(eq.params["branches"], platforms, strict=True) if ours in (names or ()))
    return next(named, eq.params["branches"][-1] if platforms[-1] is None else None)


RULES: dict[str, Rule] = {"scan": scan, "while": while_loop, "cond": conditional}
