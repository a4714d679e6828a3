"""Copies of config files that jobs run in place of the originals. Their secrets travel in the environment."""

import ast
import codecs
import hashlib
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_quant.config.overrides import Override
from llm_quant.config.source import ORIGIN_MARK, run_source
from llm_quant.errors import InputError
from llm_quant.runs.folder import write_text
from logging_hooks.redaction import redact_source


@dataclass
class Snapshots:
    secrets: dict[str, str] = field(default_factory=dict)  # by the variable that carries each
    _taken: dict[tuple[Path, ...], dict[str, str]] = field(default_factory=dict)  # the copies' texts

    def variable(self, secret: str) -> str:
        name = next((name for name, each in self.secrets.items() if each == secret), None)
        name = name or f"LLM_QUANT_SECRET_{len(self.secrets) + 1}"
        self.secrets[name] = secret
        return name

    def take(self, config: Path, overrides: Sequence[str]) -> str:
        """Copy a config and its bases, and return the copy's name: a hash, so that none is replaced."""
        source = run_source(config, [Override.parse(text) for text in overrides])
        paths = tuple(source.files)
        if paths not in self._taken:
            root = Path(os.path.commonpath([path.parent for path in paths]))
            texts = {str(path.relative_to(root)): self._copy(path, source.values) for path in paths}
            digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]
            self._taken[paths] = {f"{digest}/{name}": text for name, text in texts.items()}
        return next(iter(self._taken[paths]))

    def write(self, folder: Path) -> None:
        for files in self._taken.values():
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_text(folder / name, text)

    def _copy(self, path: Path, values: Mapping[str, Any]) -> str:
        clean = redact_source(_read(path), values, self._fetch)
        try:
            ast.parse(clean)
        except SyntaxError:  # only a literal may stand in some places, such as after `case`
            raise InputError(
                f"{path} holds a secret that its snapshot cannot leave out. Read it from os.environ."
            ) from None
        return f"{clean}\n{ORIGIN_MARK}{json.dumps(str(path))}\n"

    def _fetch(self, secret: str | bytes | int) -> str:
        """Return code that gets the secret from the environment, which holds only text."""
        text = secret.hex() if isinstance(secret, bytes) else str(secret)
        lookup = f'__import__("os").environ["{self.variable(text)}"]'
        if isinstance(secret, bytes):
            return f"bytes.fromhex({lookup})"
        return lookup if isinstance(secret, str) else f"int({lookup})"


def _read(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    try:
        lines = importlib.util.decode_source(content).split("\n")
    except (SyntaxError, UnicodeDecodeError):  # Python lets such bytes pass in a comment
        lines = content.decode(errors="replace").replace("\r\n", "\n").split("\n")
    # The copy is UTF-8, whatever the original declares.
    head = ["#" if line.lstrip().startswith("#") and "coding" in line else line for line in lines[:2]]
    return "\n".join(head + lines[2:])
