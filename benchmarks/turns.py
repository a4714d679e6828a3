"""Lets training processes step in turn, so that a change in the machine's load reaches them all."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch

_MARK = "waiting for a turn: "


def wait_for_turn(native: bool) -> str:
    """Wait until this process may take a step, and return the turn's instruction. Exit if none is left."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        # Not `peak_resident_bytes` of logging_hooks: importing it would add ColossalAI to a peer's memory.
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(f"\n{_MARK}{json.dumps({'native': native, 'peak_memory_bytes': peak})}", flush=True)
    return (sys.stdin.readline() or sys.exit()).strip()


class Contender:
    """A job whose processes wait for their turn. `state` is the first process's latest report."""

    def __init__(self, processes: list[subprocess.Popen], errors: IO[str]) -> None:
        self._processes, self._errors = processes, errors
        self._wait()

    def step(self, order: str = "") -> float:
        """Let the job take one step. Return its seconds, with all that the job does between steps."""
        began = time.perf_counter()
        for process in self._processes:
            print(order, file=process.stdin, flush=True)
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        self.state, *_ = [self._next_state(process) for process in self._processes]

    def _next_state(self, process: subprocess.Popen) -> dict[str, Any]:
        for line in process.stdout or ():
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        self._errors.seek(0)
        sys.exit(f"{self._errors.read()}A contender ended with code {process.wait()}.")


@contextlib.contextmanager
def start(commands: list[list[str]], env: dict[str, str]) -> Iterator[Contender]:
    with tempfile.TemporaryFile("a+") as errors:
        pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
        processes = [subprocess.Popen(command, env=env, text=True, **pipes) for command in commands]
        try:
            yield Contender(processes, errors)
        finally:
            with ThreadPoolExecutor(len(processes)) as pool:  # together, since ranks wait for each other
                list(pool.map(subprocess.Popen.communicate, processes))
