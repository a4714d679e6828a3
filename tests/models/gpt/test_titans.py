"""Our GPT against titans' real one, which runs in a process of its own since it patches ColossalAI."""

import inspect
from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F

from llm_quant import models
from llm_quant.models.gpt.sizes import SIZES
from llm_quant.models.gpt.spec import EXTENSIONS
from llm_quant.models.protocol import COMPONENT_DTYPES
from tests.models.tools import NO_DROPOUT, TINY, tiny_gpt, tokens
from tests.precision.tools import gradients
from tests.ranks import run_ranks

VARIANTS = {
    "default": {},
    "no bias": dict(bias=False),
    "post-norm": dict(apply_post_layernorm=True),
    "the other arguments": dict(
        num_heads=4, mlp_ratio=2.5, activation=F.relu, layernorm_epsilon=0.1, padding_idx=int(tokens()[0, 0])
    ),
}


def ask_titans():
    from titans.model.gpt import gpt

    runs = {}
    for variant, arguments in VARIANTS.items():
        torch.manual_seed(0)
        model = gpt.GPT(**{**TINY, **NO_DROPOUT, **arguments})
        for param in model.parameters():
            param.data.normal_(0, 0.5)  # so that every gain and bias matters
        logits = model(tokens())
        loss = gpt.GPTLMLoss()(logits, tokens())
        loss.backward()
        params = {name.replace(".module", ""): param for name, param in model.named_parameters()}
        weights = {name: param.detach() for name, param in params.items()}
        runs[variant] = weights, logits.detach(), loss.detach(), {name: params[name].grad for name in params}

    wrapped = inspect.getclosurevars(type(model).__init__).nonlocals["origin_init"]  # by a decorator
    defaults = {name: each.default for name, each in inspect.signature(wrapped).parameters.items()}
    del defaults["self"]
    gpt.GPT = dict  # the factories now return their arguments
    sizes = {name: factory() for name, factory in vars(gpt).items() if name.startswith(("gpt2_", "gpt3"))}
    return dict(runs=runs, defaults=defaults, sizes=sizes)


@pytest.fixture(scope="module")
def titans():
    return run_ranks(ask_titans, 1)[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_gradients_match(titans, variant):
    weights, logits, loss, grads = titans["runs"][variant]
    model = tiny_gpt(**VARIANTS[variant])
    model.load_state_dict({**weights, "head.weight": weights["embed.word_embeddings.weight"]})
    ours = model(tokens(), tokens())
    ours.backward()
    torch.testing.assert_close(model(tokens()), logits, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours, loss)
    torch.testing.assert_close(gradients(model), grads, rtol=1e-5, atol=1e-6)


def test_sizes_match(titans):
    assert {"gpt2_micro": dict(hidden_size=768, depth=4, num_heads=4), **titans["sizes"]} == SIZES
    for name, size in SIZES.items():
        with torch.device("meta"):
            spec = getattr(models, f"quant_{name}")(depth=1).spec
        assert (spec.hidden_size, spec.num_heads, spec.depth) == (size["hidden_size"], size["num_heads"], 1)


def test_arguments_and_defaults_match(titans):
    assert models.GPTSpec.from_arguments(**titans["defaults"]) == models.GPTSpec()
    ours = {field.name for field in fields(models.GPTSpec)} - {*COMPONENT_DTYPES, *EXTENSIONS}
    assert ours | {"dtype"} == set(titans["defaults"])
