"""Which files make up each split of a corpus, by the names that published corpora give them.

A word such as "test" names a split in test.jsonl and in wiki.test.raw beside wiki.train.raw, but not
in test_cricket.txt among a thousand articles. So a name is judged with the names around it.
"""

import json
import logging
import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llm_quant.data.kinds import MARKUP_SUFFIXES, is_code, name_some
from llm_quant.errors import InputError, parsing, reading

logger = logging.getLogger(__name__)

Splits = dict[str, list[Path]]

_HELD_OUT = ("validation", "valid", "val", "dev", "heldout", "holdout", "eval", "test")  # best first
_UNMISTAKABLE = ("validation", "heldout", "holdout")
_EVERYDAY = {"testing": "test", "evaluation": "eval"}  # names of splits only beside a training split
_SPELLINGS = {"train": "train", "training": "train", **{name: name for name in _HELD_OUT}, **_EVERYDAY}
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPELLINGS)})(?:set|data|split)?")
_FILLER = re.compile(
    "of|part|shard|chunk|split|set|data|dataset|text|document|raw|tokens|txt|jsonl?|ndjson|csv|tsv"
)
_FEW_NAMES = 8  # a folder with more, shards aside, is a collection of titled documents


class _Name(NamedTuple):
    """A file's or folder's name that contains the word for a split."""

    word: str
    split: str  # the one that the word stands for
    rest: tuple[str, ...]  # its other words, without numbers, filler and extensions
    is_last: bool
    is_title: bool


def named_splits(files: list[Path]) -> Splits:
    """Group files into splits by their paths below their common folder. The default split is "train"."""
    names = _names(files)
    every_name = {name for found in names.values() for name in found}
    splits_of: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for name in every_name:
        splits_of[name.rest].add(name.split)

    def is_certain(name: _Name) -> bool:
        """Tell whether the word stands alone, or the same name also comes with another split's word."""
        return (not name.rest and name.word not in _EVERYDAY) or len(splits_of[name.rest]) > 1

    training = [name for name in every_name if name.split == "train"]
    has_training = any(map(is_certain, training)) or bool(training and all(names.values()))
    unnamed = {_words(file.name, is_file=True) for file, found in names.items() if not found}
    are_few = len(unnamed) <= max(_FEW_NAMES, len(every_name))

    def is_likely(name: _Name) -> bool:
        is_clear = name.word in _UNMISTAKABLE or (name.is_last and name.word not in _EVERYDAY)
        return are_few and not name.is_title and (has_training or is_clear)

    splits: Splits = {}
    doubtful = []
    for file, found in names.items():
        is_for_training = bool(found) and found[0].split == "train"
        held_out = [name for name in found if name.split != "train"]
        taken = [name for name in held_out if is_certain(name) or (is_likely(name) and not is_for_training)]
        # The outermost decides: SlimPajama has test/chunk1/example_holdout_0.jsonl.zst.
        splits.setdefault(taken[0].split if taken else "train", []).append(file)
        if not taken and not is_for_training and any(not name.is_title for name in held_out):
            doubtful.append(file)
    if doubtful and len(doubtful) < len(files):
        logger.warning(
            f"Not taken for a held-out split, since the name may mean something else: {name_some(doubtful)}. "
            "To hold a file out, give it as VAL_DATA, or move it to a folder named validation or test."
        )
    return splits


def says_train(file: Path) -> bool:
    name = _parse(file.name, is_file=True)
    return name is not None and name.split == "train"


def _names(files: list[Path]) -> dict[Path, list[_Name]]:
    """Return the split names along each file's path, outermost first."""
    depth = len(Path(os.path.commonpath([file.absolute().parent for file in files])).parts)
    parse_folder = cache(_parse)
    names = {}
    for file in files:
        found = [parse_folder(folder) for folder in file.absolute().parts[depth:-1]]
        found.append(None if is_code(file) else _parse(file.name, is_file=True))
        names[file] = [name for name in found if name]
    if all(names.values()):
        return names
    # A project's test/ and its manual's dev/ are parts of it, unless all of it is in such folders.
    is_project = 2 * sum(map(is_code, files)) > len(files)
    for file in files:
        is_inside_project = is_project and len(file.absolute().parts) > depth + 1
        if is_code(file) or file.suffix.lower() in MARKUP_SUFFIXES or is_inside_project:
            names[file] = []
    return names


def _words(name: str, is_file: bool) -> tuple[str, ...]:
    name = re.sub(r"\.(gz|zstd?|bz2|xz)$|\b(?=[a-f]*\d)[0-9a-f]{8,}\b", "", name.lower())  # or a hash
    stem, dot, extension = name.rpartition(".")
    if is_file and dot and not _SPLIT_WORD.match(extension):
        name = stem
    words = re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", name))
    return tuple(word for word in words if not _FILLER.fullmatch(word))


def _parse(name: str, is_file: bool = False) -> _Name | None:
    words = _words(name, is_file)
    found = {at: match[1] for at, word in enumerate(words) if (match := _SPLIT_WORD.fullmatch(word))}
    if not found or (not is_file and len({_SPELLINGS[word] for word in found.values()}) > 1):
        return None  # a folder such as train_test_split holds both
    at = max(found)
    word, rest = found[at], words[:at] + words[at + 1 :]
    return _Name(word, _SPELLINGS[word], rest, at == len(words) - 1, " " in name)


def saved_splits(folder: Path) -> Splits | None:
    """Return the splits that a `save_to_disk` folder lists. `map` leaves unlisted tables there too."""
    if (file := folder / "dataset_dict.json").is_file():
        return {name: _shards(folder / name) for name in _listed(file, "splits")}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"train": _shards(folder)}
    return None


def by_usual_names(saved: Splits) -> Splits:
    """Rename splits such as train_sft to train, unless another split has that name."""
    splits: Splits = {}
    for key, files in saved.items():
        name = _parse(key)
        splits.setdefault(name.split if name and name.split not in saved else key, []).extend(files)
    return splits


def training_split(splits: Splits, source: str, key: str = "DATA") -> str:
    if "train" not in splits and len(splits) > 1:
        raise InputError(
            f"{key} {source} has the splits {', '.join(splits)}, and none named train. "
            f"Give the folder, the file or a glob of one: {locate(splits)}."
        )
    return "train" if "train" in splits else next(iter(splits))


def validation_split(splits: Splits) -> str | None:
    return next((name for name in _HELD_OUT if name in splits and len(splits) > 1), None)


def locate(splits: Splits) -> str:
    """Describe where each split is, for a message."""
    return "; ".join(f"{name} is {name_some(files, 1)}" for name, files in splits.items())


def _shards(folder: Path) -> list[Path]:
    return [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]


def _listed(file: Path, key: str, inner_key: str | None = None) -> list[str]:
    with reading(file, "Copy the whole dataset again."):
        content = file.read_bytes()
    with parsing(f"{file} is not as `save_to_disk` writes it. Save the dataset again."):
        names = [str(each[inner_key] if inner_key else each) for each in json.loads(content)[key]]
    if not names and not inner_key:
        raise InputError(f"{file} lists no splits. Save the dataset again.")
    return names
