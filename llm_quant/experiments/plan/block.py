"""What sets a block apart from GPT-2's in the activations that it keeps, read off its modules."""

from typing import NamedTuple

import torch
from torch import nn

from llm_quant.models.protocol import Spec
from llm_quant.precision.layers.apply import is_linear


class Block(NamedTuple):
    """Widths are in values per token."""

    shared_inputs: int  # that several layers read, such as a Llama's Q, K and V, beyond the first reading
    repeated_keys: int  # that grouped attention adds, as it copies K and V for each head
    gate: int  # of the activation that a gated MLP multiplies by
    rms_bytes: int  # per value, that an uncompiled RMS norm keeps beside its output. 0 for other norms
    head_norms: int  # of Q and K, if they have norms

    @classmethod
    def of(cls, block: nn.Module, spec: Spec) -> "Block":
        hidden = spec.hidden_size
        kv_size = hidden * spec.kv_heads // spec.num_heads if spec.num_heads else hidden
        groups = [[each for each in parent.children() if is_linear(each)] for parent in block.modules()]
        is_gated = any(
            sum(each.weight.numel() for each in group) == 3 * hidden * spec.mlp_size
            and any(spec.mlp_size in each.weight.shape for each in group)
            for group in groups
        )
        norms = {
            name: each for name, each in block.named_modules() if type(each).__name__.endswith("RMSNorm")
        }
        return cls(
            shared_inputs=hidden * min(3, sum(max(0, len(group) - 2) for group in groups)),
            repeated_keys=2 * (hidden - kv_size),
            gate=spec.mlp_size * is_gated,
            rms_bytes=max((_kept_per_value(each, spec.decoder_dtype) for each in norms.values()), default=0),
            head_norms=(hidden + kv_size) * any(name.endswith("q_norm") for name in norms),
        )


def _kept_per_value(norm: nn.Module, dtype: torch.dtype) -> int:
    """Run a norm on the meta device, and count what autograd saves of the input's size."""
    width = next((param.shape[-1] for param in norm.parameters()), 2)
    x, saved = torch.empty(2, width, dtype=dtype, device="meta", requires_grad=True), {}

    def note(tensor: torch.Tensor) -> None:
        saved[id(tensor)] = tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: x):
        norm(x)
    return sum(each.element_size() for each in saved.values() if each.shape == x.shape)
