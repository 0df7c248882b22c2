"""Which nodes JAX evaluates, and which ones our kernels must write to memory."""

from dataclasses import dataclass

from fusetrace.ir.chain import Chain
from fusetrace.ir.foldable_views import as_rows, as_steps
from fusetrace.ir.nodes import (
    Call,
    Constant,
    ControlFlow,
    Gather,
    Graph,
    Input,
    Loop,
    Map,
    Result,
    Scatter,
    Uninitialised,
    View,
)
from fusetrace.ir.program import Evaluate
from fusetrace.ir.whole_kernels import WholeKernel
from fusetrace.passes.simplify.shapes import varying_axes
from fusetrace.passes.updates.readers import reads_to_save

_FOLDING_CALLS = ("dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_matmul_wrapper")
"""XLA folds transposes, casts and bias adds into these."""
_PROLOGUE_OPS = ("convert", "mul", "add", "sub")
_LONGEST_PROLOGUE = 5
_WEIGHT_RATIO = 8
"""How many times larger than the other operand one must be, for reading it to be most of a product's time."""


@dataclass(frozen=True)
class Roles:
    evaluated: dict[int, Evaluate]
    in_memory: frozenset[int]
    """The evaluated nodes that kernels may read. The other evaluated nodes exist only inside a library call."""
    required: frozenset[int]
    """The nodes that a kernel must write."""
    snapshots: dict[int, list[int]]
    """For each scatter, the required nodes that copy part of its target before it is overwritten."""


def assign_roles(graph: Graph) -> Roles:
    return _Assigner(graph).roles()


