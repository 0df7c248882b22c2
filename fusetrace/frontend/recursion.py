"""Room on Python's stack for the frames that we put between JAX's.

A nested call costs several times the frames that it costs under `jax.jit`. Without more room, a program that JAX
can trace and lower would end in a `RecursionError`.
"""

import contextlib
import sys
import threading

_FACTOR = 6


class _DeeperStack(contextlib.ContextDecorator):
    """Multiplies the recursion limit while any thread is inside. Entering again adds nothing, so runaways still end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = 0
        self._users_limit = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entries:
                self._users_limit = sys.getrecursionlimit()
                sys.setrecursionlimit(self._raised_limit())
            self._entries += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries and sys.getrecursionlimit() == self._raised_limit():  # Or the user has set another.
                sys.setrecursionlimit(self._users_limit)

    def _raised_limit(self) -> int:
        return min(self._users_limit * _FACTOR, 2**31 - 1)


deeper_stack = _DeeperStack()
