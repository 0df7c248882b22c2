"""Ctrl-C arrives as KeyboardInterrupt, and no signal makes a launch vanish or happen twice."""

import _thread
import ctypes
import functools
import operator
import signal
import sys
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.runtime import interrupts, shortcut
from tests.runtime.handwritten import apply, handwritten

FAILED = 99
Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


@pytest.fixture(autouse=True)
def handlers():
    def time_out(number, frame):
        raise TimeoutError

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGUSR1, time_out)
    yield
    assert signal.signal(signal.SIGINT, before[0]) is signal.default_int_handler
    signal.signal(signal.SIGUSR1, before[1])


def call_with_pending(number, run, results):
    """As XLA calls a handler when a signal has come since Python last ran: only C runs between the two steps."""
    callback = Callback(interrupts.shielded(run, lambda error, frame: FAILED))
    steps = functools.partial(_thread.interrupt_main, number), functools.partial(callback, 5)
    results.extend(map(operator.call, steps))


def test_an_interrupt_that_is_pending_on_entry_waits_for_the_handler():
    for _ in range(100):  # Python specialises code that has run a few times.
        frames, results = [], []
        with pytest.raises(KeyboardInterrupt):
            call_with_pending(signal.SIGINT, frames.append, results)
        assert frames == [5] and results == [None, None]


def test_interrupts_during_the_handler_wait_for_it():
    steps = []

    def run(frame):
        for step in range(3):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)

    with pytest.raises(KeyboardInterrupt):
        call_with_pending(signal.SIGINT, run, results := [])
    assert steps == [0, 1, 2] and results == [None, None]


def test_an_exception_from_another_signal_fails_the_call():
    call_with_pending(signal.SIGUSR1, lambda frame: None, on_entry := [])
    call_with_pending(signal.SIGUSR2, lambda frame: signal.raise_signal(signal.SIGUSR1), during := [])
    assert on_entry == during == [None, FAILED]


def interrupt_while_repeating(work):
    def repeat(timer):
        # Python 3.12 and 3.13 can let an interrupt at the end of a loop's body escape a `try` in the same function.
        deadline = time.monotonic() + 30
        timer.start()
        while time.monotonic() < deadline:
            work()

    work()
    for trial in range(40):
        timer = threading.Timer(0.005 + trial / 9000, signal.raise_signal, [signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            repeat(timer)
        timer.join()


def test_an_interrupt_during_warm_calls():
    f, xs = ft.jit(lambda x: x * 2 + 1, fallback="error"), [jnp.full(64, float(i)) for i in range(7)]

    def work():
        for i, x in enumerate(xs):
            assert np.asarray(f(x))[0] == 2 * i + 1

    interrupt_while_repeating(work)


def test_updates_in_place_happen_once_in_pythons_handler_under_an_outer_jit():
    kernel, x = handwritten("count_once", "out[i] += 1;"), jnp.zeros(32)
    thrice = jax.jit(lambda x: functools.reduce(lambda x, _: apply(kernel, x, in_place=True), range(3), x))
    results = []
    with mock.patch.object(shortcut, "add"), mock.patch.object(sys, "unraisablehook") as unraisable:
        interrupt_while_repeating(lambda: results.append(thrice(x)))
    assert not unraisable.called and all(np.asarray(result)[0] == 3 for result in results)
