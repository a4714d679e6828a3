"""A corpus as token ids: opened and split for training, or read whole for evaluation."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from llm_quant.data.cache import cached
from llm_quant.data.convert import Notify, copy_rows, silent, survey, tokenize
from llm_quant.data.files import find, standard_library
from llm_quant.data.indexed import IndexedCorpus
from llm_quant.data.rows import has_ids
from llm_quant.data.splits import Splits, training_split, validation_split
from llm_quant.data.tokenizer import Tokenizer
from llm_quant.data.tokens import Tokens
from llm_quant.errors import InputError

RULES = 2  # which files are read and which tokens validate. A stored run keeps the rules that it began with
DEFAULT_SPLIT = (99, 1, 0)


@dataclass(frozen=True, eq=False)
class Corpus:
    """Token ids on disk: documents back to back, each followed by the end-of-document id."""

    train: Tokens
    validation: Tokens
    test: Tokens
    fingerprint: str  # of the ids and their split, not of the files that they came from
    source: str


def open_corpus(
    data: str | None,
    tokenizer: Tokenizer,
    split: tuple[float, float, float] | None = None,
    notify: Notify = silent,
    *,
    val_data: str | None = None,
    rules: int = RULES,
) -> Corpus:
    """Open `data`, or the built-in corpus for None. `split` is shares of the tokens, as in (949, 50, 1)."""
    train_end, validation_end = _split_points(DEFAULT_SPLIT if split is None else split)
    if data is None:
        source = "the Python standard library"
        train_files, validation_files = standard_library()
        indexed, block = _open(train_files + validation_files, source, tokenizer, notify)
        if split is None:  # each file is one sequence
            train_end = Fraction(indexed.sequence_start(len(train_files)), len(indexed.tokens))
    elif isinstance(found := find(source := str(data)), Path):
        indexed, block = _open(found, source, tokenizer, notify)
    elif split is None and (held_out := validation_split(found)):
        return _open_own_splits(found, held_out, source, tokenizer, notify)
    else:
        name = training_split(found, source)
        if len(found) > 1:
            notify(f"SPLIT divides the {name} split of {source}.{_unread(found, name)}")
        indexed, block = _open(found[name], source, tokenizer, notify)
    tokens = indexed.tokens
    first, second = (_cut(share, len(tokens), block) for share in (train_end, validation_end))
    parts = tokens.part(0, first), tokens.part(first, second), tokens.part(second)
    return Corpus(*parts, _fingerprint(indexed.digest, first, second), source)


def read_tokens(data: str, tokenizer: Tokenizer, notify: Notify = silent) -> np.ndarray:
    """All the ids of `data` but a final end-of-document id, which is no part of the text to score."""
    if isinstance(found := find(data), Path):
        indexed, block = _open(found, data, tokenizer, notify)
    else:
        name = validation_split(found) or training_split(found, data)
        if len(found) > 1:
            notify(f"Reading the {name} split of {data}.{_unread(found, name)}")
        indexed, block = _open(found[name], data, tokenizer, notify)
    tokens = np.memmap(indexed.bin_path, indexed.tokens.dtype, mode="r")
    return tokens[:-1] if int(tokens[-1]) == tokenizer.eos_id and block == 1 else tokens


def _split_points(split: Sequence[float]) -> tuple[Fraction, Fraction]:
    if len(split) != 3 or not all(0 <= share < math.inf for share in split) or split[0] == 0:
        raise InputError(
            f"SPLIT is {split}. Give shares for training (above 0), validation and test, as in (98, 1, 1)."
        )
    train, validation, test = (Fraction(str(share)) for share in split)  # by way of str, 0.1 is a tenth
    total = train + validation + test
    return train / total, (train + validation) / total


def _cut(share: Fraction, count: int, block: int) -> int:
    position = round(share * count)
    return position if position == count else position - position % block


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def _unread(splits: Splits, *read: str) -> str:
    unread = [name for name in splits if name not in read]
    return f" Splits that are not read: {', '.join(unread)}." if unread else ""


def _open_own_splits(
    splits: Splits, held_out: str, source: str, tokenizer: Tokenizer, notify: Notify
) -> Corpus:
    names = training_split(splits, source), held_out
    notify(f"Validating on the {held_out} split of {source}.{_unread(splits, *names)}")
    train, validation = (_open(splits[name], f"{source} ({name})", tokenizer, notify)[0] for name in names)
    fingerprint = _fingerprint(train.digest, validation.digest)
    return Corpus(train.tokens, validation.tokens, validation.tokens.part(0, 0), fingerprint, source)


def _open(
    found: Path | list[Path], source: str, tokenizer: Tokenizer, notify: Notify
) -> tuple[IndexedCorpus, int]:
    """The ids, and the length of the blocks that they come in: 1 if they may be cut anywhere."""
    if isinstance(found, Path):
        indexed = IndexedCorpus(found, tokenizer)
        # The format does not name its tokenizer, and this is the one sign of a smaller one.
        if indexed.tokens[-1:].item() != tokenizer.eos_id:
            notify(
                f"{indexed.bin_path} does not end with id {tokenizer.eos_id}, the end of a document in "
                f"{tokenizer.name}. Either it was made without such marks, or TOKENIZER is not the right one."
            )
        return indexed, 1
    if has_ids(found):
        rows = survey(found, source, tokenizer, notify)
        indexed = cached(found, tokenizer, lambda prefix: copy_rows(rows, source, prefix, notify))
        return indexed, rows.block_length or 1
    return cached(found, tokenizer, lambda prefix: tokenize(found, source, tokenizer, prefix, notify)), 1
