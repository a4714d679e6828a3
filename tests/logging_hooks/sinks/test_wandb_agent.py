"""Under `wandb agent`, a run takes the sweep's values or is refused. W&B's own code hands them over."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from llm_quant.cli.main import main
from logging_hooks import WandBHook
from tests.logging_hooks.tools import fit
from tests.train import TEXT, TINY, Folder, arguments
from tests.wandb_tools import Server, read_offline_run


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Sets up a trial as the agent does, and returns its `${args}`."""
    monkeypatch.chdir(tmp_path)

    def start_trial(values, run_id="trial1"):
        chosen = {key: {"value": value} for key, value in values.items()}
        file = str(tmp_path / "sweep-s1" / f"config-{run_id}.yaml")
        save_config_file_from_dict(file, chosen)
        for name, value in dict(SWEEP_ID="s1", RUN_ID=run_id, SWEEP_PARAM_PATH=file).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()
        return create_sweep_command_args({"args": chosen})["args"]

    yield start_trial
    wandb.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("passes_args", [False, True])
def test_the_sweeps_values_are_trained_with_and_shown(tmp_path, agent, passes_args):
    flags = agent({"LEARNING_RATE": "1e-2", "MAX_STEPS": 3, "model": {"depth": 3}, "model.dropout": 0.25})
    assert main([*arguments(tmp_path / "out"), *(flags if passes_args else [])]) == 0
    (record,) = tmp_path.glob("out/**/config.json")
    model, run, shown = (
        json.loads(record.read_text())["model"],
        Folder(record.parent),
        read_offline_run(tmp_path),
    )
    assert (model["depth"], model["dropout"], run.column("step")) == (3, 0.25, [1, 2, 3])
    assert max(run.column("lr")) == pytest.approx(0.01)
    assert (shown.id, shown.config["MAX_STEPS"], shown.config["model"]["depth"]) == ("trial1", 3, 3)


@pytest.mark.slow
def test_no_trial_continues_another(tmp_path, agent, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for run_id, steps in (("first", 1), ("second", 2)):
        agent({"MAX_STEPS": steps}, run_id)
        assert main(arguments(tmp_path / "out")) == 0
        assert Folder(tmp_path / "out" / run_id).summary["steps"] == steps


@pytest.mark.parametrize(
    ("values", "message"),
    [({"learning_rate": 0.1}, "Did you mean LEARNING_RATE?"), ({"SEED": 2}, "both --set and the W&B sweep")],
)
def test_a_value_that_cannot_take_effect_is_refused(tmp_path, agent, capsys, values, message):
    agent(values)
    assert main(arguments(tmp_path / "out", {"SEED": 1})) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_flag_against_the_sweep_is_refused(tmp_path, agent, capsys):
    agent({"SEED": 2})
    assert main([*arguments(tmp_path / "out"), "--SEED=3"]) == 2
    assert "SEED is set by both" in capsys.readouterr().err


@pytest.mark.parametrize("config", [{"LEARNING_RATE": 0.1}, {}])
def test_a_script_that_ignores_the_sweep_is_refused(tmp_path, agent, config):
    agent({"LEARNING_RATE": 0.5})
    with pytest.raises(ValueError, match="sweep sets LEARNING_RATE"):
        fit(WandBHook(config=config))
    assert not (tmp_path / "wandb").exists()


def test_a_script_that_follows_the_sweep_is_recorded(tmp_path, agent):
    agent({"lr": "1e-3", "optimizer.betas": [0.9, 0.95]})
    fit(WandBHook(config={"lr": 0.001, "optimizer": {"betas": (0.9, 0.95)}, "SEED": 1}))
    assert len(read_offline_run(tmp_path).history) == 3


def test_outside_an_agent_a_flag_with_a_value_is_a_setting(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert main([*arguments(tmp_path / "out"), "--MAX_STEPS=2", "--model.depth=1"]) == 0
    assert (Folder(tmp_path / "out").summary["steps"], Folder(tmp_path / "out").config["model"]["depth"]) == (
        2,
        1,
    )
    assert main([*arguments(tmp_path / "other"), "--MAX_STEP=2"]) == 2
    assert "Did you mean MAX_STEPS" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_agent_with_its_default_command(tmp_path):
    fixed = {"config": str(TINY), "out": "runs", "DATA": str(TEXT), "MAX_STEPS": 2}
    trials = [{**fixed, "optimizer.lr": rate, "model.depth": depth} for rate, depth in ((0.02, 1), (1e-5, 3))]
    folder = Path(sys.executable).parent
    with Server() as server:
        server.sweep = json.dumps({"program": str(TINY.parents[1] / "examples/train.py"), "method": "grid"})
        server.trials = list(trials)
        done = subprocess.run(
            [folder / "wandb", "agent", "--count=2", "team/project/s"],
            cwd=tmp_path,
            env={**os.environ, **server.environment, "PATH": f"{folder}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0 and len(server.runs) == 2, done.stdout + done.stderr
    for trial, (name, shown) in zip(trials, server.runs.items(), strict=True):
        run, chosen = Folder(tmp_path / "runs" / name), (trial["optimizer.lr"], trial["model.depth"])
        assert (max(run.column("lr")), run.config["model"]["depth"]) == chosen
        assert (shown.config["optimizer"]["lr"], shown.config["model"]["depth"]) == chosen
        assert [row["loss"] for row in shown.history] == run.column("loss")
