"""The ranks of one job on this machine."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

import llm_quant
from llm_quant.errors import STOPPED, RunError
from llm_quant.launcher import keeper
from llm_quant.signals import ENDINGS, WARNINGS

POLL_SECONDS = 0.1
KILLED = 128 + signal.SIGKILL
ENDED_ON_REQUEST = {128 + number for number in (*ENDINGS, *WARNINGS)}
_PLACEMENT = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|SLURM_STEP_NUM_TASKS")
_LONGEST_FOLDER = 60  # a socket's whole address has about 100 bytes


@dataclass(frozen=True)
class Order:
    command: list[str]  # of each rank
    environment: dict[str, str]
    folder: str
    torchrun: list[str] | None  # its flags. None starts a single process without it


class Node:
    """Creating it starts them. They write to `output`, or else share this process's terminal or pipes."""

    def __init__(self, order: Order, output: IO[bytes] | None = None) -> None:
        self._order = order
        self._keepers: list[Connection] = []
        self._codes: list[int] = []  # in the order of the ranks' ends
        self._signals: list[int] = []
        self._restarts = 0
        with contextlib.ExitStack() as held:
            parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
            private = held.enter_context(tempfile.TemporaryDirectory(prefix="llm-quant-", dir=parent))
            self._listener = held.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{private}/{keeper.SOCKET}")
            self._listener.listen()
            self._listener.setblocking(False)
            self._lifeline, far_end = map(held.enter_context, socket.socketpair())
            self._process = subprocess.Popen(
                _first_command(order, private, far_end.fileno()),
                env={**order.environment, "PYTHONPATH": module_path()},
                cwd=order.folder,
                stdin=None if output is None else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # the terminal's signals reach the ranks once, through `send`
            )
            self._held = held.pop_all()

    def poll(self) -> int | None:
        """The exit code, once all processes have ended. For one that a signal ended, 128 + its number."""
        own_code = self._process.poll()
        self._admit_keepers()
        ended = [each for each in self._keepers if each.poll()]
        self._keepers = [each for each in self._keepers if each not in ended]
        self._codes += sorted(map(_read_code, ended), reverse=True)
        if own_code is None or self._keepers:
            return None
        self._held.close()
        if self._codes:
            return decisive_code(self._codes) or keeper.shell_code(own_code)
        if self._signals:  # before any rank had started
            return 128 + self._signals[0]
        return keeper.shell_code(own_code) or RunError.exit_code

    def send(self, number: int) -> None:
        """Pass a signal on to every rank. After one that is more than a warning, no further rank starts."""
        self._signals.append(number)
        if number not in WARNINGS:
            self._listener.close()
            self._lifeline.close()
        for connection in self._keepers:
            with contextlib.suppress(OSError):
                connection.send(number)

    def _admit_keepers(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                connection = self._held.enter_context(Connection(self._listener.accept()[0].detach()))
                if (restarts := connection.recv()) > self._restarts:  # only torchrun's last attempt counts
                    self._restarts, self._keepers, self._codes = restarts, [], []
                self._keepers.append(connection)
                for message in (self._order, *self._signals):
                    connection.send(message)


def decisive_code(codes: Sequence[int]) -> int:
    """The first failure is the cause of the later ones, and of the signals that ended the other ranks."""
    if failures := [code for code in codes if code not in (0, STOPPED, *ENDED_ON_REQUEST)]:
        return failures[0]
    return STOPPED if STOPPED in codes else next(filter(None, codes), 0)


def without_placement(environment: Mapping[str, str]) -> dict[str, str]:
    """Under srun or torchrun, this process's own place must not become that of a run it starts."""
    return {name: value for name, value in environment.items() if not _PLACEMENT.fullmatch(name)}


def module_path() -> str:
    """A PYTHONPATH with which another interpreter finds this very package."""
    return os.pathsep.join(filter(None, [str(Path(llm_quant.__file__).parents[1]), os.getenv("PYTHONPATH")]))


def _first_command(order: Order, private: str, lifeline: int) -> list[str]:
    keep = [sys.executable, "-m", keeper.__name__, private]
    if order.torchrun is None:
        return keep
    if "OMP_NUM_THREADS" not in order.environment:
        # A rank tells torchrun's default of one thread from the user's choice by what its parent was given.
        keep = ["/usr/bin/env", "-u", "OMP_NUM_THREADS", *keep]
    agent = [sys.executable, "-m", f"{__package__}.agent", private, str(lifeline)]
    return [*agent, *order.torchrun, "--no_python", *keep]


def _read_code(connection: Connection) -> int:
    try:
        return connection.recv()
    except (OSError, EOFError):
        return KILLED
