"""Packed conversations, against transformers on each conversation alone."""

import pytest
import torch
import torch.nn.functional as F

from llm_quant.errors import InputError
from llm_quant.inference.evaluate import evaluate_batches
from llm_quant.models import TransformersLM, head, targets
from llm_quant.models.teacher import Teacher
from tests.models.tools import NEOX, all_gradients, in_transformers, name_in, randomized, tiny_gpt
from tests.models.transformers.test_model import FAMILIES, LLAMA, SLOW, SMALL, theirs

ROWS = [(7, 3, 2), (12,), (2, 9, 1)]
OURS = {
    "gpt2": {},
    "neox": NEOX,
    "llama": dict(
        rotary_pct=1.0,
        norm="rms",
        gated_mlp=True,
        activation="silu",
        bias=False,
        num_kv_heads=1,
        checkpoint=True,
    ),
}
THEIRS = {
    **FAMILIES,
    "mistral": dict(model_type="mistral", sliding_window=4, **LLAMA),
    "gemma2": dict(FAMILIES["gemma2"], sliding_window=4),
    "mixtral": dict(FAMILIES["mixtral"], output_router_logits=False),
    "gpt2-eager": dict(FAMILIES["gpt2"]),
}


def chats(rows=ROWS, vocab_size=50, seed=0):
    """Return a batch, and each of its conversations. A conversation's second half counts."""
    generator = torch.Generator().manual_seed(seed)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    firsts = torch.tensor([[(length + 1) // 2 for length in row for _ in range(length)] for row in rows])
    ids = torch.randint(2, vocab_size, positions.shape, generator=generator)
    labels, lengths = ids.masked_fill(positions < firsts, -100), [length for row in rows for length in row]
    alone = list(zip(ids.flatten().split(lengths), labels.flatten().split(lengths), strict=True))
    return ({"input_ids": ids, "position_ids": positions}, labels), alone


def loss_alone(reference, conversations):
    total = sum(
        F.cross_entropy(reference(ids[None], use_cache=False).logits[0, :-1], labels[1:], reduction="sum")
        for ids, labels in conversations
    )
    return total / sum((labels != -100).sum() for _, labels in conversations)


def build(family, **arguments):
    torch.manual_seed(0)
    attention = dict(attn_implementation="eager") if family.endswith("eager") else {}
    return TransformersLM(THEIRS[family], **SMALL, **attention, **arguments).eval()


@pytest.mark.parametrize("family", OURS)
def test_our_gpt_equals_transformers_on_each_conversation(family):
    model, ((inputs, labels), alone) = randomized(tiny_gpt(**OURS[family])), chats()
    reference = in_transformers(model)
    loss, expected = model(**inputs, labels=labels), loss_alone(reference, alone)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    for name in ("embed.word_embeddings.weight", "blocks.0.norm1.weight"):
        other = reference.get_parameter(name_in(reference, name, model.spec))
        torch.testing.assert_close(model.get_parameter(name).grad, other.grad)
    assert abs(model(inputs["input_ids"], labels) - expected) > 1e-3


@pytest.mark.parametrize(
    ("arguments", "length"),
    [(dict(dtype="bf16"), 40), (dict(dtype="fp16"), 40), (dict(attention_dropout=0.5), 40), ({}, 1100)],
)
def test_no_attention_path_leaks(arguments, length):
    model = randomized(tiny_gpt(max_position_embeddings=length, depth=1, **arguments))
    (inputs, _), _ = chats([(length - 10, 10)])
    other = {**inputs, "input_ids": inputs["input_ids"].index_fill(1, torch.arange(length - 10), 1)}
    logits = []
    for each in (inputs, other):
        torch.manual_seed(0)
        logits.append(model(**each)[:, -10:])
    assert logits[0].equal(logits[1])
    logits[0].float().sum().backward()
    assert all_gradients(model).isfinite().all()


@pytest.mark.parametrize(
    "family", [pytest.param(key, marks=[] if key == "mistral" else SLOW) for key in THEIRS]
)
def test_a_model_of_transformers_equals_itself_on_each_conversation(family):
    model, ((inputs, labels), alone) = build(family), chats()
    reference = theirs(model)
    loss, expected = model(**inputs, labels=labels), loss_alone(reference, alone)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    for (name, ours), other in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, other.grad, atol=2e-6, rtol=1e-4, msg=name)


@pytest.mark.each_torch
@pytest.mark.slow
def test_a_checkpoint_recomputes_with_its_own_batchs_mask():
    gradients = []
    for checkpoint in (False, True):
        model = build("mistral", checkpoint=checkpoint).train()
        batches = [chats(rows)[0] for rows in (ROWS, ROWS[::-1])]
        sum(model(**inputs, labels=labels) for inputs, labels in batches).backward()
        gradients.append(all_gradients(model))
    torch.testing.assert_close(*gradients)


@pytest.mark.each_torch
@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        dict(model_type="mamba", num_hidden_layers=2, hidden_size=16),
        dict(
            model_type="roberta", is_decoder=True, intermediate_size=48, **SMALL
        ),  # its positions start at 2
    ],
)
def test_a_model_that_cannot_keep_conversations_apart_is_refused(config):
    sizes = {key: config.pop(key) for key in SMALL if key in config}
    with pytest.raises(InputError, match="cannot keep packed conversations apart"):
        TransformersLM(config, **sizes)(**chats()[0][0])


@pytest.mark.parametrize("is_taught", [False, True])
def test_the_head_skips_what_is_not_counted_and_gives_the_same(is_taught, monkeypatch):
    monkeypatch.setattr(targets, "_ROW_MULTIPLE", 4)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 6 * 50)
    (inputs, labels), _ = chats()
    teacher, results, rows, multiply = Teacher(randomized(tiny_gpt())), [], [], head.LinearMatmuls.backward

    def counting(self, grad, *others, **options):
        rows[-1] += len(grad)
        return multiply(self, grad, *others, **options)

    monkeypatch.setattr(head.LinearMatmuls, "backward", counting)
    for count in (None, int((labels != -100).sum())):
        model, plain = tiny_gpt(), targets.NextTokens(targets.next_labels(labels), count)
        rows.append(0)
        loss = model(
            **inputs, labels=teacher.targets(**inputs, labels=labels, count=count) if is_taught else plain
        )
        loss.backward()
        results.append((loss, all_gradients(model)))
    torch.testing.assert_close(*results)
    assert rows == [36, 16]


def test_scores_weigh_by_counted_tokens_and_a_reference_keeps_conversations_apart():
    model, other = randomized(tiny_gpt()), randomized(tiny_gpt(**NEOX))
    (first, one), (second, two) = chats(), chats([(4, 8), (1,) * 12], seed=1)
    score = evaluate_batches(model, [first, second], lambda _: None, other)
    own, taught = (
        torch.cat([each(ids[None])[0, :-1][labels[1:] != -100] for ids, labels in one + two]).log_softmax(1)
        for each in (model, other)
    )
    assert (score.tokens, score.windows) == (len(own), 4)
    assert score.loss == pytest.approx(loss_alone(in_transformers(model), one + two).item(), rel=1e-5)
    assert score.kl == pytest.approx(F.kl_div(own, taught.exp(), reduction="batchmean").item(), rel=1e-4)
