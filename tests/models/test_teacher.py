"""The chunked KL divergence, against `kl_div` on whole logits in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from llm_quant.models import QuantGPT, TransformersLM
from llm_quant.models import head as head_module
from llm_quant.models.head import ChunkedLogits, Head
from llm_quant.models.targets import next_labels
from llm_quant.models.teacher import Comparison, Divergence, Teacher
from llm_quant.precision import RECIPES
from tests.models.test_head import HIDDEN, LENGTH, VOCAB, LargestTensor, setting, with_gradients, worst_error
from tests.precision.tools import native_and_emulated, on_each_device, relative_error, set_native


@pytest.fixture(autouse=True)
def _seven_tokens_a_chunk(monkeypatch):
    monkeypatch.setattr(head_module, "CHUNK_LOGITS", {"cpu": 7 * VOCAB, "cuda": 7 * VOCAB})


def plain_kl(logits, taught, labels):
    counted = labels[:, 1:] != -100
    own, theirs = (each[:, :-1][counted].double() for each in (logits, taught[..., : logits.shape[-1]]))
    own = own.log_softmax(1)[:, : theirs.shape[1]]
    return F.kl_div(own, theirs.log_softmax(1), reduction="batchmean", log_target=True)


def exact_logits(head, x):
    return x.double() @ head.weight.double().T


def taught_by(head, x, labels, kind=Divergence):
    return kind(next_labels(labels), ChunkedLogits(x.detach().flatten(0, 1), head.weight.detach(), head))


@on_each_device
@native_and_emulated
@pytest.mark.parametrize("loss_scale", [None, 64.0])
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 0.03), (torch.float16, 0.004)], ids=str
)
def test_the_chunked_loss_is_the_plain_divergence(dtype, error, loss_scale, native, device, monkeypatch):
    set_native(monkeypatch, *[dtype] * native)
    (head, x, labels), (other, y, _) = setting(dtype, device), setting(dtype, device)
    exact = plain_kl(exact_logits(head, x), exact_logits(other, y), labels)
    loss = head.predict(x, taught_by(other, y, labels), loss_scale)
    assert loss.dtype == torch.float32 and loss.shape == ()
    assert worst_error(with_gradients(loss, head, x, 48), with_gradients(exact, head, x, 48)) < error
    with torch.no_grad():
        assert head.predict(x, taught_by(other, y, labels), loss_scale) == loss


@on_each_device
@native_and_emulated
def test_bf16_logits_near_minus_100_do_not_drown_a_small_divergence(native, device, monkeypatch):
    """GPT-2's lie there."""
    set_native(monkeypatch, *[torch.bfloat16] * native)
    (head, x, labels), (other, _, _) = setting(torch.bfloat16, device), setting(torch.bfloat16, device)
    with torch.no_grad():
        other.weight.copy_(head.weight.div_(2) + other.weight / 20)
        head.weight[:, 0], other.weight[:, 0], x[..., 0] = -1, -1, 100
    exact = plain_kl(exact_logits(head, x), exact_logits(other, x.detach()), labels)
    loss = head.predict(x, taught_by(other, x, labels), None)
    assert relative_error(loss, exact) < 0.03
    assert worst_error(with_gradients(loss, head, x), with_gradients(exact, head, x)) < 0.1
    assert plain_kl(head(x), other(x), labels) > 2 * exact

    with torch.no_grad():
        cross_entropy, kl, _ = head.predict(x, taught_by(other, x, labels, Comparison), None)
        assert cross_entropy.item() == pytest.approx(head.predict(x, labels, None).item(), rel=1e-6)
        assert kl.item() == pytest.approx(loss.item(), rel=1e-6)


def test_an_int8_head_keeps_the_small_differences_beside_the_largest(monkeypatch):
    set_native(monkeypatch, torch.int8)
    head = Head(nn.Parameter(torch.randn(2000, HIDDEN) / 10 + 1), torch.float32)
    x, labels = torch.randn(1, LENGTH, HIDDEN, requires_grad=True), torch.randint(5, (1, LENGTH))
    taught = torch.zeros(1, LENGTH, 2000)
    taught[..., :3] = 12

    def loss():
        return head.predict(x, Divergence(next_labels(labels), lambda part, _: taught[0, part]), None)

    exact = with_gradients(loss(), head, x)
    head.recipe = RECIPES["int8"]
    assert worst_error(with_gradients(loss(), head, x), exact) < 0.01
    assert worst_error(with_gradients(plain_kl(head(x), taught, labels), head, x), exact) > 0.1


