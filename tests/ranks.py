"""Run a function in real processes, one per rank, without paying for the imports each time."""

import atexit
import contextlib
import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import weakref
from pathlib import Path

import torch

from llm_quant.launcher.ports import reserved_port

# Importing ColossalAI starts CUDA, which a forked process cannot use.
_ON_GPU = torch.cuda.is_available()
_context = multiprocessing.get_context("spawn" if _ON_GPU else "forkserver")
_context.set_forkserver_preload(["tests.preload"])
_TIMEOUT = 600  # only a guard against a hang
_ports = contextlib.ExitStack()
atexit.register(_ports.close)


def free_port():
    """It stays reserved until the tests end."""
    return _ports.enter_context(reserved_port())


def _start_fork_server():
    """From the project's root. From a test's own folder it would skip its preload, and say nothing."""
    here = Path.cwd()
    os.chdir(Path(__file__).parents[1])
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.chdir(here)


def _rank_main(function, args, environment, cwd, result):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    with result.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    result.write_bytes(pickle.dumps(function(*args)))


class Ranks:
    """Started processes with torchrun's variables set. `function` must be defined at module level."""

    def __init__(self, function, world_size, *args, env=None):
        if not _ON_GPU:
            _start_fork_server()
        self._folder = tempfile.TemporaryDirectory()
        self._results = [Path(self._folder.name, f"{rank}.pickle") for rank in range(world_size)]
        held = contextlib.ExitStack()
        weakref.finalize(self, held.close)
        shared = {
            **os.environ,
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(held.enter_context(reserved_port())),
            **(env or {}),
        }
        self.processes = []
        for rank, result in enumerate(self._results):
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _context.Process(
                target=_rank_main, args=(function, args, environment, Path.cwd(), result)
            )
            process.start()
            self.processes.append(process)

    def wait(self, timeout=_TIMEOUT):
        """Each rank's exit code. Ranks still running at the timeout are killed, and the test fails."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"still running after {timeout} s:\n{self.output}"
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        logs = [result.with_suffix(".log") for result in self._results]
        return "".join(log.read_text() for log in logs if log.exists())

    def results(self, timeout=_TIMEOUT):
        """What the function returned on each rank."""
        assert not any(self.wait(timeout)), self.output
        print(self.output, end="")
        return [pickle.loads(result.read_bytes()) for result in self._results]


def run_ranks(function, world_size, *args, env=None):
    return Ranks(function, world_size, *args, env=env).results()
