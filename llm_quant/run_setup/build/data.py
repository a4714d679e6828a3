"""A run's corpus, or its blend of corpora, and the loaders over it."""

from typing import Any

from llm_quant.data import RULES, Blend, Corpus, TrainLoader, ValidationLoader, open_corpus
from llm_quant.errors import InputError
from llm_quant.run_setup.check.run import Setup


def open_data(setup: Setup, rules: int = RULES) -> Corpus | Blend:
    """Open the run's corpus or blend by these `rules`, unless the config sets DATA_RULES."""
    config = setup.config
    rules = config.data_rules or rules

    def open_one(source: str | None) -> Corpus:
        return open_corpus(source, setup.tokenizer, config.split, val_data=config.val_data, rules=rules)

    if isinstance(config.data, tuple):
        weights = {open_one(source): weight for source, weight in config.data}
        return Blend(weights, is_validated_apart=config.val_data is None, rules=rules)
    return open_one(config.data)


def build_loaders(setup: Setup, corpus: Corpus | Blend, rank: int) -> tuple[TrainLoader, ValidationLoader]:
    config, layout = setup.config, setup.layout
    common: dict[str, Any] = dict(
        seq_length=config.seq_length,
        batch_size=layout.batch_size,
        rank=layout.data_rank(rank),
        world_size=layout.data,
        vocab_size=setup.tokenizer.vocab_size,
        workers=config.loader_workers,
    )
    training = dict(common, accumulation=layout.accumulation, seed=config.seed)
    validating = dict(common, max_windows=config.eval_batches * layout.global_batch)
    if isinstance(corpus, Blend):
        loaders = corpus.loaders(training, validating)
    else:
        loaders = TrainLoader(corpus.train, **training), ValidationLoader(corpus.validation, **validating)
    if any(loader.has_chats for loader in loaders):
        for key, model in (("model", setup), ("TEACHER", setup.teacher)):
            if model is not None and (reason := model.spec.why_not_packed()):
                raise InputError(f"{key}: {reason}")
    return loaders
