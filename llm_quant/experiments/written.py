"""A config with overrides, as the text of a file that builds on it."""

import ast
import keyword
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_quant.config.load import comparable
from llm_quant.config.overrides import Override
from llm_quant.config.source import run_source
from llm_quant.errors import InputError
from logging_hooks.redaction import holds_secret

_IMPORT = r"\A(from [\w.]+ import \*|(.*\n){4}globals\(\).*)\n"  # either form of `_import`


def config_text(base: Path, given: Sequence[str], tuned: Sequence[str], out: Path) -> str:
    """Return the text of a config at `out`, which imports `base` and applies the overrides.

    Values that the file derives from a `given` override are written out too, but not from a `tuned` one:
    a file may derive its learning rate or length from BATCH_SIZE, while the global batch has not changed.
    """
    before = run_source(base, []).values
    parsed = [Override.parse(text).spelt_as_in(before) for text in given]
    after = _without_noise(before, run_source(base, parsed).values, run_source(base, []).values)
    for override in (*parsed, *map(Override.parse, tuned)):
        after[override.name] = override.apply(after.get(override.name))
    lines = list(_assignments(before, after))
    if holds_secret(lines, after):
        raise InputError(
            f"A --set holds a secret, which must not be written to {out}. Read it from os.environ."
        )
    return "\n".join([_import(base, out), "", *lines, ""])


def without_import(text: str) -> str:
    """Return a written config without the import of its base, which depends on where both files lie."""
    return re.sub(_IMPORT, "", text, count=1)


def _without_noise(before: Any, after: Any, again: Any) -> Any:
    """Return `after`, less the changes that any two runs of the file have, such as a time in LOG_PATH."""
    if all(isinstance(each, dict) for each in (before, after, again)):
        shared = before.keys() & again.keys()
        return {
            key: _without_noise(before[key], value, again[key]) if key in shared else value
            for key, value in after.items()
        }
    return after if comparable(before) == comparable(again) else before


def _assignments(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for name, value in after.items():
        old = before.get(name)
        if name in before and comparable(old) == comparable(value):
            continue
        if isinstance(old, dict) and isinstance(value, dict) and old.keys() <= value.keys():
            new = [key for key in value if key not in old or comparable(old[key]) != comparable(value[key])]
            yield f"{name} = {{\n    **{name},"
            yield from (f"    {key!r}: {_literal(f'{name}.{key}', value[key])}," for key in new)
            yield "}"
        else:
            yield f"{name} = {_literal(name, value)}"


def _literal(key: str, value: Any) -> str:
    if isinstance(value, os.PathLike) or type(value).__name__ == "dtype":
        value = str(value)
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise InputError(
            f"--set changes {key}, whose value cannot be written to a config. Make that change in the file."
        ) from None
    return repr(value)


def _import(base: Path, out: Path) -> str:
    parts = Path(os.path.relpath(base.resolve().with_suffix(""), out.resolve().parent)).parts
    names = [part for part in parts if part != ".."]
    if base.suffix == ".py" and all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return f"from {'.' * (1 + len(parts) - len(names))}{'.'.join(names)} import *"
    return (
        "from pathlib import Path\n\nfrom llm_quant.config.source import run_source\n\n"
        f"globals().update(run_source(Path({str(base.resolve())!r}), []).values)  # no import can name it"
    )
