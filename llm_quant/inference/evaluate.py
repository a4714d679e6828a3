"""A model's loss on a text, and how far its predictions are from those of a reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from llm_quant.data import Tokens
from llm_quant.models.head import Head
from llm_quant.models.protocol import Model
from llm_quant.models.teacher import Teacher

_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    tokens: int  # how many were predicted
    windows: int
    window: int
    stride: int
    kl: float | None = None  # KL(reference || model), in nats per token
    top1_agreement: float | None = None  # the share of tokens at which both find the same one likeliest


def window_starts(tokens: int, window: int, stride: int) -> range:
    """Return where each window starts. The last may be short, but has a new token to predict."""
    return range(0, max(1, tokens - max(1, window - stride)), stride)


@torch.no_grad()
def evaluate(
    model: Model,
    tokens: np.ndarray | Tokens,
    starts: range,
    window: int,
    advance: Callable[[int], None],
    reference: Model | None = None,
) -> Score:
    """Score the windows at `starts`. Where they overlap, a token counts once, in its first window."""
    device, overlap = model.head.weight.device, window - starts.step
    teacher = None if reference is None else Teacher(reference)
    totals, predicted = np.zeros(3 if teacher else 1), 0
    rows = max(1, _BATCH_TOKENS // window)
    for first in range(0, len(starts), rows):
        batch = starts[first : first + rows]
        ids = torch.zeros(len(batch), min(window, len(tokens) - batch[0]), dtype=torch.int64)
        labels = torch.full_like(ids, Head.IGNORE)
        for row, start in enumerate(batch):
            text = torch.from_numpy(tokens[start : start + window].astype(np.int64))
            seen = max(1, overlap if start else 0)
            ids[row, : len(text)], labels[row, seen : len(text)] = text, text[seen:]
        count = int((labels != Head.IGNORE).sum())
        ids, labels = ids.to(device), labels.to(device)
        means = model(ids, teacher.comparison(ids, labels) if teacher else labels)
        totals += means.double().cpu().numpy() * count
        predicted += count
        advance(len(batch))
    loss, *compared = (totals / predicted).tolist()
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return Score(loss, perplexity, predicted, len(starts), window, starts.step, *compared)
