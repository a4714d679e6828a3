"""Frozen parameters stay as they are, and whatever else a config's function does to its model is refused."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.run_setup.build.data import build_loaders, open_data
from llm_quant.run_setup.check.run import check_run
from tests.train import TEXT, assert_same_weights, train, with_hook, write_config

# The head is tied to the embedding, and a pipeline's whole first stage is among these.
FROZEN = ("embed.", "blocks.0.", "blocks.1.mlp.linear_1.weight")
FREEZE = f"""
for name, param in gpt.named_parameters():
    param.requires_grad = not name.startswith({FROZEN})
"""
SGD = {"optimizer": dict(type="SGD", lr=0.1, momentum=0.9, weight_decay=0.1), "clip_grad_norm": 0.5}
SHORT = {"MAX_STEPS": 4, "LR_DECAY": "constant"}
LLAMA = "TransformersLM(dict(model_type='llama', hidden_size=32, intermediate_size=64, vocab_size=256), {})"
LLAMA = LLAMA.format("depth=2, num_heads=4, dtype='bf16', layernorm_dtype='fp32'")


def with_factory(folder, body, constructor="QuantGPT(**arguments)"):
    lines = "\n".join(f"    {line}" for line in body.strip().splitlines())
    return write_config(
        folder,
        f"""
import torch
from torch import nn
from llm_quant.models import QuantGPT, TransformersLM
from llm_quant.precision import apply_quantization

def own_gpt(**arguments):
    gpt = {constructor}
{lines}
    return gpt

model = dict(model, type=own_gpt)
""",
    )


@pytest.fixture(scope="module")
def by_pytorch(tmp_path_factory):
    """The weights after plain PyTorch has trained the frozen model on the run's batches."""
    setup = check_run(load_config(with_factory(tmp_path_factory.mktemp("own"), FREEZE), [f"DATA={TEXT}"]), 1)
    gpt = QuantGPT(**vars(setup.spec))
    gpt.initialize(setup.config.seed)
    exec(FREEZE, {"gpt": gpt})
    optimizer = torch.optim.SGD(gpt.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    batches = iter(build_loaders(setup, open_data(setup), 0)[0])
    for _ in range(SHORT["MAX_STEPS"]):
        ids, _ = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(gpt(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), 0.5)
        optimizer.step()
    return {name: param.detach() for name, param in gpt.named_parameters()}


def layout(ranks, settings, mark=pytest.mark.slow):
    return pytest.param(ranks, settings, marks=mark, id=f"{ranks} ranks {settings}")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        layout(2, {"BATCH_SIZE": 2, "zero.stage": 2}),
        layout(2, {"BATCH_SIZE": 2, "zero.stage": 3}),
        layout(2, {"parallel.pipeline": 2}),
        layout(2, {"BATCH_SIZE": 1, "gradient_accumulation": 2}, pytest.mark.full),
        layout(2, {"BATCH_SIZE": 2, "zero.stage": 1}, pytest.mark.full),
        layout(2, {"parallel.tensor": 2}, pytest.mark.full),
        layout(4, {"BATCH_SIZE": 2, "parallel.pipeline": 2, "zero.stage": 1}, pytest.mark.full),
        layout(4, {"parallel.tensor": dict(size=4, mode="2d"), "model.checkpoint": True}, pytest.mark.full),
    ],
)
def test_a_frozen_model_trains_as_in_pytorch(tmp_path, by_pytorch, ranks, settings):
    run = train(tmp_path / "run", {**SGD, **SHORT, **settings}, ranks, with_factory(tmp_path, FREEZE))
    weights = run.weights
    torch.testing.assert_close(weights, by_pytorch, rtol=1e-3, atol=1e-5)
    assert all(weights[name].equal(by_pytorch[name]) for name in weights if name.startswith(FROZEN))


@pytest.mark.slow
def test_a_frozen_run_resumes_and_exports_whole(tmp_path, capsys, by_pytorch):
    config = with_factory(tmp_path, FREEZE)
    settings = {**SHORT, "model.dtype": "bf16", "WEIGHT_UPDATE": "master", "gradient_accumulation": 2}
    whole = train(tmp_path / "whole", settings, config=config)
    assert "parameters are frozen: blocks.0.attn.dense.bias" in "".join(capsys.readouterr())
    train(tmp_path / "run", {**settings, "MAX_STEPS": 2}, config=config)
    assert_same_weights(train(tmp_path / "run", settings, config=config), whole)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    exported = load_file(tmp_path / "exported/model.safetensors")
    (embedding,) = (value for name, value in exported.items() if name.endswith("wte.weight"))
    assert embedding.bfloat16().equal(by_pytorch["embed.word_embeddings.weight"].bfloat16())


