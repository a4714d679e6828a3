"""A process that imports the trainer once, and then forks each of a series of runs on one CPU rank.

It stands in for a `Node` and its keeper. It never trains itself, so no run sees what another left behind.
"""

import contextlib
import ctypes
import importlib
import mmap
import os
import runpy
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from llm_quant.launcher.keeper import SAVE_SECONDS, prepare_rank, shell_code
from llm_quant.launcher.node import POLL_SECONDS, module_path
from llm_quant.signals import stop_signals
from llm_quant.streams import shield_streams

_SLOW_IMPORTS = ("llm_quant.run_setup.run", "wandb")


class WarmNode:
    """Its runs must agree in the variables that libraries read as they load, such as OMP_NUM_THREADS."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._code: int | None = None

    def start(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        """The `llm-quant` command with these arguments, once the one before it has ended."""
        if self._process is None or self._process.poll() is not None:
            self._connection, far_end = Pipe()
            with far_end, log.open("ab") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(far_end.fileno())],
                    env={**environment, "PYTHONPATH": module_path()},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,
                )
        self._code = None
        self._send((arguments, environment, log))

    def poll(self) -> int | None:
        assert self._process is not None
        try:
            if self._code is None and self._connection.poll():
                self._code = self._connection.recv()
        except (OSError, EOFError):
            self._code = shell_code(self._process.wait()) or 1
        return self._code

    def send(self, number: int) -> None:
        """The process passes a signal on to its run, and ends of it while it has none."""
        assert self._process is not None
        if number == signal.SIGKILL:
            self._send(int(number))
        else:
            self._process.send_signal(number)

    def close(self) -> None:
        """Between two runs."""
        if self._process is not None:
            self._connection.close()
            self._process.kill()
            self._process.wait()

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `poll` tells of its death
            self._connection.send(message)


def main(node: Connection) -> None:
    shield_streams()
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    library_pages = _resident_file_pages()
    while True:
        try:
            order = node.recv()
        except (OSError, EOFError):
            return
        if isinstance(order, int):  # a signal for a run that had just ended
            continue
        if not (rank := os.fork()):
            node.close()
            for address in library_pages:
                ctypes.string_at(address, 1)
            return _become_rank(*order)
        code = _keep(rank, node)
        with contextlib.suppress(OSError):
            node.send(code)


def _resident_file_pages() -> list[int]:
    """A fork holds these only once it reads them, and so would report a lower peak than a run by itself."""
    addresses = []
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for span, rights, _, _, inode, *_ in map(
            bytes.split, Path("/proc/self/maps").read_bytes().splitlines()
        ):
            if rights.startswith(b"r") and int(inode):
                start, end = (int(each, 16) // mmap.PAGESIZE for each in span.split(b"-"))
                flags = memoryview(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start)).cast("Q")
                addresses += [page * mmap.PAGESIZE for page, each in enumerate(flags, start) if each >> 63]
    return addresses


def _become_rank(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    """It ends as any interpreter does, so that W&B's exit handlers run."""
    os.setsid()
    prepare_rank()
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module("llm_quant", run_name="__main__", alter_sys=True)


def _keep(rank: int, node: Connection) -> int:
    """Passes signals on until the rank ends. If the node hangs up, the rank saves and stops."""

    def relay(number: int, frame: object = None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank, number)

    handlers = {number: signal.signal(number, relay) for number in stop_signals()}
    deadline = None
    while not (ended := os.waitpid(rank, os.WNOHANG))[0]:
        if deadline is not None:
            time.sleep(POLL_SECONDS)
            if time.monotonic() > deadline:
                relay(signal.SIGKILL)
            continue
        try:
            if node.poll(POLL_SECONDS):
                relay(node.recv())
        except (OSError, EOFError):
            relay(signal.SIGTERM)
            deadline = time.monotonic() + SAVE_SECONDS
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if code := shell_code(os.waitstatus_to_exitcode(ended[1])):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGKILL)  # what it had no time to end itself
    return code


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
