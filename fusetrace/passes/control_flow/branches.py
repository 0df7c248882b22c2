"""Branches that are cheaper as selects, and the operands and results that the others really need."""

import math
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.nodes import Branch, Call, Constant, Contract, Fold, Input, Iota, Map, Scatter, View, loop_extents
from fusetrace.ir.ops import OPS
from fusetrace.ir.target import WARP, Target
from fusetrace.passes.control_flow.invariants import with_cheap_operands_inside

_WAIT_US = 10.0
"""About what XLA loses at a branch, where the host waits for the device to learn which way to go."""
_INSTRUCTIONS_PER_CYCLE = 4 * WARP
"""Of one SM."""
_KERNEL_US = 2.0


def as_selects(builder: Builder, branch: Branch, target: Target) -> list[int] | None:
    """The results as selects between those of all the bodies, if running them all costs less than waiting."""
    nodes = [node for body in branch.bodies for node in body.nodes if not isinstance(node, Constant | Iota | View)]
    if any(isinstance(node, Call) for node in nodes):
        return None
    results = [branch.bodies[0][output] for output in branch.bodies[0].outputs]
    moved = sum(node.nbytes for node in (*results, *nodes) if not isinstance(node, Map) or node in results)
    instructions = sum(node.size * OPS[node.op].cost for node in nodes if isinstance(node, Map))
    for body in branch.bodies:
        for node in body.nodes:
            if isinstance(node, Contract):
                operands = [body[each] for each in node.operands]
                instructions += math.prod(loop_extents(node, operands))
                moved += sum(each.nbytes for each in operands)
    kernels = sum(isinstance(node, Contract | Fold | Scatter) for node in nodes)
    time = moved / target.bytes_per_us + _KERNEL_US * kernels
    if time + instructions / (_INSTRUCTIONS_PER_CYCLE * target.sm_count * target.cycles_per_us) > _WAIT_US:
        return None
    index, *arguments = branch.operands
    *others, chosen = (builder.splice(body, arguments) for body in branch.bodies)
    for number, values in enumerate(others):
        is_taken = builder.compare("eq", index, builder.full_like(index, number))
        chosen = [
            builder.where(builder.broadcast(is_taken, builder[value].shape, ()), value, otherwise)
            for value, otherwise in zip(values, chosen, strict=True)
        ]
    return chosen


def narrowed_branch(builder: Builder, branch: Branch, target: Target) -> list[int]:
    """Its results. One that every body only hands back is that operand itself."""
    index, *arguments = branch.operands
    first = branch.bodies[0]
    handed_back = {
        position: arguments[output]
        for position, output in enumerate(first.outputs)
        if isinstance(first[output], Input) and all(body.outputs[position] == output for body in branch.bodies)
    }
    made = [position for position in range(len(first.outputs)) if position not in handed_back]
    bodies = [replace(body, outputs=tuple(body.outputs[position] for position in made)) for body in branch.bodies]
    bodies, inputs = with_cheap_operands_inside(builder, bodies, [dict(enumerate(arguments))] * len(bodies), target)
    cast = builder[index]
    if len(bodies) == 2 and isinstance(cast, Map) and cast.op == "convert" and builder[cast.operands[0]].dtype == BOOL:
        index = cast.operands[0]
    call = builder.add(replace(branch, operands=(index, *inputs), bodies=tuple(bodies)))
    results = {position: builder.result(call, new, first[first.outputs[position]]) for new, position in enumerate(made)}
    return [(results | handed_back)[position] for position in range(len(first.outputs))]
