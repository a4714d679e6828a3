"""Where a config's files write each setting, so that a message about one can give the line."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from llm_quant.config.source import Source
from llm_quant.errors import InputError

_LEADING_KEY = re.compile(r"(\w+(?:\.\w+)*)(?:\['([^']+)'\])?")  # model.depth, or quantization['head']


def find_places(source: Source) -> dict[str, str]:
    """Return the file and line of each key, such as `model.depth`. The last assignment or override wins."""
    places = {}
    for name, file, line in reversed(dict.fromkeys(reversed(source.assignments))):  # once each, despite loops
        shown = source.path if file == source.path.resolve() else file
        for statement in ast.walk(source.trees[file]):
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.lineno == line:
                for key, number in [(name, line), *_inner_keys(name, statement.value)]:
                    places[key] = f"{shown}, line {number}"
    for override in source.overrides:
        places = {key: place for key, place in places.items() if not key.startswith(f"{override.key}.")}
        places[override.key] = str(source.path)
    return places


def _inner_keys(outer: str, node: ast.expr | None) -> Iterator[tuple[str, int]]:
    items: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call):
        items = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        keys = (getattr(key, "value", None) for key in node.keys)
        items = list(zip(keys, node.values, strict=True))
    for key, value in items:
        yield f"{outer}.{key}", value.lineno
        yield from _inner_keys(f"{outer}.{key}", value)


def placed(error: InputError, places: dict[str, str], path: Path) -> InputError:
    """Prefix an error with the place of the key that its message starts with, or else with the file."""
    found = _LEADING_KEY.match(str(error))
    key = ".".join(filter(None, found.groups())) if found else ""
    while key and key not in places:
        key = key.rpartition(".")[0]
    return InputError(f"{places.get(key, path)}: {error}")
