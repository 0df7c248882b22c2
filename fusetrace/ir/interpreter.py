"""What each node means, in JAX. It runs eagerly or under `jax.jit`, whether or not 64-bit types are enabled."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusetrace.ir.chain import Chain
from fusetrace.ir.chain_interpreter import evaluate_chain
from fusetrace.ir.control_flow import run_control_flow
from fusetrace.ir.dot_general import DotGeneral
from fusetrace.ir.foldable_views import Step, as_rows, as_steps
from fusetrace.ir.index import Index, Var, ceil_div, flatten
from fusetrace.ir.nodes import (
    Call,
    Concat,
    Constant,
    Contract,
    ControlFlow,
    Fold,
    Gather,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Pad,
    Partial,
    PartialContract,
    Reduce,
    Result,
    Scan,
    Scatter,
    Shape,
    View,
    axis_vars,
    position_var,
)
from fusetrace.ir.ops import OPS
from fusetrace.ir.pairs import as_complex, as_pairs, is_complex, view_of_whole_pairs
from fusetrace.ir.whole_kernels import LoopKernel, Sort, WholeKernel

_FOLD_FAN_IN = 8
"""Elements that each step of a reduction folds in sequence. With two, XLA has three times as much to compile."""


def interpret(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """The graph's outputs. Every node is evaluated, in order, and dropped after its last use."""
    expected = sum(isinstance(node, Input) for node in graph.nodes)
    if len(args) != expected:
        raise ValueError(f"the graph takes {expected} arguments, but was given {len(args)}")
    last_use = {operand: node_id for node_id, node in enumerate(graph.nodes) for operand in node.operands}
    last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    values = dict(enumerate(args))
    for node_id, node in enumerate(graph.nodes[expected:], expected):
        values[node_id] = evaluate(node, [values[operand] for operand in node.operands])
        for operand in set(node.operands):
            if last_use[operand] == node_id:
                del values[operand]
    return [as_pairs(values[output]) for output in graph.outputs]


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """The value of any node but an input. That of a `Call` is the tuple of its results.

    Pairs of reals may be given, and may come back, as a complex array. See `pairs.py`.
    """
    if isinstance(node, ControlFlow):
        return run_control_flow(node, list(map(as_pairs, operands)), [partial(interpret, body) for body in node.bodies])
    if isinstance(node, Chain):
        with jax.enable_x64(True):
            return evaluate_chain(node, operands)
    if isinstance(node, WholeKernel):
        return _evaluate_kernel(node, operands)
    if isinstance(node, Sort):
        return (_sorted(operands[0], node.count),)
    if isinstance(node, Call):
        typed = (as_complex(x) if at in node.complex_operands else as_pairs(x) for at, x in enumerate(operands))
        return tuple(node.bind(*typed))
    if isinstance(node, Result):
        return operands[0][node.position]
    with jax.enable_x64(True) if _needs_64_bits(node, operands) else nullcontext():
        if operands and is_complex(operands[0]) and node.size:
            source = operands[0]
            if (whole := view_of_whole_pairs(node, (*source.shape, 2))) is not None:
                return _evaluate_array(whole, operands)
        return _evaluate_array(node, [as_pairs(operand) for operand in operands])


def _evaluate_kernel(node: WholeKernel, operands: Sequence[Any]) -> tuple[Any, ...]:
    with jax.enable_x64(True):
        zeros = [jnp.zeros(each.shape, each.dtype.numpy) for each in node.result_types]
    if isinstance(node, LoopKernel) and node.may_exit:
        return (*zeros[:-1], jnp.ones_like(zeros[-1]))  # To give up is always right, since XLA then runs the loop.
    inputs = operands[: sum(isinstance(each, Input) for each in node.work.nodes)]
    return (*interpret(node.work, inputs), *zeros[len(node.work.outputs) :])


