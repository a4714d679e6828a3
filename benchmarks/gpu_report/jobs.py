"""A part of the report as a process, which can be paused and ended with all that it started."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_report import findings

ROOT = Path(__file__).resolve().parents[2]
RUNNING = "not finished"
# Inside a cluster's job, these would make each run wait for other ranks, and all on one port.
_OF_A_LAUNCHER = re.compile(r"SLURM_|MASTER_|TORCHELASTIC_|(LOCAL_)?(RANK|WORLD_SIZE)$")


class Job:
    """`arguments` are Python's. `fate` says what became of it, unless it did its work."""

    def __init__(
        self, name: str, arguments: Sequence[str], variables: Mapping[str, str], scratch: Path
    ) -> None:
        self.name, self._arguments, self._variables, self._scratch = name, arguments, variables, scratch
        self.fate: str | None = "not started"
        self.starts = 0
        self._process: subprocess.Popen | None = None

    def start(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._findings, self._log = folder / "findings", folder / "log"
        self._findings.touch()
        inherited = {name: value for name, value in os.environ.items() if not _OF_A_LAUNCHER.match(name)}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *self._arguments],
                cwd=ROOT,
                env={**inherited, **self._variables, findings.VARIABLE: str(self._findings)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                preexec_fn=os.setpgrp,  # not a new session: if we die, the kernel ends a paused group
            )
        self.fate, self._began, self._ended = RUNNING, time.monotonic(), 0.0
        self.starts += 1

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began if self.starts else 0.0

    @property
    def found(self) -> dict[str, Any]:
        return findings.read(self._findings) if self.starts else {}

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace") if self.starts else ""

    def give_turn(self) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        family = self._family()
        self._send(family, signal.SIGSTOP)
        try:
            yield
        finally:
            self._send(family, signal.SIGCONT)

    def end(self, fate: str | None) -> None:
        assert self._process and self._process.stdin
        self.fate, self._ended = fate, time.monotonic()
        self._send(self._family(), signal.SIGKILL)
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
            self._process.wait(5)

    def _family(self) -> list[psutil.Process]:
        assert self._process
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.exit_code is None:
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

    def _send(self, family: list[psutil.Process], number: int) -> None:
        """The group has the orphans, and the family has those that left the group."""
        assert self._process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
