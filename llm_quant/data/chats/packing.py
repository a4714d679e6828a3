"""Whole conversations in windows of one length, with little padding."""

import logging
from bisect import bisect_left, insort
from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np

from llm_quant.data.holdout import GOLDEN
from llm_quant.data.tokens.marked import COUNTED, ID_BITS, Chats
from llm_quant.data.tokens.rows import IGNORE_INDEX
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.errors import InputError, counted

logger = logging.getLogger(__name__)

_SURVEYED = 4096  # conversations, for the share of counted tokens
_SHOWN_LINES, _SHOWN_CHARS = 8, 320


class Packed:
    """The windows of some conversations, which depend on nothing but their lengths and `seq_length`."""

    def __init__(self, chats: Chats, seq_length: int, is_trained_on: bool) -> None:
        self.chats, self.seq_length, self.path = chats, seq_length, chats.path
        self._is_trained_on = is_trained_on
        numbers, lengths = chats.numbers(), chats.lengths()
        fits = lengths <= seq_length
        self.left_out = int((~fits).sum())
        if self.left_out:
            self._report_too_long(numbers[~fits], len(numbers), int(lengths.max()))
        numbers, lengths = numbers[fits], lengths[fits]
        # Longest first. Those of one length are mixed, so that neighbours in a file do not share a window.
        order = np.lexsort([numbers * GOLDEN % 2**32, -lengths])
        windows = np.array(best_fit(lengths[order].tolist(), seq_length), np.int64)
        self._numbers = numbers[order][np.argsort(windows, kind="stable")]
        self._firsts = np.append(0, np.bincount(windows).cumsum())  # of each window, in `_numbers`
        self.windows, self.tokens = len(self._firsts) - 1, int(lengths.sum())

    def _report_too_long(self, numbers: np.ndarray, count: int, longest: int) -> None:
        problem = (
            f"{len(numbers):,} of {counted(count, 'conversation')} of {self.chats.source} "
            f"{'is' if len(numbers) == 1 else 'are'} longer than the window of {self.seq_length:,} tokens. "
            f"The first is conversation {numbers[0] + 1:,}, and the longest has {longest:,}"
        )
        if 2 * len(numbers) > count and self._is_trained_on:
            raise InputError(f"{problem}. Raise SEQ_LENGTH, or shorten them.")
        logger.warning(
            f"Warning: {problem}. None is cut, so these are left out. A longer window (a run's SEQ_LENGTH, "
            "or eval's --window) would hold them."
        )

    def __len__(self) -> int:
        """The tokens of all windows, with their padding."""
        return self.windows * self.seq_length

    def _conversations(self, window: int) -> list[np.ndarray]:
        return list(map(self.chats.conversation, self._numbers[slice(*self._firsts[window : window + 2])]))

    def read(self, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a window's ids, labels and positions. Its padding is like one more conversation."""
        parts = self._conversations(window)
        parts.append(np.full(self.seq_length - sum(map(len, parts)), self.chats.end_id))
        marked = np.concatenate(parts)
        ids, positions = marked & ID_BITS, np.concatenate([np.arange(len(part)) for part in parts])
        return ids, np.where(marked & COUNTED, ids, IGNORE_INDEX), positions

    def count(self, window: int) -> int:
        return sum(map(_count, self._conversations(window)))

    def summary(self) -> dict[str, Any]:
        """Return what a run stores of these windows. In a large corpus, the counted share is an estimate."""
        surveyed = self._numbers[:: -(-len(self._numbers) // _SURVEYED)]
        marked = map(self.chats.conversation, surveyed)
        answers, tokens = np.sum([(_count(each), len(each)) for each in marked], 0)
        return {
            "conversations": len(self._numbers),
            "too_long": self.left_out,
            "windows": self.windows,
            "padding_share": 1 - self.tokens / len(self),
            "counted_share": float(answers / tokens),
            "is_estimate": len(surveyed) < len(self._numbers),
        }

    def sample(self, tokenizer: Tokenizer) -> list[str]:
        """Return the first conversation as lines: a title, and each stretch that is counted or is not."""
        marked = self.chats.conversation(self._numbers.min())
        lines = [f"Conversation {self._numbers.min() + 1:,} of {self.chats.source}, as the loss sees it:"]
        for is_counted, tokens in groupby(marked.tolist(), lambda token: bool(token & COUNTED)):
            text, half = tokenizer.decode(token & ID_BITS for token in tokens), _SHOWN_CHARS // 2
            shown = repr(text) if len(text) <= _SHOWN_CHARS else f"{text[:half]!r} ... {text[-half:]!r}"
            lines.append(f"{'counted' if is_counted else 'not counted':>11}  {shown}")
        return lines if len(lines) <= _SHOWN_LINES else [*lines[: _SHOWN_LINES - 1], f"{'...':>11}"]


def _count(marked: np.ndarray) -> int:
    return int(np.count_nonzero(marked & COUNTED))


def best_fit(lengths: list[int], capacity: int) -> list[int]:
    """Put each length, in turn, into the fullest window that has room for it. Return the window of each."""
    rooms: list[int] = []  # the distinct amounts of free room, in order
    with_room: dict[int, list[int]] = defaultdict(list)
    windows, opened = [], 0
    for length in lengths:
        if (at := bisect_left(rooms, length)) == len(rooms):
            window, room, opened = opened, capacity, opened + 1
        else:
            window = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        if not with_room[room - length]:
            insort(rooms, room - length)
        with_room[room - length].append(window)
        windows.append(window)
    return windows