def _sorted(words: Any, count: int) -> Any:
    """A count of more than the row's length pads it with the greatest word."""
    with jax.enable_x64(True):
        padding = [(0, 0, 0)] * (words.ndim - 1) + [(0, count - words.shape[-1], 0)]
        return lax.pad(lax.sort(words), np.array(np.iinfo(words.dtype).max, words.dtype), padding)


def _needs_64_bits(node: Node, operands: Sequence[Any]) -> bool:
    wide_values = node.dtype.bits == 64 or any(operand.dtype.itemsize == 8 for operand in operands)
    return wide_values or any(size >= 2**31 for size in (node.size, *map(np.size, operands)))


def _evaluate_array(node: Node, operands: Sequence[Any]) -> Any:
    if node.size == 0:
        return jnp.zeros(node.shape, node.dtype.numpy)
    match node:
        case PartialContract():
            whole = DotGeneral.of(node.whole).in_order(*operands)
            return jnp.zeros(node.shape, node.dtype.numpy).at[0].set(whole)
        case Contract():
            return DotGeneral.of(node).in_order(*operands)
        case Constant():
            return lax.broadcast(np.asarray(node.value), node.shape)
        case Map():
            return OPS[node.op].reference(*operands, dtype=node.dtype.numpy, attrs=node.attrs)
        case Concat():
            return lax.concatenate(operands, node.axis)
        case View() if (steps := as_steps(node, np.shape(operands[0]))) is not None:
            return _take_steps(operands[0], steps)
        case View() if (start := as_rows(node, np.shape(operands[0]))) is not None:
            return _take_rows(node, operands[0], start.constant)
        case Gather() if _is_one_window(operands[1:]) and (start := as_rows(node, np.shape(operands[0]))) is not None:
            pairs = enumerate(zip(operands[1:], node.limits, strict=True))
            point = {position_var(k, limit): jnp.clip(each, 0, limit - 1) for k, (each, limit) in pairs}
            return _take_rows(node, operands[0], start.evaluate(point))
    # Without its operands' ids, a node is compiled once for all the places where it occurs.
    return _evaluate_as_one(replace(node, operands=()), *operands)


def _is_one_window(positions: Sequence[Any]) -> bool:
    return not any(map(np.ndim, positions))


def _take_rows(node: Node, array: Any, start: Any) -> Any:
    """As a slice, which XLA can fold into a matrix product."""
    count = node.size // math.prod(array.shape[1:])
    return lax.reshape(lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False), node.shape)


def _take_steps(value: Any, steps: Sequence[Step]) -> Any:
    for step in steps:
        if step.primitive == "reshape":
            value = lax.reshape(value, step.shape)
        elif step.primitive == "transpose":
            value = lax.transpose(value, step.axes)
        else:
            value = lax.broadcast_in_dim(value, step.shape, step.axes)
    return value


@partial(jax.jit, static_argnums=0)
def _evaluate_as_one(node: Node, *operands: Any) -> Any:
    """The nodes that take many JAX ops, each of which would otherwise be compiled on its own."""
    match node:
        case Iota():
            return _everywhere(node.index, node.shape, index_grid(node.shape)).astype(node.dtype.numpy)
        case View():
            return _read(operands[0], node.index, node.shape, index_grid(node.shape))
        case Gather():
            return _read(operands[0], node.index, node.shape, index_grid(node.shape, operands[1:], node.limits))
        case Pad():
            return _pad(node, *operands)
        case Scatter():
            return _scatter(node, *operands)
        case Reduce():
            return _reduce(node, operands)
        case Partial():
            rest = jnp.full((node.shape[0] - 1, *node.shape[1:]), node.reducer.identities[node.result].value)
            return lax.concatenate([_reduce(node, operands)[None], rest], 0)
        case Scan():
            return _scan(node, operands)
    raise TypeError(f"a node of the kind {type(node).__name__} cannot be evaluated")


def index_grid(shape: Shape, positions: Sequence[Any] = (), limits: Sequence[int] = ()) -> dict[Var, Any]:
    """The value of each index variable at every element, in the widest integer type that is enabled."""
    dtype = jnp.result_type(int)
    grid = {var: lax.broadcasted_iota(dtype, shape, axis) for axis, var in enumerate(axis_vars(shape))}
    for number, (position, limit) in enumerate(zip(positions, limits, strict=True)):
        grid[position_var(number, limit)] = jnp.clip(position.astype(dtype), 0, limit - 1)
    return grid


