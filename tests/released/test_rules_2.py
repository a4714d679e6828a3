"""A run that commit a36193d began goes on with the very tokens that it had.

That commit trained rules_2/run for 3 steps, and losses.json is its whole run of 6. The corpus has everything
that later rules read differently, and the tokenizer has a BOS, which that commit left out.
"""

import json
import shutil
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from llm_quant.data import load_tokenizer, open_corpus
from tests.train import Folder

STORED = Path(__file__).with_name("rules_2")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "study"))
    monkeypatch.setenv("LLM_QUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_a_stored_run_resumes_on_its_tokens_while_the_cache_holds_todays():
    today = open_corpus("corpus/stories.txt", load_tokenizer("source"))
    run, expected = Folder(Path("run")), json.loads(Path("losses.json").read_text())
    before = run.config["data"]
    assert main(["train", "--config=config.py", "--out=run"]) == 0
    assert run.config["data"].items() >= before.items()
    assert run.column("loss") == pytest.approx(expected["losses"], abs=1e-4)
    assert run.summary["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert (
        open_corpus("corpus/stories.txt", load_tokenizer("source"), rules=2).fingerprint != today.fingerprint
    )


def test_its_export_gets_the_chat_template_back_but_no_bos_that_it_never_saw():
    assert main(["export", "run", "export"]) == 0
    assert "<turn>" in json.loads(Path("export/tokenizer_config.json").read_text())["chat_template"]
    assert load_tokenizer("export").start_ids == []
    shutil.rmtree("source")
    assert main(["export", "run", "without_source"]) == 0
