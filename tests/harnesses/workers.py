"""Judge cases in child processes, so that a crash or a hang costs one case and not the run."""

import collections
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harnesses.cases import all_cases
from tests.harnesses.judge import Outcome, judge

BATCH_SIZE = 24
BATCHES_PER_PROCESS = 25
"""A process never unloads a kernel, so each is replaced after this many batches."""
PATIENCE_SECONDS = 600


def judge_named(names):
    return judge([all_cases()[name] for name in names])


def run(cases, jobs, record, work=judge_named):
    """Calls `record` once with each case's outcome, from one thread at a time. `work` runs in the children."""
    # On the CPU, several FFTs in one program can each wait for XLA's threads, and hang.
    together = [case for case in cases if case.group != "fft"]
    batches = collections.deque(together[start : start + BATCH_SIZE] for start in range(0, len(together), BATCH_SIZE))
    batches.extend([case] for case in cases if case.group == "fft")
    lock = threading.Lock()

    def supervise():
        while batches:
            for outcome in _in_new_process(batches, work):
                with lock:
                    record(outcome)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for supervisor in [pool.submit(supervise) for _ in range(jobs)]:
                supervisor.result()
        finally:
            batches.clear()


def _in_new_process(batches, work):
    """Outcomes of batches, for as long as one process lasts. A batch that ends it goes back in two halves."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, work))
    child.start()
    theirs.close()
    try:
        for _ in range(BATCHES_PER_PROCESS):
            try:
                batch = batches.popleft()
            except IndexError:
                return
            try:
                ours.send([case.name for case in batch])
                if ours.poll(PATIENCE_SECONDS):
                    yield from ours.recv()
                    continue
                complaint = "the process hung"
            except (EOFError, ConnectionError):
                child.join()
                complaint = f"the process ended with status {child.exitcode}"
            if len(batch) == 1:
                yield Outcome(batch[0].name, batch[0].group, "error", complaint=complaint)
            else:
                batches.extendleft([batch[len(batch) // 2 :], batch[: len(batch) // 2]])
            return
    finally:
        child.kill()
        child.join()


def _serve(connection, work):
    while True:
        connection.send(work(connection.recv()))
