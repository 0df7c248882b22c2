"""Cutting jaxprs into pieces, and flattening their calls."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.tracer import calls
from fusetrace.tracer.equation import Equation
from fusetrace.tracer.sources import SourceFinder

# Equations that XLA is to shard are flattened without a checkpoint's barrier, which needs a graph to stand in.
INLINED = {name: rule for name, rule in calls.RULES.items() if rule in (calls.call, calls.linear_solve)} | {
    "remat2": calls.call
}
"""The primitives that the tracer replaces by the equations of a jaxpr."""


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """The atoms that are not literals, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def last_uses(jaxpr: Jaxpr) -> dict[core.Var, int]:
    """For each variable that is read, the position of the last equation to read it. Outputs come after them all."""
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {var: position for position, atoms in enumerate(readers) for var in variables(atoms)}


def piece_of(whole: Jaxpr, eqns: Sequence[core.JaxprEqn], outputs: Sequence[core.Var]) -> Jaxpr:
    """An open jaxpr of some equations of `whole`. Its inputs are the variables that they read and do not define."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    inputs = [var for var in variables(atom for eqn in eqns for atom in eqn.invars) if var not in defined]
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return core.Jaxpr([], inputs, outputs, eqns, effects, whole.debug_info.with_unknown_names())


def inline_calls(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """An open jaxpr without nested calls, and the values of the constants that have become its leading inputs."""
    whole, consts = compat.open_jaxpr(jaxpr)
    inliner = _Inliner()
    outputs = inliner.inline(whole, whole.invars)
    inputs = [*inliner.consts, *whole.invars]
    flat = core.Jaxpr([], inputs, outputs, inliner.eqns, whole.effects, whole.debug_info.with_unknown_names())
    return flat, [*inliner.consts.values(), *consts]


class _Inliner:
    """Stands in for the tracer's importer, with atoms for node ids, so that the tracer's rules find each callee."""

    def __init__(self) -> None:
        self.eqns: list[core.JaxprEqn] = []
        self.consts: dict[core.Var, Any] = {}
        self._call_site: Any = None
        self._sources = SourceFinder()

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, consts = compat.open_jaxpr(jaxpr)
        const_vars = [core.Var(var.aval) for var in jaxpr.invars[: len(consts)]]
        self.consts.update(zip(const_vars, consts, strict=True))
        renamed = dict(zip(jaxpr.invars, [*const_vars, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [renamed[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        enclosing = self._call_site
        for eqn in jaxpr.eqns:
            # Equations inside jitted helpers may have no source of their own.
            self._call_site = eqn.source_info if self._sources.find(eqn) or enclosing is None else enclosing
            if enclosing is not None:
                self._call_site = self._call_site.replace(name_stack=enclosing.name_stack + eqn.source_info.name_stack)
            results: Any
            if eqn.primitive.name in INLINED:
                equation = Equation(cast(Any, self), eqn, tuple(read(eqn.invars)))
                results = INLINED[eqn.primitive.name](cast(Any, None), equation)
            else:
                results = [core.Var(var.aval) for var in eqn.outvars]
                self.eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results, source_info=self._call_site))
            renamed.update(zip(eqn.outvars, results, strict=True))
        self._call_site = enclosing
        return read(jaxpr.outvars)
