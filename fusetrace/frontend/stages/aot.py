"""JAX's ahead-of-time stages, with a cost analysis that sees inside our launches."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax

from fusetrace import compat
from fusetrace.frontend.primitives.call import left_to_xla, without_our_calls
from fusetrace.frontend.recursion import deeper_stack

_LAUNCH_BYTES = re.compile(r'custom_call_target="fusetrace_.*\bmoved_bytes = (\d+)')

Lower = Callable[[], jax.stages.Lowered]


class Traced(jax.stages.Traced):
    """What `trace` returns."""

    def __init__(self, traced: jax.stages.Traced) -> None:
        compat.copy_stage(traced, self)

    def lower(self, **options: Any) -> Any:
        lowered = LoweredInJax(compat.with_current_settings(functools.partial(super().lower, **options)))
        try:
            lowered._with_kernels()  # As in JAX, errors come now.
        except ValueError as error:
            # Our call asks to be told its devices, and JAX refuses that where the mesh is abstract and has none.
            if "AbstractMesh cannot be used" not in str(error):
                raise
            return jax.stages.Traced.lower(compat.with_jaxpr(self, without_our_calls(self.jaxpr)), **options)
        return lowered


class LoweredInJax(jax.stages.Lowered):
    """A `jax.stages.Lowered` that is filled in on first use, since lowering in JAX compiles our kernels."""

    def __init__(self, lower: Lower) -> None:
        self._lower = lower
        self._ours: jax.stages.Lowered | None = None
        self._plain: jax.stages.Lowered | None = None

    @deeper_stack
    def _with_kernels(self) -> jax.stages.Lowered:
        self._ours = self._ours or self._lower()
        return self._ours

    @deeper_stack
    def _without_kernels(self) -> jax.stages.Lowered:
        """The same function as XLA alone would run it."""
        if self._plain is None:
            with left_to_xla(True), warnings.catch_warnings(action="ignore"):  # The other lowering gives them.
                self._plain = self._lower()
        return self._plain

    def _either(self) -> jax.stages.Lowered:
        """For the types, which are the same in both, and should need no CUDA compiler."""
        return self._ours or self._without_kernels()

    def __getattr__(self, name: str) -> Any:
        """The fields of the base class, which its methods read."""
        if name not in compat.fields_of(jax.stages.Lowered):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._either() if name in ("args_info", "out_tree") else self._with_kernels(), name)

    @property
    def in_avals(self) -> Any:
        return self._either().in_avals

    @property
    def out_info(self) -> Any:
        return self._either().out_info

    @deeper_stack
    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """Compiles the kernels and the XLA program around them for this machine."""
        compiled = self._with_kernels().compile(*args, **kwargs)
        return Compiled(compiled, lambda: self._without_kernels().compile(*args, **kwargs))

    def cost_analysis(self) -> dict[str, float] | None:
        """That of `compile()`."""
        return self.compile().cost_analysis()


class Compiled(jax.stages.Compiled):
    """What `compile` returns."""

    def __init__(self, compiled: jax.stages.Compiled, without_kernels: Callable[[], jax.stages.Compiled]) -> None:
        compat.copy_stage(compiled, self)
        self._compile_without_kernels = without_kernels

    def cost_analysis(self) -> dict[str, float] | None:
        """The "flops", "transcendentals" and "bytes accessed" of one device, with each loop's body counted once.

        The bytes are those of our kernels and of what XLA runs between them. The arithmetic is XLA's count for the
        whole function, so that it means what it does under `jax.jit`.
        """
        cost: dict[str, float] | None = super().cost_analysis()
        launches = [int(count) for count in _LAUNCH_BYTES.findall(self.as_text() or "")]
        if cost is None or not launches:
            return cost
        arithmetic = self._compile_without_kernels().cost_analysis() or {}
        in_xla = cost["bytes accessed"] + len(launches)  # XLA counts a call that it does not know as -1 byte.
        return {
            "flops": arithmetic.get("flops", 0.0),
            "transcendentals": arithmetic.get("transcendentals", 0.0),
            "bytes accessed": in_xla + sum(launches),
        }
