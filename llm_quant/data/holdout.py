"""The validation tokens of a corpus that names none: stretches from all over it, whatever its order."""

import math
from collections.abc import Iterator

import numpy as np

SHARE = 0.01
# A hundredth of a small corpus is too few tokens to judge by, so it gives more, up to both of these.
SMALL_CORPUS_SHARE, SMALL_CORPUS_TOKENS = 0.05, 1 << 14
MIN_STRETCHES, MIN_STRETCH_TOKENS = 32, 64

GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio, whose multiples fall evenly and have no period


def spread(count: int, block: int, wanted: int | None = None) -> list[range]:
    """Choose `wanted` of `count` tokens, or the default share: a stretch from each equal part, if over one.

    A stretch is a power of two of blocks, and starts at a multiple of its length, so that cutting it out
    leaves rows and the usual training windows whole. Stored runs depend on every detail here.
    """
    wanted = wanted or _default_share(count)
    # A larger corpus gets both longer stretches, for longer windows, and more of them, for rarer sources.
    longest = max(MIN_STRETCH_TOKENS, min(wanted // MIN_STRETCHES, 8 * math.isqrt(wanted)))
    length = block << (max(1, longest // block).bit_length() - 1)
    places, parts = count // length, min(count // length, round(wanted / length))
    if parts < 2:
        return []
    return [range(place * length, (place + 1) * length) for place in _one_of_each_part(places, parts)]


def spread_conversations(lengths: np.ndarray, wanted: int | None = None) -> list[range]:
    """Choose whole conversations with about `wanted` tokens, or the default share: at least one of two."""
    bounds = [0, *lengths.cumsum().tolist()]
    share = (wanted or _default_share(bounds[-1])) / bounds[-1]
    parts = min(max(1, round(share * len(lengths))), len(lengths) - 1)
    return [range(*bounds[place : place + 2]) for place in _one_of_each_part(len(lengths), parts)]


def _default_share(count: int) -> int:
    return int(max(SHARE * count, min(SMALL_CORPUS_SHARE * count, SMALL_CORPUS_TOKENS)))


def _one_of_each_part(places: int, parts: int) -> Iterator[int]:
    for part in range(parts):
        first, last = part * places // parts, (part + 1) * places // parts
        # Not the same place in each part, which in shards that are sorted alike would be the same source.
        yield first + ((part + 1) * GOLDEN % 2**32 * (last - first) >> 32)
