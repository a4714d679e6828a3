"""Gradients of layers that are not ours, on a CPU, against the same weights in fp32."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from colossalai.booster import Booster
from torch import nn
from torch.utils.checkpoint import checkpoint

from llm_quant import QuantPlugin, launch
from llm_quant.models.transformers.model import TransformersLM
from tests.precision.tools import gradients, in_16_bits, relative_error

TOKENS, WIDTH = 8192, 16
IDS = torch.randint(4, (TOKENS,), generator=torch.Generator().manual_seed(0))
USES = {
    "layer norm": lambda x, w: F.layer_norm(x, (WIDTH,), w[0], w[1]),
    "layer norm without bias": lambda x, w: F.layer_norm(x, (WIDTH,), w[0]),
    "layer norm with fp32 gains": lambda x, w: F.layer_norm(x, (WIDTH,), w[0].float(), w[1].float()),
    "layer norm without gains": lambda x, w: F.layer_norm(x * w[0], (WIDTH,)),
    "RMS norm": lambda x, w: F.rms_norm(x, (WIDTH,), w[0], 1e-5),
    "group norm": lambda x, w: F.group_norm(x, 2, w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
    "embedding": lambda x, w: F.embedding(IDS, w),
    "embedding with padding": lambda x, w: F.embedding(IDS.int().clamp(min=1), w, padding_idx=2),
    "embedding by frequency": lambda x, w: F.embedding(IDS, w, scale_grad_by_freq=True),
    "embedding bag": lambda x, w: F.embedding_bag(IDS.view(-1, 1), w),
    "indexing": lambda x, w: w[IDS],
    "index_select": lambda x, w: w[0].index_select(0, IDS).unsqueeze(1).expand_as(x),
    "gather": lambda x, w: w.gather(0, IDS.view(-1, 1).expand_as(x)),
    "take": lambda x, w: w.take(IDS.view(-1, 1).expand_as(x)),
    "bias": lambda x, w: x + w[0],
}


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.weight = use, nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return self.use(x.to(self.weight.dtype), self.weight)


def errors_in_a_loop(model, loss_of):
    exact = copy.deepcopy(model).float()
    loss_of(exact).backward()
    world = launch()
    booster = Booster(plugin=QuantPlugin(loss_scale=dict(initial_scale=1)))
    boosted, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    booster.backward(loss_of(boosted), optimizer)
    world.close()
    return {name: relative_error(grad, gradients(exact)[name]) for name, grad in gradients(model).items()}


def error_of(use, dtype=torch.bfloat16):
    torch.manual_seed(0)
    x, grad = torch.randn(TOKENS, WIDTH).to(dtype), (torch.randn(TOKENS, WIDTH) + 0.25).to(dtype)
    errors = errors_in_a_loop(Using(use).to(dtype), lambda model: (model(x).float() * grad).sum())
    return errors["weight"]


@in_16_bits
@pytest.mark.parametrize("name", USES)
def test_a_sum_over_many_tokens_is_within_rounding(name, dtype):
    assert error_of(USES[name], dtype) < 1.25 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_norm_too(reentrant):
    assert error_of(lambda x, w: checkpoint(USES["layer norm"], x, w, use_reentrant=reentrant)) < 0.01


@pytest.mark.full
@pytest.mark.parametrize("name", ["layer norm", "embedding"])
def test_compiled_layers_too(name):
    assert error_of(torch.compile(USES[name])) < 0.01


def test_the_examples_model():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
    torch.manual_seed(0)
    inputs, targets = example["load_dataset"](128).tensors
    model = example["ByteModel"](width=32, depth=1).bfloat16()
    errors = errors_in_a_loop(model, lambda model: example["next_byte_loss"](model(inputs), targets))
    assert max(errors.values()) < 0.01


@pytest.mark.slow
def test_a_transformers_model_whose_norms_have_no_bias():
    size = dict(hidden_size=64, depth=1, num_heads=2, vocab_size=256)
    torch.manual_seed(0)
    model, exact = (TransformersLM(dict(model_type="mpt"), **size, dtype=each) for each in ("bf16", "fp32"))
    exact.load_state_dict(model.state_dict())
    ids = torch.randint(16, (128, 64))
    for each in (model, exact):
        each(ids, ids).backward()
    assert max(relative_error(grad, gradients(exact)[name]) for name, grad in gradients(model).items()) < 0.01
