"""Tells a call's static arguments from the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from fusetrace import compat

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class StaticArguments:
    positions: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], jax_options: Mapping[str, Any]) -> StaticArguments:
        """Those that `jax.jit(fn, **jax_options)` has."""
        positions, names = jax_options.get("static_argnums"), jax_options.get("static_argnames")
        return cls(*compat.static_arguments(compat.jax_jit(fn, static_argnums=positions, static_argnames=names)))

    def map_others(self, change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._map(lambda _, value: value, change, args, kwargs)

    def blanked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """With None for each static argument, so that the others keep their positions."""
        return self._map(lambda *_: None, lambda value: value, args, kwargs)

    def restored(self, blanked: Arguments, originals: Arguments) -> Arguments:
        args, kwargs = originals
        return self._map(lambda key, _: kwargs[key] if isinstance(key, str) else args[key], lambda v: v, *blanked)

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """Equal for calls whose static arguments are equal and of the same types."""
        args, kwargs = self._map(lambda _, value: (type(value), value), lambda _: None, args, kwargs)
        try:
            return frozenset((*enumerate(args), *kwargs.items()))
        except TypeError as error:
            raise ValueError(f"static arguments must be hashable, and one is not: {error}") from None

    def _map(
        self,
        if_static: Callable[[int | str, Any], Any],
        otherwise: Callable[[Any], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Arguments:
        static = {*self.names, *(position + len(args) if position < 0 else position for position in self.positions)}
        return (
            tuple(if_static(key, value) if key in static else otherwise(value) for key, value in enumerate(args)),
            {key: if_static(key, value) if key in static else otherwise(value) for key, value in kwargs.items()},
        )
