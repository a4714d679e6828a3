"""Time a config for a few steps in processes of its own, so that the tuner survives whatever ends them."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from llm_quant.errors import OUT_OF_MEMORY
from llm_quant.experiments.plan.target import Target
from llm_quant.experiments.tune import worker
from llm_quant.launcher.node import without_placement
from llm_quant.launcher.ports import reserved_port
from logging_hooks.rates import WARMUP_STEPS

_LEAST_STEPS = 3
_POLL_SECONDS = 0.1
_OVER_THE_LIMIT = "over the memory limit"
_LONGEST_TMPDIR = 64  # the fork server's socket lies in it, and a socket's path has 107 bytes


@dataclass(frozen=True)
class Outcome:
    step_seconds: float | None = None  # the mean, so that settings which stall now and then pay for it
    peak_memory_bytes: int | None = None
    failure: str | None = None
    notice: str | None = None


@dataclass(frozen=True)
class Trials:
    world_size: int
    target: Target
    seconds: float  # of steps to time, after the warm-up
    timeout: float  # for any one step, the first with its compilation

    def run(self, config: Path) -> Outcome:
        # Forking saves each trial the imports, but CUDA does not survive it.
        can_fork = self.target.device_type == "cpu" and len(tempfile.gettempdir()) <= _LONGEST_TMPDIR
        context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        context.set_forkserver_preload([worker.__name__, "wandb"])
        with contextlib.ExitStack() as held:
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir=config.parent)))
            environment = {**without_placement(os.environ), "WANDB_MODE": "disabled"}
            port = held.enter_context(reserved_port())
            limit = self.target.reserved_limit
            order = worker.Order(config, folder, self.world_size, port, limit, environment)
            ranks = {}
            for rank in range(self.world_size):
                receiver, sender = map(held.enter_context, context.Pipe(duplex=False))
                ranks[receiver] = context.Process(target=worker.run_rank, args=(order, rank, sender))
                ranks[receiver].start()
                held.callback(_kill, ranks[receiver])
                sender.close()
            return self._watch(ranks)

    def _watch(self, ranks: dict[Connection, BaseProcess]) -> Outcome:
        first = next(iter(ranks))
        updates: list[float] = []
        peak, heard_at, notice = 0, time.monotonic(), None
        while len(timed := updates[WARMUP_STEPS:]) < _LEAST_STEPS or sum(timed) < self.seconds:
            for connection in ranks.keys() & wait(list(ranks), _POLL_SECONDS):
                step = _receive(connection, ranks[connection])
                if isinstance(step, str):
                    return Outcome(failure=step)
                notice = notice or step.notice
                peak, heard_at = max(peak, step.peak_memory_bytes), time.monotonic()
                if connection is first and step.is_update:
                    updates.append(step.seconds)
            if self.target.device_type == "cpu":  # nothing else would stop it in the middle of a step
                peak = max(peak, *map(_resident_bytes, ranks.values()))
            if peak > self.target.limit:
                return Outcome(failure=_OVER_THE_LIMIT)
            if time.monotonic() - heard_at > self.timeout:
                return Outcome(failure=f"no step within TIMEOUT = {self.timeout:g} s")
        return Outcome(statistics.fmean(timed), peak, notice=notice)


def _receive(connection: Connection, process: BaseProcess) -> worker.Step | str:
    try:
        message = connection.recv()
    except (EOFError, OSError):
        process.join(5)
        if process.exitcode == -signal.SIGKILL:
            return "killed, perhaps for lack of memory"
        return f"ended with code {process.exitcode}"
    if not isinstance(message, str):
        return message
    lines = message.strip().splitlines()
    if OUT_OF_MEMORY in message:
        return OUT_OF_MEMORY
    return lines[-1] if "Traceback (most recent call last):" in lines else lines[0]


def _resident_bytes(process: BaseProcess) -> int:
    try:
        return psutil.Process(process.pid).memory_info().rss
    except psutil.Error:
        return 0


def _kill(process: BaseProcess) -> None:
    assert process.pid is not None
    process.kill()
    with contextlib.suppress(OSError):  # it may have had no time to start its group
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
