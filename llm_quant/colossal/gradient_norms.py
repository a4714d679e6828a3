"""The sum of many tensors' squares, by the fastest way that their device has."""

import torch

from llm_quant.precision import triton
from logging_hooks.compat import fused_norms
from logging_hooks.measure.weight_norms import cpu_sum_of_squares, with_same_norm


@torch.no_grad()
def sum_of_squares(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return the sum of all the tensors' squares, in fp64 and on `device`."""
    tensors = [with_same_norm(tensor) for tensor in tensors if tensor.numel()]
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes and all(triton.is_usable("norms", _kernel_trial, device.type, dtype) for dtype in dtypes):
        return _by_kernel([tensor.contiguous() for tensor in tensors])
    if tensors and device.type == "cuda":
        return fused_norms(tensors).double().square().sum()
    total = sum(cpu_sum_of_squares(tensor.reshape(-1)) for tensor in tensors)
    return torch.full((), total, dtype=torch.float64, device=device)


def _by_kernel(tensors: list[torch.Tensor]) -> torch.Tensor:
    from llm_quant.precision.triton import norms

    return norms.sum_of_squares(tensors)


def _kernel_trial(device_type: str, dtype: torch.dtype) -> bool:
    values = (torch.arange(10_001, device=device_type) % 13).to(dtype)
    return bool(_by_kernel([values[:5001], values[5001:]]) == values.double().square().sum())
