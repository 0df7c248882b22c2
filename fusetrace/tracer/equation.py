"""What a rule is given: one equation, with its operands already in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import DType
from fusetrace.ir.nodes import Graph, Matmul, Shape
from fusetrace.tracer.avals import physical_dtype, physical_shape
from fusetrace.tracer.describe import Describer
from fusetrace.tracer.rebind import WrapBody


class Inexpressible(Exception):
    """Raised by a rule that has no graph for this equation. The message is the fallback's reason."""


class Importer(Protocol):
    """What a rule may ask of the import that it is part of."""

    builder: Builder
    wrap_body: WrapBody | None
    platform: str
    matmul: Matmul
    serials: Iterator[int]
    describer: Describer

    def nested(self) -> Importer:
        """An importer for the body of a loop or a branch, whose calls are numbered together with this one's."""

    def inline(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        """Adds the equations of an open or closed jaxpr, and gives the ids of its outputs."""

    def scalar_graph(self, jaxpr: Any, dtypes: Sequence[DType]) -> Graph:
        """The graph of a reduction's or a scatter's combining function: scalar inputs, constants and maps.

        A complex argument or result is two of the graph's, and has two of the `dtypes`.
        """


@dataclass(frozen=True)
class Equation:
    importer: Importer
    eqn: Any
    operands: tuple[int, ...]
    jaxpr: Any = None
    """The one that holds the equation."""

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        params: Mapping[str, Any] = self.eqn.params
        return params

    @property
    def shape(self) -> Shape:
        """The shape of the first result in the graph."""
        return physical_shape(self.eqn.outvars[0].aval)

    @property
    def dtype(self) -> DType:
        return physical_dtype(self.eqn.outvars[0].aval)

    @property
    def logical_shape(self) -> Shape:
        """The shape of the first result as JAX sees it, which leaves out the words of a key."""
        return tuple(int(extent) for extent in self.eqn.outvars[0].aval.shape)

    def operand_aval(self, position: int) -> Any:
        return self.eqn.invars[position].aval

    def decompose(self, function: Callable[..., Any], operands: Sequence[int]) -> list[int]:
        """The results of a JAX function of the operands, traced under the equation's own settings."""
        nodes = [self.importer.builder[operand] for operand in operands]
        with self.eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(node.shape, node.dtype.numpy) for node in nodes))
        return self.importer.inline(jaxpr, operands)


Rule = Callable[[Builder, Equation], int | Sequence[int]]
"""Adds the nodes of an equation, and gives the id of each result."""
