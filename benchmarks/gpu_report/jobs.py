"""A part of the report as a process, which can be paused and ended with all that it started."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm_quant.errors import is_out_of_memory
from llm_quant.launcher.findings import VARIABLE, Findings, tell
from llm_quant.launcher.node import Node
from llm_quant.launcher.supervisor import Order

ROOT = Path(__file__).resolve().parents[2]
RUNNING = "not finished"
_DYING_SECONDS = 5


class Job:
    """Runs Python with `arguments`. `fate` says what became of the process, unless it did its work."""

    def __init__(
        self, name: str, arguments: Sequence[str], variables: Mapping[str, str], scratch: Path
    ) -> None:
        self.name, self._arguments, self._variables, self._scratch = name, arguments, variables, scratch
        self.fate: str | None = "not started"
        self.starts = 0

    def start(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._findings, self._log = Findings(folder / "findings"), folder / "log"
        # A part is no task of the cluster's job that the report may run in.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        environment = {**inherited, **self._variables, VARIABLE: str(self._findings.path)}
        self._stdin, self._turns = os.pipe()
        self._node = Node(stdin=self._stdin)
        self._node.start(
            Order(["-u", *self._arguments], environment, str(ROOT), log=self._log, is_disposable=True)
        )
        self.fate, self._began, self._ended = RUNNING, time.monotonic(), 0.0
        self.starts += 1

    @property
    def exit_code(self) -> int | None:
        return self._node.poll() if self.starts else None

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began if self.starts else 0.0

    @property
    def found(self) -> dict[str, Any]:
        return self._findings.read() if self.starts else {}

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace") if self.starts else ""

    def give_turn(self) -> None:
        os.write(self._turns, b"\n")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._node.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self._node.send(signal.SIGCONT)

    def end(self, fate: str | None) -> None:
        self.fate, self._ended = fate, time.monotonic()
        self._node.kill(_DYING_SECONDS)
        os.close(self._stdin)
        os.close(self._turns)


@contextlib.contextmanager
def telling_out_of_memory() -> Iterator[None]:
    """Within a part, tell the report if the block fails for lack of memory."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not is_out_of_memory(cause):
            cause = cause.__context__
        if cause is not None:
            tell({"out_of_memory": True})
        raise
