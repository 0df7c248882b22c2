"""Checks that a graph keeps every promise that its node kinds make."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetrace.errors import CompileError
from fusetrace.ir.dtypes import BOOL, I32, I64, DType
from fusetrace.ir.index import Guard, Index, Var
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
    Loop,
    Map,
    Node,
    Pad,
    Partial,
    PartialContract,
    Result,
    Scan,
    Scatter,
    Shape,
    View,
    axis_vars,
    loop_extents,
    position_var,
)
from fusetrace.ir.ops import OPS
from fusetrace.ir.printer import format_node
from fusetrace.ir.whole_kernels import WholeKernel

_POINTS = 2**14
"""An index that its interval bounds do not clear is tried at every point, or at this many if there are more."""


class VerificationError(CompileError):
    """A graph is malformed. The message shows the node."""


def verify(graph: Graph) -> None:
    """Raises `VerificationError` for the first node that is wrong."""
    for node_id, node in enumerate(graph.nodes):
        try:
            _check_node(graph, node_id)
        except VerificationError as error:
            raise VerificationError(f"{error}, in {_shown(node_id, node)}") from None
    for output in graph.outputs:
        _require(0 <= output < len(graph.nodes), f"the output %{output} is not in the graph")
        _require(not isinstance(graph[output], Call), f"the output %{output} is a call, which has no value")


def _shown(node_id: int, node: Node) -> str:
    try:
        return format_node(node_id, node)
    except (IndexError, ValueError, OverflowError):
        return f"%{node_id} = {node!r}"


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise VerificationError(problem)


def _check_node(graph: Graph, node_id: int) -> None:
    node = graph[node_id]
    _require(all(0 <= operand < node_id for operand in node.operands), "an operand is not an earlier node")
    _require(all(type(extent) is int and extent >= 0 for extent in node.shape), "an extent is not a natural number")
    operands = [graph[operand] for operand in node.operands]
    if isinstance(node, Result):
        _require(len(operands) == 1 and isinstance(operands[0], Call), "a result must read one call")
        _require(node.position >= 0, "the position is negative")
        for body in operands[0].bodies if isinstance(operands[0], ControlFlow) else ():
            _require(node.position < len(body.outputs), "a body has no such result")
            _check_type(body[body.outputs[node.position]], node.shape, node.dtype, "a body's result")
        return
    _require(not any(isinstance(operand, Call) for operand in operands), "only a result may read a call")
    if isinstance(node, Input):
        follows_inputs = node_id == 0 or isinstance(graph[node_id - 1], Input)
        _require(node.position == node_id and follows_inputs, "the inputs must come first, in order")
        _check_arity(operands, 0)
    elif isinstance(node, ControlFlow):
        _check_control_flow(node, operands)
    elif isinstance(node, WholeKernel):
        verify(node.work)
    elif isinstance(node, Call):
        _require(node.role != "fallback" or node.reason, "a fallback must give its reason")
    else:
        _require(all(each.dtype.kind != "foreign" for each in (node, *operands)), "only a call may use a foreign dtype")
        _check_computation(node, operands)


def _check_computation(node: Node, operands: Sequence[Node]) -> None:
    match node:
        case Constant():
            _check_arity(operands, 0)
            _require(0 <= node.bits < 2 ** (1 if node.dtype == BOOL else node.dtype.bits), "the bits do not fit")
        case Iota():
            _check_arity(operands, 0)
            _require(node.dtype.is_integer, "the dtype is not an integer type")
            lowest = -(2 ** (node.dtype.bits - 1)) if node.dtype.kind == "int" else 0
            _check_range(Guard(node.index, lowest, lowest + 2**node.dtype.bits), axis_vars(node.shape))
        case Map():
            _check_map(node, operands)
        case View():
            _check_arity(operands, 1)
            _check_access(node, operands[0], node.index, axis_vars(node.shape))
        case Gather():
            _check_arity(operands, 1 + len(node.limits))
            _check_access(node, operands[0], node.index, _variables(node.shape, operands[1:], node.limits))
        case Pad():
            _check_arity(operands, 2)
            _check_type(operands[1], node.shape, node.dtype, "the fill")
            _check_access(node, operands[0], node.index, axis_vars(node.shape), node.guards)
        case Concat():
            _check_concat(node, operands)
        case Fold():
            _check_fold(node, operands)
        case Scatter():
            _check_scatter(node, operands)
        case PartialContract():
            _check_contract(node.whole, operands)
        case Contract():
            _check_contract(node, operands)
        case _:
            raise VerificationError(f"{type(node).__name__} is not a kind of node")


def _check_arity(operands: Sequence[Node], count: int) -> None:
    _require(len(operands) == count, f"there are {len(operands)} operands, not {count}")


def _check_type(node: Node, shape: Shape, dtype: DType, what: str) -> None:
    if (node.shape, node.dtype) != (shape, dtype):
        raise VerificationError(f"{what} is {node.dtype}{list(node.shape)}, not {dtype}{list(shape)}")


def _check_map(node: Map, operands: Sequence[Node]) -> None:
    _require(node.op in OPS, f"there is no op {node.op!r}")
    op = OPS[node.op]
    _check_arity(operands, op.arity)
    dtype = operands[-1].dtype
    for position, operand in enumerate(operands):
        _check_type(operand, node.shape, BOOL if (op.name, position) == ("select", 0) else dtype, f"operand {position}")
    _require(op.supports(dtype), f"{op.name} does not take {dtype}")
    _require(op.casts or node.dtype == (op.result or dtype), f"{op.name} of {dtype} is not {node.dtype}")
    _require(op.name != "bitcast" or node.dtype.bits == dtype.bits, "a bitcast must keep the width")


def _check_concat(node: Concat, operands: Sequence[Node]) -> None:
    _require(operands and 0 <= node.axis < len(node.shape), "there is no operand, or no such axis")
    for position, operand in enumerate(operands):
        _require(len(operand.shape) == len(node.shape), f"operand {position} has another rank")
        shape = (*node.shape[: node.axis], operand.shape[node.axis], *node.shape[node.axis + 1 :])
        _check_type(operand, shape, node.dtype, f"operand {position}")
    _require(
        sum(operand.shape[node.axis] for operand in operands) == node.shape[node.axis], "the extents do not add up"
    )


def _check_fold(node: Fold, operands: Sequence[Node]) -> None:
    dtypes = [identity.dtype for identity in node.reducer.identities]
    _check_arity(operands, len(dtypes))
    _require(0 <= node.result < len(dtypes), f"the reducer has no result {node.result}")
    source = operands[0].shape
    for position, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True)):
        _check_type(operand, source, dtype, f"operand {position}")
    _require(list(node.axes) == sorted(set(node.axes) & set(range(len(source)))), "the axes do not exist or ascend")
    shape = tuple(extent for axis, extent in enumerate(source) if axis not in node.axes)
    if isinstance(node, Scan):
        _require(len(node.axes) == 1, "a scan has one axis")
        shape = source
    elif isinstance(node, Partial):
        _require(node.shape and node.shape[0] > 0, "there must be at least one part")
        shape = (node.shape[0], *shape)
    _check_type(node, shape, dtypes[node.result], "the result")
    _check_body(node.reducer.body, dtypes, "the reducer")


def _check_scatter(node: Scatter, operands: Sequence[Node]) -> None:
    _check_arity(operands, 3 + len(node.limits))
    target, updates, valid, *positions = operands
    _check_type(target, node.shape, node.dtype, "the target")
    _check_type(valid, updates.shape, BOOL, "the mask")
    _check_access(updates, target, node.index, _variables(updates.shape, positions, node.limits))
    if node.combiner is not None:
        _check_body(node.combiner, [node.dtype], "the combiner")


def _check_contract(node: Contract, operands: Sequence[Node]) -> None:
    _check_arity(operands, 2)
    for loops, operand in zip(node.loops, operands, strict=True):
        _require(len(loops) == len(set(loops)) == len(operand.shape), "each axis needs a loop of its own")
    left, right = map(set, node.loops)
    _require(left | right == set(range(len(left | right))), "a loop is in neither operand")
    _require(all(loop < len(node.shape) for loop in left ^ right), "a summed loop is in only one operand")
    extents = loop_extents(node, operands)
    _require(extents[: len(node.shape)] == node.shape, "the result does not match its loops")
    for loops, operand in zip(node.loops, operands, strict=True):
        _require(operand.shape == tuple(extents[loop] for loop in loops), "the operands differ in an extent")


def _check_control_flow(node: ControlFlow, operands: Sequence[Node]) -> None:
    is_loop = isinstance(node, Loop)
    arguments = operands if is_loop else operands[1:]
    for body in node.bodies:
        try:
            verify(body)
        except VerificationError as error:
            raise VerificationError(f"{error} of a body") from None
        inputs = [each for each in body.nodes if isinstance(each, Input)]
        _check_arity(arguments, len(inputs))
        for own, argument in zip(inputs, arguments, strict=True):
            _check_type(argument, own.shape, own.dtype, f"the argument for input {own.position}")
            _require(own.is_carry == (is_loop and own.position < len(body.outputs)), "the carries must come first")
            if own.is_carry:
                _check_type(body[body.outputs[own.position]], own.shape, own.dtype, f"the next carry {own.position}")
    if isinstance(node, Loop) and node.trips is None:
        _check_type(operands[0], (), BOOL, "the condition")


def _check_body(body: Graph, dtypes: Sequence[DType], what: str) -> None:
    """It takes two tuples of scalars to one."""
    try:
        verify(body)
    except VerificationError as error:
        raise VerificationError(f"{error} of {what}") from None
    scalar = all(isinstance(node, Input | Constant | Map) and not node.shape for node in body.nodes)
    _require(scalar, f"{what} holds more than scalar inputs, constants and maps")
    inputs = [node.dtype for node in body.nodes if isinstance(node, Input)]
    outputs = [body[output].dtype for output in body.outputs]
    _require(inputs == [*dtypes, *dtypes] and outputs == [*dtypes], f"{what} has the wrong inputs or outputs")


def _variables(shape: Shape, positions: Sequence[Node], limits: Sequence[int]) -> tuple[Var, ...]:
    for number, (position, limit) in enumerate(zip(positions, limits, strict=True)):
        _check_type(position, shape, I64 if position.dtype == I64 else I32, f"position {number}")
        _require(limit > 0 or 0 in shape, f"position {number} has no value to be clamped to")
    return (*axis_vars(shape), *(position_var(number, limit) for number, limit in enumerate(limits)))


def _check_access(
    values: Node, array: Node, index: Sequence[Index], variables: Sequence[Var], guards: Sequence[Guard] = ()
) -> None:
    _require(values.dtype == array.dtype, f"{values.dtype} values do not match an array of {array.dtype}")
    _require(len(index) == len(array.shape), f"there are {len(index)} indices for {len(array.shape)} axes")
    for guard in guards:
        _check_variables(guard.index, variables)
    for coordinate, extent in zip(index, array.shape, strict=True):
        _check_range(Guard(coordinate, 0, extent), variables, guards)


def _check_variables(index: Index, variables: Sequence[Var]) -> None:
    for var in sorted(index.variables.difference(variables), key=str):
        raise VerificationError(f"there is no variable {var} of extent {var.extent}")


def _check_range(bounds: Guard, variables: Sequence[Var], guards: Sequence[Guard] = ()) -> None:
    """`bounds` holds wherever all the guards do."""
    _check_variables(bounds.index, variables)
    if bounds.always or bounds in guards or any(var.extent == 0 for var in variables):
        return
    used = bounds.index.variables.union(*(guard.index.variables for guard in guards))
    point = _points([var for var in variables if var in used])
    wrong = np.logical_not(bounds.holds(point))
    for guard in guards:
        wrong = wrong & guard.holds(point)
    if wrong.any():
        where = ", ".join(f"{var} = {values[np.argmax(wrong)]}" for var, values in point.items())
        raise VerificationError(f"{bounds} fails at {where or 'every point'}")


def _points(variables: Sequence[Var]) -> dict[Var, Any]:
    """All points, or a fixed sample in which half of the coordinates lie at or near an end of their range."""
    extents = [var.extent for var in variables]
    if math.prod(extents) <= _POINTS:
        return {var: values.ravel() for var, values in zip(variables, np.indices(extents), strict=True)}
    random = np.random.default_rng(0)
    point = {}
    for var in variables:
        near_an_end = random.choice([0, 0, 1, 2, -3, -2, -1, -1], _POINTS) % var.extent
        point[var] = np.where(random.random(_POINTS) < 0.5, near_an_end, random.integers(var.extent, size=_POINTS))
    return point