class _Assigner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users = graph.users()
        given = [node_id for node_id, node in enumerate(graph.nodes) if isinstance(node, Input | Call | Result)]
        self.evaluated = {node_id: Evaluate(node_id) for node_id in given}
        self.in_memory = set(given)
        self.required: set[int] = set()

    def roles(self) -> Roles:
        for node in self.graph.nodes:
            if isinstance(node, Call):
                for operand in node.operands:
                    if node.primitive == "dot_general":
                        self._provide_factor(operand, min(self.graph[each].size for each in node.operands))
                    else:
                        self._provide(operand, beside_call=True, folds=node.primitive in _FOLDING_CALLS)
            elif isinstance(node, Scatter) and node.operands[0] not in self.in_memory:
                self.required.add(node.operands[0])
        for output in self.graph.outputs:
            self._provide(output, beside_call=False, folds=False)
        snapshots = reads_to_save(self.graph, self.users)
        self.required.update(*snapshots.values())
        evaluated = {node_id: step for node_id, step in self.evaluated.items() if node_id not in self.required}
        return Roles(evaluated, frozenset(self.in_memory - self.required), frozenset(self.required), snapshots)

    def _provide_factor(self, node_id: int, smaller_size: int) -> None:
        """Make a matrix product's operand available. The "contractions" pass has chosen its layout."""
        node, layout = self.graph[node_id], self._layout(node_id)
        is_weight = node.size >= _WEIGHT_RATIO * smaller_size
        if prologue := self._prologue(node_id, _LONGEST_PROLOGUE if is_weight else 0):
            steps, leaves = prologue
            self.evaluated |= {step.node: step for step in steps}
            for leaf in leaves:
                self._provide(leaf, beside_call=True, folds=True)
        elif layout and "transpose" in layout.delegated and self._needs_kernel(node.operands[0]):
            self.required.add(node_id)  # The kernel that makes the value writes it in this order, at no cost.
        else:
            self._provide(node_id, beside_call=True, folds=True)

    def _needs_kernel(self, node_id: int) -> bool:
        return not (node_id in self.in_memory or self._epilogue(node_id) or self._is_cast_of_given(node_id))

    def _prologue(self, root: int, most_ops: int) -> tuple[list[Evaluate], list[int]] | None:
        """The slice, casts and scales that make an operand from one stored array, and the small values that they use.

        XLA does these as it reads the array, which matters where that read is most of the product's time.
        """
        steps: list[Evaluate] = []
        leaves: list[int] = []
        node_id, ops = root, 0
        while not isinstance(node := self.graph[node_id], Input | Result | Scatter):
            if (layout := self._layout(node_id)) and "broadcast_in_dim" not in layout.delegated:
                steps.append(layout)
            elif isinstance(node, View | Gather) and self._is_slice(node):
                steps.append(Evaluate(node_id, ("dynamic_slice" if isinstance(node, Gather) else "slice",)))
                leaves += node.operands[1:]
            elif (
                isinstance(node, Map) and node.op in _PROLOGUE_OPS and ops < most_ops and len(self.users[node_id]) == 1
            ):
                small = [each for each in node.operands if self._source_size(each) * _WEIGHT_RATIO <= node.size]
                if len(node.operands) - len(small) != 1:
                    return None
                steps.append(Evaluate(node_id, ("convert_element_type" if node.op == "convert" else node.op,)))
                leaves, ops = leaves + small, ops + 1
                node_id = next(each for each in node.operands if each not in small)
                continue
            else:
                return None
            node_id = node.operands[0]
        return (steps, [*leaves, node_id]) if steps else None

    def _is_slice(self, node: View | Gather) -> bool:
        is_one_window = not any(varying_axes(self.graph[each]) for each in node.operands[1:])
        return is_one_window and as_rows(node, self.graph[node.operands[0]].shape) is not None

    def _source_size(self, node_id: int) -> int:
        """The elements that are stored for a node which may be a broadcast."""
        return 1 if isinstance(self.graph[node_id], Constant) else self.graph[self._behind_layout(node_id)[0]].size

    def _provide(self, node_id: int, *, beside_call: bool, folds: bool) -> None:
        """Make a node available to JAX, by delegating it or by requiring it of a kernel."""
        node = self.graph[node_id]
        if node_id in self.in_memory:
            return
        if isinstance(node, Uninitialised) and all(isinstance(self.graph[user], Loop) for user in self.users[node_id]):
            self.evaluated[node_id] = Evaluate(node_id)
        elif isinstance(node, Constant) and (node.size <= 1 or folds):
            self.evaluated[node_id] = Evaluate(node_id, ("broadcast_in_dim",) if node.size > 1 else ())
        elif epilogue := self._epilogue(node_id):
            self.evaluated |= {step.node: step for step in epilogue}
            self.in_memory.update(step.node for step in epilogue if isinstance(self.graph[step.node], Map))
        elif (layout := self._layout(node_id)) and self._reshapes_a_result(node_id, layout):
            self.evaluated[node_id] = layout
        elif layout and (folds or (beside_call and set(layout.delegated) <= {"reshape"})):
            self.evaluated[node_id] = layout
            self._provide(node.operands[0], beside_call=True, folds=folds)
        elif folds and self._is_cast_of_given(node_id):
            self.evaluated[node_id] = Evaluate(node_id, ("convert_element_type",))
            self._provide(node.operands[0], beside_call=True, folds=True)
        else:
            self.required.add(node_id)

    def _reshapes_a_result(self, node_id: int, layout: Evaluate) -> bool:
        source = self.graph[self.graph[node_id].operands[0]]
        is_ours = isinstance(source, Result) and isinstance(
            self.graph[source.operands[0]], ControlFlow | Chain | WholeKernel
        )
        return is_ours and set(layout.delegated) <= {"reshape"}

    def _layout(self, node_id: int) -> Evaluate | None:
        """The node as a delegated reshape, transpose or broadcast, if it is one."""
        node = self.graph[node_id]
        steps = as_steps(node, self.graph[node.operands[0]].shape) if isinstance(node, View) else None
        return None if steps is None else Evaluate(node_id, tuple(step.primitive for step in steps))

    def _behind_layout(self, node_id: int) -> tuple[int, list[Evaluate]]:
        layout = self._layout(node_id)
        return (self.graph[node_id].operands[0], [layout]) if layout else (node_id, [])

    def _is_cast_of_given(self, node_id: int) -> bool:
        node = self.graph[node_id]
        is_cast = isinstance(node, Map) and node.op == "convert" and node.dtype.bits >= 8
        return is_cast and self._behind_layout(node.operands[0])[0] in self.in_memory

    def _epilogue(self, node_id: int) -> list[Evaluate]:
        """The views, cast and bias add that make this node from a matmul's result, if nothing else needs them."""
        steps: list[Evaluate] = []
        done: set[str] = set()
        while not isinstance(node := self.graph[node_id], Result):
            if layout := self._layout(node_id):
                if "broadcast_in_dim" in layout.delegated:
                    return []
                steps.append(layout)
                node_id = node.operands[0]
            elif isinstance(node, Map) and node.op == "convert" and node.op not in done:
                steps.append(Evaluate(node_id, ("convert_element_type",)))
                node_id = node.operands[0]
            elif isinstance(node, Map) and node.op == "add" and node.op not in done and (bias := self._bias(node)):
                steps += [Evaluate(node_id, ("add",)), *bias]
                node_id = next(operand for operand in node.operands if operand != bias[0].node)
            else:
                return []
            done.add(getattr(node, "op", "view"))
            if len(self.users[node_id]) > 1 or node_id in self.graph.outputs:
                return []
        call = self.graph[node.operands[0]]
        return steps if isinstance(call, Call) and call.primitive in _FOLDING_CALLS else []

    def _bias(self, add: Map) -> list[Evaluate]:
        """The steps that broadcast one operand from a vector which is already in memory, or is a cast of one."""
        for operand in add.operands:
            vector, steps = self._behind_layout(operand)
            if (
                not steps
                or sum(extent > 1 for extent in self.graph[vector].shape) > 1
                or self.graph[vector].size == add.size
            ):
                continue
            if vector in self.in_memory:
                return steps
            if self._is_cast_of_given(vector):
                _, more = self._behind_layout(self.graph[vector].operands[0])
                return [*steps, Evaluate(vector, ("convert_element_type",)), *more]
        return []
