"""Finds validation text in a training corpus by its tokens, whichever files the two came from.

A rolling hash looks for passages of the validation text at every position of the corpus. Those that turn up
in many different places are boilerplate. Around the others the two texts are compared, to tell a copy from a
shared phrase. The corpus is read once, in blocks, so memory depends only on the size of the validation text.
"""

import hashlib
import json
import logging
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from llm_quant.data.cache import cache_entry
from llm_quant.data.prefetch import map_ahead
from llm_quant.data.progress import make_once, with_progress
from llm_quant.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from llm_quant.data.tokens.view import Tokens

logger = logging.getLogger(__name__)

# About 50 words. Unrelated texts share shorter passages by chance. Stored runs depend on every detail here.
PASSAGE_TOKENS, PASSAGE_BYTES = 64, 256
BOILERPLATE_PLACES = 4  # copies of one document count as one place
MOST_COPIES = 100  # text that occurs more often is boilerplate too, such as an error page
COPY_PASSAGES = 4  # a match this long is a copy, even if it is only a part of both documents
REMEMBER_ABOVE_TOKENS = 1 << 22

_BLOCK = 1 << 18
_THREADS = min(len(os.sched_getaffinity(0)), 16)
_EXCERPT_TOKENS = 1 << 14
_PLACE_PASSAGES = 128  # the context on each side of a passage that tells its places apart
_EDGE = 4  # tokens at each end of a text that may differ when a longer text contains it
_BASE = 0x9E3779B97F4A7C15  # odd, and so it has an inverse modulo 2^64
_MOST_FILTER_BITS = 24
_FILTER_SHIFTS = (40, 16)  # the lowest bits of a polynomial hash are poorly mixed
_PASSAGE = np.dtype([("hash", "u8"), ("excerpt", "i8"), ("offset", "i8")])


class _Excerpt(NamedTuple):
    """A span of one document. `start:stop` of it validates, and the rest helps to recognize a copy."""

    first: int
    last: int
    start: int
    stop: int


