"""`pack_activations` in a loop that goes backward by itself."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from llm_quant.errors import InputError
from llm_quant.precision import pack_activations
from llm_quant.precision.activations.mode import is_packing


def gradient(model):
    ids = torch.randint(64, (4, 64), generator=torch.Generator().manual_seed(0))
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    whole = torch.cat([param.grad.flatten() for param in model.parameters()])
    model.zero_grad()
    return loss.item(), whole


def llama():
    torch.manual_seed(0)
    shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, **shape))


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *given, **options):
        return checkpoint(self.block, *given, use_reentrant=False, **options)


@pytest.mark.parametrize("checkpointing", [None, "transformers'", "reentrant", "the user's"])
def test_the_loss_stays_and_the_gradient_is_rounded(checkpointing):
    model = llama()
    exact_loss, exact = gradient(model)
    if checkpointing == "the user's":
        model.model.layers[0].self_attn = Checkpointed(model.model.layers[0].self_attn)
    pack_activations(model, "int8")
    if checkpointing in ("transformers'", "reentrant"):  # as a Trainer does it, afterwards
        model.gradient_checkpointing_enable(dict(use_reentrant=checkpointing == "reentrant"))
    for _ in range(2):
        loss, rounded = gradient(model)
        assert loss == pytest.approx(exact_loss, rel=1e-6) and not is_packing()
        assert 1e-5 < (rounded - exact).norm() / exact.norm() < 0.03


def test_a_second_call_and_an_unknown_format_are_refused():
    pack_activations(model := llama(), "int4")
    with pytest.raises(InputError, match="packed already"):
        pack_activations(model, "int8")
    with pytest.raises(InputError, match='use "int8"'):
        pack_activations(llama(), "int9")
