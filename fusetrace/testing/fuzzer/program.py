"""A generated program. It runs by executing its own source, so what is printed is exactly what was tested."""

import functools
import linecache
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from fusetrace.frontend.stages.lowered import Lowered
from fusetrace.ir.nodes import Matmul
from fusetrace.ir.target import Target, constructor_text
from fusetrace.testing.checker.checking import check_and_lower
from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.pipelines import random_pipeline

IMPORTS = """\
import jax
import jax.numpy as jnp
from jax import lax

from fusetrace import Target
from fusetrace.testing import RandomArray, check, random_pipeline
"""


@dataclass(frozen=True)
class Value:
    """A variable: an argument if it has an array, and otherwise the result of an expression."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    expression: str = ""
    array: RandomArray | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_complex(self) -> bool:
        return "complex" in self.dtype

    @property
    def operands(self) -> list[str]:
        return re.findall(r"\bv\d+\b", self.expression)


@dataclass(frozen=True)
class Program:
    """A function, its arguments and the GPU to schedule it for. `str` and `repr` give a script that checks it."""

    values: tuple[Value, ...]
    outputs: tuple[str, ...]
    gradient: bool = False
    """Whether the function is the value and gradient of a loss made from the outputs."""
    target: Target | None = None
    x64: bool = False
    pipeline_seed: int | None = None
    """That of the `random_pipeline` which compiles it, in place of the default one."""
    donating: bool = False
    """Whether arguments are donated where a result can take their place."""
    matmul: Matmul = "auto"

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.values if value.array]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(value.array.make() for value in self.values if value.array)

    @property
    def donated(self) -> tuple[int, ...]:
        """The positions of row-major arguments, each with an output of its own shape and type."""
        if not self.donating or self.gradient:
            return ()
        free = [(value.shape, value.dtype) for value in self.values if value.name in self.outputs]
        positions = []
        for position, value in enumerate(self.inputs):
            if value.array and value.array.strides is None and (value.shape, value.dtype) in free:
                free.remove((value.shape, value.dtype))
                positions.append(position)
        return tuple(positions)

    @functools.cached_property
    def fn(self) -> Callable[..., Any]:
        """The function. If `x64` is set, call it under `jax.enable_x64(True)`."""
        source = self._definitions()
        filename = f"<program {zlib.crc32(source.encode()):08x}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        namespace: dict[str, Any] = {}
        exec(compile(source, filename, "exec"), namespace)
        fn: Callable[..., Any] = namespace["fn"]
        return fn

    def check(self) -> Lowered:
        """Raises if fusetrace fails on the program, falls back, or breaks the accuracy promise."""
        pipeline = None if self.pipeline_seed is None else random_pipeline(self.pipeline_seed)
        with jax.enable_x64(self.x64):
            return check_and_lower(
                self.fn,
                self.args,
                target=self.target,
                pipeline=pipeline,
                donate_argnums=self.donated,
                matmul=self.matmul,
            )

    def without_dead_code(self) -> "Program":
        live = set(self.outputs)
        for value in reversed(self.values):
            if value.name in live:
                live.update(value.operands)
        return replace(self, values=tuple(value for value in self.values if value.name in live))

    def __repr__(self) -> str:
        lines = [self._definitions(), ""]
        if self.x64:
            lines.append('jax.config.update("jax_enable_x64", True)')
        lines += [f"{value} = {value.array}.make()" for value in self.inputs]
        arguments = ["fn", *map(str, self.inputs)]
        if self.target:
            lines.append(f"target = {constructor_text(self.target)}")
            arguments.append("target=target")
        if self.pipeline_seed is not None:
            arguments.append(f"pipeline=random_pipeline({self.pipeline_seed})")
        if self.matmul != "auto":
            arguments.append(f"matmul={self.matmul!r}")
        if self.donated:
            arguments.append(f"donate_argnums={self.donated}")
        return "\n".join([*lines, f"check({', '.join(arguments)})\n"])

    def _definitions(self) -> str:
        parameters = ", ".join(map(str, self.inputs))
        lines = [IMPORTS, "", f"def {'forward' if self.gradient else 'fn'}({parameters}):"]
        lines += [f"    {v} = {v.expression}  # {v.dtype}{list(v.shape)}" for v in self.values if v.expression]
        lines.append(f"    return [{', '.join(self.outputs)}]\n")
        if self.gradient:
            floats = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
            has_complex = any(value.is_complex for value in self.values)
            term = "(y * y.conj()).real if jnp.iscomplexobj(y) else " * has_complex + "jnp.square(y.astype(float))"
            positions = tuple(position for position, value in enumerate(self.inputs) if value.dtype in floats)
            lines += [
                "\ndef loss(*args):",
                f"    return sum(jnp.sum({term}) for y in forward(*args))\n",
                f"\nfn = jax.value_and_grad(loss, {positions})\n",
            ]
        return "\n".join(lines)
