"""The file of winners. Writers only ever add entries, and readers skip those that they cannot use."""

import fcntl
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT = "fusetrace-tuning"
VERSION = 1

Entry = Mapping[str, Any]

_KEY_FIELDS = ("gpu", "segment", "threads")


class _Unreadable(Exception):
    """The file is not one of ours, or is damaged."""


class _TooNew(Exception):
    """A later release wrote the file."""


def default_path() -> Path:
    """FUSETRACE_TUNING_FILE, or else a file among the user's data. It is not in the cache, which anyone may empty."""
    if chosen := os.environ.get("FUSETRACE_TUNING_FILE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "fusetrace", "tuning.json")


class TuningFile:
    """The entries that were there when it was opened. Whatever goes wrong with the file is only a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, list[Entry]] = {}
        try:
            entries = _parse(_content(path))["entries"]
        except (OSError, _Unreadable, _TooNew) as error:
            warn(f"the tuning file {path} is ignored: {error}")
            return
        usable = [entry for entry in entries if _is_current(entry)]
        if skipped := len(entries) - len(usable):
            warn(
                f"{skipped} of the entries in {path} are not of version {VERSION}, so they are ignored and left as "
                "they are. A later release of fusetrace may have written them"
            )
        for entry in usable:
            self._entries.setdefault(_key(entry), []).append(entry)

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def find(self, key: Entry) -> list[Entry]:
        """The entries whose "gpu", "segment" and "threads" are these, from the newest."""
        return self._entries.get(_key(key), [])[::-1]

    def add(self, entry: Entry) -> None:
        """Saves the entry, and keeps all that other processes have saved meanwhile."""
        try:
            _append(Path(os.path.realpath(self.path)), {"version": VERSION, **entry})
        except (OSError, _TooNew) as error:
            warn(f"winners cannot be saved in {self.path}: {error}")


def warn(message: str) -> None:
    warnings.warn(f"fusetrace autotuning: {message}.", RuntimeWarning, stacklevel=2)


def _is_current(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("version") == VERSION


def _key(entry: Entry) -> str:
    return json.dumps([entry.get(name) for name in _KEY_FIELDS])


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _parse(content: bytes) -> dict[str, Any]:
    if not content.strip():
        return {"format": FORMAT, "version": VERSION, "entries": []}
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Unreadable(f'it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise _TooNew(f"it has version {version!r}, and this release knows only {VERSION}, so it is left as it is")
    if not isinstance(document.get("entries"), list):
        raise _Unreadable('it lacks a list of "entries"')
    return document


def _append(path: Path, entry: Entry) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file itself is replaced, so the lock is on another. It ends with the process, however that ends.
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        content = _content(path)
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError("the file is read-only")
        try:
            document = _parse(content)
        except _Unreadable:
            copy = path.with_name(f"{path.name}.{hashlib.sha256(content).hexdigest()[:8]}.corrupt")
            _replace(copy, content, like=path)
            warn(f"{path} is started afresh, and what it held is now in {copy}")
            document = _parse(b"")
        document["entries"].append(entry)
        _replace(path, _text(document).encode(), like=path)


def _text(document: Mapping[str, Any]) -> str:
    """JSON with one line for each field of an entry, which reads well and gives small diffs."""

    def entry_text(entry: Any) -> str:
        if not isinstance(entry, dict):
            return f"  {json.dumps(entry)}"
        return "  {\n" + ",\n".join(f"   {json.dumps(name)}: {json.dumps(entry[name])}" for name in entry) + "\n  }"

    header = "".join(f" {json.dumps(name)}: {json.dumps(document[name])},\n" for name in document if name != "entries")
    return "{\n" + header + ' "entries": [\n' + ",\n".join(map(entry_text, document["entries"])) + "\n ]\n}\n"


def _replace(path: Path, content: bytes, *, like: Path) -> None:
    """Readers see the old content or the new, even after a crash. The permissions are those of `like`."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            if like.exists():
                shutil.copymode(like, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
