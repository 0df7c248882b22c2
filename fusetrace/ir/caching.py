"""Lets an immutable object compute a property, or its hash, only once."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Generic, TypeVar

ResultT = TypeVar("ResultT")


class computed_once(Generic[ResultT]):
    """Like `functools.cached_property`, which before Python 3.12 takes a lock that costs more than most of ours."""

    def __init__(self, compute: Callable[[Any], ResultT]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> ResultT:
        if instance is None:
            return self  # type: ignore[return-value]
        result = instance.__dict__[self._name] = self._compute(instance)
        return result


class HashedOnce:
    """Equality by fields, for a large dataclass with `eq=False` that is often a key."""

    @computed_once
    def _compared(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self) if each.compare)  # type: ignore[arg-type]

    @computed_once
    def _hash(self) -> int:
        return hash(self._compared)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._hash == other._hash and self._compared == other._compared

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields are pickled, since strings hash differently in another process."""
        return {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
