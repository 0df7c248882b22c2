"""Runs a plan that is all launches without XLA: in the caller's library's memory, and on its stream."""

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fusetrace.errors import KernelError
from fusetrace.frontend.interop.devices import ALIGNMENT, HOST_ORDINAL, Device, Enqueue, Memory
from fusetrace.frontend.interop.libraries import Allocate, Library
from fusetrace.ir.nodes import Call, Constant, Graph, Input, Result
from fusetrace.ir.pairs import as_pairs
from fusetrace.ir.plan import Launch, Plan
from fusetrace.runtime.loading import load_all
from fusetrace.tracer.avals import as_physical

Array = np.ndarray[Any, Any]

_uploaded: weakref.WeakValueDictionary[tuple[int, bytes], Memory] = weakref.WeakValueDictionary()
"""By device and content, so that a function's plans for different shapes share their constants."""


@dataclass(frozen=True)
class Argument:
    """An input that is the call's leaf number `position`."""

    position: int
    shift: int | None
    """The bytes from an array's address to that of its buffer. None for a scalar."""


@dataclass(frozen=True, slots=True)
class _Step:
    """Values are numbered by slots. A slot holds an address, or else a scalar argument."""

    name: str
    allocations: tuple[tuple[int, Allocate], ...]
    enqueue: Callable[[Sequence[Any], int], None]
    slots: tuple[int, ...]
    releases: list[int] = field(default_factory=list)


def constants_of(plan: Plan, inputs: Sequence[Any]) -> dict[int, Array] | None:
    """The value of each node that is known beforehand, or None if the plan needs XLA.

    Each of `inputs` is an `Argument`, or else a constant array.
    """
    graph, constants = plan.graph, {}
    for step in plan.steps:
        if isinstance(step, Launch):
            continue
        node = graph[step.node]
        if isinstance(node, Constant):
            constants[step.node] = np.full(node.shape, node.value, node.dtype.numpy)
        elif isinstance(node, Result):
            call = graph[node.operands[0]]
            if not isinstance(call, Call) or call.primitive != "constant":
                return None
            (constants[step.node],) = call.bind()
        elif not isinstance(node, Input) and not (isinstance(node, Call) and node.primitive == "constant"):
            return None
    for node_id, node in enumerate(graph.nodes):
        if isinstance(node, Input) and not isinstance(value := inputs[node.position], Argument):
            with jax.core.eval_context():
                constants[node_id] = _as_array(as_physical(value), node.dtype.numpy)
    return constants


