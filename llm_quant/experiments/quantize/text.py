"""The user's text, as windows to calibrate on and windows that are held out to score."""

import torch

from llm_quant.data import Tokenizer, TrainLoader, ValidationLoader, open_corpus
from llm_quant.errors import InputError

WINDOW, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 256, 8192, 4096
OWN_TOKENS = 24576  # that the model writes itself, to calibrate on too
_FEWEST_TOKENS = 4096


class Text:
    """It is split as a run splits its DATA, so the run that distils never sees the held-out part."""

    def __init__(self, data: str, tokenizer: Tokenizer, longest: int) -> None:
        corpus, self.window = open_corpus(data, tokenizer), min(WINDOW, longest)
        self.fingerprint = corpus.fingerprint
        if corpus.train_tokens < _FEWEST_TOKENS or corpus.validation_tokens < 2:
            raise InputError(
                f"--data {data} gives {corpus.train_tokens:,} tokens to calibrate on and "
                f"{corpus.validation_tokens:,} to score. Give more text: at least {_FEWEST_TOKENS:,} and a "
                "twentieth on top, and better 100,000."
            )
        alone = dict(seq_length=self.window, rank=0, world_size=1, vocab_size=tokenizer.vocab_size)
        count = min(CALIBRATION_TOKENS, corpus.train_tokens) // self.window
        loader = TrainLoader(corpus.train, batch_size=count, accumulation=1, seed=0, **alone)
        self.calibration: torch.Tensor = next(iter(loader))[0]
        length = ValidationLoader(corpus.validation, batch_size=1, max_windows=1, **alone).seq_length
        held_out = ValidationLoader(
            corpus.validation, batch_size=1, max_windows=HELD_OUT_TOKENS // length, **alone
        )
        self.held_out = torch.cat([ids for ids, _ in held_out])
