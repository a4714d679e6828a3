"""An optimizer is one file: here, a config."""

import json

import pytest
import torch

from llm_quant.cli.main import main
from tests.train import assert_same_weights, train, write_config

LION = """
import torch

class Lion(torch.optim.Optimizer):
    is_elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in filter(lambda weight: weight.grad is not None, group["params"]):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= group["lr"] * momentum.lerp(weight.grad, 0.1).sign()
                momentum.lerp_(weight.grad, 0.01)

optimizer = dict(type=Lion, lr=1e-3)
"""
STEADY = {"model.dtype": "bf16", "LR_DECAY": "constant", "WARMUP_STEPS": 0}


def test_it_trains_resumes_and_is_planned(tmp_path, capsys):
    config = write_config(tmp_path, LION)
    straight = train(tmp_path / "straight", {**STEADY, "MAX_STEPS": 6}, config=config)
    train(tmp_path / "resumed", {**STEADY, "MAX_STEPS": 3}, config=config)
    resumed = train(tmp_path / "resumed", {**STEADY, "MAX_STEPS": 6}, config=config)
    assert straight.column("loss")[-1] < straight.column("loss")[0]
    assert_same_weights(straight, resumed)
    capsys.readouterr()
    assert main(["plan", f"--config={config}", "--set=model.dtype=bf16", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["state_bytes"] == straight.summary["state_bytes"]


@pytest.mark.slow
def test_it_runs_on_shards_if_it_says_that_it_can(tmp_path):
    settings = {"MAX_STEPS": 4, "zero.stage": 1}
    config = write_config(tmp_path, LION)
    sharded = train(tmp_path / "sharded", settings, ranks=2, config=config)
    whole = train(tmp_path / "whole", {"MAX_STEPS": 4, "gradient_accumulation": 2}, config=config)
    assert sharded.column("loss") == pytest.approx(whole.column("loss"), abs=1e-3)
    config = write_config(tmp_path, LION.replace("is_elementwise = True", ""))
    assert main(["plan", f"--config={config}", "--set=zero.stage=1", "--world-size=2"]) == 2


@pytest.mark.parametrize(
    "setting",
    [
        "from llm_quant.precision import Adam\noptimizer = dict(type=Adam)",
        "import torch\noptimizer = dict(type=lambda params, lr: torch.optim.AdamW(params, lr))",
    ],
)
def test_a_run_reports_the_update_that_its_optimizer_makes(tmp_path, setting):
    run = train(tmp_path / "run", {**STEADY, "MAX_STEPS": 2}, config=write_config(tmp_path, setting))
    assert {part["update"] for part in run.config["precision"]} == {"stochastic"}
    assert run.summary["state_bytes"] == 4 * torch.bfloat16.itemsize * run.summary["params"]
