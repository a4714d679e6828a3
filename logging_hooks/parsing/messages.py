"""From a log's text, in pieces of any size, to its messages: plain, unwrapped and of bounded length."""

import re
from collections.abc import Iterable, Iterator

from logging_hooks.parsing.records import find_starts

LONGEST = 1 << 14  # a longer line is read in parts
_LONGEST_START = 512
# What a colour code's escape character becomes in a web page, a pager and syslog. Pasting may also drop it.
_SHOWN_ESCAPES = ("\N{REPLACEMENT CHARACTER}", "\N{SYMBOL FOR ESCAPE}", r"\^\[", "#033", "")
ESCAPE = re.compile(
    r"\x1b\[[\d;?]{0,32}[A-Za-z]|\x1b\]8;[^\x1b\n]{0,512}\x1b\\"  # terminal codes and links
    + "".join(rf"|{shown}\[[\d;]{{1,32}}m" for shown in _SHOWN_ESCAPES),
    re.ASCII,
)
_RICH_LEVEL = re.compile(r"INFO {5}|WARNING {2}|DEBUG {4}|ERROR {4}")
_RICH_PATH = re.compile(r" [\w-]{1,64}\.py:\d{1,6}$")
_INDENT = re.compile(r" {8}|[^%]{0,64}?[:\])Z] {28}")  # the second follows a launcher's prefix


def split_messages(pieces: Iterable[str]) -> Iterator[str]:
    """Join wrapped lines into messages. Other lines are yielded at once, so a live log does not lag."""
    held = ""
    for line in filter(None, map(str.rstrip, _split_lines(pieces))):
        if held:
            if len(held) < LONGEST and (rest := _continuation(held, line)):
                held = f"{held} {rest}"
                if _is_whole_row(held):
                    yield held
                    held = ""
                continue
            yield held
            held = ""
        if _RICH_LEVEL.search(line):
            held = _RICH_PATH.sub("", line).rstrip() if ".py:" in line else line
        elif line[-1] == "," or (_is_row(line) and not _is_whole_row(line)):
            held = line
        else:
            yield line
    if held:
        yield held


def _is_row(text: str) -> bool:
    """Recognize a line of Megatron or its descendants, which mail and web pages wrap at any space."""
    return "iteration " in text and " |" in text


def _is_whole_row(text: str) -> bool:
    last_field = "TFLOPs" if "consumed tokens" in text else "nan iterations"
    return text[-1] == "|" and last_field in text


def _continuation(held: str, line: str) -> str:
    if _RICH_LEVEL.search(line):
        return ""
    if indent := _INDENT.match(line):
        return line[indent.end() :].lstrip()
    is_field = "|" in line and _is_row(held) and not find_starts(line)
    return line.lstrip() if is_field else ""


def _split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yield lines without terminal codes. Each redraw of a progress bar is a line."""
    unfinished = ""
    for piece in pieces:
        for offset in range(0, len(piece), LONGEST):
            text = ESCAPE.sub("", unfinished + piece[offset : offset + LONGEST])
            *lines, unfinished = text.replace("\N{NO-BREAK SPACE}", " ").replace("\r", "\n").split("\n")
            yield from lines
            if len(unfinished) > LONGEST:
                cut = _place_to_cut(unfinished)
                yield unfinished[:cut]
                unfinished = unfinished[cut:]
    yield unfinished


def _place_to_cut(text: str) -> int:
    """Return a position near the end of an overlong line that splits neither a record nor a number."""
    earliest, latest = len(text) - LONGEST // 2, len(text) - _LONGEST_START
    starts = [begin for begin, _, _ in find_starts(text) if earliest < begin < latest]
    if starts:
        return starts[-1] - 2  # with the brace and quote of a dict
    space = text.rfind(" ", earliest, latest)
    return latest if space < 0 else space
