"""Several corpora, each with its share of the samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from llm_quant.data.corpus import Corpus, exact_shares, fingerprint_of
from llm_quant.data.loaders import TrainLoader, ValidationLoader, permute
from llm_quant.data.tokens.marked import Chats
from llm_quant.errors import InputError
from logging_hooks.redaction import scrub

if TYPE_CHECKING:
    import numpy as np

    from llm_quant.data.loaders import Batch
    from llm_quant.data.tokens.view import Tokens


class Blend:
    """Corpora and their shares, with the attributes by which a `Corpus` is described in a run's metadata.

    With `is_validated_apart`, each corpus has its own validation text, instead of one VAL_DATA for all.
    """

    def __init__(self, weights: dict[Corpus, float], is_validated_apart: bool, rules: int) -> None:
        corpora = _without_leaks(list(weights)) if rules >= 3 and is_validated_apart else list(weights)
        self.corpora, self.shares = corpora, exact_shares(list(weights.values()))
        self.is_validated_apart = is_validated_apart
        pairs = list(zip(self.shares, corpora, strict=True))
        self.source = " + ".join(f"{float(share):.3g} × {corpus.source}" for share, corpus in pairs)
        self.fingerprint = fingerprint_of(*self.shares, *(corpus.fingerprint for corpus in corpora))
        self.train_tokens = sum(corpus.train_tokens for corpus in corpora)
        validating = corpora if is_validated_apart else corpora[:1]
        self.validation_tokens = sum(corpus.validation_tokens for corpus in validating)
        self.sources: list[dict[str, Any]] = [
            {"name": _name(corpus, corpora), "share": float(share), "train_tokens": corpus.train_tokens}
            for share, corpus in pairs
        ]

    def loaders(self, training: dict[str, Any], validating: dict[str, Any]) -> tuple[TrainLoader, Any]:
        """Build the training and validation loaders, given the keyword arguments of each."""
        parts = [ValidationLoader(corpus.validation, **validating) for corpus in self.corpora]
        validation = BlendedValidation(self, parts) if self.is_validated_apart else parts[0]
        return BlendLoader(self.corpora[0].train, blend=self, **training), validation


def _name(corpus: Corpus, corpora: list[Corpus]) -> str:
    """Return a corpus's name in metrics: the last part of its path, where that tells it from the others."""
    name = PurePath(corpus.source).name
    is_unique = sum(PurePath(each.source).name == name for each in corpora) == 1
    return scrub(name if name and is_unique else corpus.source)


def _without_leaks(corpora: list[Corpus]) -> list[Corpus]:
    """Cut each corpus's validation text from the training text of the others, where they overlap."""
    kept, held_out = [], {corpus: corpus.held_out() for corpus in corpora}
    for corpus in corpora:
        others = [held_out[each] for each in corpora if each is not corpus]
        if not (rest := corpus.without(others, "the validation text of the other corpora")):
            raise InputError(
                f"DATA {corpus.source} holds only text that another corpus of the blend validates on. "
                "Leave it out, or give other text as VAL_DATA."
            )
        kept.append(rest)
    return kept


def source_of(row: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Return which corpus gives sample `row` of the run, and how many samples it has given before.

    The first takes its share of any stretch from the start, to the nearest sample. The others divide what is
    left in the same way. So there is no table and no state.
    """
    left = Fraction(1)
    for index, share in enumerate(shares[:-1]):
        before, after = (int(count * share / left + Fraction(1, 2)) for count in (row, row + 1))
        if after > before:
            return index, before
        row, left = row - before, left - share
    return len(shares) - 1, row


@dataclass(eq=False, kw_only=True)
class BlendLoader(TrainLoader):
    """Draws samples from a blend, reshuffling a corpus when it runs out. An epoch is their total size."""

    blend: Blend

    @property
    def has_chats(self) -> bool:
        return any(isinstance(corpus.train, Chats) for corpus in self.blend.corpora)

    def _corpora(self) -> list[Tokens | np.ndarray]:
        return [corpus.train for corpus in self.blend.corpora]

    def _count_windows(self) -> int:
        self._windows = [len(part) // self.seq_length for part in self.parts]
        for count, corpus in zip(self._windows, self.blend.corpora, strict=True):
            if not count:
                raise InputError(
                    f"DATA {corpus.source} has {len(corpus.train):,} training tokens, fewer than SEQ_LENGTH."
                )
        return sum(self._windows)

    def _read(self, epoch: int, index: int) -> Batch:
        places = []
        for row in self._rows(epoch * len(self) + index):
            source, earlier = source_of(row, self.blend.shares)
            repeat, place = divmod(earlier, self._windows[source])
            window = permute(place, self._windows[source], f"{self.seed} {repeat} {source}")
            places.append((self.parts[source], window * self.seq_length))
        return self._batch(places)


class BlendedValidation:
    """One validation loader for each corpus. `Trainer` scores each, and weights the losses by share."""

    def __init__(self, blend: Blend, parts: list[ValidationLoader]) -> None:
        self._parts = parts
        self.windows = sum(part.windows for part in parts)
        self.seq_length = min(part.seq_length for part in parts)
        self.has_chats = any(part.has_chats for part in parts)
        self.sources: dict[str, tuple[float, ValidationLoader]] = {}
        for part, corpus, about in zip(parts, blend.corpora, blend.sources, strict=True):
            if self.windows and not part.windows:
                raise InputError(f"DATA {corpus.source} leaves no tokens to validate on. Set VAL_DATA.")
            self.sources[about["name"]] = about["share"], part

    @property
    def scored(self) -> int:
        return sum(part.scored for part in self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))
