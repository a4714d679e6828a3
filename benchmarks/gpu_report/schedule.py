"""Fits the parts into the time.

Compiling takes a run minutes on a core or two, and timing it takes seconds of the whole GPU. So several runs
compile side by side, next to the tests. When one is ready, all else is paused while it is timed.
"""

import contextlib
import time
from collections.abc import Callable, Sequence

from benchmarks.gpu_report.jobs import RUNNING, Job

LONGEST_TURN = 40  # seconds
_SHARE_FOR_ONE = 2 / 3  # of the time, so that runs that hang leave the others some
_OUT_OF_TIME = "out of time"


def wait(job: Job, key: str, deadline: float) -> None:
    """Wait until the job has found `key`, has failed or is out of time, and then end it."""
    try:
        while key not in job.found and job.exit_code is None and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        job.end(None if key in job.found else _failure(job, deadline))


def run_all(tests: Job, runs: Sequence[Job], slots: int, deadline: float, save: Callable[[], None]) -> None:
    """Run the tests beside `slots` runs at once. A run that lacks memory gets a second start, alone."""
    waiting, active = list(runs), [tests]
    limit = (deadline - time.monotonic()) * _SHARE_FOR_ONE
    tests.start()
    try:
        while (waiting or active) and time.monotonic() < deadline:
            others = [job for job in active if job is not tests]
            if waiting and len(others) < (1 if waiting[0].starts else slots):
                waiting[0].start()
                active.append(waiting.pop(0))
                continue
            for job in list(active):
                if job.exit_code is not None:
                    job.end(None if job is tests and job.exit_code in (0, 1) else _failure(job, deadline))
                elif "ready" in job.found:
                    _time_alone(job, active, deadline)
                elif job is not tests and job.seconds > limit:
                    job.end(_OUT_OF_TIME)
                else:
                    continue
                active.remove(job)
                if job is not tests and job.fate and job.starts == 1 and "out_of_memory" in job.found:
                    waiting.append(job)
            save()
            time.sleep(0.25)
    finally:
        for job in active:
            if job.fate == RUNNING:
                job.end(_failure(job, deadline))


def _time_alone(job: Job, active: Sequence[Job], deadline: float) -> None:
    with contextlib.ExitStack() as pauses:
        for other in active:
            if other is not job:
                pauses.enter_context(other.paused())
        job.give_turn()
        wait(job, "tokens_per_sec", min(deadline, time.monotonic() + LONGEST_TURN))


def _failure(job: Job, deadline: float) -> str:
    if job.exit_code is not None:
        return f"failed with exit code {job.exit_code}"
    return _OUT_OF_TIME if time.monotonic() >= deadline else "interrupted"
