"""The `DATA` setting: one corpus, or several with their weights."""

import contextlib
from collections.abc import Mapping
from typing import Any

from llm_quant import values
from llm_quant.errors import InputError

_MOST_SOURCES = 256


def read_data(key: str, value: Any) -> str | tuple[tuple[str, float], ...]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, list | tuple):  # Megatron's, whose weights may be text
        pairs = [(source, _number(weight)) for weight, source in zip(value[::2], value[1::2], strict=False)]
        if len(value) % 2 or any(isinstance(weight, str) for _, weight in pairs):
            raise values.refuse(key, value, 'a weight before each corpus, as in [0.7, "web", 0.3, "code"]')
    else:
        return values.text(key, value)
    blend = tuple(
        (values.text(key, source), values.positive(f"{key}'s weight for {source}", weight))
        for source, weight in pairs
    )
    if not 0 < len(blend) <= _MOST_SOURCES:
        raise InputError(f"{key} blends {len(blend):,} corpora. Give from 1 to {_MOST_SOURCES}.")
    if len(dict(blend)) < len(blend):
        raise InputError(f"{key} names a corpus twice. Give it once, with the sum of its weights.")
    return blend if len(blend) > 1 else blend[0][0]


def _number(weight: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(weight) if isinstance(weight, str) else weight
    return weight
