"""Runs on a server's grid, most with learnt scales: what trains, what is exported, and what is refused."""

import json

import pytest
import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import trained_value
from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.inference.load import load_model
from llm_quant.precision import RECIPES
from llm_quant.precision.layers.learnt_scales import learns_scales, served_weight
from llm_quant.run_setup.check.run import check_run
from tests.precision.tools import SERVING
from tests.train import TEXT, TINY, arguments, assert_same_weights, train, write_config


def on_grid(name, **changes):
    return {part: dict(type=name, **changes) for part in ("decoder", "embed", "head")}


LEARNT = {"quantization": on_grid("q4_0", learn_scales=True), "MAX_STEPS": 4, "LR_DECAY": "constant"}
SCALES_ONLY = {**LEARNT, "FREEZE": ["matrices"]}


def grids_of(path):
    """Return each matrix as an export would get it."""
    source = open_pretrained(str(path))
    read, names = trained_value(source), [*source.spec.shapes(), source.spec.skeleton().head_names()[0]]
    return {name: value[1] for name in names if isinstance(value := read(name), tuple)}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return train(tmp_path_factory.mktemp("first") / "run", {**LEARNT, "model.dtype": "bf16"})


def test_an_export_gets_the_weights_of_the_forward_pass(first):
    model, grids = load_model(open_pretrained(str(first.path)), as_trained=True), grids_of(first.path)
    layers = {f"{path}.weight": each for path, each in model.named_modules() if learns_scales(each)}
    assert layers.keys() == grids.keys() and len(layers) == 11
    for name, layer in layers.items():
        assert layer.log_gain.count_nonzero() and grids[name].scales.equal(grids[name].scales.half().float())
        assert served_weight(layer).equal(grids[name].dequantize().bfloat16())


def test_frozen_weights_keep_the_codes_that_they_start_from(first, tmp_path):
    run = train(tmp_path / "run", {**SCALES_ONLY, "model.dtype": "bf16", "INIT_FROM": first.path})
    before, after = grids_of(first.path), grids_of(run.path)
    for name in before:
        assert after[name].values.equal(before[name].values)
        assert not after[name].scales.equal(before[name].scales)
    assert run.summary["val_loss"] < first.summary["val_loss"]


@pytest.mark.parametrize("changes", [{"learn_scales": True}, {"learn_scales": True, "scaling": "minmax"}])
def test_a_run_starts_as_the_model_that_it_takes_over(first, tmp_path, changes):
    settings = {"INIT_FROM": first.path, "quantization": on_grid("q4_0", **changes), "optimizer.lr": 1e-12}
    run = train(tmp_path / "run", {**SCALES_ONLY, "MAX_STEPS": 1, **settings})
    torch.testing.assert_close(grids_of(run.path), grids_of(first.path), rtol=0, atol=0)


def test_a_recipe_without_learnt_scales_says_that_it_rounds_again(first, tmp_path, capsys):
    train(tmp_path / "run", {"INIT_FROM": first.path, "quantization": "q4_0", "MAX_STEPS": 1})
    assert "rounded again" in "".join(capsys.readouterr())


@pytest.mark.parametrize("options", [[], ["--packed"]])
def test_an_export_without_its_scales_says_that_it_rounds_again(first, tmp_path, capsys, options):
    assert main(["export", str(first.path), str(tmp_path / "model"), *options]) == 0
    train(tmp_path / "run", {**SCALES_ONLY, "INIT_FROM": tmp_path / "model", "MAX_STEPS": 1})
    assert "start from the run that made them" in "".join(capsys.readouterr())


LLAMA = """
model = dict(type="TransformersLM", dtype="bf16", config=dict(
    model_type="llama", hidden_size=256, intermediate_size=256, vocab_size=256, num_hidden_layers=1,
    num_attention_heads=4, max_position_embeddings=16, tie_word_embeddings=True,
))
"""


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("iq4_nl", "w4a16") else pytest.mark.full)
        for name in SERVING
    ],
)
def test_a_run_takes_over_the_codes_and_scales_of_an_export(tmp_path, name):
    config, server = write_config(tmp_path, LLAMA), RECIPES[name].server
    learnt, path = on_grid(name, learn_scales=True), tmp_path / "model.gguf"
    if server != "gguf":
        learnt, path = learnt["decoder"], tmp_path / "model"
    first = train(tmp_path / "first", {"quantization": learnt, "MAX_STEPS": 2}, config=config)
    assert main(["export", str(first.path), str(path), f"--format={server}"]) == 0
    settings = {"quantization": learnt, "INIT_FROM": path, "optimizer.lr": 1e-12, "MAX_STEPS": 1}
    run = train(tmp_path / "run", {**SCALES_ONLY, **settings}, config=config)
    torch.testing.assert_close(grids_of(run.path), grids_of(first.path), rtol=0, atol=0)
    assert run.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-6)


