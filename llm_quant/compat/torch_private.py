"""What the other packages need of PyTorch's private interface. Nothing here is a lasting patch."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]


def version_of(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which rises with each in-place write."""
    return tensor._version


def retains_graph() -> bool:
    """Whether the running backward pass leaves its saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_gradient_hooks(param: nn.Parameter) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def has_forward_pre_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._forward_pre_hooks.values()


def share_contents(wrapper: nn.Module, wrapped: nn.Module) -> None:
    """Give both modules the same children, so that parameters keep their names under the wrapper."""
    for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(wrapper)[registry] = vars(wrapped)[registry]


def cpu_supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has matmul instructions for `dtype`, which is int8, fp16 or bf16."""
    if dtype == torch.int8:
        return torch.cpu._is_vnni_supported()
    if dtype == torch.float16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if torch.cpu._is_avx2_supported():
        # oneDNN claims bf16 on every AVX-512 CPU, and runs it at a third of fp32's speed on the older ones.
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
