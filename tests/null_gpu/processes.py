"""Processes with a null GPU each. They live on between calls, since starting one takes many seconds."""

import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

from llm_quant.launcher.ports import reserved_port
from tests.null_gpu import library

_TIMEOUT = 1800  # only a guard against a hang


def _serve(connection, log):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    from tests.null_gpu.inside import install_stand_ins

    install_stand_ins()
    while True:
        variables, function, arguments = connection.recv()
        os.environ.update(variables)
        try:
            connection.send(function(*arguments))
        except BaseException:
            traceback.print_exc()
            os._exit(1)


class NullGPUs:
    """Use it in a `with` block. `model` is one of `library.MODELS`."""

    def __init__(self, model, ranks=1):
        self.model, self.ranks = model, ranks
        self.output = ""  # of the last call
        self._processes, self._connections = [], []

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def call(self, function, *arguments):
        """What it returns on each rank, with torchrun's variables set. It must be defined at module level."""
        self._log.write_text("")
        if not self._processes:
            self._start()
        results = {}
        with reserved_port() as port, contextlib.suppress(EOFError, ConnectionError):
            job = {"WORLD_SIZE": self.ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            for rank, connection in enumerate(self._connections):
                variables = {**job, "RANK": rank, "LOCAL_RANK": 0} if self.ranks > 1 else {}
                connection.send(({key: str(value) for key, value in variables.items()}, function, arguments))
            while ready := wait([each for each in self._connections if each not in results], _TIMEOUT):
                results.update({each: each.recv() for each in ready})
                if len(results) == self.ranks:
                    break
        self.output = self._log.read_text()
        if len(results) < self.ranks:
            self._stop()
            raise AssertionError(f"It failed on the null {self.model}:\n{self.output}")
        return [results[each] for each in self._connections]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            variables = {**library.environment(self.model, rank, self._folder.name), "PYTHONUNBUFFERED": "1"}
            with mock.patch.dict(os.environ, variables, WANDB_MODE="disabled"):
                process = context.Process(target=_serve, args=(theirs, self._log))
                process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []
