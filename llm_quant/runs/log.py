"""The log of a sweep's point. Marks in it tell how the last attempt ended, with no accounting database.

A local sweep also locks it from the point's launch, which is seconds before the run locks its folder.
"""

import contextlib
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

SUBMITTED, STARTED, ENDED = "== submitted", "== started", "== exit code"
SWEEP_FILE = "sweep.json"
NO_MESSAGE = "killed, with no message"
_TAIL_BYTES = 1 << 15
_SLURM_ENDS_IT = re.compile(
    r"(?:slurmstepd\S*|srun): error: (?:\*\*\* )?(.*(?:CANCELLED|oom|Out Of Memory)[^*]*)"
)


@dataclass(frozen=True)
class Attempt:
    has_started: bool
    code: int | None
    lines: list[str]

    @property
    def cause(self) -> str:
        """One line that says why the attempt did not finish."""
        text = "\n".join(self.lines)
        message = re.search(r"^llm-quant: (?!Rank \d+ failed\.$)(.+)", text, re.MULTILINE)
        # A traceback ends with its first line that is not indented.
        raised = re.findall(r"^Traceback .*\n(?:\s.*\n)*(\S.*)", text, re.MULTILINE)
        if found := _SLURM_ENDS_IT.search(text):
            return f"SLURM: {found[1].splitlines()[0].strip()}"
        if message or raised:
            return message[1] if message else raised[-1]
        if self.code is None:
            return NO_MESSAGE
        with contextlib.suppress(ValueError):
            name = signal.Signals(self.code - 128).name
            return f"killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
        said = [line for line in self.lines if line.strip() and not line.startswith("srun: ")]
        return f"exit code {self.code}" + (f": {said[-1]}" if said else "")


def log_of(point: Path) -> Path:
    return point.parent / "logs" / f"{point.name}.log"


def tail(path: Path, size: int = _TAIL_BYTES) -> list[str]:
    """Return the lines in the last `size` bytes of a file. The first may be cut."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def last_attempt(path: Path) -> Attempt | None:
    lines = tail(path)
    if not lines:
        return None
    first = max((at for at, line in enumerate(lines) if line.startswith((SUBMITTED, STARTED))), default=0)
    own = lines[first + 1 :]
    codes = [int(found[1]) for line in own if (found := re.search(rf"{ENDED} (\d+)$", line))]
    said = [line for line in own if not line.startswith("== ")]
    return Attempt(not lines[first].startswith(SUBMITTED), codes[-1] if codes else None, said)


def mark(path: Path, line: str) -> None:
    is_torn = tail(path, 1) not in ([], [""])
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n{line}\n" if is_torn else f"{line}\n")
