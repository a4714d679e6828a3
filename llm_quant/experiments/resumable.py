"""What a command of many stages was asked, and each result so far, so that it can resume."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError, parsing
from llm_quant.runs.folder import write_json


class State:
    """The file KIND.json in `out`. It refuses other settings, and a new start where `own_files` exist."""

    def __init__(
        self, out: Path, kind: str, version: int, asked: dict[str, Any], own_files: Iterable[str]
    ) -> None:
        self._file = out / f"{kind}.json"
        self._content: dict[str, Any] = {f"{kind}_format": version, "asked": asked}
        self.is_new = not self._file.exists()
        if self.is_new:
            for name in [name for name in own_files if (out / name).exists()]:
                raise InputError(f"{out / name} is not a {kind}'s, and would be replaced. Change --out.")
            return
        with parsing(f"{self._file} is damaged, or is not a {kind}'s. Change --out."):
            self._content = json.loads(self._file.read_bytes())
            if self._content[f"{kind}_format"] > version:
                raise InputError(f"{out} is from a newer llm-quant. Upgrade to open it.")
            changed = [key for key in asked if self._content["asked"][key] != asked[key]]
        if changed:
            raise InputError(
                f"The {kind} in {out} began with another {' and '.join(changed)}. "
                "Restore that, or change --out."
            )

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def get(self, key: str) -> Any:
        return self._content.get(key)

    def once(self, key: str, choose: Callable[[], Any]) -> Any:
        """Return the stored choice for `key`, as JSON holds it. The first time, make it and store it."""
        if key not in self._content:
            self._content[key] = json.loads(json.dumps(choose()))
            self.write()
        return self._content[key]

    def write(self) -> None:
        write_json(self._file, self._content)
