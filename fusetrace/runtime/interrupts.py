"""Keeps Ctrl-C out of the Python functions that XLA calls through ctypes.

Python raises KeyboardInterrupt in whatever code the main thread runs next, and XLA often calls its handlers on that
thread. ctypes would print the exception and return an arbitrary value, which XLA may read as a successful launch. So
an interrupt is held back until the handler has returned, and then arrives as it would after any call into XLA.

Python runs signal handlers at three kinds of place: on entering a function, after calling one that is written in C,
and at the end of a loop's body. `callback` and `attempt` below have none of these outside a `try`.
"""

import _signal  # `signal` wraps these in conversions to enums, which would take longer than a launch does.
import _thread
import dis
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_RESUME_WITHOUT_SIGNALS = 2
"""The argument of the RESUME instruction after a `yield from`, where Python does not run signal handlers."""

_interrupts = map(_thread.interrupt_main, itertools.repeat(_signal.SIGINT))
"""Each step makes an interrupt pending. Unlike a call, a step does not also deliver it."""


def shielded(run: Callable[..., None], report: Callable[..., int]) -> Callable[..., int | None]:
    """A function that calls `run(*arguments)` at most once, and that no signal can make raise.

    It returns None if `run` finished, and otherwise `report(error, *arguments)`. Ctrl-C does not stop `run`. An
    exception from another signal's handler, such as a timeout, is reported like one of `run`'s own.
    """

    def advance(call: dict[str, Any]) -> None:
        """Does what remains of the call. It may be repeated after an exception."""
        if "is_done" not in call and "error" not in call:
            try:
                run(*call["arguments"])
            except BaseException as error:
                call["error"] = error
            call["is_done"] = True
        if "error" in call and call["result"] is None:
            call["result"] = report(call["error"], *call["arguments"])

    def advance_with_sigint_held(call: dict[str, Any]) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        if not (is_main and callable(previous := call.setdefault("handler", _signal.getsignal(_signal.SIGINT)))):
            advance(call)
            return
        try:
            _signal.signal(_signal.SIGINT, lambda number, frame: call.update(was_interrupted=True))
            advance(call)
        finally:
            _signal.signal(_signal.SIGINT, previous)

    @_without_signals_on_entry
    def attempt(call: dict[str, Any]) -> None:
        try:
            advance_with_sigint_held(call)
        except KeyboardInterrupt:  # It came just before SIGINT was held, or just after.
            call["was_interrupted"] = True
            attempt(call)
        except BaseException as error:
            call["error"] = error
            attempt(call)

    @_without_signals_on_entry
    def callback(*arguments: object) -> int | None:
        # A dictionary, since making an instance of a class would be a call.
        call: dict[str, Any] = {"arguments": arguments, "result": None}
        attempt(call)
        if "was_interrupted" in call:
            for _ in _interrupts:
                break
        result: int | None = call["result"]
        return result

    return callback


def _without_signals_on_entry(function: Function) -> Function:
    """A function begins with RESUME, which runs pending signal handlers, and which no `try` can cover."""
    code = function.__code__
    resume = next(each for each in dis.get_instructions(code) if each.opname == "RESUME")
    instructions = bytearray(code.co_code)
    instructions[resume.offset + 1] = _RESUME_WITHOUT_SIGNALS
    function.__code__ = code.replace(co_code=bytes(instructions))
    return function
