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

    A window is a few samples in a row. Each begins as a document does. The whole model goes to `device`.
    """
    device = device or model.head.weight.device
    sampler, generator = _with_cache(model, matmul_dtype(device)).to(device), torch.Generator().manual_seed(0)
    size, wanted, samples = min(length, _LENGTH), count * length, []
    first = torch.tensor(tokenizer.start_ids[:1] or [tokenizer.eos_id], device=device)
    for batch in torch.arange(-(-wanted // size)).split(_BATCH):
        ids, cache = [first.expand(len(batch))], None
        for _ in range(size - 1):
            output = sampler(input_ids=ids[-1].unsqueeze(1), past_key_values=cache, use_cache=True)
            logits, cache = output.logits[:, -1, : tokenizer.vocab_size], output.past_key_values
            ids.append(draw(logits.float().softmax(1), generator))
            advance(len(batch))
        advance(len(batch))
        samples.append(torch.stack(ids, 1).cpu())
    return torch.cat(samples).flatten()[:wanted].view(count, length)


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
    config = AutoConfig.for_model(**settings)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=weights, torch_dtype=dtype).eval()
