"""The ranks of one job on this machine, as the process that starts them sees them."""

import contextlib
import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import llm_quant
from llm_quant.errors import STOPPED, RunError
from llm_quant.launcher import supervisor
from llm_quant.launcher.supervisor import Order, shell_code
from llm_quant.signals import ENDINGS, WARNINGS

POLL_SECONDS = 0.1
KILLED = 128 + signal.SIGKILL
ENDED_ON_REQUEST = {128 + number for number in (*ENDINGS, *WARNINGS)}
# Under srun or torchrun, this process's own place must not become that of a run it starts.
_PLACEMENT = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|SLURM_STEP_NUM_TASKS")
_LONGEST_FOLDER = 60  # a socket's whole address has about 100 bytes


class Node:
    """Runs one `Order` at a time, with a supervisor for each rank. Call `poll` until it gives an exit code.

    A warm node keeps its supervisor until `close`. Its orders must have one CPU rank each, since CUDA does
    not survive a fork, and agree in the variables that libraries read as they load, such as OMP_NUM_THREADS.
    """

    _process: subprocess.Popen  # the agent, or else the only supervisor
    _listener: socket.socket  # which the supervisors connect to

    def __init__(self, is_warm: bool = False, stdin: int | None = subprocess.DEVNULL) -> None:
        self.is_warm, self._stdin = is_warm, stdin
        self._is_reusable = False
        self._held = contextlib.ExitStack()

    def start(self, order: Order) -> None:
        own = {name: value for name, value in order.environment.items() if not _PLACEMENT.fullmatch(name)}
        self._order = dataclasses.replace(order, environment=own)
        self._supervisors: list[Connection] = []
        self._codes: list[int] = []  # in the order of the ranks' ends
        self._signals: list[int] = []
        self._restarts = 0
        self._code: int | None = None
        if self._is_reusable and self._process.poll() is None:
            self._admit_supervisors()
        else:
            self._spawn(self._order)

    def poll(self) -> int | None:
        """The exit code, once all ranks have ended. For one that a signal ended, 128 + its number."""
        if self._code is not None:
            return self._code
        own_code = self._process.poll()
        self._admit_supervisors()
        ended = [each for each in self._supervisors if each.poll()]
        self._supervisors = [each for each in self._supervisors if each not in ended]
        self._codes += sorted(map(self._read_code, ended), reverse=True)
        if self._is_reusable and self._codes:
            self._code = self._codes[0]
        elif own_code is not None and not self._supervisors:
            self.close()
            if self._codes:
                self._code = decisive_code(self._codes) or shell_code(own_code)
            elif self._signals:  # before any rank had started
                self._code = 128 + self._signals[0]
            else:
                self._code = shell_code(own_code) or RunError.exit_code
        return self._code

    def send(self, number: int) -> None:
        """Pass a signal on to every rank. After one that asks them to end, no further rank starts."""
        self._signals.append(number)
        is_served = self.is_warm and (self._supervisors or self._codes)
        if number in (*ENDINGS, signal.SIGKILL) and not is_served:
            self._listener.close()
            self._lifeline.close()
            if self.is_warm:
                self._process.kill()  # its imports would take seconds more
        for connection in self._supervisors:
            with contextlib.suppress(OSError):
                connection.send(number)

    def kill(self, seconds: float = 60.0) -> None:
        """Kill the ranks and wait for their end, but at most `seconds`: one may be stuck in a driver."""
        self.send(signal.SIGKILL)
        deadline = time.monotonic() + seconds
        while self.poll() is None:
            if time.monotonic() > deadline:
                self.close()
                self._code = KILLED
            time.sleep(POLL_SECONDS / 10)

    def close(self) -> None:
        """End the node's own process. Call it between two orders."""
        self._is_reusable = False
        self._held.close()

    def _spawn(self, order: Order) -> None:
        self.close()
        with contextlib.ExitStack() as held, contextlib.ExitStack() as passed:
            parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
            private = held.enter_context(tempfile.TemporaryDirectory(prefix="llm-quant-", dir=parent))
            self._listener = held.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{private}/{supervisor.SOCKET}")
            self._listener.listen()
            self._listener.setblocking(False)
            self._lifeline, far_end = map(held.enter_context, socket.socketpair())
            command = [sys.executable, "-m", supervisor.__name__, private, *[supervisor.WARM] * self.is_warm]
            if order.torchrun is not None:
                if "OMP_NUM_THREADS" not in order.environment:
                    # A rank tells torchrun's default of one thread from the user's by its parent's variables.
                    command = ["/usr/bin/env", "-u", "OMP_NUM_THREADS", *command]
                agent = [sys.executable, "-m", f"{__package__}.agent", private, str(far_end.fileno())]
                command = [*agent, *order.torchrun, "--no_python", *command]
            output = passed.enter_context(order.log.open("ab")) if order.log else None
            self._process = subprocess.Popen(
                command,
                env={**order.environment, "PYTHONPATH": module_path()},
                cwd=order.folder,
                stdin=self._stdin,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # the terminal's signals reach the ranks once, through `send`
            )
            held.callback(self._process.wait)
            held.callback(self._process.kill)
            self._held, self._is_reusable = held.pop_all(), self.is_warm

    def _admit_supervisors(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                connection = self._held.enter_context(Connection(self._listener.accept()[0].detach()))
                if (restarts := connection.recv()) > self._restarts:  # only torchrun's last attempt counts
                    self._restarts, self._supervisors, self._codes = restarts, [], []
                connection.send(self._order)
                self._supervisors.append(connection)
                for number in self._signals:
                    connection.send(number)

    def _read_code(self, connection: Connection) -> int:
        with connection, contextlib.suppress(OSError, EOFError):
            return connection.recv()
        self._is_reusable = False  # the supervisor was killed, and its rank with it
        return KILLED


def decisive_code(codes: Sequence[int]) -> int:
    """One exit code for all ranks. The first failure caused the later ones, and the signals that followed."""
    if failures := [code for code in codes if code not in (0, STOPPED, *ENDED_ON_REQUEST)]:
        return failures[0]
    return STOPPED if STOPPED in codes else next(filter(None, codes), 0)


def module_path() -> str:
    """A PYTHONPATH with which another interpreter finds this very package."""
    return os.pathsep.join(filter(None, [str(Path(llm_quant.__file__).parents[1]), os.getenv("PYTHONPATH")]))
