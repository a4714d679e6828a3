"""Tokenized conversations. A token is 32 bits: its id, whether the loss counts it, and whether it is last."""

from pathlib import Path

import numpy as np

from llm_quant.data.tokens.view import Tokens

COUNTED, LAST = 1 << 30, 1 << 29
ID_BITS = LAST - 1


def mark(ids: np.ndarray | list[int], is_counted: np.ndarray) -> np.ndarray:
    """Return one conversation as it is stored. Its first token never counts, since nothing predicts it."""
    marked = np.array(ids, np.int32)
    marked[1:][is_counted[1:]] |= COUNTED
    marked[-1] |= LAST
    return marked


class Chats(Tokens):
    """A view of whole conversations. A slice gives their plain ids, and `marked` gives the stored tokens."""

    def __init__(self, path: Path, dtype: np.dtype, bounds: np.ndarray, end_id: int) -> None:
        super().__init__(path, dtype, int(bounds[-1]))
        self.end_id, self.source = end_id, str(path)  # `source` is what messages call these
        self.bounds = bounds  # where each conversation of the file starts, and where the last one ends

    def __getitem__(self, where: slice) -> np.ndarray:
        return self.marked(where) & ID_BITS

    def marked(self, where: slice) -> np.ndarray:
        return super().__getitem__(where)

    def numbers(self) -> np.ndarray:
        """Return which conversations of the file this view holds, counted from 0."""
        ends = np.searchsorted(self.bounds, [(each.start, each.stop) for each in self.stretches])
        return np.concatenate([np.arange(0), *(np.arange(*pair) for pair in ends)])

    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)[self.numbers()]

    def conversation(self, number: int) -> np.ndarray:
        """Read the stored tokens of a conversation of the file."""
        whole = self.whole()
        assert isinstance(whole, Chats)
        return whole.marked(slice(*self.bounds[number : number + 2].tolist()))

    def widened(self, spans: list[range]) -> list[range]:
        """Return the conversations that overlap these spans of the file, each as a span."""
        firsts = np.searchsorted(self.bounds, [span.start for span in spans], "right") - 1
        stops = np.searchsorted(self.bounds, [span.stop for span in spans])
        numbers = sorted({number for pair in zip(firsts, stops, strict=True) for number in range(*pair)})
        return [range(*self.bounds[number : number + 2].tolist()) for number in numbers]


class _Documents(Tokens):
    """Conversations in which the end id ends each one and no turn, as it ends each document of a text."""

    def __init__(self, chats: Chats) -> None:
        super().__init__(chats.path, chats.dtype, len(chats.whole()))
        self._end_id = chats.end_id

    def __getitem__(self, where: slice) -> np.ndarray:
        marked = super().__getitem__(where)
        ids = marked & ID_BITS
        ids[ids == self._end_id] = ID_BITS
        ids[marked & LAST != 0] = self._end_id
        return ids


def as_documents(tokens: Tokens) -> Tokens:
    """Return the view in which to search for copies: a whole conversation is one document."""
    return _Documents(tokens).joined(tokens.stretches) if isinstance(tokens, Chats) else tokens
