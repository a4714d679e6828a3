"""Views of the token ids in a file, read on demand."""

import copy
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from llm_quant.errors import InputError


class Tokens:
    """A view of the ids in a file. `tokens[start:stop]` reads them into an array.

    It is not a memory map, whose pages would stay in the resident set once read, so that a run on a
    large corpus would seem to grow with every step.
    """

    def __init__(self, path: Path, dtype: np.dtype, count: int) -> None:
        self.path, self.dtype = path, dtype
        self.stretches = [range(count)]  # of the file, which are read as if they followed one another
        self._starts = [0, count]  # of each stretch among these tokens, and the end of the last
        self._file = path.open("rb", buffering=0)  # held, so that replacing the file does not disturb a run
        self._whole: Tokens | None = None  # a part keeps its whole, and so the file, alive
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._starts[-1]

    def part(self, start: int, stop: int | None = None) -> "Tokens":
        """Return a view of a slice, without reading it."""
        return self.joined([range(len(self))[start:stop]])

    def joined(self, spans: list[range]) -> "Tokens":
        """Return a view of these spans, concatenated."""
        part = copy.copy(self)
        part.stretches = [stretch for span in spans for stretch in self._in_file(span)]
        part._starts, part._whole = [0, *accumulate(map(len, part.stretches))], self
        return part

    def whole(self) -> "Tokens":
        """Return all the tokens of the file, in which `stretches` are positions."""
        return self if self._whole is None else self._whole.whole()

    def without(self, spans: list[range]) -> "Tokens":
        """Return a view without these spans of the file, which must be in order and not overlap."""
        kept, stops = [], [span.stop for span in spans]
        for stretch in self.stretches:
            start, index = stretch.start, bisect_right(stops, stretch.start)
            while index < len(spans) and spans[index].start < stretch.stop:
                kept.append(range(start, spans[index].start))
                start, index = spans[index].stop, index + 1
            kept.append(range(start, stretch.stop))
        return self.whole().joined(kept)

    def __getitem__(self, where: slice) -> np.ndarray:
        span = range(len(self))[where]
        if span.step != 1:
            raise ValueError("Tokens are read in unbroken stretches.")
        ids = np.empty(len(span), self.dtype)
        missing, width = ids.view(np.uint8).data, self.dtype.itemsize
        for stretch in self._in_file(span):
            offset, end = stretch.start * width, stretch.stop * width
            while offset < end:
                count = self._read(missing[: end - offset], offset)
                if not count:
                    raise InputError(
                        f"{self.path} was truncated while in use. Restore it, and run this again."
                    )
                missing, offset = missing[count:], offset + count
        return ids

    def _read(self, target: memoryview, position: int) -> int:
        """Read into `target` from a byte position, and return the number of bytes read."""
        return os.preadv(self._file.fileno(), [target], position)

    def _in_file(self, span: range) -> Iterator[range]:
        while span:
            index = bisect_right(self._starts, span.start) - 1
            stretch = self.stretches[index][span.start - self._starts[index] :][: len(span)]
            yield stretch
            span = span[len(stretch) :]
