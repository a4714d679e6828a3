"""Several corpora, each with its share of the samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from llm_quant.data.corpus import Corpus, exact_shares, fingerprint_of
from llm_quant.data.loaders import TrainLoader, ValidationLoader, permute
from llm_quant.errors import InputError
from logging_hooks.redaction import scrub

if TYPE_CHECKING:
    from torch import Tensor

Weights = Sequence[tuple[str, float]]


@dataclass(frozen=True, eq=False)
class Blend:
    corpora: list[Corpus]
    shares: list[Fraction]
    is_validated_apart: bool  # each corpus has its own validation text, instead of one VAL_DATA for all

    @classmethod
    def of(cls, weights: Weights, open_one: Callable[[str], Corpus], is_validated_apart: bool) -> Blend:
        corpora = [open_one(source) for source, _ in weights]
        return cls(corpora, exact_shares([weight for _, weight in weights]), is_validated_apart)

    def without_leaks(self) -> Blend:
        """Cut each corpus's validation text from the training text of the others, where they overlap."""
        corpora, held_out = [], {corpus: corpus.held_out() for corpus in self.corpora}
        for corpus in self.corpora:
            others = [held_out[each] for each in self.corpora if each is not corpus]
            if not (rest := corpus.without(others, "the validation text of the other corpora")):
                raise InputError(
                    f"DATA {corpus.source} holds only text that another corpus of the blend validates on. "
                    "Leave it out, or give other text as VAL_DATA."
                )
            corpora.append(rest)
        return replace(self, corpora=corpora)

    @property
    def sources(self) -> list[dict[str, Any]]:
        """Each corpus's name, share and size, for the run's metadata."""
        return [
            {"name": name, "share": float(share), "train_tokens": corpus.train_tokens}
            for name, share, corpus in zip(self.names, self.shares, self.corpora, strict=True)
        ]

    @property
    def source(self) -> str:
        pairs = zip(self.shares, self.corpora, strict=True)
        return " + ".join(f"{float(share):.3g} × {corpus.source}" for share, corpus in pairs)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(*self.shares, *(corpus.fingerprint for corpus in self.corpora))

    @property
    def train_tokens(self) -> int:
        return sum(corpus.train_tokens for corpus in self.corpora)

    @property
    def validation_tokens(self) -> int:
        return sum(each.validation_tokens for each in self.corpora[: None if self.is_validated_apart else 1])

    @property
    def names(self) -> list[str]:
        """The corpora's names in metrics: the last part of each path, where that tells them apart."""
        short = [PurePath(corpus.source).name for corpus in self.corpora]
        counts = Counter(short)
        pairs = zip(short, self.corpora, strict=True)
        return [scrub(name if counts[name] == 1 and name else corpus.source) for name, corpus in pairs]

    def loaders(self, training: dict[str, Any], validating: dict[str, Any]) -> tuple[TrainLoader, Any]:
        """Build the training and validation loaders, given the keyword arguments of each."""
        parts = [ValidationLoader(corpus.validation, **validating) for corpus in self.corpora]
        validation = BlendedValidation(self, parts) if self.is_validated_apart else parts[0]
        return BlendLoader(self.corpora[0].train, blend=self, **training), validation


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

    def _count_windows(self) -> int:
        self._windows = [len(corpus.train) // self.seq_length for corpus in self.blend.corpora]
        for count, corpus in zip(self._windows, self.blend.corpora, strict=True):
            if not count:
                raise InputError(
                    f"DATA {corpus.source} has {len(corpus.train):,} training tokens, fewer than SEQ_LENGTH."
                )
        return sum(self._windows)

    def _read(self, epoch: int, index: int) -> tuple[Tensor, Tensor]:
        places = []
        for row in self._rows(epoch * len(self) + index):
            source, earlier = source_of(row, self.blend.shares)
            repeat, place = divmod(earlier, self._windows[source])
            window = permute(place, self._windows[source], f"{self.seed} {repeat} {source}")
            places.append((self.blend.corpora[source].train, window * self.seq_length))
        return self._batch(places)


@dataclass
class BlendedValidation:
    """One validation loader for each corpus. `Trainer` scores each, and weights the losses by share."""

    blend: Blend
    parts: list[ValidationLoader] = field(repr=False)

    def __post_init__(self) -> None:
        self.windows = sum(part.windows for part in self.parts)
        self.seq_length = min(part.seq_length for part in self.parts)
        for part, corpus in zip(self.parts, self.blend.corpora, strict=True):
            if self.windows and not part.windows:
                raise InputError(f"DATA {corpus.source} leaves no tokens to validate on. Set VAL_DATA.")

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def sources(self) -> dict[str, tuple[float, ValidationLoader]]:
        return dict(
            zip(self.blend.names, zip(map(float, self.blend.shares), self.parts, strict=True), strict=True)
        )
