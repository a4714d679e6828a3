"""Start one point on this machine, with its output and the marks of its start and end in its log."""

import contextlib
import fcntl
import signal
import socket
import sys
import time
from pathlib import Path

from llm_quant.errors import STOPPED
from llm_quant.launcher.node import ENDED_ON_REQUEST, Node, Order, without_placement
from llm_quant.launcher.ports import reserved_port
from llm_quant.runs.log import ENDED, STARTED, mark


class Launch:
    def __init__(self, arguments: list[str], environment: dict[str, str], ranks: int, log: Path) -> None:
        self._log, self._is_stopping = log, False
        mark(log, f"{STARTED} {time.strftime('%F %T')} on {socket.gethostname()}")
        with contextlib.ExitStack() as held:
            lock = held.enter_context(log.open("ab"))
            with contextlib.suppress(OSError):  # some file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            torchrun = None
            if ranks > 1:
                port = held.enter_context(reserved_port())
                torchrun = [f"--nproc_per_node={ranks}", f"--master_port={port}"]
            command = [sys.executable, "-m", "llm_quant", "train", *arguments]
            order = Order(command, without_placement(environment), str(Path.cwd()), torchrun)
            with log.open("ab") as output:  # opened again, or the ranks would hold the lock too
                self._node = Node(order, output)
            self._held = held.pop_all()

    def poll(self) -> int | None:
        """The point's exit code, once all its processes have ended."""
        if (code := self._node.poll()) is None:
            return None
        if self._is_stopping and code in ENDED_ON_REQUEST:
            code = STOPPED
        with self._held:
            mark(self._log, f"{ENDED} {code}")
        return code

    def stop(self, number: int = signal.SIGTERM) -> None:
        self._is_stopping = True
        self._node.send(number)
