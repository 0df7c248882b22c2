"""Stages a jaxpr for several devices: its own equations, and a `Region` for each stretch between library calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from jax.extend import core

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.compilation.compiler import refuse_fallbacks, trace_graph
from fusetrace.frontend.primitives.jaxprs import inline_calls, last_uses, piece_of, variables
from fusetrace.frontend.sharding.partition import Placement, Region
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Call, Constant, Graph, Input, Iota, View
from fusetrace.tracer.avals import as_logical, as_physical

# Constants are split on demand, by recursion. The rest of a longer chain is treated as data, to bound the depth.
_LONGEST_CONSTANT_CHAIN = 60


def run_sharded(jaxpr: Jaxpr, args: Sequence[Any], placement: Placement) -> list[Any]:
    """The results of a closed jaxpr, for use while JAX lowers a program for several devices."""
    flat, consts = inline_calls(jaxpr)
    return _Stager(flat, [*consts, *args], placement).run()


class _Stager:
    """Views and constants are never stored: each region or library call that reads one computes it again."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Any], placement: Placement) -> None:
        self.jaxpr, self.placement = jaxpr, placement
        self.stored = dict(zip(jaxpr.invars, args, strict=True))
        self.pieces = [piece_of(jaxpr, [eqn], eqn.outvars) for eqn in jaxpr.eqns]
        self.graphs = [self._trace(piece) for piece in self.pieces]
        self.made_at = {var: position for position, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self.staged: dict[tuple[int, ...], tuple[list[Any], Sequence[Any]]] = {}
        """The operands and results of what XLA has been given. It would move a view twice if it were given it twice."""

    def run(self) -> list[Any]:
        last_use = self._last_uses_through_views()
        waiting: list[core.Var] = []
        for position, graph in enumerate(self.graphs):
            if _needs_jax(graph):
                if not all(_is_view(self.graphs[needed]) for needed in self._missing(self.pieces[position].invars)):
                    outputs = [var for var in waiting if last_use.get(var, -1) >= position]
                    self._run_region(outputs, self.pieces[position])
                    waiting.clear()
                self._run_in_jax(self.pieces[position], graph)
            elif not _is_view(graph):
                waiting.extend(self.pieces[position].outvars)
        if outputs := [var for var in variables(self.jaxpr.outvars) if var not in self.stored]:
            self._run_region(outputs)
        return [self.stored[atom] if isinstance(atom, core.Var) else atom.val for atom in self.jaxpr.outvars]

    def _trace(self, piece: Jaxpr) -> Graph:
        platform = "cuda" if self.placement.backend.startswith("cuda") else "cpu"
        return trace_graph(piece, self.placement.options, platform, for_sharding=True)

    def _last_uses_through_views(self) -> dict[core.Var, int]:
        last_use = last_uses(self.jaxpr)
        for piece, graph in zip(reversed(self.pieces), reversed(self.graphs), strict=True):
            if _is_view(graph):
                for var in piece.invars:
                    last_use[var] = max(last_use.get(reader, -1) for reader in (var, *piece.outvars))
        return last_use

    def _missing(self, wanted: Iterable[core.Var]) -> list[int]:
        """The positions of the equations that lead from stored values to the wanted ones."""
        found: set[int] = set()
        pending = list(wanted)
        while pending:
            var = pending.pop()
            if var not in self.stored and self.made_at[var] not in found:
                found.add(self.made_at[var])
                pending.extend(self.pieces[self.made_at[var]].invars)
        return sorted(found)

    def _stage_missing(self, wanted: Sequence[core.Var]) -> tuple[Jaxpr, dict[core.Var, Any]]:
        """Gives XLA the missing equations. Returns them as a jaxpr that outputs all it defines, and every value."""
        positions = self._missing(wanted)
        eqns = [self.jaxpr.eqns[position] for position in positions]
        piece = piece_of(self.jaxpr, eqns, [var for eqn in eqns for var in eqn.outvars])
        values = {var: self.stored[var] for var in piece.invars}
        for position in positions:
            one = self.pieces[position]
            operands = [values[var] for var in one.invars]
            key = (position, *map(id, operands))
            if key not in self.staged:
                self.staged[key] = operands, core.jaxpr_as_fun(compat.close_jaxpr(one))(*operands)
            values.update(zip(one.outvars, self.staged[key][1], strict=True))
        return piece, values

    def _run_in_jax(self, piece: Jaxpr, graph: Graph) -> None:
        refuse_fallbacks(graph.nodes, self.placement.options)
        _, views = self._stage_missing(piece.invars)
        operands = [as_physical(views[var] if var in views else self.stored[var]) for var in piece.invars]
        self._store(piece.outvars, interpret(graph, operands))

    def _run_region(self, outputs: Sequence[core.Var], reader: Jaxpr | None = None) -> None:
        """Stores the outputs. `reader` is the equation that comes next."""
        piece, xla_values = self._stage_missing(outputs)
        if reader and reader.eqns[0].primitive.name == "sharding_constraint" and reader.invars[0] in xla_values:
            # XLA imposes a constraint on the very op that makes its operand, and must not find ours in between.
            (constrained,) = reader.invars
            (xla_values[constrained],) = core.jaxpr_as_fun(compat.close_jaxpr(reader))(xla_values[constrained])
        graph = self._trace(piece)
        node_of = dict(zip(xla_values, [*range(len(piece.invars)), *graph.outputs], strict=True))
        constants = _constant_nodes(graph)
        wanted = tuple(dict.fromkeys(node_of[var] for var in outputs))
        observed: dict[int, core.Var] = {}
        for var, node_id in node_of.items():
            if node_id not in constants or node_id in wanted:
                observed.setdefault(node_id, var)
        names = {
            node_id: "input" if isinstance(graph[node_id], Input) else self.jaxpr.eqns[self.made_at[var]].primitive.name
            for node_id, var in observed.items()
        }
        region = Region(self.jaxpr, replace(graph, outputs=wanted), names, constants, self.placement)
        results = dict(
            zip(wanted, region.run([as_physical(xla_values[var]) for var in observed.values()]), strict=True)
        )
        self._store(outputs, [results[node_of[var]] for var in outputs])

    def _store(self, outputs: Sequence[core.Var], values: Sequence[Any]) -> None:
        """The equations that read these are bound again, so each value gets the very type that it was traced with."""
        for var, value in zip(outputs, values, strict=True):
            self.stored[var] = as_logical(value, var.aval)


def _needs_jax(graph: Graph) -> bool:
    return any(node.dtype.kind == "foreign" or isinstance(node, Call) for node in graph.nodes)


def _is_view(graph: Graph) -> bool:
    return not _needs_jax(graph) and all(isinstance(node, Input | Constant | Iota | View) for node in graph.nodes)


def _constant_nodes(graph: Graph) -> frozenset[int]:
    depth: dict[int, int] = {}
    for node_id, node in enumerate(graph.nodes):
        if not isinstance(node, Input) and all(operand in depth for operand in node.operands):
            chain = 1 + max((depth[operand] for operand in node.operands), default=0)
            if chain <= _LONGEST_CONSTANT_CHAIN:
                depth[node_id] = chain
    return frozenset(depth)
