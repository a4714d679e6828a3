"""`saved_activations` rounds only what bears it, in any model, compiled or not."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from colossalai.booster import Booster
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from benchmarks import packed_gradients as pretrained
from llm_quant import QuantPlugin, launch
from llm_quant.models import QuantGPT, TransformersLM
from llm_quant.precision.activations import compiled_packing, packing
from tests.precision.tools import relative_error

WIDTH = 64
IDS = torch.randint(40, (4, 32), generator=torch.Generator().manual_seed(0))
SIZES = dict(vocab_size=40, hidden_size=WIDTH, num_heads=2, depth=1)
DECADES = torch.logspace(-6, 0, WIDTH)
MODES = ["eager", pytest.param("traced", marks=[pytest.mark.slow, pytest.mark.each_torch])]


@pytest.fixture(autouse=True)
def world():
    with contextlib.closing(launch()) as world:
        yield world


@pytest.fixture
def prepare(request, monkeypatch):
    """Traced, a module goes through all of the compiler but its kernels, which take long to build."""

    def trace(module):
        backend = functools.partial(
            compile_fx,
            inner_compile=lambda graph, *_, **__: make_boxed_func(graph),
            config_patches={"fallback_random": True, "pattern_matcher": False},
        )
        module.compile(backend=backend, dynamic=False)

    if request.param == "eager":
        return lambda module: None
    monkeypatch.setattr(compiled_packing, "fused_for_format", lambda function: function)
    monkeypatch.setattr(packing, "fused", lambda function: function)
    torch.compiler.reset()
    return trace


def gradients(make, setting, prepare, quantization=None):
    """Of each matrix in the first block. Also the bytes that were kept."""
    torch.manual_seed(0)
    model, plugin = make(), QuantPlugin(saved_activations=setting, quantization=quantization)
    boosted, optimizer, *_ = Booster(plugin=plugin).boost(model, torch.optim.AdamW(model.parameters()))
    prepare(model.blocks[0])
    with optimizer.activations.measuring() as kept:
        optimizer.backward(boosted(IDS, IDS))
    return [param.grad for param in model.blocks[0].parameters() if param.dim() == 2], kept[0]


def compare(make, prepare, quantization=None):
    """The worst matrix's error under int8, and the share of the bytes that is kept."""
    (exact, whole), (packed, kept) = (gradients(make, each, prepare, quantization) for each in (None, "int8"))
    assert all(each.isfinite().all() for each in (*exact, *packed))
    return max(map(relative_error, packed, exact)), kept / whole


