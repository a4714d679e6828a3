"""The demo, the shipped configs and `prepare`, as the README gives them."""

import json
from pathlib import Path

import numpy as np
import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.data import load_tokenizer, open_corpus
from llm_quant.run_setup.check.run import check_run
from tests.train import Folder, train

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("gpt2_small_*.py"))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")


def demo(*overrides):
    before = set(Path("runs").glob("*"))
    assert main(["train", *(f"--set={each}" for each in overrides)]) == 0
    (folder,) = set(Path("runs").glob("demo-*")) - before
    return Folder(folder)


def test_the_demo_shows_precision_progress_summary_sample_and_folder(capsys):
    run = demo("MAX_STEPS=2", "EVAL_BATCHES=1")
    output = capsys.readouterr().out
    places = [
        output.index(each) for each in ("native", "step 2/2", "validation loss", "sample ─", "The run is in")
    ]
    assert places == sorted(places) and output.endswith(f"{run.path}\n")


@pytest.mark.slow
def test_the_demo_learns_more_than_byte_frequencies():
    counts = np.bincount(open_corpus(None, load_tokenizer("bytes")).train[:])
    shares = counts[counts > 0] / counts.sum()
    assert demo("MAX_STEPS=300").summary["val_loss"] < -(shares * np.log(shares)).sum() - 0.5


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_shipped_configs(tmp_path, config):
    setup = check_run(load_config(config, ["TOKENIZER=bytes"]), 2)
    assert (setup.spec.params, setup.spec.flops_per_token(256)) == (123_886_080, 770_448_384)
    small = {"model.hidden_size": 48, "model.depth": 1, "VOCAB_SIZE": 256, "SEQ_LENGTH": 16, "COMPILE": False}
    run = train(tmp_path / "run", {**small, "TOKENIZER": "bytes", "MAX_STEPS": 2}, config=config)
    assert run.config["model"]["vocab_size"] == 256 and run.summary["status"] == "finished"


def test_a_prepared_corpus_trains_like_its_source(tmp_path, capsys):
    lines = [json.dumps({"text": f"document number {index}"}) for index in range(200)]
    Path("good.json").write_text("\n".join(lines))
    Path("bad.json").write_text("\n".join([*lines, '{"text": null}']))
    command = ["prepare", "bad.json", "--tokenizer", "bytes", "--out", "tokens/corpus"]
    assert main(command) == 2 and "line 201" in capsys.readouterr().err
    assert main([*command, "--skip-bad-records"]) == 0
    assert train("a", {"DATA": "tokens/corpus"}).results == train("b", {"DATA": "good.json"}).results


def test_users_text_stays_text(tmp_path, capsys):
    train(tmp_path / "[bold]x[red] \x1b[2J")
    assert "[bold]x[red] \\x1b[2J" in capsys.readouterr().out
