"""Sample text from a model."""

import contextlib
import logging
from collections.abc import Callable, Collection

import torch

from llm_quant.data import Tokenizer
from llm_quant.errors import Diverged
from llm_quant.models.protocol import Chooser, Model
from llm_quant.precision.layers.fixed_weights import for_decoding

logger = logging.getLogger(__name__)

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class _Stopped(Exception):
    """The model has chosen a stop id."""


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str | list[int],
    *,
    window: int,
    max_tokens: int,
    temperature: float = 0.8,
    top_k: int = 40,
    seed: int = 0,
    stop_ids: Collection[int] = (),
    write: Callable[[str], None] = lambda text: None,
) -> str:
    """Sample the text that follows `prompt`, which is a text or a chat's ids. Temperature 0 is greedy.

    It ends at one of the tokenizer's stop ids or of `stop_ids`. `write` gets each new piece at once.
    """
    generator, stops = torch.Generator().manual_seed(seed % 2**64), {*tokenizer.stop_ids, *stop_ids}
    ids = _encode(tokenizer, prompt) if isinstance(prompt, str) else list(prompt)
    if len(ids) > window and not isinstance(prompt, str):
        logger.warning(
            f"Warning: the chat has {len(ids):,} tokens, and the model sees only the last {window:,}. "
            "Shorten it, or raise --window."
        )
    # A text is decoded with its prompt, since some tokenizers drop the space before a first word.
    first = 0 if prompt and isinstance(prompt, str) else len(ids)
    given = written = len(tokenizer.decode(ids[first:]))

    def choose(logits: torch.Tensor) -> torch.Tensor:
        nonlocal written
        chosen = _draw(logits[0, : tokenizer.vocab_size], temperature, top_k, generator)  # the rest only pad
        if chosen in stops:
            raise _Stopped
        ids.append(chosen)
        if piece := tokenizer.decode(ids[first:]).rstrip(_PART_OF_A_CHARACTER)[written:]:
            write(piece)
            written += len(piece)
        return torch.tensor([chosen], device=logits.device)

    with contextlib.suppress(_Stopped), torch.inference_mode(), for_decoding(model):
        _extend(model, ids, max_tokens, window, choose)
    text = tokenizer.decode(ids[first:])
    write(text[written:])
    return text[given:]


def _encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids, start = tokenizer.encode(prompt), tokenizer.start_ids
    if ids[: len(start)] != start:  # a chat template spells it out
        ids = start + ids
    return ids or [tokenizer.eos_id]


def _extend(model: Model, ids: list[int], count: int, window: int, choose: Chooser) -> None:
    """Have `choose` add `count` tokens to `ids`."""
    device, cached = model.head.weight.device, max(0, min(count, window - len(ids)))
    if cached:
        model.decode(torch.tensor([ids], device=device), cached, choose)
    for _ in range(count - cached):  # once the window moves, all its keys change
        with model.head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):  # the last position only
            logits = model(torch.tensor([ids[-window:]], device=device))
        choose(logits[:, -1])


def _draw(logits: torch.Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    logits = logits.float().cpu()
    if not logits.sum().isfinite():  # sooner than asking each
        raise Diverged(
            "The model's predictions are not finite, so there is nothing to sample. "
            "If its run diverged, give an earlier checkpoint."
        )
    best = logits.topk(min(top_k, len(logits)) if temperature else 1)
    weights = ((best.values.double() - best.values[0]) / (temperature or 1)).exp()
    return int(best.indices[torch.multinomial(weights, 1, generator=generator)])