@dataclass(eq=False)
class HeldOut:
    """Validation tokens to search for. `revision` identifies the corpus that they are a part of."""

    tokens: Tokens
    revision: str
    tokenizer: Tokenizer

    @property
    def length(self) -> int:
        return PASSAGE_BYTES if isinstance(self.tokenizer, ByteTokenizer) else PASSAGE_TOKENS

    @cached_property
    def excerpts(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct excerpts that cover the tokens, as rows, and their passages without boilerplate."""
        whole, margin = self.tokens.whole(), COPY_PASSAGES * self.length
        excerpts, found = array("q"), bytearray()
        seen: set[bytes] = set()
        for start, stop in self._pieces():
            origin = max(0, start - margin)
            ids = whole[origin : stop + margin]
            hashes = _Hashes(ids)
            for first, last in self._documents(ids, start - origin, stop - origin):
                part = max(start - origin - first, 0), min(stop - origin, last) - first
                if (key := hashlib.sha256(b"%d %d " % part + ids[first:last].tobytes()).digest()) in seen:
                    continue
                offsets, length = self._offsets(last - first), min(self.length, last - first)
                passages = np.empty(len(offsets), _PASSAGE)
                passages["hash"] = hashes.of(first + offsets, first + offsets + length)
                passages["excerpt"], passages["offset"] = len(seen), offsets
                excerpts.extend(_Excerpt(origin + first, origin + last, *part))
                found += passages.tobytes()
                seen.add(key)
        rows, passages = np.array(excerpts).reshape(-1, 4), np.frombuffer(found, _PASSAGE)
        passages = passages[np.argsort(passages["hash"])]
        positions = rows[passages["excerpt"], 0] + passages["offset"]
        return rows, passages[~_is_boilerplate(passages["hash"], positions, whole, self)]

    def _pieces(self) -> Iterator[tuple[int, int]]:
        """Yield the stretches in pieces that split no document, unless it is longer than a piece."""
        for stretch in self.tokens.stretches:
            start = stretch.start
            while (stop := start + _EXCERPT_TOKENS) < stretch.stop:
                ends = np.flatnonzero(self.tokens.whole()[start:stop] == self.tokenizer.eos_id)
                stop = start + int(ends[-1]) + 1 if len(ends) else stop
                yield start, stop
                start = stop
            yield start, stretch.stop

    def _documents(self, ids: np.ndarray, start: int, stop: int) -> list[list[int]]:
        """Return the bounds in `ids` of the non-empty documents that overlap `start:stop`."""
        bounds = np.concatenate([[0], np.flatnonzero(ids == self.tokenizer.eos_id) + 1, [len(ids)]])
        firsts, lasts = bounds[:-1], bounds[1:]
        return np.stack([firsts, lasts], 1)[(firsts < stop) & (lasts > start) & (lasts - firsts > 1)].tolist()

    def _offsets(self, size: int) -> np.ndarray:
        """Return where an excerpt's passages start. An excerpt shorter than a passage counts as one."""
        final = max(0, size - self.length)
        return np.array(sorted({0, *range(_EDGE, final, self.length), max(0, final - _EDGE), final}))


def find_copies(tokens: Tokens, revision: str, held_out: Sequence[HeldOut]) -> list[range]:
    """Return the spans of `tokens` that are held-out text, in order. A long search's result is cached."""
    if len(tokens) + sum(len(each.tokens) for each in held_out) <= REMEMBER_ABOVE_TOKENS:
        return _search(tokens, held_out)
    searched_for = [
        (each.revision, each.tokens.stretches, each.tokenizer.eos_id, each.length) for each in held_out
    ]
    entry = cache_entry(repr([revision, *searched_for]), ".leaks")

    @cache
    def search() -> list[range]:
        logger.info(f"Searching {len(tokens):,} training tokens for validation text")
        return _search(tokens, held_out)

    try:
        return make_once(
            entry,
            load=lambda: [range(*span) for span in json.loads(entry.read_bytes())],
            make=lambda: entry.write_text(json.dumps([(span.start, span.stop) for span in search()])),
        )
    except OSError as error:  # token files need no cache otherwise, so the run goes on
        logger.warning(
            f"Warning: the cache {entry.parent} cannot be written ({error.strerror}), so each rank searches "
            "for validation text at every start. Set LLM_QUANT_CACHE to a writable folder."
        )
        return search()


def _search(tokens: Tokens, held_out: Sequence[HeldOut]) -> list[range]:
    index = _Index(np.concatenate([each.excerpts[1]["hash"] for each in held_out]))
    hashes, positions = _matches(tokens, index, held_out[0])
    spans = array("q")
    for each in held_out:
        excerpts, passages = each.excerpts
        # Join the matches with the passages that have their hash.
        low = np.searchsorted(passages["hash"], hashes)
        counts = np.searchsorted(passages["hash"], hashes, "right") - low
        found = passages[np.repeat(low + counts - counts.cumsum(), counts) + np.arange(counts.sum())]
        origins = np.repeat(positions, counts) - found["offset"]
        matches = np.stack([found["excerpt"], origins, found["offset"]], 1)[
            np.lexsort([origins, found["excerpt"]])
        ]
        for (number, origin), group in groupby(map(np.ndarray.tolist, matches), itemgetter(0, 1)):
            excerpt = _Excerpt(*excerpts[number].tolist())
            for span in _copied(each, excerpt, tokens, origin, [offset for *_, offset in group]):
                spans.extend(span)
    return _merged(np.array(spans).reshape(-1, 2))


def _matches(tokens: Tokens, index: "_Index", held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of `index` that occur in `tokens`, other than boilerplate, and their positions."""

    def scan(block: int) -> np.ndarray:
        first = max(0, block - 1)  # the id before it says whether a document starts there
        ids = tokens[first : block + _BLOCK + held_out.length]
        hashes = _Hashes(ids)
        bounds = np.flatnonzero(np.append(not block, ids == held_out.tokenizer.eos_id))
        (short,) = np.nonzero(np.diff(bounds) < held_out.length)
        which, short_rows = index.find(hashes.of(bounds[short], bounds[short + 1]))
        at, rows = index.find(hashes.rolling(held_out.length))
        rows, at = np.append(rows, short_rows), first + np.append(at, bounds[short[which]])
        return np.stack([rows, at], 1)[(block <= at) & (at < block + _BLOCK)]

    counts, found = np.zeros(len(index.hashes), int), bytearray()
    blocks = range(0, len(tokens), _BLOCK)
    in_order = with_progress(blocks, lambda done: f"searched {done:,} of {len(tokens):,} tokens")
    for new in map_ahead(scan, in_order, _THREADS):
        np.add.at(counts, new[:, 0], 1)
        found += new[counts[new[:, 0]] <= MOST_COPIES].tobytes()
    matches = np.frombuffer(found, np.int64).reshape(-1, 2).T
    matches = matches[:, counts[matches[0]] <= MOST_COPIES]
    rows, positions = matches[:, np.argsort(matches[0])]
    is_own = ~_is_boilerplate(rows, positions, tokens, held_out)
    return index.hashes[rows[is_own]], positions[is_own]


def _is_boilerplate(
    passages: np.ndarray, positions: np.ndarray, tokens: Tokens, held_out: HeldOut
) -> np.ndarray:
    """Tell for each occurrence of a passage whether it is boilerplate. `passages` are sorted keys."""
    _, starts, counts = np.unique(passages, return_index=True, return_counts=True)
    verdicts = counts > MOST_COPIES
    for row in np.flatnonzero(~verdicts & (counts >= BOILERPLATE_PLACES)):
        here = positions[starts[row] :][: counts[row]].tolist()
        places = {_place(tokens, position, held_out.length, held_out.tokenizer.eos_id) for position in here}
        verdicts[row] = len(places) >= BOILERPLATE_PLACES
    return verdicts.repeat(counts)


def _place(tokens: Tokens, position: int, length: int, end_id: int) -> int:
    """Return a checksum of the text around `position`, within its document."""
    reach = _PLACE_PASSAGES * length
    before = min(position, reach)
    ids = tokens[position - before : position + reach]
    ends = np.flatnonzero(ids == end_id)
    first, last = ends[ends < before].max(initial=-1) + 1, ends[ends >= before].min(initial=len(ids))
    return zlib.crc32(ids[first:last].data, int(before - first))


def _copied(
    held_out: HeldOut, excerpt: _Excerpt, tokens: Tokens, origin: int, offsets: list[int]
) -> Iterator[tuple[int, int]]:
    """Yield the spans of `tokens` that copy the validating part of `excerpt`, aligned at `origin`.

    Its passages at `offsets` match there. A match is a copy if it is long, or if it goes on in both
    directions until one of the two texts ends.
    """
    ours, end_id = held_out.tokens.whole()[excerpt.first : excerpt.last], held_out.tokenizer.eos_id
    pad = _EDGE + 1
    theirs = np.full(pad + len(ours) + pad, end_id)  # beyond the corpus, documents end
    there = tokens[max(0, origin - pad) : origin + len(ours) + pad]
    theirs[max(0, pad - origin) :][: len(there)] = there
    differs = (ours != theirs[pad:-pad]) | (origin + np.arange(len(ours)) >= len(tokens))
    breaks = np.flatnonzero(np.concatenate([[True], differs, [True]]))
    runs = defaultdict(set)
    for run, offset in zip(np.searchsorted(breaks, offsets, "right").tolist(), offsets, strict=True):
        runs[int(breaks[run - 1]), int(breaks[run]) - 1].add(offset // held_out.length)
    for (first, last), passages in runs.items():
        is_at_start = first <= pad or end_id in theirs[first : first + pad]
        is_at_end = last >= len(ours) - pad or end_id in theirs[pad + last : pad + last + pad]
        start, stop = max(first, excerpt.start), min(last, excerpt.stop)
        if start < stop and ((is_at_start and is_at_end) or len(passages) >= COPY_PASSAGES):
            yield origin + start, origin + stop


def _merged(spans: np.ndarray) -> list[range]:
    """Join rows of (start, stop) that overlap or touch."""
    if not len(spans):
        return []
    starts, stops = np.sort(spans, axis=0).T
    (gaps,) = np.nonzero(starts[1:] > stops[:-1])
    return list(map(range, starts[np.append(0, gaps + 1)].tolist(), stops[np.append(gaps, -1)].tolist()))


class _Index:
    """Sorted hashes behind a Bloom filter, which rules out most others before the slow binary search."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = np.unique(hashes)
        self._size = 1 << min(_MOST_FILTER_BITS, len(self.hashes).bit_length() + 8)
        self._filters = {shift: np.zeros(self._size, bool) for shift in _FILTER_SHIFTS}
        for shift, table in self._filters.items():
            table[self._slots(self.hashes, shift)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of `hashes` are known, and their rows."""
        first, second = _FILTER_SHIFTS
        (likely,) = np.nonzero(self._filters[first].take(self._slots(hashes, first)))
        likely = likely[self._filters[second].take(self._slots(hashes[likely], second))]
        rows = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
        is_known = self.hashes[rows] == hashes[likely]
        return likely[is_known], rows[is_known]

    def _slots(self, hashes: np.ndarray, shift: int) -> np.ndarray:
        return (hashes.view(np.int64) >> shift) & (self._size - 1)


class _Hashes:
    """Polynomial hashes modulo 2^64 of any spans of `ids`, as differences of one cumulative sum."""

    def __init__(self, ids: np.ndarray) -> None:
        self._sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * _powers(_BASE)[: len(ids)], out=self._sums[1:])
        self._inverses = _powers(pow(_BASE, -1, 2**64))[1:]

    def of(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]

    def rolling(self, length: int) -> np.ndarray:
        differences = self._sums[length:] - self._sums[:-length]
        return differences * self._inverses[: len(differences)]


@cache
def _powers(base: int) -> np.ndarray:
    return np.full(_BLOCK + 2 * _EXCERPT_TOKENS, base, np.uint64).cumprod()
