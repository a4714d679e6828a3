"""Whatever a run trains on, its `val_loss` is the next-token cross-entropy."""

import json

import pytest

from llm_quant.cli.main import main
from tests.train import train, write_config

SMOOTHED = """
import torch.nn.functional as F

def loss(logits, labels):
    return 1 + F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)
"""
LLAMA = dict(
    type="TransformersLM",
    config=dict(model_type="llama"),
    hidden_size=32,
    intermediate_size=32,
    depth=1,
    num_heads=2,
    vocab_size=256,
)


def slow(ranks, settings, name):
    return pytest.param(ranks, settings, marks=pytest.mark.slow, id=name)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, {}, id="alone"),
        slow(1, {"model.type": "GPT"}, "titans"),
        slow(1, {"model": LLAMA}, "transformers"),
        slow(2, {}, "data"),
        slow(2, {"zero": dict(stage=2)}, "zero2"),
        slow(2, {"zero": dict(stage=3)}, "zero3"),
        slow(2, {"parallel": dict(tensor=2)}, "tensor"),
        slow(2, {"parallel": dict(pipeline=2)}, "pipeline"),
    ],
)
def test_val_loss_is_what_eval_gives(tmp_path, capsys, ranks, settings):
    held_out = tmp_path / "held_out.txt"
    held_out.write_text(("Seven herons wade through the reeds at dusk. " * 3)[:128])  # 8 whole windows
    settings = {"VAL_DATA": held_out, "EVAL_STEPS": 2, "MAX_STEPS": 5, **settings}
    run = train(tmp_path / "run", settings, ranks, write_config(tmp_path, SMOOTHED))
    capsys.readouterr()
    assert main(["eval", str(run.path), f"--data={held_out}", "--window=16", "--stride=16", "--json"]) == 0
    assert run.summary["val_loss"] == pytest.approx(json.loads(capsys.readouterr().out)["loss"], abs=1e-4)


def test_an_own_loss_is_not_held_against_that_of_guessing(tmp_path):
    run = train(
        tmp_path / "run", {"SPLIT": (1, 0, 0), "MAX_STEPS": 1}, config=write_config(tmp_path, SMOOTHED)
    )
    assert "worse_than_guessing" not in run.summary


def test_validating_leaves_the_training_on_its_own_loss(tmp_path):
    config = write_config(tmp_path, SMOOTHED)
    often, once = (train(tmp_path / str(every), {"EVAL_STEPS": every}, config=config) for every in (1, 0))
    assert often.results == once.results and often.rows[0]["loss"] > 6.4
