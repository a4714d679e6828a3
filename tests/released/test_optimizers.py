"""Runs that commit a36193d stored under optimizers that have since been mended go on under those.

That commit wrote optimizers/ from format_1's config.py and corpus/, in bf16. Each run was stopped after
step 4, and losses.json has the whole ones. moments.safetensors has a part of the embedding's moments, as that
commit read them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llm_quant.checkpoints.stored import FORMAT, Checkpoint
from llm_quant.models.regions import Region
from llm_quant.precision import Adam
from llm_quant.precision.optim import moments
from tests.precision.tools import relative_error
from tests.train import train

STORED = Path(__file__).with_name("optimizers")
LOSSES = json.loads((STORED / "losses.json").read_text())


@pytest.mark.parametrize(("name", "error"), [("AdamW8bit", 0.01), ("AdamW4bit", 0.15)])
def test_stored_moments_are_read_as_they_were_and_keep_their_steps_when_packed_anew(name, error):
    checkpoint = Checkpoint(STORED / name / "checkpoints/step-00000004")
    saved = checkpoint.optimizer_state("embed.word_embeddings.weight", Region.whole((256, 16)), dict)
    read, expected = moments.expand(saved), load_file(STORED / "moments.safetensors")
    for key in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(read[key][1280:2048], expected[f"{name}/{key}"], rtol=1e-6, atol=0)

    weight = torch.zeros(256, 16)
    optimizer = Adam([weight], eight_bit="8" in name, four_bit="4" in name)
    optimizer.import_state(weight, saved)
    packed = moments.expand(optimizer.state[weight])
    steps = [each["exp_avg"] / each["exp_avg_sq"].sqrt() for each in (packed, read)]
    assert packed["step"] == 4 and relative_error(*steps) < error
    assert (packed["exp_avg_sq"] / read["exp_avg_sq"]).log().mean().abs() < 0.02


@pytest.mark.parametrize("name", LOSSES)
def test_a_stopped_run_goes_on(name, tmp_path, monkeypatch):
    shutil.copytree(STORED / name, tmp_path / name)
    shutil.copytree(STORED.with_name("format_1") / "corpus", tmp_path / "corpus")
    shutil.copy(STORED.with_name("format_1") / "config.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = train(name, {"DATA": "corpus", "optimizer.type": name, "model.dtype": "bf16"}, config="config.py")
    assert run.column("loss")[:4] == pytest.approx(LOSSES[name][:4], abs=1e-6)
    assert run.column("loss") == pytest.approx(LOSSES[name], abs=0.015)
    assert Checkpoint(Path(name, "checkpoints/step-00000008")).manifest["format"] == FORMAT
