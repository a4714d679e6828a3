"""Sampling with cached keys and values, against computing the whole text for each token."""

import pytest
import torch

from llm_quant.data.tokens.tokenizer import ByteTokenizer
from llm_quant.inference.generate import generate
from llm_quant.models import TransformersLM
from llm_quant.precision import Quantizer, apply_quantization
from tests.models.test_packed import OURS, THEIRS, build
from tests.models.tools import randomized, tiny_gpt, tokens
from tests.models.transformers.test_model import SLOW

BYTES = ByteTokenizer()


def model_of(name):
    if name == "mamba":
        return TransformersLM(
            dict(model_type="mamba", num_hidden_layers=2, hidden_size=16, vocab_size=256)
        ).eval()
    kind, _, family = name.partition(" ")
    return randomized(tiny_gpt(vocab_size=256, **OURS[family])).eval() if kind == "our" else build(name)


@pytest.mark.parametrize(
    "name",
    [
        *(f"our {family}" for family in OURS),
        *(pytest.param(key, marks=[] if key == "mistral" else SLOW) for key in [*THEIRS, "mamba"]),
    ],
)
def test_a_cache_gives_the_logits_of_the_whole_text_from_one_token_at_a_time(name):
    model, ids, seen, lengths = model_of(name), tokens() + 2, [], []

    def choose(logits):
        seen.append(logits)
        return ids[:, 1 + len(seen)]

    with model.blocks[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        model.decode(ids[:, :2], 8, choose)
    torch.testing.assert_close(torch.stack(seen, 1), model(ids)[:, 1:-1])
    assert lengths == ([2, 3, 4] + [1] * 5 if name == "mamba" else [2] + [1] * 7)


@pytest.mark.parametrize("name", ["our gpt2", "mistral"])
@pytest.mark.parametrize("prompt", ["a", "a long prompt"])
def test_beyond_the_window_the_last_tokens_are_the_context(name, prompt):
    model, ids = model_of(name), BYTES.encode(prompt)
    for _ in range(14):
        ids.append(int(model(torch.tensor([ids[-8:]]))[0, -1].argmax()))
    assert prompt + generate(model, BYTES, prompt, window=8, max_tokens=14, temperature=0) == BYTES.decode(
        ids
    )


def reciting(text, calls):
    """A model that says `text`, and lists its passes in `calls`."""
    model, ids = tiny_gpt(vocab_size=256).eval(), iter(text.encode())

    def say_next(module, inputs, logits):
        calls.append(None)
        return logits + 100 * (torch.arange(256) == next(ids))

    model.head.register_forward_hook(say_next)
    return model


def test_whole_characters_are_written_as_soon_as_they_are_known_up_to_a_stop_id():
    events = []
    model = reciting("é€!.more", events)
    text = generate(model, BYTES, "x", window=12, max_tokens=20, stop_ids=[ord(".")], write=events.append)
    assert text == "é€!" and events == [None, None, "é", None, None, None, "€", None, "!", None, ""]


@pytest.mark.parametrize("recipe", ["int4_qat", "int8"])
def test_weights_are_rounded_once_and_the_text_is_that_of_the_recipe(recipe, monkeypatch):
    model, ids, shapes, stock = model_of("our gpt2"), [ord("a")], [], Quantizer.round
    apply_quantization(model, {"decoder": recipe})
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    monkeypatch.setattr(Quantizer, "round", lambda *args: shapes.append(args[1].shape) or stock(*args))
    assert "a" + generate(model, BYTES, "a", window=12, max_tokens=6, temperature=0) == BYTES.decode(ids)
    assert shapes.count(model.blocks[0].attn.query_key_value.weight.shape) == len(model.blocks)