class DirectPlan:
    """Any thread may run it. Its results share memory with nothing else."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Any],
        constants: Mapping[int, Array],
        result_dtypes: Sequence[np.dtype[Any]],
        library: Library,
        device: Device,
    ) -> None:
        self._library, self._device = library, device
        builder = _Builder(plan, result_dtypes, library, device)
        with device:
            device.free_dropped(self._stream())
            builder.add_constants(constants, self._stream())
        builder.add_arguments(inputs)
        builder.add_launches()
        self._results = builder.add_results()
        self._steps, self._initial, self._arguments = builder.steps, builder.initial, builder.arguments
        self._constants = builder.constants

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """The results for these addresses of arrays and values of scalars. The work is enqueued, not waited for."""
        values = self._initial.copy()
        for slot, position, shift in self._arguments:
            values[slot] = arguments[position] + shift if shift else arguments[position]
        arrays: list[Any] = [None] * len(values)
        with self._device:
            stream = self._stream()
            if self._constants:
                self._device.keep_if_captured(self._constants, stream)
            for step in self._steps:
                try:
                    for slot, allocate in step.allocations:
                        arrays[slot], values[slot] = allocate()
                except self._library.out_of_memory as error:
                    arrays.clear()  # The traceback keeps this frame, and whoever handles the error needs the memory.
                    raise KernelError(f"{step.name}: out of memory for its results. {error}") from error
                step.enqueue([values[slot] for slot in step.slots], stream)
                # The library gives this memory out again only to later work on the same stream.
                for slot in step.releases:
                    arrays[slot] = None
        return [arrays[slot] for slot in self._results]

    def _stream(self) -> int:
        ordinal = self._device.ordinal
        return 0 if ordinal == HOST_ORDINAL else self._library.stream(ordinal)


class _Builder:
    """Gives each node a slot, and each launch its allocations."""

    def __init__(self, plan: Plan, result_dtypes: Sequence[np.dtype[Any]], library: Library, device: Device) -> None:
        self.steps: list[_Step] = []
        self.initial: list[Any] = []
        self.arguments: list[tuple[int, int, int | None]] = []
        self.constants: list[Memory] = []
        self._graph, self._library, self._device = plan.graph, library, device
        self._launches = [step for step in plan.steps if isinstance(step, Launch)]
        self._result_dtypes = result_dtypes
        self._slots: dict[int, int] = {}
        self._allocated: dict[int, np.dtype[Any] | None] = {}
        """For each slot that a call allocates, the dtype of the result that it can be."""
        self._last_reader = {node: number for number, launch in enumerate(self._launches) for node in launch.inputs}
        self._last_reader |= dict.fromkeys(plan.graph.outputs, len(self._launches))
        self._becomes = dict(zip(plan.graph.outputs, result_dtypes, strict=True))
        """The dtype of the result that a node is, or that it turns into by updates in place."""
        for launch in reversed(self._launches):
            for operand, output in launch.aliases:
                if launch.outputs[output] in self._becomes:
                    self._becomes.setdefault(launch.inputs[operand], self._becomes[launch.outputs[output]])

    def add_constants(self, constants: Mapping[int, Array], stream: int) -> None:
        for node_id, value in constants.items():
            if node_id in self._last_reader:
                data = _as_buffer(value, self._graph[node_id].dtype.bits)
                key = self._device.ordinal, hashlib.sha256(data).digest()
                memory = _uploaded[key] = _uploaded.get(key) or self._device.upload(data, stream)
                self.constants.append(memory)
                self._slots[node_id] = self._new_slot(memory.address)

    def add_arguments(self, inputs: Sequence[Any]) -> None:
        for node_id, node in enumerate(self._graph.nodes):
            if not isinstance(node, Input) or node_id not in self._last_reader:
                continue
            if isinstance(argument := inputs[node.position], Argument):
                given = self._slots[node_id] = self._new_slot()
                self.arguments.append((given, argument.position, argument.shift))
                if argument.shift is None:
                    allocation = self._allocation(node_id, None)
                    write = _scalar_writer(self._device, node.dtype.numpy)
                    self.steps.append(_Step("a scalar argument", (allocation,), write, (given, allocation[0])))
                    self._slots[node_id] = allocation[0]

    def add_launches(self) -> None:
        loaded = _load(self._launches, self._graph, self._device)
        for number, (launch, enqueue) in enumerate(zip(self._launches, loaded, strict=True)):
            name = f"kernel {launch.kernel.name}"
            operands = [self._slots[node] for node in launch.inputs]
            updated = {output: operand for operand, output in launch.aliases}
            allocations = []
            for position, node_id in enumerate(launch.outputs):
                dtype = self._becomes.get(node_id)
                if position not in updated:
                    allocations.append(self._allocation(node_id, dtype))
                    self._slots[node_id] = allocations[-1][0]
                    continue
                start = launch.inputs[updated[position]]
                is_spare = self._last_reader[start] == number and launch.inputs.count(start) == 1
                if not (is_spare and self._slots[start] in self._allocated):
                    operands[updated[position]] = self._add_copy(name, start, dtype)
                self._slots[node_id] = operands[updated[position]]
            slots = (*operands, *(self._slots[node] for node in launch.outputs))
            self.steps.append(_Step(name, tuple(allocations), enqueue, slots))

    def add_results(self) -> list[int]:
        """Their slots. Every other allocation is released after its last use."""
        results: list[int] = []
        for node_id, dtype in zip(self._graph.outputs, self._result_dtypes, strict=True):
            slot = self._slots[node_id]
            is_own = slot not in results and self._allocated.get(slot) is not None and self._allocated[slot] == dtype
            results.append(slot if is_own else self._add_copy("the copy of a result", node_id, dtype))
        last_steps = {slot: step for step in self.steps for slot in step.slots}
        for slot in self._allocated.keys() - results:
            last_steps[slot].releases.append(slot)
        return results

    def _new_slot(self, value: int = 0) -> int:
        self.initial.append(value)
        return len(self.initial) - 1

    def _allocation(self, node_id: int, result_dtype: np.dtype[Any] | None) -> tuple[int, Allocate]:
        node, slot = self._graph[node_id], self._new_slot()
        self._allocated[slot] = result_dtype
        if result_dtype is not None:
            return slot, self._library.allocator(
                node.shape[:-1] if result_dtype.kind == "c" else node.shape, result_dtype, self._device
            )
        return slot, self._library.allocator((_padded(node.nbytes),), np.dtype(np.uint8), self._device)

    def _add_copy(self, name: str, node_id: int, result_dtype: np.dtype[Any] | None) -> int:
        allocation = self._allocation(node_id, result_dtype)
        copy = _copier(self._device, self._graph[node_id].nbytes)
        self.steps.append(_Step(name, (allocation,), copy, (self._slots[node_id], allocation[0])))
        return allocation[0]


def _load(launches: Sequence[Launch], graph: Graph, device: Device) -> list[Enqueue]:
    def load(launch: Launch) -> Enqueue:
        input_bytes, output_bytes = (
            [graph[node].nbytes for node in nodes] for nodes in (launch.inputs, launch.outputs)
        )
        return device.load(launch.kernel, input_bytes, output_bytes)

    return load_all(load, launches)


def _as_array(value: Any, dtype: np.dtype[Any]) -> Array:
    return np.asarray(as_pairs(np.asarray(value)) if np.iscomplexobj(value) else value, dtype)


def _scalar_writer(device: Device, dtype: np.dtype[Any]) -> Callable[[Sequence[Any], int], None]:
    return lambda values, stream: device.write_scalar(values[1], _as_array(values[0], dtype).tobytes(), stream)


def _copier(device: Device, size: int) -> Enqueue:
    def copy(addresses: Sequence[int], stream: int) -> None:
        if size:
            device.copy(addresses[1], addresses[0], size, stream)

    return copy


def _padded(size: int) -> int:
    return max(size + -size % ALIGNMENT, ALIGNMENT)


def _as_buffer(array: Array, bits: int) -> bytes:
    """Its bytes as kernels read them: 4-bit elements are two to a byte, the first in the low half."""
    data = np.frombuffer(array.tobytes(), np.uint8)
    if bits == 4:
        nibbles = np.pad(data & 0xF, (0, data.size % 2))
        data = nibbles[::2] | nibbles[1::2] << 4
    return data.tobytes().ljust(_padded(data.size), b"\0")
