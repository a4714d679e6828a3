"""Run a model that the device cannot hold, in the fastest dtype that is safe."""

import contextlib
from collections.abc import Iterator

import torch

from llm_quant.models.protocol import Model
from llm_quant.precision.formats.dtypes import is_native

_HARMLESS_KL = 1e-3


def matmul_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if is_native(torch.bfloat16, device.type) else torch.float32


@contextlib.contextmanager
def one_block_at_a_time(model: Model, device: torch.device) -> Iterator[None]:
    """Within this, the model computes on `device`, where each block stays only while it runs.

    It has no dropout meanwhile, and its weights get no gradients.
    """
    home, inside = model.head.weight.device, set(model.blocks.modules())
    outside = [each for each in model.modules() if each not in inside and not list(each.children())]
    with contextlib.ExitStack() as stack:
        stack.callback(model.to, home)
        stack.callback(model.train, model.training)
        for param in model.eval().parameters():
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_(False)
        for module in outside:
            module.to(device)
        for block in model.blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda each, _: _move(each, device)))
            stack.enter_context(block.register_forward_hook(lambda each, *_: _move(each, home)))
        if home != device:
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        yield


def matmuls_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Multiply in `dtype`. The residual stream stays in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


def safe_dtype(model: Model, ids: torch.Tensor) -> torch.dtype:
    """Return bf16 if it is native and barely changes the predictions for `ids`, and else fp32.

    Its noise would be taken for errors to make up for. Pythia's attention scores are too large for it.
    """
    if matmul_dtype(ids.device) == torch.float32:
        return torch.float32
    inputs: list[torch.Tensor] = []
    with model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        exact = model(ids).log_softmax(-1)
        with matmuls_in(torch.bfloat16, ids.device):
            model(ids)
    fast = model.head(inputs[-1].float()).log_softmax(-1)  # the logits' own rounding does not count
    return torch.bfloat16 if (exact.exp() * (exact - fast)).sum(-1).mean() < _HARMLESS_KL else torch.float32


def _move(module: torch.nn.Module, device: torch.device) -> None:
    module.to(device)
