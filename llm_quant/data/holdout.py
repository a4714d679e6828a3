"""The validation tokens of a corpus that names none: stretches from all over it, whatever its order."""

import math

SHARE = 0.01
# A hundredth of a small corpus is too few tokens to judge by, so it gives more, up to both of these.
SMALL_CORPUS_SHARE, SMALL_CORPUS_TOKENS = 0.05, 1 << 14
MIN_STRETCHES, MIN_STRETCH_TOKENS = 32, 64

_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio, whose multiples fall evenly and have no period


def spread(count: int, block: int, wanted: int | None = None) -> list[range]:
    """Choose `wanted` of `count` tokens, or the default share: a stretch from each equal part, if over one.

    A stretch is a power of two of blocks, and starts at a multiple of its length, so that cutting it out
    leaves rows and the usual training windows whole. Stored runs depend on every detail here.
    """
    wanted = wanted or int(max(SHARE * count, min(SMALL_CORPUS_SHARE * count, SMALL_CORPUS_TOKENS)))
    # A larger corpus gets both longer stretches, for longer windows, and more of them, for rarer sources.
    longest = max(MIN_STRETCH_TOKENS, min(wanted // MIN_STRETCHES, 8 * math.isqrt(wanted)))
    length = block << (max(1, longest // block).bit_length() - 1)
    places, parts = count // length, min(count // length, round(wanted / length))
    if parts < 2:
        return []
    stretches = []
    for part in range(parts):
        first, last = part * places // parts, (part + 1) * places // parts
        # Not the same place in each part, which in shards that are sorted alike would be the same source.
        place = first + ((part + 1) * _GOLDEN % 2**32 * (last - first) >> 32)
        stretches.append(range(place * length, (place + 1) * length))
    return stretches