class Between(nn.Module):
    """A function of three linear layers' outputs, and another layer behind it."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        return self.out(self.function(self.a(x), self.b(x), self.c(x)).expand_as(x))


class Own(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(IDS.numel(), WIDTH), nn.ModuleList([Between(function)])

    def forward(self, ids, labels):
        x = self.blocks[0](self.embed(torch.arange(ids.numel()).view_as(ids)))
        return (x * torch.randn_like(x)).sum()


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sign()


def spread(x):
    """Each row gets one value a thousand times the others, in a place of its own."""
    return x * (1 + 1000 * F.one_hot(torch.arange(x.shape[-2]), x.shape[-1]))


FRAGILE = {
    "amax": lambda x: x.amax(-1, keepdim=True),
    "max of all": lambda x: x.max(),
    "median": lambda x: x.median(),
    "maximum": lambda x: torch.maximum(spread(x), x.roll(1, -1)),
    "clamp": lambda x: spread(x).clamp(-0.1, 0.1),
    "abs": lambda x: spread(x).abs().clamp(max=1),
    "leaky ReLU": lambda x: F.leaky_relu(spread(x)).clamp(-1, 1),
    "small divisor": lambda x: x.roll(1, -1) / (x.abs() + 1e-3),
    "log": lambda x: (x.abs() + 1e-6).log(),
    "log of a square": lambda x: (x.square() + 1e-6).log(),
    "log of a product": lambda x: (x * x + 1e-6).log(),
    "log of a softmax": lambda x: (8 * x).softmax(-1).log(),
    "logsumexp": lambda x: (x + 100).logsumexp(-1, keepdim=True),
    "sqrt": lambda x: (x.abs() * DECADES + 1e-12).sqrt(),
    "root by pow": lambda x: (x.abs() + 1e-6) ** 0.25,
    "norms of tiny groups": lambda x: F.normalize((x * DECADES).unflatten(-1, (8, 8)), dim=-1).flatten(-2),
    "cumprod": lambda x: spread(x).cumprod(-1).clamp(-1, 1),
    "saturated sigmoid": lambda x: (x + 8).sigmoid(),
    "saturated tanh": lambda x: (x + 4).tanh(),
    "own function": lambda x: Sign.apply(spread(x)).clamp(max=1),
}


@pytest.mark.parametrize("name", FRAGILE)
@pytest.mark.parametrize("prepare", MODES, indirect=True)
def test_what_cannot_go_backward_from_rounded_values_stays_exact(name, prepare):
    make = functools.partial(Own, lambda a, b, c: FRAGILE[name](a))
    exact, packed = (gradients(make, each, prepare)[0][0] for each in (None, "int8"))
    assert relative_error(packed, exact) < 0.015


@pytest.mark.parametrize("prepare", MODES, indirect=True)
def test_the_inputs_of_a_checkpointed_function_stay_exact(prepare):
    def divide(a, b, c):
        return checkpoint(lambda a, b: a / b, a + c, (4 * b).exp() + 1e-3, use_reentrant=False)

    assert compare(lambda: Own(divide), prepare)[0] < 0.015


def by_hand(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


ATTENTIONS = {
    "kernel": lambda *operands: F.scaled_dot_product_attention(*operands),
    "kernel with dropout": lambda *operands: F.scaled_dot_product_attention(*operands, dropout_p=0.1),
    "kernel under its own name": scaled_dot_product_attention,
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("prepare", MODES, indirect=True)
def test_attention_bears_keys_with_a_large_offset(name, prepare):
    def attend(q, k, v):
        return ATTENTIONS[name](4 * q[:, None], k[:, None] + 50, v[:, None])[:, 0]

    assert compare(lambda: Own(attend), prepare)[0] < 0.02


FAMILIES = {
    "ours": lambda: QuantGPT(**SIZES, rotary_pct=0.25, attention_dropout=0.0),
    "ours, with dropout": lambda: QuantGPT(**SIZES),
    "gpt2": lambda: TransformersLM(dict(model_type="gpt2", attn_pdrop=0.0), **SIZES),
    "gpt_neox": lambda: TransformersLM(dict(model_type="gpt_neox", intermediate_size=4 * WIDTH), **SIZES),
}


@pytest.mark.parametrize(
    ("name", "recipe"), [*((name, None) for name in FAMILIES), ("ours", "int8"), ("gpt_neox", "fp8")]
)
@pytest.mark.parametrize("prepare", MODES, indirect=True)
def test_large_biases_in_attention_cost_neither_the_gradients_nor_the_saving(name, recipe, prepare):
    def make():
        model = FAMILIES[name]()
        for param in model.blocks[0].parameters():
            if param.shape == (3 * WIDTH,):
                param.data.view(1 if name == "gpt2" else 2, 3, -1)[:, :2, ::7] = 10  # of Q and K
        return model

    error, share = compare(make, prepare, recipe)
    assert 0 < error < (0.05 if recipe else 0.02)
    assert share < (0.7 if recipe else 0.4)  # a recipe already keeps its inputs in 8 bits


def test_a_large_channel_does_not_drown_its_block():
    x = torch.randn(256, WIDTH, generator=torch.Generator().manual_seed(0))
    x[:, 3] *= 100
    quantizer = packing.BUILT_IN["int8"]
    scaled, plain = packing.pack(quantizer, x).unpack(x.dtype), quantizer.quantize(x).dequantize()
    assert relative_error(scaled[:, 4:], x[:, 4:]) < 0.2 * relative_error(plain[:, 4:], x[:, 4:])


@pytest.mark.parametrize("rows", [1, 31, 100])
def test_channels_that_the_sample_finds_empty_come_back(rows):
    x = torch.zeros(rows, WIDTH)
    assert not packing.pack(packing.BUILT_IN["int8"], x).unpack(x.dtype).any()
    x[0] = torch.linspace(-1e4, 1e4, WIDTH)
    assert relative_error(packing.pack(packing.BUILT_IN["int8"], x).unpack(x.dtype), x) < 0.01


def pretrained_cases():
    for name in pretrained.MODELS:
        for build in pretrained.BUILDS:
            for mode in ("eager", "compiled"):
                is_quick = "pythia" in name and mode == "eager"
                yield pytest.param(
                    name, build, mode, marks=[pytest.mark.slow] + [pytest.mark.full] * (not is_quick)
                )


@pytest.mark.parametrize(("name", "build", "mode"), list(pretrained_cases()))
def test_a_pretrained_models_gradients_are_within_3_percent(name, build, mode):
    ids = pretrained.token_ids(name)
    exact, packed = (
        pretrained.one_pass(pretrained.load(name, build), ids, each, mode == "compiled")
        for each in (None, "int8")
    )
    errors = pretrained.errors(packed, exact)
    assert 0 < errors.whole < 0.03 and errors.kept < 1
