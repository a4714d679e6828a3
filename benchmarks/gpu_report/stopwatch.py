"""Times our steps and the peer's in the same way."""

import resource
import sys
import time
from collections.abc import Callable, Iterator

import torch

from llm_quant.launcher.findings import tell

WARM_UP_STEPS = 3  # the first compiles, and the second may compile again, for an optimizer that has state
FEWEST_STEPS = 3


def steps_to_time(tokens_per_step: int, seconds: float, last_loss: Callable[[], float]) -> Iterator[None]:
    """Yield before each step to be taken, and end by telling the speed, with the loss as a check on it."""
    on_gpu = torch.cuda.is_available()

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(WARM_UP_STEPS):
        yield
    tell({"ready": True})
    if not sys.stdin.readline():
        sys.exit("The report has ended.")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # without what the compiler's trials took
    yield  # while the kernels that the paused jobs had queued drain
    began, steps = now(), 0
    while steps < FEWEST_STEPS or time.perf_counter() - began < seconds:  # no step waits for the device here
        yield
        steps += 1
    rate = steps * tokens_per_step / (now() - began)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    tell({"tokens_per_sec": rate, "steps": steps, "peak_memory_bytes": peak, "loss": last_loss()})
