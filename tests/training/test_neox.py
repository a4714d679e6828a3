"""A GPT-NeoX in μP, through the command line: layouts, resuming, export and the shipped config."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.inference.load import load_model
from llm_quant.run_setup.check.run import check_run
from tests.colossal.parallel.test_layouts import BASE, LAYOUTS, PRECISIONS
from tests.models.tools import NEOX, randomized, tokens
from tests.train import TEXT, assert_same_weights, train

CONFIG = Path(__file__).parents[2] / "configs" / "neox_mup.py"
MUP = {
    **{f"model.{key}": value for key, value in NEOX.items()},
    "model.mup_base_width": 8,
    "model.mup_embedding_multiplier": 2,
    "LR_DECAY": "constant",  # so that a short run is the start of a longer one
}
MIXED = {**PRECISIONS["mixed dtypes"], "model.head_dtype": "fp32"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), {**BASE, **MUP})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("ZeRO 1", "ZeRO 3", "tensor 1D", "pipeline"),
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("data parallel", "ZeRO 2", "tensor 1D × pipeline", "pipeline × ZeRO 1")
        ),
    ],
)
def test_a_layout_continues_one_process_and_is_continued_by_it(tmp_path, alone, name):
    ranks, layout = LAYOUTS[name]
    train(tmp_path, {**BASE, **MUP, "MAX_STEPS": 2})
    train(tmp_path, {**layout, **MUP, "MAX_STEPS": 8}, ranks)
    run = train(tmp_path, {**BASE, **MUP})
    for metric in ("loss", "lr", "grad_norm", "embed_layer_norm", "head_layer_norm"):
        assert run.column(metric) == pytest.approx(alone.column(metric), abs=1e-4), metric


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ZeRO 3", *(pytest.param(name, marks=pytest.mark.full) for name in ("tensor 1D", "pipeline"))]
)
def test_a_layout_takes_mixed_dtypes_and_a_recipe(tmp_path, alone, name):
    ranks, layout = LAYOUTS[name]
    run = train(tmp_path, {**layout, **MUP, **MIXED, **PRECISIONS["`int8`"]}, ranks)
    assert run.column("loss") == pytest.approx(alone.column("loss"), abs=0.02)
    weights = run.weights
    assert weights["head.weight"].dtype == torch.float32
    assert weights["embed.word_embeddings.weight"].dtype == torch.bfloat16


@pytest.mark.slow
def test_a_resumed_run_is_the_uninterrupted_one_and_keeps_its_base_width(tmp_path, capsys, alone):
    train(tmp_path, {**BASE, **MUP, "MAX_STEPS": 4})
    train(tmp_path, {**BASE, **MUP, "model.mup_base_width": 16}, code=2)
    assert "model.mup_base_width was 8, and is now 16" in capsys.readouterr().err
    assert_same_weights(train(tmp_path, {**BASE, **MUP}), alone)


def test_an_export_gives_the_same_logits_in_transformers(tmp_path, alone):
    assert main(["export", str(alone.path), str(tmp_path)]) == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert isinstance(theirs, transformers.GPTNeoXForCausalLM)
    expected = load_model(open_pretrained(str(alone.path))).cpu()(tokens())
    torch.testing.assert_close(theirs(tokens()).logits, expected, atol=1e-5, rtol=0)


def test_a_run_starts_from_transformers_neox(tmp_path, capsys, alone):
    assert main(["export", str(alone.path), str(tmp_path / "neox")]) == 0
    theirs = randomized(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "neox"))
    theirs.save_pretrained(tmp_path / "neox")
    run = train(
        tmp_path / "run", {"INIT_FROM": str(tmp_path / "neox"), "optimizer.lr": 1e-12, "MAX_STEPS": 1}
    )
    ids = torch.tensor([list(TEXT.read_bytes()[:16])])
    for model in (run.path, tmp_path / "neox"):
        capsys.readouterr()
        assert main(["eval", str(model), f"--data={TEXT}", "--max-windows=1", "--json"]) == 0
        loss = json.loads(capsys.readouterr().out)["loss"]
        assert loss == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.type": "GPT", "model.rotary_pct": 0.5}, "do not take model.rotary_pct"),
        ({"model.type": "GPT", "model.init_std": 0.1}, "do not take model.init_std"),
        ({**LAYOUTS["tensor 2D"][1], "model.tie_embeddings": False}, "do not take model.tie_embeddings"),
        ({**MUP, "optimizer.type": "SGD"}, "Use Adam or AdamW"),
    ],
)
def test_what_cannot_take_the_options_is_refused(tmp_path, capsys, settings, message):
    train(tmp_path, settings, code=2)
    assert message in capsys.readouterr().err


def test_the_shipped_config_has_its_size_and_its_loss_scale():
    setup = check_run(load_config(CONFIG, ["TOKENIZER=bytes"]), 8)
    assert setup.spec.params == sum(param.numel() for param in setup.skeleton().parameters()) == 27_335_680
    assert setup.config.loss_scale == dict(growth_interval=1000, hysteresis=2, min_scale=1)
    assert str(setup.layout) == "data 8 (ZeRO 1)"


@pytest.mark.slow
def test_the_shipped_config_trains_scaled_down_on_two_ranks(tmp_path):
    small = {"TOKENIZER": "bytes", "SEQ_LENGTH": 32, "model.vocab_size": 256, "model.hidden_size": 32}
    overflowing = {"fp16.initial_scale_power": 40, "fp16.backoff_factor": 2**-30}
    run = train(tmp_path, {**small, **overflowing, "COMPILE": False, "model.mup_base_width": 32}, 2, CONFIG)
    assert run.column("loss_scale") == [2**40] * 2 + [2**10] * 8  # it takes two overflows
    assert run.column("lr") == [0.01] * 10
    assert run.summary["loss"] < run.rows[0]["loss"] - 1
