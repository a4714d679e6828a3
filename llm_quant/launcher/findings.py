"""How a process tells the one that started it what it found: a file with one JSON object to a line."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "LLM_QUANT_FINDINGS"  # names the file


def tell(findings: dict[str, Any]) -> None:
    with Path(os.environ[VARIABLE]).open("ab", buffering=0) as file:  # one write, since workers share it
        file.write(f"{json.dumps(findings)}\n".encode())


class Findings:
    """Creates the file, and follows it as it grows."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path, self._offset = path, 0
        self._latest: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """The latest value of each key."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        for line in lines:
            with contextlib.suppress(ValueError):  # its writer was killed
                self._latest.update(json.loads(line))
        return dict(self._latest)