def _everywhere(index: Index, shape: Shape, grid: dict[Var, Any]) -> Any:
    return jnp.broadcast_to(index.evaluate(grid), shape)


def _read(array: Any, index: Sequence[Index], shape: Shape, grid: dict[Var, Any]) -> Any:
    return array.reshape(-1).at[_everywhere(flatten(index, array.shape), shape, grid)].get(mode="clip")


def _pad(node: Pad, array: Any, fill: Any) -> Any:
    if array.size == 0:
        return fill
    grid, inside = index_grid(node.shape), jnp.ones(node.shape, bool)
    for guard in node.guards:
        inside &= guard.holds(grid)
    return lax.select(inside, _read(array, node.index, node.shape, grid), fill)


def _scatter(node: Scatter, target: Any, updates: Any, valid: Any, *positions: Any) -> Any:
    """One update after another, in row-major order."""
    if updates.size == 0:
        return target
    grid = index_grid(updates.shape, positions, node.limits)
    addresses = _everywhere(flatten(node.index, node.shape), updates.shape, grid)

    def update_one(flat: Any, entry: tuple[Any, Any, Any]) -> tuple[Any, None]:
        address, update, is_valid = entry
        old = flat[address]
        new = update if node.combiner is None else _combine(node.combiner, [old], [update])[0]
        return flat.at[address].set(lax.select(is_valid, new, old)), None

    entries = (addresses.reshape(-1), updates.reshape(-1), valid.reshape(-1))
    return lax.scan(update_one, target.reshape(-1), entries)[0].reshape(node.shape)


def _reduce(node: Fold, operands: Sequence[Any]) -> Any:
    """Folds as a tree, so that rounding errors grow with the logarithm of the length."""
    shape = np.shape(operands[0])
    kept = [axis for axis in range(len(shape)) if axis not in node.axes]
    length = math.prod(shape[axis] for axis in node.axes)
    rest = tuple(shape[axis] for axis in kept)
    values = tuple(operand.transpose(*node.axes, *kept).reshape(length, *rest) for operand in operands)
    identities = tuple(np.asarray(identity.value) for identity in node.reducer.identities)
    combine = partial(_combine, node.reducer.body)
    while length > _FOLD_FAN_IN:
        length, missing = ceil_div(length, _FOLD_FAN_IN), -length % _FOLD_FAN_IN
        padding = [(0, missing, 0)] + [(0, 0, 0)] * len(rest)
        groups = tuple(
            lax.pad(value, identity, padding).reshape(length, _FOLD_FAN_IN, *rest)
            for value, identity in zip(values, identities, strict=True)
        )
        values = lax.reduce(groups, identities, combine, (1,))
    return lax.reduce(values, identities, combine, (0,))[node.result]


def _scan(node: Scan, operands: Sequence[Any]) -> Any:
    """Each round doubles the length of the prefixes. `lax.associative_scan` would turn -0.0 into 0.0."""
    (axis,) = node.axes
    for round_number in range((node.shape[axis] - 1).bit_length()):
        reach = 2**round_number
        done, earlier, later = (
            [lax.slice_in_dim(operand, start, stop, axis=axis) for operand in operands]
            for start, stop in ((0, reach), (0, -reach), (reach, None))
        )
        merged = _combine(node.reducer.body, earlier, later)
        operands = [lax.concatenate(parts, axis) for parts in zip(done, merged, strict=True)]
    return operands[node.result]


def _combine(body: Graph, left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, ...]:
    """A graph of scalars applied to arrays of one shape, element by element."""
    shape = np.shape(left[0])
    stretched = Graph(tuple(replace(node, shape=shape) for node in body.nodes), body.outputs)
    return tuple(interpret(stretched, [*left, *right]))
