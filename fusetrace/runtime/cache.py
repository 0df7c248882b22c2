"""Compiled code and plans, kept in memory and on disk.

The disk is only ever a short cut: whatever goes wrong there costs a recompile, and nothing else. An entry appears by
an atomic rename and carries a checksum, so processes share the folder with no lock.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from fusetrace.ir.target import MIB

MEMORY_BYTES = 64 * MIB
DISK_BYTES = 512 * MIB
SHARDS = 64
"""Small entries are spread over subfolders, each held to its share, so that a write never lists the whole cache."""
LARGE_SHARE = 0.25
"""The part of `DISK_BYTES` for entries that would crowd a shard, which have one subfolder to themselves."""

_FEWEST_PER_SHARD = 8
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Usage:
    """What the disk cache holds."""

    folder: Path
    entries: int
    bytes: int
    limit_bytes: int
    writable: bool

    def __str__(self) -> str:
        held = f"{self.folder}: {self.entries} entries, {self.bytes / MIB:.1f} of {self.limit_bytes / MIB:.0f} MiB"
        return held if self.writable else f"{held}. It cannot be written: set FUSETRACE_CACHE_DIR to a folder that can."


def digest(parts: Iterable[object]) -> str:
    """A hash of strings, numbers and tuples of them that is the same in every process."""
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()


def fetch(parts: Iterable[object], build: Callable[[], bytes], *, in_memory: bool = True) -> bytes:
    """What `build` returns, which `parts` must determine. Threads that want the same thing build it once.

    What is seldom wanted twice by one process need not be kept `in_memory` too.
    """
    key = digest(parts)
    with _memory.lock_for(key):
        code = _memory.get(key)
        if code is None:
            code = _read(key)
            if code is None:
                code = build()
                _write(key, code)
            if in_memory:
                _memory.put(key, code)
        return code


def folder() -> Path:
    """FUSETRACE_CACHE_DIR, or else `fusetrace` in the user's cache folder."""
    if chosen := os.environ.get("FUSETRACE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusetrace")


def usage() -> Usage:
    """How full the disk cache is."""
    sizes = [status.st_size for shard in _shards() for _, status in _entries(shard)]
    nearest = next(path for path in (folder(), *folder().absolute().parents) if os.path.lexists(path))
    writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
    return Usage(folder(), len(sizes), sum(sizes), DISK_BYTES, writable)


def clear() -> None:
    """Forget all compiled code. Other files in the folder stay, and so do kernels that are already loaded."""
    _memory.clear()
    for shard in _shards():
        for path, _ in _entries(shard):
            path.unlink(missing_ok=True)


class _Memory:
    """The most recently used entries, up to `MEMORY_BYTES`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._key_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()

    def lock_for(self, key: str) -> threading.Lock:
        with self._lock:
            return self._key_locks.setdefault(key, threading.Lock())

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, code: bytes) -> None:
        if len(code) > MEMORY_BYTES:
            return
        with self._lock:
            self._entries[key] = code
            self._bytes += len(code)
            while self._bytes > MEMORY_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


_memory = _Memory()


def _shards() -> list[Path]:
    return [folder() / f"kernels-{number:02}" for number in range(SHARDS)] + [folder() / "kernels-large"]


def _small_path(key: str) -> Path:
    return folder() / f"kernels-{int(key, 16) % SHARDS:02}" / key


def _large_path(key: str) -> Path:
    return folder() / "kernels-large" / key


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _read(key: str) -> bytes | None:
    code = _read_file(_small_path(key), key)
    return _read_file(_large_path(key), key) if code is None else code


def _read_file(path: Path, key: str) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is code that we will run, so nobody else may have been able to write it.
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def _write(key: str, code: bytes) -> None:
    path, limit_bytes = _small_path(key), DISK_BYTES * (1 - LARGE_SHARE) / SHARDS
    if len(code) > limit_bytes / _FEWEST_PER_SHARD:
        path, limit_bytes = _large_path(key), DISK_BYTES * LARGE_SHARE
    if _CHECKSUM_BYTES + len(code) > limit_bytes:
        return
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _trim(path.parent, limit_bytes)


def _entries(shard: Path) -> list[tuple[Path, os.stat_result]]:
    """The shard's files, those left by a killed writer included. Another process may be deleting them."""
    entries = []
    with contextlib.suppress(OSError):
        for path in shard.iterdir():
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    entries.append((path, status))
    return entries


def _trim(shard: Path, limit_bytes: float) -> None:
    """Delete the least recently used files that do not fit in the shard's share."""
    total = 0
    for path, status in sorted(_entries(shard), key=lambda entry: entry[1].st_mtime_ns, reverse=True):
        total += status.st_size
        if total > limit_bytes:
            path.unlink(missing_ok=True)
