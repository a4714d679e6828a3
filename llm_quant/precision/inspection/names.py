"""A short way to say which layers are meant."""

import itertools
import re
from collections import defaultdict

_IN_A_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_NUMBERED = re.compile(r"((?:[^.]+\.)*?)(\d+)((?:\..+)?)")


def place_of(layer: str) -> tuple[int, str] | None:
    """Return the number of a layer's block and its name within that, or None outside the blocks."""
    found = _IN_A_BLOCK.fullmatch(layer)
    return (int(found[1]), found[2]) if found else None


def brief(names: list[str], others: list[str]) -> str:
    """Abbreviate `names`, as in `blocks.0-9, blocks.11.attn`, as far as they stay apart from `others`."""
    shared = {prefix for name in others for prefix in _prefixes(name)}
    cut = (next((prefix for prefix in _prefixes(name) if prefix not in shared), name) for name in names)
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in dict.fromkeys(cut):
        if found := _NUMBERED.fullmatch(name):
            numbers[found[1], found[3]].append(int(found[2]))
        else:
            numbers[name, ""] = []
    return ", ".join(f"{start}{_ranges(each)}{end}" for (start, end), each in numbers.items())


def _prefixes(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _ranges(numbers: list[int]) -> str:
    """Write numbers as ranges, such as `0-9` or `{0,3-5}`."""
    runs = []
    for _, group in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return "{" + ",".join(runs) + "}" if len(runs) > 1 else "".join(runs)
