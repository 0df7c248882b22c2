"""Writes a jaxpr as Python functions that bind the same primitives. Calls are inlined, as the tracer inlines them."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from fusetrace import compat
from fusetrace.compat import Jaxpr, manual_axes
from fusetrace.frontend.repro import expressions, helpers
from fusetrace.frontend.repro.expressions import Expressions, Unprintable, comment, holds_numbers
from fusetrace.ir.nodes import Source
from fusetrace.tracer.avals import HANDLE, is_key, physical_dtype, physical_shape
from fusetrace.tracer.equation import Equation, Inexpressible
from fusetrace.tracer.opaque import FREE, LIBRARY
from fusetrace.tracer.rules import TRANSPARENT_RULES
from fusetrace.tracer.sources import SourceFinder

_CHANGE_THE_TYPE = ("random_wrap", "random_unwrap")
_NOT_IN_ANOTHER_PROCESS = ("callbacks", "foreign custom calls")
_UNUSED_PARAMS = ("computation", "sharding", "out_sharding")
"""Without them, an equation imports as the same nodes."""


class Writer:
    """The functions and constants of one script."""

    def __init__(self) -> None:
        self.expressions = Expressions()
        self.functions: list[str] = []
        self.constants: list[str] = []
        self.helpers: dict[Callable[..., Any], None] = {}
        self.device_count = 1
        self.has_64_bits = False
        self._numbers = itertools.count()
        self._sources = SourceFinder()
        self._constant_names: dict[int, tuple[Any, str]] = {}
        self._lines: list[str] = []
        self._source: Source | None = None
        self._in_shard_map = False

    def define(self, jaxpr: Jaxpr, name: str = "") -> str:
        """Adds a function that gives the list of the jaxpr's outputs, and returns its name."""
        name = name or f"body_{next(self._numbers)}"
        enclosing = self._lines, self._source
        self._lines, self._source = [], None
        try:
            parameters = [self._variable(var.aval) for var in _invars(jaxpr)]
            outputs = self.inline(jaxpr, parameters)
            body = "".join(f"\n    {line}" for line in (*self._lines, f"return {_listed(outputs)}"))
            self.functions.append(f"def {name}({', '.join(parameters)}):{body}")
        finally:
            self._lines, self._source = enclosing
        return name

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        """As the tracer's importer does, with expressions for node ids, so that its rules find each callee."""
        jaxpr, consts = compat.open_jaxpr(jaxpr)
        known = [self._constant(value, var.aval) for value, var in zip(consts, jaxpr.invars, strict=False)]
        names: dict[Any, str] = dict(zip(jaxpr.invars, [*known, *arguments], strict=True))

        def read(atom: Any) -> str:
            if not isinstance(atom, Literal):
                return names[atom]
            if is_key(atom.aval) or cast(Any, atom.aval).shape:
                return self._constant(atom.val, atom.aval)
            return expressions.scalar(atom.val, cast(Any, atom.aval).dtype)

        for eqn in jaxpr.eqns:
            if (source := self._sources.find(eqn)) and source != self._source:
                self._source = source
                # Neither the folder nor the line's text, which may be private.
                self._lines.append(comment(f"{os.path.basename(source.file)}:{source.line}, in {source.function}"))
            names.update(zip(eqn.outvars, self._equation(eqn, [read(atom) for atom in eqn.invars]), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _variable(self, aval: Any) -> str:
        self.has_64_bits |= physical_dtype(aval).name in ("float64", "int64", "uint64")
        return f"v{next(self._numbers)}"

    def _constant(self, value: Any, aval: Any) -> str:
        """Other numbers of the same type. To the compiler it matters only whether they are all equal, and 0 or 1."""
        if id(value) not in self._constant_names:
            text = expressions.made_up(aval, len(self.constants))
            if holds_numbers(aval) and not is_key(aval):
                array = np.asarray(value)
                if array.size and (array == array.flat[0]).all():
                    fill = int(array.flat[0] == 1) if array.flat[0] in (0, 1) else 2
                    text = f"np.full({array.shape}, {fill}, {aval.dtype.name!a})"
            name = self._variable(aval)
            self.constants.append(f"{name} = {text}")
            self._constant_names[id(value)] = value, name  # The value is kept, so that nothing else takes its id.
        return self._constant_names[id(value)][1]

    def _equation(self, eqn: Any, operands: list[str]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name == "remat2":
            return self._checkpoint(eqn, operands)
        if name in TRANSPARENT_RULES and name not in _CHANGE_THE_TYPE and not (name == "pvary" and self._in_shard_map):
            try:
                results = TRANSPARENT_RULES[name](cast(Any, None), Equation(cast(Any, self), eqn, cast(Any, operands)))
                return [results] if isinstance(results, str) else cast(Sequence[Any], results)
            except Inexpressible:
                pass
        try:
            call = self._call(eqn, operands)
        except Unprintable:
            return self._stand_in(eqn, operands)
        is_legacy = name.startswith("random_") and compat.uses_legacy_threefry(eqn)
        self._lines += ["with jax.threefry_partitionable(False):"] * is_legacy
        return self._assign([var.aval for var in eqn.outvars], call, eqn.primitive.multiple_results, "    " * is_legacy)

    def _assign(self, avals: Sequence[Any], call: str, is_list: bool, indent: str = "") -> list[str]:
        results = [self._variable(aval) for aval in avals]
        types = ", ".join(f"{physical_dtype(aval).name}{list(physical_shape(aval))}" for aval in avals)
        self._lines.append(f"{indent}{_listed(results) if is_list else results[0]} = {call}  # {types}".rstrip(" #"))
        return results

    def _call(self, eqn: Any, operands: list[str]) -> str:
        name = eqn.primitive.name
        has_handle = any(physical_dtype(atom.aval) == HANDLE for atom in (*eqn.invars, *eqn.outvars))
        lacks_its_axis = LIBRARY.get(name) == "collectives" and not self._in_shard_map and _names_an_axis(eqn)
        if has_handle or lacks_its_axis or LIBRARY.get(name) in _NOT_IN_ANOTHER_PROCESS:
            raise Unprintable
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "shard_map":
            return self._shard_map(eqn, operands)
        primitive = self.expressions.of(eqn.primitive)
        given = {key: "None" for key in _UNUSED_PARAMS if name not in FREE} | self._bodies(eqn, operands)
        params = [f"{key}={given.get(key) or self._param(value)}" for key, value in eqn.params.items()]
        return f"{primitive}.bind({', '.join([*operands, *params])})"

    def _param(self, value: Any) -> str:
        if not hasattr(value, "eqns"):
            return self.expressions.of(value)
        if not all(holds_numbers(var.aval) for var in _invars(value)):
            raise Unprintable
        return self._traced(value, [expressions.physical_type(var.aval) for var in _invars(value)])

    def _traced(self, jaxpr: Jaxpr, arguments: Sequence[str]) -> str:
        opened = "" if isinstance(jaxpr, ClosedJaxpr) else ".jaxpr"
        return f"jax.make_jaxpr({self.define(jaxpr)})({', '.join(arguments)}){opened}"

    def _bodies(self, eqn: Any, operands: list[str]) -> dict[str, str]:
        """Traced on the operands themselves, whose types inside `shard_map` say more than a shape and a dtype."""
        params = eqn.params
        if eqn.primitive.name == "cond":
            return {"branches": f"({''.join(f'{self._traced(each, operands[1:])}, ' for each in params['branches'])})"}
        if eqn.primitive.name == "while":
            test_end = params["cond_nconsts"]
            carry = operands[test_end + params["body_nconsts"] :]
            return {
                "cond_jaxpr": self._traced(params["cond_jaxpr"], operands[:test_end] + carry),
                "body_jaxpr": self._traced(params["body_jaxpr"], operands[test_end:]),
            }
        return {}

    def _checkpoint(self, eqn: Any, operands: list[str]) -> Sequence[Any]:
        avals = [atom.aval for atom in eqn.invars]
        if eqn.params["differentiated"] and operands and all(map(holds_numbers, avals)):
            barrier = f"{self._helper(helpers.checkpoint_barrier)}({_listed(operands)}, {eqn.params['prevent_cse']})"
            operands = self._assign(avals, barrier, is_list=True)
        return self.inline(eqn.params["jaxpr"], operands)

    def _scan(self, eqn: Any, operands: list[str]) -> str:
        fixed, carried = compat.scan_counts(eqn)
        groups = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        options = [f"{key}={int(eqn.params[key])}" for key in ("length", "unroll")]
        arguments = [self.define(eqn.params["jaxpr"]), *map(_listed, groups), *options]
        return f"{self._helper(helpers.scan)}({', '.join(arguments)}, reverse={bool(eqn.params['reverse'])})"

    def _shard_map(self, eqn: Any, operands: list[str]) -> str:
        params, of = eqn.params, self.expressions.of
        options = {
            "in_specs": of(tuple(params["in_specs"])),
            "out_specs": of(list(params["out_specs"])),
            "axis_names": of(manual_axes(eqn)),
            "check_vma": of(params["check_vma"]),
        }
        if not self._in_shard_map:
            mesh = params["mesh"]
            options["mesh"] = f"{self._helper(helpers.mesh)}({of(tuple(mesh.axis_sizes))}, {of(mesh.axis_names)})"
            self.device_count = max(self.device_count, mesh.size)
        enclosing, self._in_shard_map = self._in_shard_map, True
        body = self.define(params["jaxpr"])
        self._in_shard_map = enclosing
        return f"jax.shard_map({body}, {', '.join(map('='.join, options.items()))})({', '.join(operands)})"

    def _stand_in(self, eqn: Any, operands: list[str]) -> list[str]:
        """Something that the compiler cannot see through either, with the same operands and types."""
        self._lines.append(comment(f"In place of {eqn.primitive.name}:"))
        given, avals = [atom.aval for atom in eqn.invars], [var.aval for var in eqn.outvars]
        if eqn.primitive.name in FREE and list(map(physical_shape, given)) == list(map(physical_shape, avals)):
            return self._assign(avals, f"lax.optimization_barrier({_listed(operands)})", is_list=True)
        arrays = [
            f"jax.random.key_data({operand})" if is_key(aval) else operand
            for operand, aval in zip(operands, given, strict=True)
            if holds_numbers(aval)
        ]
        wanted = list(filter(holds_numbers, avals))
        arguments = [_listed(arrays), _listed([expressions.physical_type(aval) for aval in wanted])]
        arguments += ["has_effects=True"] * any(type(each).__name__ != "NamedAxisEffect" for each in eqn.effects)
        made = iter(self._assign(wanted, f"{self._helper(helpers.stand_in)}({', '.join(arguments)})", is_list=True))
        return [expressions.logical(next(made), a) if holds_numbers(a) else expressions.made_up(a, 0) for a in avals]

    def _helper(self, function: Callable[..., Any]) -> str:
        self.helpers[function] = None
        return function.__name__


def _invars(jaxpr: Jaxpr) -> list[Any]:
    """Those that its caller gives."""
    opened, consts = compat.open_jaxpr(jaxpr)
    return list(opened.invars[len(consts) :])


def _names_an_axis(eqn: Any) -> bool:
    """Under `vmap`, a collective has positions in place of names, and is an ordinary reduction."""
    return not all(isinstance(axis, int) for axis in jax.tree.leaves(eqn.params.get("axes", "named")))


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
