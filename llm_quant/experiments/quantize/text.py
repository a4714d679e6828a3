"""The user's text or chats, as windows to calibrate on and windows that are held out to score."""

import math
from functools import partial

import numpy as np
import torch

from llm_quant import notices
from llm_quant.data import Chats, Tokenizer, TrainLoader, ValidationLoader, ids_of, open_corpus
from llm_quant.errors import InputError
from llm_quant.inference.evaluate import batch_rows
from llm_quant.models.protocol import Spec

WINDOW, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 256, 65536, 4096
_OWN_SHARE = 0.75  # of the tokens to calibrate on, which the model writes itself
_FEWEST_TOKENS = 4096
_CALIBRATION_BYTES = 8e9
_LONG_CHAT = 1024
_TOKENS_PER_COUNTED = 4  # in chats, of which only the answers are scored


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
        alone = dict(rank=0, world_size=1, vocab_size=tokenizer.vocab_size)
        windows, train = to_calibrate // self.window, corpus.train
        self.own_windows = int(_OWN_SHARE * windows)
        count = min(windows - self.own_windows, len(train) // self.window)
        self.sample_length, held_out = self.window, HELD_OUT_TOKENS  # to distil on, and to score
        if isinstance(train, Chats):
            # Every token passes through the weights, so chats calibrate back to back, with no padding.
            starts = np.linspace(0, len(train) - self.window, count, dtype=int).tolist()
            self.calibration = torch.from_numpy(
                np.stack([train[at : at + self.window] for at in starts])
            ).long()
            self.sample_length = min(max(self.window, _length_for(train)), longest)
            held_out *= _TOKENS_PER_COUNTED
        else:
            loader = TrainLoader(
                train, seq_length=self.window, batch_size=count, accumulation=1, seed=0, **alone
            )
            self.calibration = ids_of(next(iter(loader))[0])
        validation = partial(ValidationLoader, corpus.validation, seq_length=self.sample_length, **alone)
        with notices.held_back():  # the loader that is kept gives them
            length = validation(batch_size=1, max_windows=1).seq_length
        self.held_out = validation(batch_size=batch_rows(length), max_windows=max(1, held_out // length))
        if not self.held_out.scored:
            raise InputError(f"--data {data} leaves no conversation to score that fits {length:,} tokens.")


def _length_for(chats: Chats) -> int:
    """Return a window that holds the file's conversations. A few long ones would make for too few steps."""
    lengths = np.diff(chats.bounds)
    length = min(lengths.max(), max(_LONG_CHAT, np.percentile(lengths, 95)))
    return 64 * math.ceil(length / 64)
