"""Python expressions for the things in a jaxpr. Text always goes through `ascii`, and so stays text."""

import dataclasses
import enum
import math
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusetrace.compat import key_implementation
from fusetrace.ir.pairs import is_complex
from fusetrace.tracer.avals import FLOAT0, HANDLE, TOKEN, is_key, physical_dtype, physical_shape

_PUBLIC_MODULES = (
    "jax.lax",
    "jax.lax.linalg",
    "jax",
    "jax.sharding",
    "jax.extend.random",
    "jax.extend.core.primitives",
)
_PRIVATE_MODULES = ("jax._src.", "fusetrace.")


class Unprintable(Exception):
    """No expression gives this value in another process."""


class Expressions:
    """Remembers the modules that its expressions need."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._homes: dict[int, tuple[str, str]] = {}
        private = sorted(name for name in list(sys.modules) if name.startswith(_PRIVATE_MODULES))
        for module in (*_PUBLIC_MODULES, *private):
            for name, value in vars(sys.modules.get(module) or ModuleType("")).items():
                self._homes.setdefault(id(value), (module, name))

    def of(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str, bytes):
            return ascii(value)
        if type(value) is float:
            return _number(value)
        if type(value) is tuple:
            return f"({', '.join(map(self.of, value))}{',' * (len(value) == 1)})"
        if type(value) is list:
            return f"[{', '.join(map(self.of, value))}]"
        if type(value) is frozenset:
            return f"frozenset([{', '.join(sorted(map(self.of, value)))}])"
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return dtype(np.dtype(value))
        if isinstance(value, np.generic):
            return scalar(value, value.dtype)
        if isinstance(value, enum.Enum):
            return f"{self._global(type(value))}.{value.name}"
        if isinstance(value, jax.P):
            return f"jax.P({', '.join(map(self.of, value))})"
        if id(value) in self._homes:
            return self._global(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._construction(value, value._fields)
        if dataclasses.is_dataclass(value):
            return self._construction(value, [field.name for field in dataclasses.fields(value) if field.init])
        raise Unprintable

    def _construction(self, value: Any, fields: Any) -> str:
        arguments = ", ".join(f"{field}={self.of(getattr(value, field))}" for field in fields)
        return f"{self._global(type(value))}({arguments})"

    def _global(self, value: Any) -> str:
        if id(value) not in self._homes:
            raise Unprintable
        module, name = self._homes[id(value)]
        if module in ("jax.lax", "jax.lax.linalg"):
            return f"{module.removeprefix('jax.')}.{name}"
        if module in _PUBLIC_MODULES:
            self.modules.add(module)
            return f"{module}.{name}"
        # A private module's name may be hidden by a function of the same name in its package.
        self.modules.add("importlib")
        return f"importlib.import_module({module!a}).{name}"


def dtype(value: Any) -> str:
    return "jax.dtypes.float0" if value == jax.dtypes.float0 else f"np.dtype({value.name!a})"


def scalar(value: Any, of_type: Any) -> str:
    if of_type == jax.dtypes.float0:
        return "np.zeros((), jax.dtypes.float0)"
    number = np.asarray(value).astype(of_type)[()]
    if jnp.issubdtype(of_type, jnp.complexfloating):
        text = f"complex({_number(float(number.real))}, {_number(float(number.imag))})"
    elif jnp.issubdtype(of_type, jnp.floating):
        shortest = float(str(number))
        text = _number(shortest if np.asarray(shortest).astype(of_type) == number else float(number))
    else:
        text = repr(bool(number) if of_type == np.bool_ else int(number))
    return f"np.{of_type.name}({text})" if of_type.isbuiltin == 1 else f"np.array({text}, {of_type.name!a})"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"{'-' * (math.copysign(1, value) < 0)}np.{abs(value)}"


def physical_type(aval: Any) -> str:
    return f"jax.ShapeDtypeStruct({_shape_and_dtype(aval)})"


def _shape_and_dtype(aval: Any) -> str:
    """A key is given as its words, and a complex number as itself."""
    shape, dtype = (aval.shape, aval.dtype) if is_complex(aval) else (physical_shape(aval), physical_dtype(aval))
    return f"{shape}, {dtype.name!a}"


def holds_numbers(aval: Any) -> bool:
    return physical_dtype(aval) not in (FLOAT0, TOKEN, HANDLE)


def logical(words: str, aval: Any) -> str:
    """A value of this type, from an expression for how a graph holds it."""
    return f"jax.random.wrap_key_data({words}, impl={key_implementation(aval).name!a})" if is_key(aval) else words


def made_up(aval: Any, seed: int, strides: tuple[int, ...] | None = None) -> str:
    """A value of this type that owes nothing to the user's. Integers are small, so they can index and count trips."""
    kind = physical_dtype(aval)
    if not holds_numbers(aval):
        return {FLOAT0: f"np.zeros({physical_shape(aval)}, jax.dtypes.float0)", TOKEN: "lax.create_token()"}.get(
            kind, "None"
        )
    options = ", values='positive'" * ("int" in kind.name) + f", seed={seed}" + f", strides={strides}" * bool(strides)
    return logical(f"RandomArray({_shape_and_dtype(aval)}{options}).make()", aval)


def comment(text: str) -> str:
    return f"# {ascii(text)[1:-1]}"
