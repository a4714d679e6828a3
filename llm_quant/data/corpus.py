"""A corpus as token ids: opened and split for training, or read whole for evaluation."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from llm_quant import notices
from llm_quant.data.cache import cached
from llm_quant.data.convert import check_sheets, copy_rows, tokenize
from llm_quant.data.files.find import find, one_kind, standard_library
from llm_quant.data.files.first_rules import find_by_first_rules
from llm_quant.data.files.kinds import INDEXED_SUFFIXES, is_token_file, name_some, unpacked
from llm_quant.data.files.splits import Splits, training_split, validation_split
from llm_quant.data.holdout import between, spread
from llm_quant.data.leaks import HeldOut, find_copies
from llm_quant.data.rules import RULES
from llm_quant.data.tokens.encode import encode_files
from llm_quant.data.tokens.indexed import IndexedCorpus, pair
from llm_quant.data.tokens.rows import Rows, has_ids
from llm_quant.data.tokens.shards import Shards
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.data.tokens.view import Tokens
from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

MOST_SEARCHED_TOKENS = 1 << 30  # of a corpus that came tokenized, and so has never been read whole

_LAST_HUNDREDTH = Fraction(99, 100), Fraction(1)
_GIVE_OTHER_TEXT = "Give it text that is not trained on, or leave it out to hold out a part of DATA."

Shares = tuple[Fraction, Fraction]  # of the tokens, up to the end of training and of validation


@dataclass(frozen=True, eq=False)
class Stored:
    """The ids of some files."""

    ids: IndexedCorpus | Shards
    files: list[Path]
    block: int = 1  # they may be cut only at its multiples
    is_cached: bool = False

    @cached_property
    def marks(self) -> list[tuple[int, bytes]]:
        """The size and the start of each file, which its copies share."""
        return [(size, _start_digest(file)) for file in self.files if (size := file.stat().st_size)]

    def may_hold(self, other: "Stored") -> bool:
        """Reading a vast corpus could take hours, so that is done only if a file is there twice."""
        is_vast = any(
            not each.is_cached and len(each.ids.tokens) > MOST_SEARCHED_TOKENS for each in (self, other)
        )
        if other is self:
            return not is_vast or len(set(self.marks)) < len(self.marks)
        return not is_vast or not set(self.marks).isdisjoint(other.marks)


@dataclass(frozen=True, eq=False)
class Corpus:
    """Token ids on disk: documents back to back, each followed by the end-of-document id."""

    train: Tokens
    validation: Tokens
    test: Tokens
    fingerprint: str  # of the ids and their split, not of the files that they came from
    source: str
    stored: Stored  # what `train` is a part of
    validation_stored: Stored
    held_out: HeldOut

    @property
    def sources(self) -> list[dict[str, Any]]:
        """Only a blend has any."""
        return []

    @property
    def train_tokens(self) -> int:
        return len(self.train)

    @property
    def validation_tokens(self) -> int:
        return len(self.validation)

    def without_validation_of(
        self, corpora: Sequence["Corpus"], whose: str, least: float = 0.01
    ) -> "Corpus | None":
        """Cut their validation text from the training text. Return None if less than that share is left."""
        corpora = [each for each in corpora if len(each.validation)]
        held_out = [each.held_out for each in corpora if self.stored.may_hold(each.validation_stored)]
        if len(held_out) < len(corpora):
            logger.warning(
                f"{self.source} is not searched for copies of {whose}: "
                f"token files are searched only up to {MOST_SEARCHED_TOKENS:,} tokens."
            )
        if not held_out:
            return self
        train = self.train.without(find_copies(self.train.whole(), self.stored.ids.digest, held_out))
        if len(train) == len(self.train):
            return self
        block = self.stored.block
        rows = (
            range(-(-each.start // block) * block, each.stop // block * block) for each in train.stretches
        )
        if len(train := train.whole().joined(list(rows))) < least * len(self.train):
            return None
        cut = len(self.train) - len(train)
        logger.warning(f"Left out of {self.source}: {cut:,} tokens that are also in {whose}.")
        return replace(self, train=train, fingerprint=_fingerprint(self.fingerprint, *train.stretches))


def open_corpus(
    data: str | None,
    tokenizer: Tokenizer,
    split: tuple[float, float, float] | None = None,
    *,
    val_data: str | None = None,
    rules: int = RULES,
) -> Corpus:
    """Open `data`, or the built-in corpus for None. `split` is shares of the tokens, as in (949, 50, 1).

    What validates is `val_data`, else a share of `split`, else the corpus's own split, else some 1% of it.
    """
    shares = None if split is None else _split_points(split)
    _check_settings(split, val_data, rules)
    val_data = None if val_data is None else str(val_data)
    val_files = [] if val_data is None else _files_to_score(val_data, "VAL_DATA", str(data) == val_data)
    validation = None
    if data is None:
        source = "the Python standard library"
        train_files, validation_files = standard_library()
        stored = _open(train_files + validation_files, source, tokenizer, rules)
        if shares is None and isinstance(indexed := stored.ids, IndexedCorpus):  # each file is one sequence
            shares = Fraction(indexed.sequence_start(len(train_files)), len(indexed.tokens)), Fraction(1)
    else:
        source = str(data)
        if rules == 1:
            splits, held_out = find_by_first_rules(source)
        else:
            held_out = validation_split(splits := find(source))
        name = training_split(splits, source)
        files = _apart_from(val_files, splits[name], source)
        if held_out and split is None and val_data is None:
            which = f"the {held_out} split of {source}: {name_some(splits[held_out], 2)}"
            logger.warning(f"Validating on {which}.{_unread(splits, name, held_out)}")
            validation = _open(splits[held_out], f"{source} ({held_out})", tokenizer, rules)
        elif len(splits) > 1:
            action = "Training on" if split is None else "SPLIT divides"
            others = {key: each for key, each in splits.items() if each != val_files}
            logger.warning(f"{action} the {name} split of {source}.{_unread(others, name)}")
        stored = _open(files, source, tokenizer, rules)

    def divide(validation: Stored | None) -> Corpus:
        apart = None if validation is None else validation.ids
        parts, cuts = _divide(stored.ids.tokens, stored.block, apart, shares, rules)
        validating = validation or stored
        held = HeldOut(parts[1], validating.ids.digest, tokenizer)
        return Corpus(*parts, _fingerprint(stored.ids.digest, *cuts), source, stored, validating, held)

    if val_data is not None:
        try:
            validation = _open(val_files, val_data, tokenizer, rules)
        except InputError as error:
            raise InputError(f"VAL_DATA: {error}") from None
        if checked := _without_leaks(divide(validation), rules):
            return checked
        raise InputError(f"VAL_DATA {val_data} holds the same tokens as DATA. {_GIVE_OTHER_TEXT}")
    if validation is not None:
        if checked := _without_leaks(divide(validation), rules):
            return checked
        copy = f"the {held_out} split of {source} is a copy of its training split"
        if rules < 3:
            logger.warning(f"Warning: {copy}.")
            return divide(validation)
        logger.warning(f"Validating on a part of the training split instead: {copy}.")
    corpus = divide(None)
    if data is None:  # the built-in corpus repeats itself by nature, and is never cut
        return corpus
    if checked := _without_leaks(corpus, rules):
        return checked
    logger.warning(f"Warning: {source} only repeats itself, so its validation text is trained on too.")
    return corpus


def _without_leaks(corpus: Corpus, rules: int) -> Corpus | None:
    """Return the corpus without its validation text in its training text, or None if the two are the same."""
    stored, validation = corpus.stored, corpus.validation_stored
    if validation is not stored and validation.ids.digest == stored.ids.digest:
        return None
    if rules < 3:
        return corpus
    least = 0.5 if validation is stored else 0.01
    return corpus.without_validation_of([corpus], "the validation text", least)


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def _start_digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.sha256(opened.read(4096)).digest()


def _divide(
    tokens: Tokens, block: int, validation: IndexedCorpus | Shards | None, shares: Shares | None, rules: int
) -> tuple[tuple[Tokens, Tokens, Tokens], Sequence[object]]:
    """The training, validation and test tokens, and what the fingerprint holds of that division."""
    if validation:
        end = _cut(shares[0], len(tokens), block) if shares else len(tokens)
        cuts = [validation.digest] if end == len(tokens) else [validation.digest, str(end)]
        return (tokens.part(0, end), validation.tokens, tokens.part(end)), cuts
    if shares is None and rules > 1 and (stretches := spread(len(tokens), block)):
        train = tokens.joined(between(stretches, len(tokens)))
        return (train, tokens.joined(stretches), tokens.part(0, 0)), stretches
    first, second = (_cut(share, len(tokens), block) for share in shares or _LAST_HUNDREDTH)
    return (tokens.part(0, first), tokens.part(first, second), tokens.part(second)), [first, second]


def check_files(data: str, tokenizer: Tokenizer | None, key: str = "DATA", rules: int = RULES) -> bool:
    """Refuses what `open_corpus` would at first sight. Returns whether it is tokens already."""
    splits = find_by_first_rules(data)[0] if rules == 1 else find(data, key=key)
    name = (key != "DATA" and validation_split(splits)) or training_split(splits, data, key)
    found = one_kind(splits[name], data)
    is_tokens = isinstance(found, Path) or is_token_file(found[0])
    if tokenizer is not None and is_tokens:
        _open(splits[name], data, tokenizer, rules)
    elif tokenizer is not None and not isinstance(found, Path):
        if rules >= 3:
            check_sheets(found)
        runs = (
            Rows(found, data, tokenizer).runs()
            if has_ids(found)
            else encode_files(found, tokenizer, None, "text", rules)
        )
        if not any(len(ids) for ids, _ in runs):
            raise InputError(f"{data} holds no text.")
    return is_tokens


def read_tokens(data: str, tokenizer: Tokenizer) -> np.ndarray | Tokens:
    """All the ids of `data` but a final end-of-document id, which is no part of the text to score."""
    stored = _open(_files_to_score(data, "DATA"), data, tokenizer)
    if isinstance(indexed := stored.ids, Shards):
        return indexed.tokens
    tokens = np.memmap(indexed.bin_path, indexed.tokens.dtype, mode="r")
    return tokens[:-1] if int(tokens[-1]) == tokenizer.eos_id and stored.block == 1 else tokens


def _check_settings(split: Sequence[float] | None, val_data: str | None, rules: int) -> None:
    if rules not in range(1, RULES + 1):  # they may come from a stored run, and not from the config
        raise InputError(f"DATA_RULES is {rules}. Give 1 to {RULES}, or leave it out.")
    if val_data is not None and rules == 1:
        raise InputError("VAL_DATA cannot be used with DATA_RULES = 1. Start a new run without DATA_RULES.")
    if val_data is not None and split is not None and split[1]:
        raise InputError(
            f"VAL_DATA and SPLIT = {split} both say what to validate on. Leave one out, "
            "or give SPLIT a validation share of 0."
        )


def _split_points(split: Sequence[float]) -> Shares:
    train, validation, test = (Fraction(str(share)) for share in split)  # by way of str, 0.1 is a tenth
    total = train + validation + test
    return train / total, (train + validation) / total


def _cut(share: Fraction, count: int, block: int) -> int:
    position = round(share * count)
    return position if position == count else position - position % block


def _unread(splits: Splits, *read: str) -> str:
    unread = [name for name in splits if name not in read]
    return f" Splits that are not read: {', '.join(unread)}." if unread else ""


def _files_to_score(data: str, key: str, is_data_too: bool = False) -> list[Path]:
    """Those of the validation split, if there are several splits."""
    with notices.held_back() if is_data_too else contextlib.nullcontext():  # DATA will say the same
        splits = find(data, key=key)
    name = validation_split(splits) or training_split(splits, data, key)
    if len(splits) > 1 and not is_data_too:
        logger.warning(f"Reading the {name} split of {data}.{_unread(splits, name)}")
    return splits[name]


def _apart_from(val_files: list[Path], files: list[Path], source: str) -> list[Path]:
    """The training files without VAL_DATA's, nor their links and compressed copies."""
    if not val_files:
        return files

    def identities(file: Path) -> set[Path]:
        names = pair(file.with_suffix("")) if file.suffix in INDEXED_SUFFIXES else (file, unpacked(file))
        return {Path(os.path.realpath(name)) for name in names}

    held_out = {name for file in val_files for name in identities(file)}
    inside = dict.fromkeys(file for file in files if identities(file) & held_out)
    if len(inside) == len(files):
        raise InputError(f"VAL_DATA holds all the training files of DATA {source}. {_GIVE_OTHER_TEXT}")
    if inside:
        logger.warning(f"Left out of {source}, as part of VAL_DATA: {name_some(list(inside))}.")
    return [file for file in files if file not in inside]


def _open(files: list[Path], source: str, tokenizer: Tokenizer, rules: int = RULES) -> Stored:
    found = one_kind(files, source)
    if isinstance(found, Path):
        indexed = IndexedCorpus(found, tokenizer)
        # The format does not name its tokenizer, and this is the one sign of a smaller one.
        if indexed.tokens[-1:].item() != tokenizer.eos_id:
            logger.warning(
                f"{indexed.bin_path} does not end with id {tokenizer.eos_id}, the end of a document in "
                f"{tokenizer.name}. Either it was made without such marks, or TOKENIZER is not the right one."
            )
        return Stored(indexed, [indexed.bin_path])
    if is_token_file(found[0]):
        shards = Shards(found, tokenizer)
        return Stored(shards, found, shards.row_length)
    if has_ids(found):
        rows = Rows(found, source, tokenizer)
        indexed = cached(found, tokenizer, lambda prefix: copy_rows(rows, prefix), rules)
        return Stored(indexed, found, rows.block_length or 1, is_cached=True)
    write = partial(tokenize, found, source, tokenizer, rules=rules)
    return Stored(cached(found, tokenizer, write, rules), found, is_cached=True)
