"""Checks of single config values. Each takes the key, for its message, and returns the clean value."""

import contextlib
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from llm_quant.errors import InputError, did_you_mean

Check = Callable[[str, Any], Any]
_MOST_SOURCES = 256  # of a blend


def refuse(key: str, value: Any, expected: str) -> InputError:
    return InputError(f"{key} = {value!r}: it must be {expected}.")


def _number(expected: str, holds: Callable[[Any], bool], kind: type = float) -> Callable[..., Any]:
    """Make a check for numbers that satisfy `holds`. The check also takes an upper limit, `most`."""

    def check(key: str, value: Any, most: float = math.inf) -> Any:
        is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_real and abs(value) <= sys.float_info.max and holds(value)):  # NaN fails too
            raise refuse(key, value, expected)
        if value > most:
            raise refuse(key, value, f"at most {most:,}")
        return kind(value)

    return check


non_negative = _number("a number, at least 0", lambda value: value >= 0)
positive = _number("a number above 0", lambda value: value > 0)
fraction = _number("at least 0 and below 1", lambda value: 0 <= value < 1)


def whole(least: int, most: int = 2**62 - 1) -> Check:
    check = _number(f"a whole number, at least {least}", lambda value: least <= value == int(value), int)
    return partial(check, most=most)


def flag(key: str, value: Any) -> bool:
    if value not in (True, False):
        raise refuse(key, value, "True or False")
    return bool(value)


def text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise refuse(key, value, "a path or a name")
    return os.path.expanduser(value)  # noqa: PTH111 - Path would drop a hub name's or a glob's exact spelling


def one_of(*choices: str) -> Check:
    def check(key: str, value: Any) -> str:
        if str(value).lower() not in choices:
            hint = did_you_mean(str(value), choices)
            raise InputError(f"{key} = {value!r}: it must be one of {', '.join(choices)}.{hint}")
        return str(value).lower()

    return check


def texts(key: str, value: Any) -> tuple[str, ...]:
    """Check one string or a list of strings, and return a tuple."""
    several = (value,) if isinstance(value, str) else value
    if not isinstance(several, list | tuple | set) or not all(isinstance(each, str) for each in several):
        raise refuse(key, value, "a string, or a list of strings")
    return tuple(several)


def shares(key: str, value: Any) -> tuple[float, float, float]:
    try:
        parts = [float(part) for part in (value.split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        parts = []
    if len(parts) not in (2, 3) or not all(0 <= part < math.inf for part in parts) or parts[0] == 0:
        raise refuse(key, value, 'the shares of training, validation and test, such as "949,50,1"')
    train, validation, test = (part / sum(parts) for part in [*parts, 0.0][:3])
    return train, validation, test


def corpora(key: str, value: Any) -> str | tuple[tuple[str, float], ...]:
    """Check one corpus, or a blend of several with their weights."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, list | tuple):  # Megatron's, whose weights may be text
        pairs = list(zip(value[1::2], map(_as_number, value[::2]), strict=False))
        if len(value) % 2 or any(isinstance(weight, str) for _, weight in pairs):
            raise refuse(key, value, 'a weight before each corpus, as in [0.7, "web", 0.3, "code"]')
    else:
        return text(key, value)
    blend = tuple(
        (text(key, source), positive(f"{key}'s weight for {source}", weight)) for source, weight in pairs
    )
    if not 0 < len(blend) <= _MOST_SOURCES:
        raise InputError(f"{key} blends {len(blend):,} corpora. Give from 1 to {_MOST_SOURCES}.")
    if len(dict(blend)) < len(blend):
        raise InputError(f"{key} names a corpus twice. Give it once, with the sum of its weights.")
    return blend if len(blend) > 1 else blend[0][0]


def _as_number(weight: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(weight) if isinstance(weight, str) else weight
    return weight


def options(key: str, value: Any, known: Iterable[str] | None = None) -> dict[str, Any]:
    """Check a dict, whose keys must be among `known` if that is given."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise refuse(key, value, "a dict")
    known = list(value if known is None else known)
    for name in value.keys() - known:
        hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
        raise InputError(f"{key}.{name} is not a setting.{hint}")
    return dict(value)
