"""Batches of token windows. Which windows a step sees does not depend on how ranks divide the work."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from llm_quant.data.prefetch import map_ahead
from llm_quant.data.tokens.indexed import first_outside
from llm_quant.data.tokens.view import Tokens
from llm_quant.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100


class TrainLoader:
    """One rank's micro-batches `(input_ids, labels)`. The labels equal the inputs: the loss shifts them."""

    def __init__(
        self,
        tokens: Tokens | np.ndarray,
        *,
        seq_length: int,
        batch_size: int,
        accumulation: int,
        rank: int,
        world_size: int,
        seed: int,
        vocab_size: int,
        workers: int = 0,
    ) -> None:
        self.tokens, self.seq_length, self.vocab_size = tokens, seq_length, vocab_size
        self.batch_size, self.accumulation, self.seed = batch_size, accumulation, seed
        self.rank, self.world_size, self.workers = rank, world_size, workers
        self.windows = len(tokens) // seq_length
        global_batch = batch_size * accumulation * world_size
        self.steps_per_epoch = self.windows // global_batch
        if not self.steps_per_epoch:
            raise InputError(
                f"The corpus has {len(tokens):,} training tokens, and one step takes "
                f"{global_batch * seq_length:,}: BATCH_SIZE {batch_size} × SEQ_LENGTH {seq_length} × "
                f"accumulation {accumulation} × data-parallel ranks {world_size}. "
                "Lower BATCH_SIZE or SEQ_LENGTH, or give more DATA."
            )
        self._position = 0  # in micro-batches, across epochs

    def __len__(self) -> int:
        return self.steps_per_epoch * self.accumulation

    def seek(self, step: int) -> None:
        """Make the next iteration start at this optimizer step, counted from 0 across epochs."""
        self._position = step * self.accumulation

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The rest of the current epoch."""
        epoch, first = divmod(self._position, len(self))
        for batch in map_ahead(partial(self._read, epoch), range(first, len(self)), self.workers):
            self._position += 1
            yield batch

    def _read(self, epoch: int, index: int) -> tuple[Tensor, Tensor]:
        start, key = (index * self.world_size + self.rank) * self.batch_size, f"{self.seed} {epoch}"
        windows = [permute(start + row, self.windows, key) for row in range(self.batch_size)]
        starts = [window * self.seq_length for window in windows]
        return _batch(self.tokens, starts, self.batch_size, self.seq_length, self.vocab_size)


class ValidationLoader:
    """One rank's share of a fixed set of windows. Filler rows keep ranks in step and count for nothing."""

    def __init__(
        self,
        tokens: Tokens | np.ndarray,
        *,
        seq_length: int,
        batch_size: int,
        rank: int,
        world_size: int,
        max_windows: int | None,
        vocab_size: int,
        workers: int = 0,
    ) -> None:
        self.tokens, self.batch_size, self.vocab_size = tokens, batch_size, vocab_size
        self.rank, self.world_size, self.workers = rank, world_size, workers
        # Stretches from all over a corpus are of one length. No window joins two, which are unrelated text.
        stretches = len(tokens.stretches) if isinstance(tokens, Tokens) and len(tokens) else 1
        self._stretch = len(tokens) // stretches
        self.seq_length = min(seq_length, self._stretch)
        self._in_stretch = self._stretch // self.seq_length if len(tokens) >= 2 else 0
        self._available = stretches * self._in_stretch
        self.windows = self._available if max_windows is None else min(self._available, max_windows)

    def __len__(self) -> int:
        return -(-self.windows // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map_ahead(self._read, range(len(self)), self.workers)

    def _read(self, index: int) -> tuple[Tensor, Tensor]:
        start = (index * self.world_size + self.rank) * self.batch_size
        rows = range(start, min(start + self.batch_size, self.windows))
        places = [divmod(row * self._available // self.windows, self._in_stretch) for row in rows]
        starts = [stretch * self._stretch + window * self.seq_length for stretch, window in places]
        return _batch(self.tokens, starts, self.batch_size, self.seq_length, self.vocab_size)


def permute(index: int, size: int, key: str) -> int:
    """Where the shuffle of `range(size)` named `key` sends `index`, with no table and no generator.

    A Feistel network permutes the numbers of an even count of bits. Repeating it until the result is
    below `size`, four times at most on average, permutes those.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            noise = hashlib.blake2s(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        index = left << half | right
        if index < size:
            return index


def _batch(
    tokens: Tokens | np.ndarray, starts: Sequence[int], rows: int, length: int, vocab_size: int
) -> tuple[Tensor, Tensor]:
    import torch  # here, so that preparing a corpus does not wait for it

    ids = np.zeros((rows, length), np.int64)
    for row, start in enumerate(starts):
        ids[row] = tokens[start : start + length]
    # A large corpus was only sampled on opening, and on a GPU a bad id is an assertion that names nothing.
    if (at := first_outside(ids, vocab_size)) is not None:
        raise InputError(
            f"{getattr(tokens, 'path', 'The corpus')} holds id {ids.flat[at]}, outside the "
            f"vocabulary of {vocab_size:,} ids. Set TOKENIZER to the one that made it."
        )
    labels = ids.copy()
    labels[len(starts) :] = IGNORE_INDEX
    return torch.from_numpy(ids), torch.from_numpy(labels)
