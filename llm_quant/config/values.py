"""Checks of single config values. Each takes the key, for its message, and returns the clean value."""

import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llm_quant.errors import InputError, did_you_mean

Check = Callable[[str, Any], Any]


def refuse(key: str, value: Any, expected: str) -> InputError:
    return InputError(f"{key} = {value!r}: it must be {expected}.")


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and abs(value) <= sys.float_info.max  # not NaN, nor too large for a float


def whole(least: int, below: int = 2**62) -> Check:
    def check(key: str, value: Any) -> int:
        if not _is_number(value) or value != int(value) or value < least:
            raise refuse(key, value, f"a whole number, at least {least}")
        if value >= below:
            raise refuse(key, value, f"below {below:,}")
        return int(value)

    return check


def at_most(most: int, inner: Check) -> Check:
    def check(key: str, value: Any) -> Any:
        if _is_number(value) and value > most:
            raise refuse(key, value, f"at most {most:,}")
        return inner(key, value)

    return check


def non_negative(key: str, value: Any) -> float:
    if not _is_number(value) or value < 0:
        raise refuse(key, value, "a number, at least 0")
    return float(value)


def positive(key: str, value: Any) -> float:
    if not _is_number(value) or value <= 0:
        raise refuse(key, value, "a number above 0")
    return float(value)


def fraction(key: str, value: Any) -> float:
    if not _is_number(value) or not 0 <= value < 1:
        raise refuse(key, value, "at least 0 and below 1")
    return float(value)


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


def shares(key: str, value: Any) -> tuple[float, float, float]:
    try:
        parts = [float(part) for part in (value.split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        parts = []
    if len(parts) not in (2, 3) or not all(0 <= part < math.inf for part in parts) or parts[0] == 0:
        raise refuse(key, value, 'the shares of training, validation and test, such as "949,50,1"')
    train, validation, test = (part / sum(parts) for part in [*parts, 0.0][:3])
    return train, validation, test


def options(key: str, value: Any, known: Iterable[str] | None = None) -> dict[str, Any]:
    """A dict, whose keys must be among `known` if that is given."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise refuse(key, value, "a dict")
    known = list(value if known is None else known)
    for name in value.keys() - known:
        hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
        raise InputError(f"{key}.{name} is not a setting.{hint}")
    return dict(value)
