"""search.json: what was asked, and each choice made so far, so that a resumed search retraces them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError
from llm_quant.runs.folder import write_json

FORMAT = 1
CONFIG, REPORT = "config.py", "report.html"


class State:
    def __init__(self, out: Path, asked: dict[str, Any]) -> None:
        self._file = out / "search.json"
        self._content: dict[str, Any] = {"search_format": FORMAT, "asked": asked}
        self.is_new = not self._file.exists()
        if self.is_new:
            for name in [name for name in (CONFIG, REPORT) if (out / name).exists()]:
                raise InputError(f"{out / name} is not a search's, and would be replaced. Change --out.")
            return
        try:
            self._content = json.loads(self._file.read_bytes())
            is_newer = self._content["search_format"] > FORMAT
            changed = [key for key in asked if self._content["asked"][key] != asked[key]]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self._file} is damaged, or is not a search's. Change --out.") from None
        if is_newer:
            raise InputError(f"{out} is from a newer llm-quant. Upgrade to open it.")
        if changed:
            raise InputError(
                f"The search in {out} began with another {' and '.join(changed)}. "
                "Restore that, or change --out."
            )

    def once(self, key: str, choose: Callable[[], Any]) -> Any:
        """Return the stored choice for `key`, as JSON holds it. The first time, make it and store it."""
        if key not in self._content:
            self._content[key] = json.loads(json.dumps(choose()))
            self.write()
        return self._content[key]

    def write(self) -> None:
        write_json(self._file, self._content)
