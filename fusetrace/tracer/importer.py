"""Walks a jaxpr, giving each equation to its rule or else leaving it to JAX."""

import copy
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from jax.extend.core import Literal

from fusetrace.errors import CompileError
from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import DType
from fusetrace.ir.nodes import Call, Constant, Graph, Input, Map, Matmul
from fusetrace.ir.pairs import is_complex
from fusetrace.tracer import control_flow
from fusetrace.tracer.avals import physical_dtype, physical_shape
from fusetrace.tracer.complex import COMPLEX_RULES, graph_of_parts
from fusetrace.tracer.constants import import_constant
from fusetrace.tracer.contractions import import_contraction, import_convolution
from fusetrace.tracer.describe import Describer
from fusetrace.tracer.equation import Equation, Inexpressible, Rule
from fusetrace.tracer.lowerings import inline_lowering, is_defined_by_a_library
from fusetrace.tracer.opaque import FREE, LIBRARY, import_opaque
from fusetrace.tracer.rebind import WrapBody
from fusetrace.tracer.rules import ARRAY_RULES, TRANSPARENT_RULES
from fusetrace.tracer.small_calls import written_out
from fusetrace.tracer.sorting.rules import sort, top_k
from fusetrace.tracer.sources import SourceFinder

_SHARED_WITH_XLA: dict[str, Rule] = {
    "dot_general": import_contraction,
    "conv_general_dilated": import_convolution,
    "sort": sort,
    "top_k": top_k,
}
"""Library calls of which our kernels may do all or a part."""


def import_jaxpr(
    jaxpr: Any,
    *,
    wrap_body: WrapBody | None = None,
    platform: str = "cpu",
    for_sharding: bool = False,
    matmul: Matmul = "auto",
) -> Graph:
    """The graph of a jaxpr that has no consts. Its inputs and outputs are the jaxpr's, in order.

    `platform` is JAX's name for where it will run. `for_sharding` leaves products and control flow as plain calls,
    for XLA to partition. When such a call or a `shard_map` runs, each of its bodies is first replaced by
    `wrap_body(body)`.
    """
    if jaxpr.constvars:
        raise ValueError("import_jaxpr needs a jaxpr without consts: make them leading inputs")
    importer = _JaxprImporter(wrap_body, platform, for_sharding, matmul)
    inputs = [importer.builder.input(physical_shape(var.aval), physical_dtype(var.aval)) for var in jaxpr.invars]
    return importer.builder.graph(importer.inline(jaxpr, inputs))


class _JaxprImporter:
    """The state of one import."""

    def __init__(
        self, wrap_body: WrapBody | None, platform: str = "cpu", for_sharding: bool = False, matmul: Matmul = "auto"
    ) -> None:
        self.builder = Builder()
        self.wrap_body, self.platform, self.for_sharding = wrap_body, platform, for_sharding
        self.matmul: Matmul = matmul
        self.is_in_a_loop = False
        self.serials: Iterator[int] = count()
        self.describer = Describer()
        self._sources = SourceFinder()
        self._arrays: dict[int, tuple[Any, int]] = {}

    def nested(self) -> "_JaxprImporter":
        inner = copy.copy(self)
        inner.builder, inner._arrays = Builder(), {}
        return inner

    def inline(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        ids = {var: self._array(value, var.aval) for var, value in zip(jaxpr.constvars, consts, strict=True)}
        ids.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            return self._array(atom.val, atom.aval) if isinstance(atom, Literal) else ids[atom]

        enclosing = self.builder.source
        for eqn in jaxpr.eqns:
            self.builder.source = self._sources.within(eqn, enclosing)
            results = self._equation(Equation(self, eqn, tuple(map(read, eqn.invars)), jaxpr))
            ids.update(zip(eqn.outvars, results, strict=True))
        self.builder.source = enclosing
        return [read(atom) for atom in jaxpr.outvars]

    def _array(self, value: Any, aval: Any) -> int:
        if not physical_shape(aval):
            return import_constant(self, value, aval)
        if id(value) not in self._arrays:
            # The value is kept too, so that no other object can take its id.
            self._arrays[id(value)] = value, import_constant(self, value, aval)
        return self._arrays[id(value)][1]

    def _equation(self, equation: Equation) -> Sequence[int]:
        try:
            results = self._apply_rule(equation)
        except Inexpressible as reason:
            return import_opaque(equation, str(reason))
        except CompileError:
            raise
        except Exception as error:
            sources = (self.builder.source,) if self.builder.source else ()
            problem = f"{type(error).__name__}: {error}"
            raise CompileError(f"the rule for {equation.name} failed: {problem}", sources) from error
        return [results] if isinstance(results, int) else results

    def _apply_rule(self, equation: Equation) -> int | Sequence[int]:
        if is_defined_by_a_library(equation):
            return inline_lowering(equation)
        if equation.name in TRANSPARENT_RULES:
            return TRANSPARENT_RULES[equation.name](self.builder, equation)
        if (branch := control_flow.branch_for_platform(equation)) is not None:
            return self.inline(branch, equation.operands[1:])
        eqn = equation.eqn
        rules = COMPLEX_RULES if any(is_complex(atom.aval) for atom in (*eqn.invars, *eqn.outvars)) else ARRAY_RULES
        if not any(equation.name in known for known in (rules, LIBRARY, FREE)):
            return inline_lowering(equation)
        results = [(physical_shape(var.aval), physical_dtype(var.aval)) for var in equation.eqn.outvars]
        for dtype in (*(self.builder[operand].dtype for operand in equation.operands), *(d for _, d in results)):
            if dtype.kind == "foreign":
                raise Inexpressible(f"kernels do not handle {dtype.name} values")
        if equation.name in control_flow.RULES and not self.for_sharding:
            return self._control_flow(equation)
        if self.is_in_a_loop and self.matmul != "xla" and (ids := written_out(equation)) is not None:
            return ids
        if equation.name in _SHARED_WITH_XLA and rules is ARRAY_RULES and not self.for_sharding:
            return _SHARED_WITH_XLA[equation.name](self.builder, equation)
        if equation.name not in rules:
            raise Inexpressible(f"there is no rule for {equation.name}")
        if all(0 in shape for shape, _ in results):
            return [self.builder.constant(0, shape, dtype) for shape, dtype in results]
        return rules[equation.name](self.builder, equation)

    def _control_flow(self, equation: Equation) -> int | Sequence[int]:
        outside, self.is_in_a_loop = self.is_in_a_loop, self.is_in_a_loop or equation.name != "cond"
        try:
            return control_flow.RULES[equation.name](self.builder, equation)
        finally:
            self.is_in_a_loop = outside

    def scalar_graph(self, jaxpr: Any, dtypes: Sequence[DType]) -> Graph:
        inner = _JaxprImporter(None)
        inputs = [inner.builder.input((), dtype) for dtype in dtypes]
        graph = graph_of_parts(inner, jaxpr, inputs)
        for node in graph.nodes:
            if not isinstance(node, Input | Constant | Map) or node.shape:
                found = node.primitive if isinstance(node, Call) else "an array"
                raise Inexpressible(f"its combining function uses {found}, not only scalar arithmetic")
        return graph
