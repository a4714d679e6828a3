"""Finds the records in one message of a log, by the tables in formats.py."""

import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from logging_hooks.parsing.formats import CUES, LABELS, STARTS, UNITS, Kind, Start
from logging_hooks.record import Record

# It neither begins nor ends inside another number, a version or a word.
NUMBER = (
    r"(?<![\w.])[+-]?(?:"
    r"(?:\d{1,3}(?:,\d{3}){1,6}|\d{1,40})(?:\.\d{1,40})?(?:[eE][+-]?\d{1,3})?(?![\deE]|[.,]\d)"
    r"|(?i:nan|inf)(?![A-Za-z]{3}))"
)
_STEP = r"\d{1,12}(?!\d)"
# "aux loss", "mtp_1 loss" and "decoupled learning rate" are not the labels that they end in. nan is no word.
_IN_LONGER_LABEL = re.compile(r"(?:(?<=[A-Za-z])(?<!nan|inf)|(?<=_\d)) [A-Za-z]")


class Entry(NamedTuple):
    tool: str
    kind: Kind
    values: Record


def _compile(patterns: Iterable[tuple[str, Iterable[str]]], number: str) -> re.Pattern[str]:
    """Join patterns, each given with its units, into one. Pattern 7 has the groups v7 and, for a unit, u7.

    A match includes the character before its first word, since `re` can skip quickly from one to the next.
    """
    choices = []
    for index, (pattern, units) in enumerate(patterns):
        parts = {
            " ": r"\s{0,24}",
            "~": r"\d{1,16}",
            "#": f"(?P<v{index}>{number})",
            "@": f"(?P<u{index}>{'|'.join(units)})(?![A-Za-z/])",
        }
        no_value = "" if "#" in pattern else f"(?P<v{index}>)"  # still tells which pattern matched
        choices.append(pattern.translate(str.maketrans(parts)) + no_value)
    return re.compile(rf"[^\w/-](?=\w)(?:{'|'.join(choices)})", re.ASCII)


_LABELS = [(metric, pattern) for metric, patterns in LABELS.items() for pattern in patterns]
START = _compile(((start.pattern, ()) for start in STARTS), _STEP)
LABEL = _compile(((pattern, UNITS.get(metric, ())) for metric, pattern in _LABELS), NUMBER)


def find_starts(message: str) -> list[tuple[int, Start, str]]:
    """Return each record's position in `message`, its `Start`, and its step if the start gives one."""
    found: list[tuple[int, Start, str]] = []
    for match in START.finditer(f" {message}"):
        group = match.lastgroup or ""
        start = STARTS[int(group[1:])]
        if not (start.weak and found and found[-1][1] is not start):
            found.append((match.start(), start, match[group]))
    return found


def find_entries(message: str) -> Iterator[Entry]:
    """Yield a message's records. Each runs to the next one's start, and text before the first is skipped."""
    if not any(map(message.__contains__, CUES)):
        return
    starts = find_starts(message)
    ends = [begin for begin, _, _ in starts[1:]] + [len(message)]
    for (begin, start, step), end in zip(starts, ends, strict=False):
        before = message[begin - 1] if begin else " "
        if start.kind != "ignored" and (values := _read_values(before + message[begin:end])):
            yield Entry(start.tool, start.kind, {"step": int(step), **values} if step else values)


def _read_values(text: str) -> Record:
    values: Record = {}
    for match in LABEL.finditer(text):
        index = (match.lastgroup or "")[1:]
        metric, pattern = _LABELS[int(index)]
        if metric in values or _IN_LONGER_LABEL.match(text, match.start()):
            continue
        number = match["v" + index].replace(",", "")
        # In decimal, 2141.9 ms is 2.1419 s and not a neighbour of it.
        value = float(Decimal(number) * UNITS[metric][match["u" + index]] if "@" in pattern else number)
        if value < 0 and metric != "loss":  # a placeholder, such as nanoGPT's MFU of -100%
            continue
        values[metric] = round(value) if metric == "peak_memory_bytes" and math.isfinite(value) else value
    return values
