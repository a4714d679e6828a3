"""Run a model that the device cannot hold."""

import contextlib
from collections.abc import Iterator

import torch

from llm_quant.models.protocol import Model
from llm_quant.precision.formats.dtypes import is_native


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


def in_fast_matmuls(device: torch.device) -> torch.autocast:
    """Multiply in bf16 where that is native. The residual stream stays in fp32."""
    return torch.autocast(device.type, torch.bfloat16, matmul_dtype(device) == torch.bfloat16, False)


def _move(module: torch.nn.Module, device: torch.device) -> None:
    module.to(device)
