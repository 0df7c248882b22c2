"""A record of what was compiled, for whoever asks for one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from fusetrace.ir.nodes import Call, ControlFlow
from fusetrace.ir.plan import Launch, Plan


@dataclass(frozen=True)
class Entry:
    """One compilation. A loop's body counts once."""

    function: str
    seconds: float
    kernels: int = 0
    library_calls: int = 0
    loops: int = 0
    """The loops and branches that XLA runs, with our kernels inside."""
    fallbacks: tuple[str, ...] = ()
    note: str = ""
    """Why there are no counts."""


_accounts: list[list[Entry]] = []


@contextlib.contextmanager
def keeping_account() -> Iterator[list[Entry]]:
    """A list that gets the compilations of all threads."""
    _accounts.append([])
    try:
        yield _accounts[-1]
    finally:
        _accounts.pop()


def record(entry: Entry) -> None:
    for account in _accounts:
        account.append(entry)


def entry_for(function: str, seconds: float, whole: Plan) -> Entry:
    steps = [(plan, step) for plan in whole.with_nested() for step in plan.steps]
    nodes = (plan.graph[step.node] for plan, step in steps if not isinstance(step, Launch))
    calls = [node for node in nodes if isinstance(node, Call)]
    loops = sum(isinstance(call, ControlFlow) for call in calls)
    return Entry(
        function,
        seconds,
        kernels=sum(isinstance(step, Launch) for _, step in steps),
        library_calls=sum(call.role == "library" for call in calls) - loops,
        loops=loops,
        fallbacks=tuple(call.primitive for call in calls if call.role == "fallback"),
    )
