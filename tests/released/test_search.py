"""Commit a36193d stored the search in search/, in another place. It is cut down to one finished branch."""

import shutil
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.experiments.compare import length
from llm_quant.experiments.search.report import answer
from llm_quant.experiments.search.search import Search
from llm_quant.experiments.search.task import Request, Task
from llm_quant.precision.optim.spec import OptimizerSpec
from tests.experiments.sweeps import logs, states
from tests.train import Folder

COMMAND = ["search", "--config=base.py", "--recipes=int8", "--tolerance=0.5", "--budget=24", "--gpu=B200"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("search"), tmp_path / "project"))
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_a_short_search_that_has_begun_still_opens_but_approves_nothing(monkeypatch, caplog):
    monkeypatch.setattr(length, "FEWEST_STEPS", 51)
    task = Task(
        Request(Path("base.py"), [], ["int8"], 0.5, Path("search"), "time", "B200", 24, 0.25, None), None
    )
    assert "will approve nothing" in caplog.text
    assert answer(Search(task, train=print, tell=print)).startswith("There is no verdict")


def test_an_unfinished_search_does_not_mix_two_versions_of_an_optimizer(monkeypatch, capsys):
    monkeypatch.setattr(OptimizerSpec, "revision", 2)
    assert main([*COMMAND, "--out=search"]) == 2
    assert "began under an earlier version of AdamW" in capsys.readouterr().err


@pytest.mark.slow
def test_a_moved_search_goes_on_and_its_config_follows_it(capsys):
    Path("kept").mkdir()
    out = Path("search").rename("kept/renamed")
    assert main([*COMMAND, f"--out={out}"]) == 0, capsys.readouterr().err
    assert set(states(out / "branches").values()) == set(states(out / "check").values()) == {"finished"}
    assert logs(out / "branches").count("== started") == 3  # the baseline and the first branch are kept
    assert Folder(out / "check/int8-seed101").config["data"]["rules"] == 2
    first = capsys.readouterr()

    out = out.rename("again")
    assert main([*COMMAND, f"--out={out}"]) == 0
    assert (logs(out / "branches") + logs(out / "check")).count("== started") == 3 + 6
    assert load_config(out / "config.py").quantization["decoder"].name == "int8"
    assert (
        "earlier settings" not in first.err + (errors := capsys.readouterr().err)
        and "left alone" not in errors
    )
