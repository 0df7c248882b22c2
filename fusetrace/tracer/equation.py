"""What a rule is given: one equation, with its operands already in the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import DType
from fusetrace.ir.nodes import Shape
from fusetrace.tracer.avals import physical_dtype, physical_shape

if TYPE_CHECKING:
    from fusetrace.tracer.importer import Importer


class Inexpressible(Exception):
    """Raised by a rule that has no graph for this equation. The message is the fallback's reason."""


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
