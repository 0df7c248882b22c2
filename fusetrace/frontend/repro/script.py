"""Puts a script together: its imports and settings, the program, made-up arguments, and a check."""

import collections
import inspect
import math
from typing import Any

import jax

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.strided import strided_p
from fusetrace.frontend.repro import expressions, helpers
from fusetrace.frontend.repro.equations import Writer
from fusetrace.ir.target import Target, constructor_text
from fusetrace.tracer.avals import is_key, physical_shape
from fusetrace.version import __version__

_MOST_ELEMENTS_TO_RUN = 1 << 28

_INTRODUCTION = '''"""Reproduces a compilation by fusetrace. The arguments and the constant arrays are made up."""'''
_CHECK = """\
if __name__ == "__main__":
    lowered = ft.jit(fn, {options}).lower(*args)
    print(lowered)
    check(fn, *args, {options}, fallback="allow" if lowered.fallbacks else "error")
    print("The results agree with JAX's.")"""
_COMPILE = """\
if __name__ == "__main__":
    # The arguments are too large to make up, so this only compiles.
    lowered = ft.jit(fn, {options}).lower(*args)
    print(lowered)
    ft.jit(fn, {options}, fallback="allow" if lowered.fallbacks else "error").lower(*args).compile()"""


def repro_script(jaxpr: Jaxpr, options: Options, target: Target) -> str:
    """The text of a script that needs only fusetrace and this version of JAX. It is all ASCII."""
    whole, _ = compat.open_jaxpr(jaxpr)
    runs = sum(math.prod(physical_shape(var.aval)) for var in whole.invars) <= _MOST_ELEMENTS_TO_RUN
    whole, strides = _with_strided_arguments(whole) if runs else (whole, {})
    writer = Writer()
    writer.define(whole, "fn")
    args = [
        expressions.made_up(var.aval, seed, strides.get(var))
        if runs or is_key(var.aval) or not expressions.holds_numbers(var.aval)
        else expressions.physical_type(var.aval)
        for seed, var in enumerate(whole.invars)
    ]
    data = [
        *writer.constants,
        "args = [" + "".join(f"\n    {arg}," for arg in args) + "\n]",
        f"target = ft.{constructor_text(target)}",
    ]
    jit_options = "target=target" + ", backend='emulator'" * (options.backend == "emulator")
    jit_options += f", matmul={options.matmul!r}" * (options.matmul != "auto")
    parts = [
        "\n".join(_heading(whole, options, writer, runs)),
        *(inspect.getsource(helper).rstrip() for helper in writer.helpers),
        *writer.functions,
        "\n".join(data),
        (_CHECK if runs else _COMPILE).format(options=jit_options),
    ]
    return "\n\n\n".join(parts) + "\n"


def _heading(jaxpr: Jaxpr, options: Options, writer: Writer, runs: bool) -> list[str]:
    lines = [
        _INTRODUCTION,
        "",
        expressions.comment(f"Made from the function {jaxpr.debug_info.func_name}"),
        f"# with fusetrace {__version__} and jax {jax.__version__}, whose primitives it binds.",
        *["# The function had a pipeline of its own, which is not in this script."] * (options.pipeline is not None),
        "",
        *["from typing import Any"] * bool(writer.helpers),
        *(f"import {module}" for module in sorted(writer.expressions.modules | {"jax"})),
        "import numpy as np",
        "from jax import lax",
        *["from jax.experimental import io_callback"] * (helpers.stand_in in writer.helpers),
        "",
        "import fusetrace as ft",
        f"from fusetrace.testing import RandomArray{', check' * runs}",
    ]
    settings = [
        *['jax.config.update("jax_enable_x64", True)'] * (writer.has_64_bits or jax.config.values["jax_enable_x64"]),
        *['if __name__ == "__main__":', f'    jax.config.update("jax_num_cpu_devices", {writer.device_count})']
        * (writer.device_count > 1),
    ]
    return [*lines, "", *settings] if settings else lines


def _with_strided_arguments(jaxpr: Jaxpr) -> tuple[Jaxpr, dict[Any, tuple[int, ...]]]:
    """The jaxpr that takes each strided array itself in place of its span, and the strides of those inputs."""
    uses = collections.Counter(id(atom) for eqn in jaxpr.eqns for atom in eqn.invars)
    uses.update(map(id, jaxpr.outvars))
    spans = {id(var) for var in jaxpr.invars if uses[id(var)] == 1}
    views = {id(eqn.invars[0]): eqn for eqn in jaxpr.eqns if eqn.primitive is strided_p and id(eqn.invars[0]) in spans}
    inputs = [views[id(var)].outvars[0] if id(var) in views else var for var in jaxpr.invars]
    others = [eqn for eqn in jaxpr.eqns if eqn.primitive is not strided_p or id(eqn.invars[0]) not in views]
    return jaxpr.replace(invars=inputs, eqns=others), {eqn.outvars[0]: eqn.params["strides"] for eqn in views.values()}
