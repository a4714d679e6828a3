"""What the backward pass computes again while activations are packed, where the compiler does not choose it.

- A fused attention kernel keeps each row's normalizer and its output, which a rounded V would not match.
- An unfused GELU keeps four tensors, one of them a tanh whose derivative does not survive rounding.
- The output of a layer norm, GELU or SiLU is cheap to make from its input, if that is packed.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from llm_quant.compat.autograd import base_of, operator_of, saved_by
from llm_quant.compat.torch_private import version_of
from llm_quant.precision.activations.mode import bears_rounding
from llm_quant.precision.activations.rules import ATTENTION_VALUE

Restore = Callable[[], torch.Tensor]

_FUSED = F.scaled_dot_product_attention
_PACKED = "llm_quant.packed"


@bears_rounding(ATTENTION_VALUE)
def _attend(*operands: Any, **options: Any) -> Any:
    return _FUSED(*operands, **options)


def recomputed_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    return checkpoint(_attend, query, key, value, *rest, use_reentrant=False, **options)


@functools.cache  # compiled code would take a new function for a change
def recomputed_gelu(forward: Callable) -> Callable:
    marked = bears_rounding(1)(functools.partial(forward))

    def recomputed(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():  # the compiler does so by itself
            return forward(module, x)
        return checkpoint(marked, module, x, use_reentrant=False, preserve_rng_state=False)

    return recomputed


def note_packed(tensor: Any, restore: Restore) -> None:
    """Note how to get a packed tensor back: weakly, or the graph would keep what backward is done with."""
    tensor.grad_fn.metadata[_PACKED, tensor.output_nr] = weakref.ref(restore)


def recomputation(tensor: torch.Tensor) -> Restore | None:
    """Return how to make `tensor` again, if it is the output of a cheap operator whose input is packed."""
    base = base_of(tensor)
    node: Any = base.grad_fn
    while node is not None and operator_of(node) == "to_copy":
        node = node.next_functions[0][0]
    if node is None or operator_of(node) not in _CHEAP or not base.is_contiguous() or base.storage_offset():
        return None
    if version_of(base):  # it was overwritten, out of autograd's sight
        return None
    source, index = node.next_functions[0]
    reference = None if source is None else source.metadata.get((_PACKED, index))
    restore_input = reference and reference()
    if restore_input is None or (function := _CHEAP[operator_of(node)](node)) is None:
        return None
    dtype, device, view = base.dtype, base.device, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: function(restore_input()).to(device, dtype).contiguous().as_strided(*view)


def _layer_norm(node: Any) -> Callable | None:
    affine = [saved_by(node, "weight"), saved_by(node, "bias")]
    if any(each is not None and not each.untyped_storage().nbytes() for each in affine):
        return None  # FSDP has freed them, and will not gather them in time
    weight, bias = (None if each is None else each.detach().clone() for each in affine)
    mean, factor = saved_by(node, "result1").detach(), saved_by(node, "result2").detach()

    def normalize(x: torch.Tensor) -> torch.Tensor:
        x = (x - mean.float()).mul_(factor)
        x = x if weight is None else x.mul_(weight)
        return x if bias is None else x.add_(bias)

    return normalize


_CHEAP: dict[str, Callable[[Any], Callable | None]] = {
    "gelu": lambda node: functools.partial(F.gelu, approximate=saved_by(node, "approximate")),
    "silu": lambda _: F.silu,
    "native_layer_norm": _layer_norm,
}
