"""`sensitivity`, against scoring each layer by itself."""

import copy
import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.sensitivity import one_at_a_time
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.cli.main import main
from llm_quant.inference.load import load_model
from llm_quant.inference.sensitivity import Windows, sensitivities
from llm_quant.models.head import CHUNK_LOGITS
from llm_quant.precision import apply_quantization
from llm_quant.precision.recipes.built_in import recipe
from tests.data.chats.conftest import lines
from tests.train import TEXT, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("run"), {"MAX_STEPS": 200, "BATCH_SIZE": 16, "optimizer.lr": 3e-3}
    ).path


@pytest.fixture
def layers(capsys):
    def layers(model, *recipes):
        capsys.readouterr()
        flags = [f"--quantization={each}" for each in recipes]
        assert main(["sensitivity", str(model), f"--data={TEXT}", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["layers"]

    return layers


# By value: most of a tiny model's layers cost next to nothing, so their order is chance.
@pytest.mark.parametrize(("recipe", "error"), [("int8", 0.15), ("nvfp4", 0.5)])
def test_costs_agree_with_scoring_one_layer_at_a_time(run, layers, recipe, error):
    found, model = layers(run, recipe), load_model(open_pretrained(str(run)))
    windows = torch.tensor(list(TEXT.read_bytes()[:4096])).view(-1, 16)
    scored = one_at_a_time(model, [each["name"] for each in found], recipe, windows)
    costs = [each["cost"] for each in found]
    assert len(found) == 8 and costs == sorted(costs, reverse=True)
    assert math.dist(costs, scored) < error * math.hypot(*scored)


def test_of_chats_only_the_answers_count_and_none_sees_another(run, tmp_path, capsys):
    text, data = TEXT.read_bytes(), tmp_path / "chats.jsonl"
    rows = [list(text[at : at + 5 + at % 3]) for at in range(1000, 1400, 20)]
    data.write_text(lines(*(dict(input_ids=ids, labels=[-100] * 3 + ids[3:]) for ids in rows)))
    capsys.readouterr()
    assert main(["sensitivity", str(run), f"--data={data}", "--json", "--quantization=w4a16"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["tokens"] == sum(len(ids) - 3 for ids in rows) and found["windows"] < len(rows)

    labels = [torch.tensor([[-100] * 3 + ids[3:]]) for ids in rows]
    alone = [Windows(torch.tensor([ids]), each) for ids, each in zip(rows, labels, strict=True)]
    model = load_model(open_pretrained(str(run)))
    expected = sensitivities(model, {"decoder": recipe("w4a16")}, alone, lambda _: None)
    first_order = {each["name"]: each["cost"] - each["second_order"] for each in found["layers"]}
    assert first_order == pytest.approx(
        {each.name: each.cost - each.second_order for each in expected}, abs=1e-6
    )


@pytest.mark.parametrize("block", [0, 1])
def test_a_planted_outlier_comes_first(run, layers, tmp_path, block):
    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    planted = model.transformer.h[block]
    with torch.no_grad():  # the model computes what it did, but one channel now sets the scales
        for tensor, factor in (
            (planted.ln_2.weight, 1000),
            (planted.ln_2.bias, 1000),
            (planted.mlp.c_fc.weight, 1 / 1000),
        ):
            tensor[3] *= factor
    model.save_pretrained(tmp_path / "model")
    first, second, *_ = layers(tmp_path / "model", "int8")
    assert first["name"] == f"blocks.{block}.mlp.linear_1" and first["cost"] > 10 * abs(second["cost"])


def test_backward_errors_follow_the_format_and_each_part_gets_its_recipe(run, layers):
    found = {
        each["name"]: each
        for each in layers(run, "int8", "blocks.1=nvfp4", "blocks.0.mlp=none", "embed=int8")
    }
    assert "blocks.0.mlp.linear_1" not in found and found["embed.word_embeddings"]["grad_input_error"] is None
    for key in ("grad_input_error", "grad_weight_error"):
        assert 0 < found["blocks.0.attn.dense"][key] < 0.05 < found["blocks.1.attn.dense"][key] < 0.4


def training_gradients(model, ids, name, recipe):
    """Those of one layer's input and weight, from the loss as training computes it."""
    model = copy.deepcopy(model).requires_grad_()
    model.head.weight = torch.nn.Parameter(model.head.weight.clone())  # apart from the embedding's
    apply_quantization(model, {name: recipe})
    layer, inputs = model.get_submodule(name), []

    def tap(_, args):
        inputs.append(args[0].clone())
        return inputs[0], *args[1:]

    layer.register_forward_pre_hook(tap)
    loss = model(ids, ids)
    return torch.autograd.grad(loss, (inputs[0], layer.weight))


@pytest.mark.parametrize("name", ["int8", "fp8", "fp8_rowwise", "mxfp8", "nvfp4"])
def test_every_product_agrees_with_what_training_computes(run, monkeypatch, name):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 128 * 256)
    model, ids = (
        load_model(open_pretrained(str(run))),
        torch.tensor(list(TEXT.read_bytes()[:1024])).view(-1, 16),
    )
    backward = recipe(name, forward=False, rounding="nearest")
    for found in sensitivities(model, {"blocks.1": backward, "head": backward}, ids, lambda _: None):
        exact, rounded = (training_gradients(model, ids, found.name, each) for each in (None, backward))
        errors = [
            float((ours - plain).norm() / plain.norm()) for ours, plain in zip(rounded, exact, strict=True)
        ]
        assert [found.grad_input_error, found.grad_weight_error] == pytest.approx(errors, rel=0.01), (
            found.name
        )

    (head,) = sensitivities(model, {"head": recipe(name)}, ids, lambda _: None)
    plain = model(ids, ids)
    apply_quantization(model, {"head": name})
    assert head.cost == pytest.approx(float(model(ids, ids) - plain), abs=0.3 * head.second_order + 1e-6)


def test_the_table_has_a_map_and_bad_input_gets_a_message(run, capsys):
    command = ["sensitivity", str(run), f"--data={TEXT}", "--max-windows=4"]
    assert main([*command, "--quantization=nvfp4"]) == 0
    assert "██" in capsys.readouterr().out
    assert main(command) == main([*command, "--quantization=int8", "--window=17"]) == 2
    assert "no recipe to try" in (errors := capsys.readouterr().err) and "only 16 positions" in errors
