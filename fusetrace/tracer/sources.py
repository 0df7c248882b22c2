"""Finds the line of the user's program that an equation came from."""

import functools
import linecache
import os
import sysconfig
from types import CodeType
from typing import Any

import jax

from fusetrace.ir.nodes import Source

_OURS_AND_JAX = tuple(path + os.sep for path in (os.path.dirname(os.path.dirname(__file__)), *jax.__path__))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED_PACKAGES = sysconfig.get_path("purelib") + os.sep


class SourceFinder:
    """Looks each call site up once."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, CodeType, int], Source] = {}

    def within(self, eqn: Any, call_site: Source | None) -> Source | None:
        """The source of an equation, with its named scopes, in a function that was called from `call_site`."""
        source = self.find(eqn) or call_site
        scope = "/".join(filter(None, (call_site.scope if call_site else "", _named_scope(eqn))))
        if source is None or scope == source.scope:
            return source
        return Source(source.file, source.line, source.function, source.text, scope)

    def find(self, eqn: Any) -> Source | None:
        """The innermost frame outside fusetrace, JAX and the standard library, if the equation records one."""
        traceback = eqn.source_info.traceback
        if traceback is None:
            return None
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if _is_users(code.co_filename):
                site = (code.co_filename, code, offset)
                if site not in self._known:
                    line = traceback.code_addr2line(code, offset)
                    text = linecache.getline(code.co_filename, line).strip()
                    self._known[site] = Source(code.co_filename, line, code.co_name, text)
                return self._known[site]
        return None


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
