"""Sample text from a model."""

import torch

from llm_quant.data import Tokenizer
from llm_quant.errors import Diverged
from llm_quant.models.protocol import Model


@torch.no_grad()
def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    window: int,
    max_tokens: int,
    temperature: float = 0.8,
    top_k: int = 40,
    seed: int = 0,
) -> str:
    """Sample the text that follows `prompt`, up to the end of a document. Temperature 0 is greedy."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    ids, start = tokenizer.encode(prompt), tokenizer.start_ids
    if ids[: len(start)] != start:  # a chat template spells it out
        ids = start + ids
    ids = ids or [tokenizer.eos_id]
    given = len(ids)
    for _ in range(max_tokens):
        with model.head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):  # the last position only
            logits = model(torch.tensor([ids[-window:]], device=model.head.weight.device))
        logits = logits[0, -1, : tokenizer.vocab_size].float().cpu()  # the rest only pad
        if not logits.isfinite().all():
            raise Diverged(
                "The model's predictions are not finite, so there is nothing to sample. "
                "If its run diverged, give an earlier checkpoint."
            )
        best = logits.topk(min(top_k, len(logits)) if temperature else 1)
        weights = ((best.values.double() - best.values[0]) / (temperature or 1)).exp()
        choice = torch.multinomial(weights, 1, generator=generator)
        if (chosen := int(best.indices[choice])) in tokenizer.stop_ids:
            break
        ids.append(chosen)
    return tokenizer.decode(ids[given:])