def test_frozen_weights_have_no_state_and_plan_knows_it(first, tmp_path, capsys):
    settings = {**SCALES_ONLY, "model.dtype": "bf16", "MAX_STEPS": 1}
    run = train(tmp_path, settings)
    capsys.readouterr()
    assert main(["plan", f"--config={TINY}", *arguments(tmp_path, settings)[3:], "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["state_bytes"] == run.summary["state_bytes"] < first.summary["state_bytes"] / 3


def layout(ranks, settings, mark=pytest.mark.slow):
    return pytest.param(ranks, settings, marks=mark, id=f"{ranks} ranks {settings}")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"FREEZE": ["matrices"]}),
        layout(1, {"gradient_accumulation": 2, "model.checkpoint": True}),
        layout(2, {"zero.stage": 2, "FREEZE": ["matrices"]}),
        layout(2, {}, pytest.mark.full),
        layout(2, {"zero.stage": 1}, pytest.mark.full),
    ],
)
def test_a_run_resumes_bit_for_bit(tmp_path, ranks, settings):
    settings = {**LEARNT, "model.dtype": "bf16", **settings}
    whole = train(tmp_path / "whole", settings, ranks)
    train(tmp_path / "run", {**settings, "MAX_STEPS": 2}, ranks)
    assert_same_weights(train(tmp_path / "run", settings, ranks), whole)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"BATCH_SIZE": 2, "gradient_accumulation": 2}),
        layout(2, {"BATCH_SIZE": 2}),
        layout(2, {"BATCH_SIZE": 2, "zero.stage": 1}, pytest.mark.full),
        layout(2, {"BATCH_SIZE": 2, "zero.stage": 2}, pytest.mark.full),
        layout(1, {"COMPILE": True}, pytest.mark.full),
    ],
)
def test_every_layout_learns_the_same_scales(tmp_path, ranks, settings):
    common = {**SCALES_ONLY, "optimizer": dict(type="SGD", lr=0.5)}
    plain, run = train(tmp_path / "plain", common), train(tmp_path / "run", {**common, **settings}, ranks)
    torch.testing.assert_close(run.weights, plain.weights, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"quantization": "w8a8"}, marks=pytest.mark.slow),
        pytest.param({"quantization": "fp8_dynamic", "gradient_accumulation": 2}, marks=pytest.mark.full),
        pytest.param({"quantization": on_grid("q4_0"), "model.hidden_size": 64}, marks=pytest.mark.full),
        pytest.param({"quantization": "w8a8", "COMPILE": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_tensor_parallel_ranks_round_as_one_does(tmp_path, settings):
    settings = {**settings, "MAX_STEPS": 1, "optimizer": dict(type="SGD", lr=1.0)}
    alone = train(tmp_path / "alone", {**settings, "COMPILE": False})
    cut = train(tmp_path / "cut", {**settings, "parallel.tensor": 2}, 2)
    torch.testing.assert_close(cut.weights, alone.weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (2, {"parallel.tensor": 2}, "needs the whole model"),
        (2, {"parallel.pipeline": 2}, "needs the whole model"),
        (2, {"zero.stage": 3}, "needs the whole model"),
        (2, {"parallel.tensor": 2, "quantization": "q4_0"}, "cuts through values of blocks.0.attn.dense"),
        (1, {"quantization_schedule": {2: "q4_0"}}, "would change the learnt scales"),
        (1, {"quantization": dict(type="int4_qat", learn_scales=True)}, "no stored scales to learn"),
    ],
)
def test_what_cannot_work_is_refused(ranks, settings, message):
    overrides = [f"{key}={value}" for key, value in {"DATA": TEXT, **LEARNT, **settings}.items()]
    with pytest.raises(InputError, match=message):
        check_run(load_config(TINY, overrides), ranks)
