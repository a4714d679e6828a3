"""`Pretrained`: trained weights that are read one tensor at a time, whichever files hold them."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from llm_quant.checkpoints import generation
from llm_quant.data import GPT2_TOKENIZER, Tokenizer, load_tokenizer
from llm_quant.errors import InputError
from llm_quant.models import folders
from llm_quant.models.protocol import Spec
from llm_quant.precision import Quantizer
from llm_quant.precision.layers.lora import Lora
from llm_quant.precision.recipes.choices import Choice
from llm_quant.precision.weights.tensor import StoredWeight
from llm_quant.serving.tensors import Coded

logger = logging.getLogger(__name__)


def digest_of(weights: Iterable[torch.Tensor]) -> str:
    """Hash the weights' values in fp32, one at a time."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Pretrained:
    name: str
    kind: Literal["run", "packed", "served", "transformers"]
    spec: Spec
    read: folders.Reader
    tokenizer_source: str | None  # None: it came without one
    window: int  # the longest sequence it was trained on
    quantization: dict[str, Choice] = field(default_factory=dict)
    step: int | None = None  # of a run's checkpoint
    run_state: str | None = None  # what became of that run, if its folder is there
    histories: dict[str, Any] = field(default_factory=dict)  # of delayed scaling, by layer
    older_tokenizer: str | None = None  # TOKENIZER of a run whose DATA_RULES add no BOS
    as_latent: Callable[[str, torch.Tensor], torch.Tensor] | None = None  # see `rounding.for_training`
    # A matrix's very codes and scales, where those are known already; a tied head's by its own name.
    rounded: Callable[[str], Coded | None] = lambda name: None
    own_tokenizer: Tokenizer | None = None  # one that has no folder, as a GGUF file's
    # Of a run with STORED_WEIGHTS: each stored weight, and the recipes that its layers computed with. Its
    # `quantization` gives the grids that they are served on.
    stored: Callable[[str], StoredWeight | None] | None = None
    computed_with: dict[str, Choice] | None = None
    adapted: Adapted | None = None  # of a run with adapters, whose merged weights `read` gives

    @property
    def trained_with(self) -> dict[str, Choice]:
        """The recipes that the run's layers computed with."""
        return self.quantization if self.computed_with is None else self.computed_with

    def digest(self) -> str:
        """Hash the weights' values, whichever files hold them."""
        return digest_of(map(self.read, sorted(self.spec.shapes())))

    def tokenizer(self, chosen: Tokenizer | None = None) -> Tokenizer:
        """Return the `chosen` tokenizer, or else the model's own, with the model's generation settings."""
        if self.own_tokenizer is not None:
            settings = self.own_tokenizer.generation
        elif self.kind in ("transformers", "served"):  # first, since it fetches a hub model's chat template
            settings = generation.of_model(self.name)
        else:  # the tokenizer was saved with them
            settings = generation.read(Path(self.tokenizer_source or ""))
        if chosen is not None:
            return chosen.with_generation(generation.for_other_tokenizer(settings, chosen, self.spec))
        tokenizer = self.own_tokenizer or load_tokenizer(self.tokenizer_source or GPT2_TOKENIZER)
        if tokenizer.vocab_size > self.spec.vocab_size:
            raise InputError(
                f"{self.name} has {self.spec.vocab_size:,} token ids, and the tokenizer {tokenizer.name} has "
                f"{tokenizer.vocab_size:,}. Save the model's own tokenizer into its folder."
            )
        if self.tokenizer_source is None and self.own_tokenizer is None:
            logger.warning(f"{self.name} holds no tokenizer, so GPT-2's is used.")
            settings = generation.for_other_tokenizer(settings, tokenizer, self.spec)
        if self.older_tokenizer is not None:
            tokenizer, settings = generation.restored(tokenizer, settings, self.older_tokenizer)
        if not settings:  # a transformers model that was trained from scratch has only its config
            in_config = generation.from_config(self.spec.inherited_arguments().get("config", {}))
            settings = generation.for_other_tokenizer(in_config, tokenizer, self.spec)
        return tokenizer.with_generation(settings)

    def weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        """Return a parameter, resized for a model with a larger vocabulary or fewer positions."""
        value = self.read(name) if self.as_latent is None else self.as_latent(name, self.read(name))
        if value.shape == shape or len(value) > shape[0]:
            return value[tuple(map(slice, shape))]
        # GPT-2's logits lie near -100, so rows of zeros would take all the probability.
        mean = value.float().mean(0).to(value.dtype)
        return torch.cat([value, mean.expand(shape[0] - len(value), *shape[1:])])


class Adapted(NamedTuple):
    """The two parts of a run with adapters."""

    lora: Lora
    read: Callable[..., torch.Tensor]  # an adapter's parameter
    base: Pretrained  # as the run held it, in its dtypes and on any stored grid
    origin: Pretrained | None  # what INIT_FROM named
    stored: Quantizer | None  # STORED_WEIGHTS
