"""Random programs and targets. Each draw's first choice is the simplest, so Hypothesis can shrink them."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import jax

from fusetrace.ir.target import KIB, Target
from fusetrace.testing.fuzzer.attention import add_attention
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.loops import loop
from fusetrace.testing.fuzzer.operations import OPERATIONS
from fusetrace.testing.fuzzer.program import Program, Value
from fusetrace.testing.fuzzer.sorts import sort
from fusetrace.testing.fuzzer.tiled_products import MOST_ELEMENTS, add_tiled_product

H100 = Target()


def random_program(
    rng: Random, *, most_operations: int = 12, gpu: Target = H100, products: bool = False, loops: bool = False
) -> Program:
    """A graph of ops with one or more outputs, or its gradient, for a target that `gpu` can run.

    With `products`, it starts with a matrix product of several tiles, and all its products are forced to be ours.
    With `loops`, it starts with a loop, a branch or a sort, and is short.
    """
    if products:
        draft = ProgramBuilder(rng, x64=False, exact=rng.randrange(3) < 2, most_elements=MOST_ELEMENTS)
        add_tiled_product(draft)
    else:
        draft = ProgramBuilder(rng, x64=rng.randrange(8) == 7, exact=rng.randrange(4) == 3)
        draft.subject()
    for number in range(most_operations):
        _add_operation(draft, (loop, loop, loop, sort) if loops and not number else OPERATIONS)
        # Drawn after each op, rather than as a count, so that shrinking can drop any one.
        if not rng.randrange(2 if loops else 3 if products else 9):
            break
    read = {name for value in draft.values for name in value.operands}
    outputs = [value.name for value in draft.values if value.expression and value.name not in read]
    outputs += [rng.choice(draft.values).name for _ in range(rng.choice((0, 0, 1, 2)))]
    target = (_target_for_products if products else random_target)(rng, gpu) if rng.randrange(4) else None
    pipeline_seed = rng.randrange(1000) if draft.one_in(2 if loops else 3) else None
    program = Program(tuple(draft.values), tuple(outputs or ["v0"]), False, target, draft.x64, pipeline_seed)
    program = replace(program, donating=draft.one_in(3), matmul="fusetrace" if products else "auto").without_dead_code()
    gradient = replace(program, gradient=True)
    return gradient if draft.one_in(4) and _has_one_gradient(program) and _can_trace(gradient) else program


def random_attention(rng: Random, gpu: Target = H100) -> Program:
    """A variant of attention, or its gradient, with all its products forced to be ours."""
    draft = ProgramBuilder(rng, x64=False, most_elements=MOST_ELEMENTS)
    try:
        result = add_attention(draft)
    except Unsuitable:  # One of its arrays was too large.
        return random_attention(rng, gpu)
    target = _target_for_products(rng, gpu) if rng.randrange(4) else None
    pipeline_seed = rng.randrange(1000) if draft.one_in(2) else None
    return Program(
        tuple(draft.values), (result.name,), draft.one_in(2), target, False, pipeline_seed, matmul="fusetrace"
    )


def random_target(rng: Random, gpu: Target = H100) -> Target:
    """A GPU no larger than `gpu`, often so small that tiny arrays need the schedules meant for huge ones."""
    threads = rng.choice((1024, 512, 256, 128, 64, 32))
    return replace(
        gpu,
        sm_count=min(gpu.sm_count, rng.choice((132, 16, 8, 4, 3, 2, 1))),
        threads_per_block=threads,
        threads_per_sm=min(gpu.threads_per_sm, threads * rng.choice((4, 2, 1))),
        registers_per_sm=min(gpu.registers_per_sm, threads * rng.choice((256, 128, 64, 32))),
        shared_bytes_per_block=min(gpu.shared_bytes_per_block, KIB * rng.choice((227, 48, 16, 4, 2))),
        cluster_size=min(gpu.cluster_size, rng.choice((8, 4, 2, 1))),
        l2_bytes=rng.choice((gpu.l2_bytes, 64 * KIB, 4 * KIB)),
        # Where memory is slow, a launch is cheap beside a pass over a small array, as it is beside a large one.
        bytes_per_us=rng.choice((gpu.bytes_per_us, 3e4, 3e2)),
        buffers_per_launch=rng.choice((gpu.buffers_per_launch, 16)),
    )


def _target_for_products(rng: Random, gpu: Target) -> Target:
    """With either kind of tensor core instruction, and so few SMs that each does several tiles."""
    return replace(
        gpu,
        sm_count=min(gpu.sm_count, rng.choice((132, 16, 5, 3, 2, 1))),
        warpgroup_products=gpu.warpgroup_products and rng.randrange(5) < 2,
        shared_bytes_per_block=min(gpu.shared_bytes_per_block, KIB * rng.choice((227, 227, 163, 99))),
        l2_bytes=rng.choice((gpu.l2_bytes, 64 * KIB)),
        bytes_per_us=rng.choice((gpu.bytes_per_us, 3e4, 3e2)),
    )


def at_another_extent(rng: Random, program: Program) -> Program | None:
    """The same code, on arguments that are shorter wherever they have the first one's leading extent.

    There is none if that extent is small, or if the code spells it out.
    """
    old = next((value.shape[0] for value in program.inputs if value.shape), 0)
    extents = [extent for extent in (old - 1, old - 2, old - 8, old - 16, old * 3 // 4, old // 2) if extent > 1]
    if not extents:
        return None
    new, values = rng.choice(extents), list[Value]()
    for value in program.values:
        if value.array:
            array = replace(value.array, shape=tuple(new if extent == old else extent for extent in value.shape))
            values.append(replace(value, shape=array.shape, array=array))
            continue
        try:
            values.append(
                replace(
                    ProgramBuilder(rng, program.x64, values.copy(), most_elements=MOST_ELEMENTS).assign(
                        value.expression
                    ),
                    name=value.name,
                )
            )
        except Unsuitable:
            return None
    return replace(program, values=tuple(values))


def _add_operation(
    draft: ProgramBuilder, operations: Sequence[Callable[[ProgramBuilder, Value], str]], tries: int = 10
) -> None:
    count = len(draft.values)
    for _ in range(tries):
        with contextlib.suppress(Unsuitable):
            draft.assign(draft.rng.choice(operations)(draft, draft.subject()))
            return
        del draft.values[count:]


def _has_one_gradient(program: Program) -> bool:
    """Which element of a window gets the gradient of its maximum is unspecified if one of them is NaN."""
    return not any(re.match(r"lax\.reduce_window\(v\d+, -jnp\.inf", value.expression) for value in program.values)


def _can_trace(program: Program) -> bool:
    """JAX has no derivative for some ops and types, and a program may have no float argument."""
    try:
        with jax.enable_x64(program.x64):
            _, gradients = jax.eval_shape(program.fn, *program.args)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return bool(gradients)
