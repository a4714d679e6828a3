"""How a part tells the report what it found: a file with one JSON object to a line."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "GPU_REPORT_FINDINGS"


def tell(findings: dict[str, Any]) -> None:
    with Path(os.environ[VARIABLE]).open("ab", buffering=0) as file:  # one write, since workers share it
        file.write(f"{json.dumps(findings)}\n".encode())


def read(path: Path) -> dict[str, Any]:
    """The latest value of each key."""
    found: dict[str, Any] = {}
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # still being written, or cut off
            found.update(json.loads(line))
    return found
