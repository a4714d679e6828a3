import pytest
import torch
import torch.nn.functional as F

from llm_quant.precision.layers.attention import causal_attention
from tests.precision.tools import relative_error, set_native

LENGTH = 24


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 0.015)], ids=str)
def test_values_and_gradients_are_those_of_pytorch(dtype, error, dropout, monkeypatch):
    set_native(monkeypatch, torch.bfloat16)
    q, k, v, grad = (torch.randn(8, 3, LENGTH, LENGTH).to(dtype).requires_grad_() for _ in range(4))
    identity = torch.eye(LENGTH).expand_as(v)

    def attend(values):
        torch.manual_seed(1)
        return causal_attention(q, k, values, dropout)

    kept = attend(identity.to(dtype)) != 0  # with these values, the output is the attention weights
    weights = F.scaled_dot_product_attention(q.double(), k.double(), identity.double(), is_causal=True)
    assert kept.sum() / (weights != 0).sum() == pytest.approx(1 - dropout, abs=0.02)
    results = [
        (output, *torch.autograd.grad(output, (q, k, v), grad.to(output.dtype)))
        for output in (attend(v), weights * kept / (1 - dropout) @ v.double())
    ]
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < error


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 100, 192, 512])  # of gpt2_small, xl, micro and 20B
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.015), (torch.float16, 0.002)], ids=str
)
def test_a_gpu_takes_heads_as_the_model_lays_them_out(dtype, error, head_size):
    heads = torch.randn(2, LENGTH, 3, 3, head_size).to("cuda", dtype).requires_grad_()
    q, k, v = (each.transpose(1, 2) for each in heads.unbind(3))
    grad = torch.randn_like(v)
    ours = causal_attention(q, k, v, 0.0)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert relative_error(ours, exact) < error
    grads = [torch.autograd.grad(each, heads, grad.to(each), retain_graph=True)[0] for each in (ours, exact)]
    assert relative_error(*grads) < error
    assert torch.autograd.grad(causal_attention(q, k, v, 0.1), heads, grad)[0].isfinite().all()
