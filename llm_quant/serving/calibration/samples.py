"""Text that a model writes itself, which covers what it knows better than any one file does."""

from collections.abc import Callable
from typing import Any

import torch

from llm_quant.data import Tokenizer
from llm_quant.models.protocol import Model
from llm_quant.serving.calibration.offload import matmul_dtype

# Each step reads all the keys and values so far, so longer samples would cost more for each token.
_LENGTH, _BATCH = 128, 64


@torch.no_grad()
def own_samples(
    model: Model,
    tokenizer: Tokenizer,
    count: int,
    length: int,
    advance: Callable[[int], None] = lambda done: None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """Return (count, length) token ids, drawn from the model at temperature 1. `advance` counts tokens.

    A window is a few samples in a row. The whole model goes to `device`.
    """
    device = device or model.head.weight.device
    sampler, generator = _with_cache(model, matmul_dtype(device)).to(device), torch.Generator().manual_seed(0)
    size, wanted, samples = min(length, _LENGTH), count * length, []
    for prompts in _prompts(tokenizer, -(-wanted // size), generator).to(device).split(_BATCH):
        ids, cache = [prompts[:, :size]], None
        advance(ids[0].numel())
        for _ in range(size - prompts.shape[1]):
            output = sampler(input_ids=ids[-1], past_key_values=cache, use_cache=True)
            logits, cache = output.logits[:, -1, : tokenizer.vocab_size], output.past_key_values
            ids.append(draw(logits.float().softmax(1), generator).unsqueeze(1))
            advance(len(prompts))
        samples.append(torch.cat(ids, 1).cpu())
    return torch.cat(samples).flatten()[:wanted].view(count, length)


def _prompts(tokenizer: Tokenizer, count: int, generator: torch.Generator) -> torch.Tensor:
    """Return a token for each sample to go on from, after the tokenizer's BOS if it has one.

    Most are drawn evenly, so that topics vary. After an end token, a chat model writes a chat.
    """
    tokens = torch.randint(tokenizer.vocab_size, (count, 1), generator=generator)
    tokens[3::4] = tokenizer.eos_id
    return torch.cat([torch.tensor(tokenizer.start_ids, dtype=torch.int64).expand(count, -1), tokens], 1)


def draw(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw an index from each row. `torch.multinomial` would draw a random number for every entry."""
    sums = probabilities.cumsum(1, dtype=torch.float32).nan_to_num_()
    points = torch.rand(len(sums), 1, generator=generator).to(sums.device) * sums[:, -1:]
    return torch.searchsorted(sums, points)[:, 0]


def _with_cache(model: Model, dtype: torch.dtype) -> Any:
    """Return a copy of the model as transformers' own, which can keep keys and values between steps."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    settings, weights = model.to_transformers(
        {name: each.to(dtype) for name, each in model.named_parameters()}
    )
    # A family's default ids may lie beyond this vocabulary, of which transformers 5 would warn.
    config = AutoConfig.for_model(**{"bos_token_id": None, "eos_token_id": None, **settings})
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # For one query at a time, a CPU's fused attention is the slower one.
    options = dict(torch_dtype=dtype, attn_implementation="eager")
    return kind.from_pretrained(None, config=config, state_dict=weights, **options).eval()