FREEZE_AND_THAW = """
if step in (2, 4):
    trainer.engine.module.embed.requires_grad_(step == 4)
"""


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        layout(2, {}, pytest.mark.full),
        layout(2, {"parallel.pipeline": 2}),  # the last stage has the embedding only as its head
        layout(2, {"zero.stage": 1}, pytest.mark.full),
        layout(2, {"zero.stage": 3}, pytest.mark.full),
        layout(2, {"zero.stage": 3, "EVAL_STEPS": 1}, pytest.mark.full),
    ],
)
def test_a_hook_freezes_and_thaws_across_a_resume(tmp_path, ranks, settings):
    config = with_hook(tmp_path, FREEZE_AND_THAW)
    unbroken = train(tmp_path / "unbroken", {**SHORT, **settings, "MAX_STEPS": 5}, ranks, config)
    train(tmp_path / "run", {**SHORT, **settings, "MAX_STEPS": 3}, ranks, config)
    run = train(tmp_path / "run", {**SHORT, **settings, "MAX_STEPS": 5}, ranks, config)
    first, second, third, fourth, fifth = run.column("embed_layer_norm")
    assert first != second == third == fourth != fifth
    assert len(set(run.column("decoder_layer_norm_mean"))) == 5 and run.results == unbroken.results


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nn.init.normal_(gpt.norm.weight)", "the values of norm.weight"),
        ("nn.init.zeros_(gpt.blocks[1].attn.dense.weight)", "the values of blocks.1.attn.dense.weight"),
        ("gpt.norm.weight.data.mul_(2)", "the values of norm.weight"),
        ("gpt.norm.bias.data[:4] = 1", "the values of norm.bias"),
        ("gpt.norm.bias.data = torch.ones(32)", "the values of norm.bias"),
        ("gpt.initialize(3)", "the values of embed.word_embeddings.weight"),
        ("gpt.to(torch.bfloat16)", "the dtype of embed.word_embeddings.weight"),
        ("gpt.norm = nn.Identity()", "the class of norm"),
        ("gpt.blocks[0].extra = nn.Linear(2, 2)", "the class of blocks.0.extra"),
        ("del gpt.blocks[1]", "the class of blocks.1"),
        ("gpt.blocks[1] = gpt.blocks[0]", "the tying of blocks.1.norm1.weight"),
        ("gpt.head.weight = nn.Parameter(torch.empty(256, 32))", "the tying of head.weight"),
        ("gpt.norm.register_forward_hook(print)", "the hooks of norm"),
        ("gpt.norm.weight.register_hook(print)", "the hooks of norm.weight"),
        ("gpt.embed.scale = 2.0", "the scale of embed"),
        ("gpt.blocks[0].mlp.activation = torch.tanh", "the activation of blocks.0.mlp"),
        ("gpt.norm.forward = lambda x: x", "the forward of norm"),
        ("apply_quantization(gpt, dict(head='int8'))", "Set `quantization` in the config"),
        ("gpt.requires_grad_(False)", "freezes every parameter"),
    ],
)
def test_any_other_change_by_a_function_is_refused(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        check_run(load_config(with_factory(tmp_path, body)), 1)


def test_a_function_may_look_at_its_model(tmp_path):
    body = (
        "print(gpt, sum(param.numel() for param in gpt.parameters()), gpt.state_dict())\ngpt.float().train()"
    )
    assert check_run(load_config(with_factory(tmp_path, body)), 1).model.frozen == ()


@pytest.mark.slow
def test_a_function_may_freeze_a_transformers_model_and_no_more(tmp_path):
    config = with_factory(tmp_path, "gpt.embed.requires_grad_(False)", LLAMA)
    run = train(tmp_path / "run", SHORT, config=config)
    assert len(set(run.column("embed_layer_norm"))) == 1 < len(set(run.column("head_layer_norm")))
    with pytest.raises(InputError, match="the config of"):
        check_run(load_config(with_factory(tmp_path, "gpt.config.attention_dropout = 0.5", LLAMA)), 1)
