"""Finds the secrets among a config's values, and hides each wherever it was copied to."""

import dataclasses
import enum
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from logging_hooks.jsonl import strict_json
from logging_hooks.record import plain
from logging_hooks.redaction import names
from logging_hooks.redaction.names import is_plain, is_secret, may_be_secret
from logging_hooks.redaction.text import REDACTED, find_secrets, hide

SHORTEST_COPY = 8  # a shorter secret is hidden in its own place only: elsewhere it would match by chance
_DEEPEST = 16  # a file's private values may refer to themselves
_remembered: set[str] = set()


def redact(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `config` as strict JSON with no secrets. Classes, functions and dtypes become their names.

    Redacting that copy changes nothing.
    """
    return _convert(config, "", False, known_secrets(config))


def scrub(text: str) -> str:
    """Redact a message's secrets: those of the environment, of a loaded config, and any found in it."""
    return hide(text, known_secrets({}))


def holds_secret(arguments: Sequence[str], config: Mapping[str, Any]) -> bool:
    """Tell whether a command line holds a secret, as in `--set HF_TOKEN=...` or `--api-key ...`."""
    line = " ".join(arguments)
    return hide(line, known_secrets(config)) != line


def remember_secrets(values: Mapping[str, Any]) -> None:
    """Hide these values' secrets from now on, in messages too. Names like `_private` count as well."""
    _remembered.update(_search({name: each for name, each in values.items() if not name.startswith("__")}))


def known_secrets(config: Mapping[str, Any], shortest: int = SHORTEST_COPY) -> set[str]:
    """Return the secrets of the config, of the environment and of `remember_secrets`."""
    found = {*_search(config), *_remembered, *_in_environment(tuple(os.environ.items()))}
    found = {each for each in found if len(each) >= shortest and REDACTED not in each}
    return found | {quote(each, safe="", errors="replace") for each in found}


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> list[str]:
    # A lone word is no secret by its shape alone here: CI and SLURM export revisions and ids.
    return [each for name, value in variables for each in _in_text(value, name, called="revision")]


def _search(value: Any, name: Any = "", depth: int = 0) -> Iterator[str]:
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="replace")
    if isinstance(value, str | os.PathLike):
        yield from _in_text(str(value), name, called=name)
    elif depth < _DEEPEST:
        for inner, item in _named_items(_as_container(value), name):
            if not isinstance(item, int | float):  # most of a long list
                keeps_name = is_secret(name) or (may_be_secret(name) and not is_secret(inner))
                yield from _search(item, name if keeps_name else inner, depth + 1)


def _in_text(text: str, name: Any, called: Any) -> Iterator[str]:
    is_path = text.startswith("/") and (is_plain(text) or os.path.exists(text))  # noqa: PTH110 - as in $PWD
    if names.names_secret(name, text) and not is_path:
        yield text
    yield from (text[start:end] for start, end in find_secrets(text, called))


def _as_container(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _named_items(value: Any, name: Any) -> list[tuple[Any, Any]]:
    """Return a dict's or a list's items, each with the name that it goes by."""
    if isinstance(value, Mapping):
        return list(zip(names.entry_names(list(value), value.values()), value.values(), strict=True))
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", None) or names.item_names(value, name), value, strict=True))
    return []


def _hide_in_key(key: Any, known: set[str]) -> str:
    """Redact a dict's key. A setting's name stays, even if it equals someone's password."""
    return hide(str(key), () if re.fullmatch(r"[a-z_.]+|[A-Z_]+", str(key)) else known)


def _convert(value: Any, name: Any, is_doubtful: bool, known: set[str]) -> Any:
    if names.is_harmless(value):
        return strict_json(value)
    if is_secret(name):
        return REDACTED
    if isinstance(value, type) or (callable(value) and hasattr(value, "__name__")):
        return value.__name__
    is_doubtful = is_doubtful or may_be_secret(name)
    value = _as_container(plain(value))
    if isinstance(value, Mapping | list | tuple):
        named = _named_items(value, name)
        items = [_convert(item, _hide_in_key(inner, known), is_doubtful, known) for inner, item in named]
        if isinstance(value, Mapping):
            return {_hide_in_key(key, known): item for key, item in zip(value, items, strict=True)}
        return items
    if isinstance(value, enum.Enum) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return REDACTED if is_doubtful and not is_plain(str(value)) else hide(str(value), known, name)
    if isinstance(value, int | float):
        return strict_json(value)
    return type(value).__name__  # a repr could hold anything, and changes with the object's address
