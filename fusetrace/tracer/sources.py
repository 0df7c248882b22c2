"""Finds the line of the user's program that an equation came from."""

import functools
import linecache
import os
import sysconfig
from dataclasses import replace
from types import CodeType
from typing import Any

import jax

from fusetrace.ir.nodes import Source

_OURS_AND_JAX = tuple(path + os.sep for path in (os.path.dirname(os.path.dirname(__file__)), *jax.__path__))
_STAGING = os.path.join(_OURS_AND_JAX[0], "frontend", "staging.py")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED_PACKAGES = sysconfig.get_path("purelib") + os.sep


class SourceFinder:
    """Looks each call site up once."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, CodeType, int, str], Source] = {}

    def within(self, eqn: Any, call_site: Source | None) -> Source | None:
        """The source of an equation, with its named scopes, in a function that was called from `call_site`."""
        source = self.find(eqn) or call_site
        if source and call_site and _is_installed(source.file) and not _is_installed(call_site.file):
            source = call_site
        scope = "/".join(filter(None, (call_site.scope if call_site else "", _named_scope(eqn))))
        if source is None or scope == source.scope:
            return source
        return replace(source, scope=scope)

    def find(self, eqn: Any) -> Source | None:
        """The innermost frame outside fusetrace, JAX, the standard library and, if it can be, installed packages."""
        traceback = eqn.source_info.traceback
        if traceback is None:
            return None
        found, classes = None, list[str]()
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if code.co_filename == _STAGING:  # The frames beyond are those of whoever called the function.
                break
            if _is_users(code.co_filename):
                classes += _called_class(code.co_qualname)
                is_own = not _is_installed(code.co_filename)
                if is_own or not found:
                    found = code.co_filename, code, offset, "/".join(dict.fromkeys(reversed(classes)))
                if is_own:
                    break
        if found and found not in self._known:
            file, code, offset, module = found
            line = traceback.code_addr2line(code, offset)
            self._known[found] = Source(file, line, code.co_name, linecache.getline(file, line).strip(), module=module)
        return self._known[found] if found else None


@functools.cache
def _called_class(function: str) -> tuple[str, ...]:
    """The public class whose `__call__` this is, if any."""
    *_, owner, method = ("", *function.split("."))
    return (owner,) if method == "__call__" and owner[:1].isalpha() else ()


@functools.cache
def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _named_scope(eqn: Any) -> str:
    """As JAX writes it, such as "jvp(attention)/softmax". Transformations alone do not count as a scope."""
    names = eqn.source_info.name_stack
    return str(names) if any(type(entry).__name__ == "Scope" for entry in names.stack) else ""


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith(_OURS_AND_JAX):
        return False
    # Outside a virtual environment, packages are installed below the standard library.
    return file.startswith(_INSTALLED_PACKAGES) or not file.startswith(_STANDARD_LIBRARY)
