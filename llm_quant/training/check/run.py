"""Everything about a run that can be settled from its config, before any data is read or any rank joins."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from llm_quant import notices
from llm_quant.checkpoints.pretrained import Pretrained
from llm_quant.config import RunConfig
from llm_quant.config.places import placed
from llm_quant.data import GPT2_TOKENIZER, Tokenizer, load_tokenizer
from llm_quant.errors import InputError
from llm_quant.models import GPTSpec
from llm_quant.models.protocol import Model, Spec, skeleton
from llm_quant.models.transformers.files import tokenizer_source
from llm_quant.precision import apply_quantization
from llm_quant.training.check.init_from import check_fits, inherited, open_start
from llm_quant.training.check.layout import Layout, choose_layout
from llm_quant.training.check.model import Architecture, resolve_model
from llm_quant.training.check.user_code import check_extras

logger = logging.getLogger(__name__)

_tokenizer = functools.cache(load_tokenizer)


@dataclass(frozen=True)
class Setup:
    config: RunConfig
    model: Architecture
    layout: Layout
    tokenizer: Tokenizer
    start: Pretrained | None
    notices: tuple[str, ...] = ()  # shown once the run starts, since many a check leads to none

    @property
    def spec(self) -> Spec:
        return self.model.spec

    def skeleton(self) -> Model:
        """The whole model with its recipes, on the meta device."""
        model = skeleton(self.spec)
        apply_quantization(model, self.config.quantization)
        return model


def check_run(config: RunConfig, world_size: int, out: Path | None = None) -> Setup:
    try:
        with notices.held_back() as held:
            setup = _check(config, world_size, out)
    except InputError as error:
        raise placed(error, config.places, config.path) from None
    return replace(setup, notices=(*config.notices, *held))


def _check(config: RunConfig, world_size: int, out: Path | None) -> Setup:
    start = open_start(config, out)
    model = resolve_model(config, inherited(start))
    layout = choose_layout(config, model, world_size)
    spec = model.spec
    if config.seq_length > spec.max_position_embeddings:
        raise InputError(
            f"SEQ_LENGTH = {config.seq_length} is more than model.max_position_embeddings = "
            f"{spec.max_position_embeddings}. Raise that, or shorten the sequences."
        )
    check_extras(config)
    if start is not None:
        check_fits(start, spec)
    tokenizer = _choose_tokenizer(config, spec, start)
    if tokenizer.vocab_size > spec.vocab_size:
        raise InputError(
            f"TOKENIZER {tokenizer.name} has {tokenizer.vocab_size:,} ids, and model.vocab_size is "
            f"{spec.vocab_size:,}. Raise that to at least {tokenizer.vocab_size}, or set another TOKENIZER."
        )
    _check_weight_update(config, spec)
    if isinstance(spec, GPTSpec) and spec.mup_base_width and config.optimizer.factory is not None:
        raise InputError(
            f"model.mup_base_width scales the rates as Adam needs them, and {config.optimizer.name} needs "
            "other rules. Use Adam or AdamW."
        )
    if config.values.get("TOTAL_BATCH_SIZE", layout.global_batch) != layout.global_batch:
        logger.warning(
            f"TOTAL_BATCH_SIZE = {config.values['TOTAL_BATCH_SIZE']} is not read. The global batch is "
            f"{layout.global_batch}: BATCH_SIZE × gradient_accumulation × data-parallel ranks."
        )
    if layout.titans_layers and isinstance(spec, GPTSpec) and spec.fuse_scale_mask_softmax:
        logger.warning("model.fuse_scale_mask_softmax is not used: ColossalAI no longer ships that kernel.")
    if model.is_titans and start is None:
        logger.warning(
            f"{model.name} is titans' own model. Its embeddings start as N(0, 1), so the first loss is "
            "far above that of guessing."
        )
    setup = Setup(config, model, layout, tokenizer, start)
    if config.quantization or not isinstance(spec, GPTSpec):
        setup.skeleton()
    return setup


def _choose_tokenizer(config: RunConfig, spec: Spec, start: Pretrained | None) -> Tokenizer:
    if config.tokenizer is not None or (start is None and isinstance(spec, GPTSpec)):
        return _tokenizer(config.tokenizer or GPT2_TOKENIZER)
    if start is not None:
        return start.tokenizer()
    named = config.model.get("config")
    if isinstance(named, str | Path) and (own := tokenizer_source(str(named))):
        return _tokenizer(own)
    logger.warning("TOKENIZER is not set, and the model came without one, so GPT-2's is used.")
    return _tokenizer(GPT2_TOKENIZER)


def _check_weight_update(config: RunConfig, spec: Spec) -> None:
    if config.weight_update is None:
        return
    if {param.dtype for param in skeleton(spec).parameters()} == {torch.float32}:
        logger.warning("WEIGHT_UPDATE is not used: every weight is fp32, and takes its updates exactly.")
    elif config.optimizer.factory is not None and config.weight_update != "master":
        raise InputError(
            f"WEIGHT_UPDATE = {config.weight_update!r} needs Adam or AdamW. "
            f'{config.optimizer.name} runs on fp32 master weights: use "master".'
        )
