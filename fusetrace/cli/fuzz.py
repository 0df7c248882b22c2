"""Check random programs against JAX, and print each failure as a small script."""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from random import Random

from fusetrace.runtime.backends import resolve_backend
from fusetrace.testing.fuzzer import record
from fusetrace.testing.fuzzer.trial import Trial, run_trial

SEEDS_PER_PROCESS = 200
"""A process never unloads a kernel, so each is replaced after this many programs."""
PATIENCE_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--count", type=_positive, default=1000, help="programs, over all shards (default: 1000)")
    add("--seed", type=int, default=0, help="the first program's seed; the others count up from it")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="run only every Nth program, from the Ith")
    add("--jobs", type=_positive, default=1, help="processes at once")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--no-minimise", dest="minimise", action="store_false", help="print failures as they were generated")
    add("--two-extents", action="store_true", help="run each program again with another leading extent")
    add("--products", action="store_true", help="start every program with a matrix product, and not one in ten")
    add("--attention", action="store_true", help="make every program a variant of attention, and not one in twenty")
    add("--loops", action="store_true", help="start every program with a loop, a branch or a sort")
    add("--out", type=Path, help="append a JSON line for each program; those that have passed there are not run again")


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("FUSETRACE_CHECK", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    first, step = options.shard
    seeds = range(options.seed + first, options.seed + options.count, step)
    with contextlib.ExitStack() as stack:
        try:
            earlier = record.read_record(options.out) if options.out else {}
            log = stack.enter_context(record.appending(options.out or Path(os.devnull)))
        except (OSError, ValueError) as error:
            print(f"--out: {error}", file=sys.stderr)
            return 2
        trials = {seed: trial for seed, trial in earlier.items() if seed in seeds and trial.verdict != "failed"}
        for trial in _trials([seed for seed in seeds if seed not in trials], options):
            trials[trial.seed] = trial
            log(trial)
            if trial.verdict == "failed":
                complaint = "".join(f"# {line}\n" for line in f"seed {trial.seed}: {trial.complaint}".splitlines())
                print(f"{complaint}{trial.script}", flush=True)
            if sys.stderr.isatty():
                print(f"{len(trials)} of {len(seeds)}", end="\r", file=sys.stderr, flush=True)
    print(record.totals(list(trials.values())))
    verdicts = {trial.verdict for trial in trials.values()}
    return 1 if "failed" in verdicts or "passed" not in verdicts else 0


def _trials(seeds: list[int], options: argparse.Namespace) -> Iterator[Trial]:
    deadline = time.monotonic() + options.seconds
    finished: SimpleQueue[Trial | None] = SimpleQueue()

    def work(share: list[int]) -> None:
        try:
            while share and time.monotonic() < deadline:
                for trial in _in_new_process(share[:SEEDS_PER_PROCESS], options, deadline):
                    finished.put(trial)
                    share = share[1:]
        finally:
            finished.put(None)

    with ThreadPoolExecutor(options.jobs) as pool:
        workers = [pool.submit(work, share) for share in _shares(seeds, options.jobs)]
        try:
            for _ in workers:
                yield from iter(finished.get, None)
        finally:
            deadline = 0
        for worker in workers:
            worker.result()


def _shares(seeds: list[int], jobs: int) -> list[list[int]]:
    """Dealt at random, since every twentieth seed is a slow one, and dealing in turn would give a few jobs them all."""
    shuffled = Random(0).sample(seeds, len(seeds))
    return [sorted(shuffled[job::jobs]) for job in range(jobs)]


def _in_new_process(seeds: list[int], options: argparse.Namespace, deadline: float) -> Iterator[Trial]:
    """Trials of the seeds in order, for as long as the process lasts. If it crashes or hangs, that is a failure."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    kinds = {name: getattr(options, name) for name in ("two_extents", "products", "attention", "loops")}
    child = context.Process(target=_child, args=(seeds, options.minimise, kinds, deadline, sender))
    child.start()
    sender.close()
    provisional = None
    try:
        while receiver.poll(PATIENCE_SECONDS):
            is_final, trial = receiver.recv()
            provisional = None if is_final else trial
            if is_final:
                yield trial
        if provisional is None:
            raise RuntimeError("a worker hung between programs")
    except EOFError:
        child.join()
        if provisional is None and child.exitcode:
            raise RuntimeError(f"a worker ended with status {child.exitcode} between programs") from None
    finally:
        child.kill()
        child.join()
    if provisional:
        yield provisional


def _child(seeds: list[int], minimise: bool, kinds: dict[str, bool], deadline: float, sender: Connection) -> None:
    # The passes make many small objects, and by default the collector would walk all of JAX's again and again.
    gc.freeze()
    gc.set_threshold(100_000)
    send = functools.partial(_send, sender, record.build())
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        trial = run_trial(seed, minimise, functools.partial(send, False), **kinds)
        send(True, trial)
        if trial.verdict == "failed" and resolve_backend("auto") == "cuda":
            break  # The fault may have spoilt the CUDA context.


def _send(sender: Connection, build: str, is_final: bool, trial: Trial) -> None:
    sender.send((is_final, replace(trial, build=build)))


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N with I below N, such as 0/4")
    return int(index), int(count)
