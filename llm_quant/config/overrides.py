"""`--set KEY=VALUE`."""

import ast
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from llm_quant.errors import InputError

_WORDS = {"true": True, "false": False, "none": None}
# These stay text, because a folder may be called 2024.
_PATH_KEYS = {
    "DATA",
    "VAL_DATA",
    "TOKENIZER",
    "LOG_PATH",
    "INIT_FROM",
    "BRANCH_FROM",
    "TEACHER",
    "model.pretrained",
}


@dataclass(frozen=True)
class Override:
    name: str
    path: tuple[str, ...]  # the keys inside the dict `name`, if any
    value: Any

    @classmethod
    def parse(cls, text: str) -> "Override":
        key, equals, written = (part.strip() for part in text.partition("="))
        name, _, rest = key.partition(".")
        if not equals or not name.isidentifier():
            raise InputError(f"--set {key}: expected KEY=VALUE, such as MAX_STEPS=100 or model.depth=4.")
        # The keys of these two are names of modules and files, which have dots of their own.
        path = () if not rest else (rest,) if name in ("quantization", "DATA") else tuple(rest.split("."))
        if name == "quantization_schedule" and rest:
            raise InputError(f"--set {key}: set it whole, as in 'quantization_schedule={{0.85: None}}'.")
        value = _parse_value(written)
        is_blend = key == "DATA" and isinstance(value, dict | list)
        is_path = key in _PATH_KEYS and not is_blend and not isinstance(value, str | None)
        return cls(name, path, written if is_path else value)

    @property
    def key(self) -> str:
        return ".".join((self.name, *self.path))

    def spelt_as_in(self, defined: Container[str]) -> "Override":
        """Rename SEQ_LEN or SEQ_LENGTH to the one that the file uses, so that derived values follow it."""
        other = {"SEQ_LEN": "SEQ_LENGTH", "SEQ_LENGTH": "SEQ_LEN"}.get(self.name)
        return replace(self, name=other) if other and other in defined and self.name not in defined else self

    def apply(self, current: Any, depth: int = 0) -> Any:
        """Return an overridden copy of `current`, which is the value `depth` keys inside `name`."""
        if depth == len(self.path):
            return self.value
        inner = self.path[depth]
        if not isinstance(current, dict | None):
            raise InputError(f"--set {self.key}: what should hold {inner!r} is not a dict. Set it whole.")
        current = current or {}
        return {**current, inner: self.apply(current.get(inner), depth + 1)}


def _parse_value(written: str) -> Any:
    """Parse a Python literal or a `dict(...)` of literals. Anything else is text."""
    if written.lower() in _WORDS:
        return _WORDS[written.lower()]
    try:
        return _literal(ast.parse(written, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return written


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict) and None not in node.keys:
        pairs: Any = zip(node.keys, node.values, strict=True)
        return {ast.literal_eval(key): _literal(value) for key, value in pairs}
    if isinstance(node, ast.List):
        return [_literal(each) for each in node.elts]
    return ast.literal_eval(node)