@pytest.mark.full
@on_each_device
@pytest.mark.parametrize(
    ("dtype", "lacking"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 7)], ids=str
)
def test_the_compiled_passes_are_the_plain_ones(dtype, lacking, device):
    (head, x, labels), (other, y, _) = setting(dtype, device), setting(dtype, device)
    other.weight = nn.Parameter(other.weight[lacking:])
    labels = labels.clamp(max=VOCAB - 1 - lacking)
    plain = with_gradients(head.predict(x, taught_by(other, y, labels), None), head, x)
    head.compiled = True
    compiled = with_gradients(head.predict(x, taught_by(other, y, labels), None), head, x)
    assert worst_error(compiled, plain) < 8 * torch.finfo(dtype).eps


def gpt(vocab_size=VOCAB):
    sizes = dict(hidden_size=HIDDEN, depth=1, num_heads=2, max_position_embeddings=LENGTH, init_std=0.5)
    return QuantGPT(vocab_size=vocab_size, **sizes).eval()


def from_transformers(model_type, **settings):
    sizes = dict(hidden_size=HIDDEN, intermediate_size=HIDDEN, depth=1, num_heads=2, vocab_size=VOCAB)
    return TransformersLM(dict(model_type=model_type), initializer_range=0.5, **sizes, **settings).eval()


MODELS = {
    "gpt": gpt,
    "padded": lambda: gpt(VOCAB + 7),
    "llama": lambda: from_transformers("llama"),
    "biased": lambda: from_transformers("phi"),  # which holds its logits
}


@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        ("gpt", "padded"),
        ("padded", "gpt"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("llama", "gpt"), ("gpt", "llama"), ("biased", "llama"), ("padded", "biased")]
        ),
    ],
)
def test_any_model_learns_from_any_other(student, teacher):
    model, other = MODELS[student](), MODELS[teacher]()
    ids = torch.randint(VOCAB, (3, LENGTH))
    labels = ids.clone()
    labels[0, 3:17] = -100
    logits, taught, counted = model(ids), other(ids).detach(), labels[:, 1:] != -100
    exact, loss = plain_kl(logits, taught, labels), model(ids, Teacher(other).targets(ids, labels))
    found, expected = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(each, list(model.parameters()))])
        for each in (loss, exact)
    )
    assert worst_error((loss, found), (exact, expected)) < 1e-5
    assert all(param.grad is None for param in other.parameters())

    agrees = logits.argmax(2) == taught[..., : logits.shape[2]].argmax(2)
    with torch.no_grad():
        measures = model(ids, Teacher(other).comparison(ids, labels))
        plain = [model(ids, labels), exact, agrees[:, :-1][counted].float().mean()]
    assert measures.tolist() == pytest.approx([each.item() for each in plain], rel=1e-5)


def test_neither_models_whole_logits_ever_exist():
    model, teacher, ids = gpt(), Teacher(gpt()), torch.randint(VOCAB, (4, LENGTH))
    with LargestTensor() as largest:
        model(ids, teacher.targets(ids, ids)).backward()
    assert largest.size < ids.numel() * VOCAB / 2


@pytest.mark.parametrize(("trains", "matmuls"), [(True, 4), (False, 3)])
def test_a_frozen_head_costs_no_weight_gradient(trains, matmuls):
    (head, x, labels), (other, y, _) = setting(), setting()
    head.requires_grad_(trains)
    one_chunk = x[:1, :7]  # the counter misses the sum over several
    with FlopCounterMode(display=False) as counter:
        head.predict(one_chunk, taught_by(other, y[:1, :7], labels[:1, :7]), None).backward()
    assert counter.get_total_flops() == matmuls * 2 * 7 * head.weight.numel()
