"""The user's text, as windows to calibrate on and windows that are held out to score."""

import torch

from llm_quant.data import Tokenizer, TrainLoader, ValidationLoader, open_corpus
from llm_quant.errors import InputError
from llm_quant.models.protocol import Spec

WINDOW, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 256, 65536, 4096
_OWN_SHARE = 0.75  # of the tokens to calibrate on, which the model writes itself
_FEWEST_TOKENS = 4096
_CALIBRATION_BYTES = 8e9


def calibration_tokens(spec: Spec) -> int:
    """A narrow model's Hessians need fewer tokens. A wide one's activations, for all at once, must fit."""
    fitting = int(_CALIBRATION_BYTES / (80 * spec.hidden_size + 32 * spec.mlp_size))
    return max(_FEWEST_TOKENS, min(CALIBRATION_TOKENS, 128 * spec.hidden_size, fitting))


class Text:
    """It is split as a run splits its DATA, so the run that distils never sees the held-out part."""

    def __init__(self, data: str, tokenizer: Tokenizer, to_calibrate: int, longest: int) -> None:
        corpus, self.window = open_corpus(data, tokenizer), min(WINDOW, longest)
        self.fingerprint = corpus.fingerprint
        if corpus.train_tokens < _FEWEST_TOKENS or corpus.validation_tokens < 2:
            raise InputError(
                f"--data {data} gives {corpus.train_tokens:,} tokens to calibrate on and "
                f"{corpus.validation_tokens:,} to score. Give more text: at least {_FEWEST_TOKENS:,} and a "
                "twentieth on top, and better 100,000."
            )
        alone = dict(seq_length=self.window, rank=0, world_size=1, vocab_size=tokenizer.vocab_size)
        windows = to_calibrate // self.window
        self.own_windows = int(_OWN_SHARE * windows)
        count = min(windows - self.own_windows, corpus.train_tokens // self.window)
        loader = TrainLoader(corpus.train, batch_size=count, accumulation=1, seed=0, **alone)
        self.calibration: torch.Tensor = next(iter(loader))[0]
        length = ValidationLoader(corpus.validation, batch_size=1, max_windows=1, **alone).seq_length
        held_out = ValidationLoader(
            corpus.validation, batch_size=1, max_windows=HELD_OUT_TOKENS // length, **alone
        )
        self.held_out = torch.cat([ids for ids, _ in held_out])
