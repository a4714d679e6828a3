"""Warm-up, stable, decay; a function of the user's; and ColossalAI's `lr_scheduler`."""

import pytest
import torch

from llm_quant.cli.main import main
from tests.checkpoints.test_resume import stopped
from tests.train import arguments, assert_same_weights, train, write_config

WSD = {"LR_DECAY": "wsd", "WARMUP_STEPS": 2, "DECAY_RATIO": 0.4}


def factors(run):
    return [rate / 0.01 for rate in run.column("lr")]


def test_wsd_keeps_its_last_stable_step_for_a_longer_branch(tmp_path):
    run = train(tmp_path / "run", {**WSD, "SAVE_STEPS": 4, "KEEP_CHECKPOINTS": 1})
    assert factors(run) == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert [path.name[-2:] for path in run.checkpoints] == ["10", "06"]
    longer = {**WSD, "MAX_STEPS": 15}
    branch = train(tmp_path / "branch", {**longer, "BRANCH_FROM": run.checkpoints[1]})
    assert_same_weights(branch, train(tmp_path / "longer", longer))
    assert branch.config["earlier_stages"] == []


@pytest.mark.slow
def test_lengthening_in_the_stable_phase_gives_the_longer_run(tmp_path):
    stopped(tmp_path, WSD, 1, 5)
    lengthened, longer = (train(tmp_path / name, {**WSD, "MAX_STEPS": 20}) for name in ("run", "longer"))
    assert lengthened.results == longer.results and lengthened.config["earlier_stages"] == []
    assert_same_weights(lengthened, longer)


def test_a_function_of_the_share_done(tmp_path, capsys):
    config = write_config(tmp_path, "LR_DECAY = lambda done: (1 - done) ** 2\nWARMUP_STEPS = 2")
    run = train(tmp_path / "run", config=config)
    assert factors(run) == pytest.approx([0.5, *((1 - done / 10) ** 2 for done in range(1, 10))])
    train(tmp_path / "run", config=config)
    assert "already finished" in capsys.readouterr().out
    train(
        tmp_path / "run", config=write_config(tmp_path, "LR_DECAY = lambda done: 1\nWARMUP_STEPS = 2"), code=2
    )


@pytest.mark.parametrize("given", [dict(warmup_steps=3), dict(warmup_steps=3, total_steps=30, eta_min=1e-3)])
def test_colossalais_scheduler_gives_the_rates(tmp_path, given, capsys):
    run = train(
        tmp_path / "run",
        {"lr_scheduler": dict(type="CosineAnnealingWarmupLR", **given)},
        config=write_config(tmp_path, "LR_DECAY = 'linear'"),
    )
    from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR

    optimizer = torch.optim.AdamW([torch.ones(1, requires_grad=True)], 0.01)
    scheduler = CosineAnnealingWarmupLR(optimizer, **{"total_steps": 10, **given})
    for rate in run.column("lr"):
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert "LR_DECAY is not used: lr_scheduler wins" in capsys.readouterr().out


def test_a_scheduler_may_count_epochs(tmp_path):
    scheduler = dict(type="StepLR", step_size=1, gamma=0.5, by_epoch=True)
    run = train(tmp_path, {"lr_scheduler": scheduler, "BATCH_SIZE": 200, "MAX_STEPS": 7})
    assert run.config["steps_per_epoch"] == 3 and factors(run) == pytest.approx(
        [1, 1, 1, 0.5, 0.5, 0.5, 0.25]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("LR_DECAY = lambda done: 0.5 - done", "0 or more"),
        ("LR_DECAY = lambda step, total: 1", "LR_DECAY(0) fails"),
        ("lr_scheduler = dict(type='CosineAnealingLR')", "Did you mean CosineAnnealingLR"),
        ("lr_scheduler = dict(type='LinearWarmupLR', warmup=1, total_steps=0)", "LinearWarmupLR fails"),
        ("lr_scheduler = dict(type='OneCycleLR')", "cycle_momentum=False"),
    ],
)
def test_a_bad_schedule_is_refused_before_the_first_step(tmp_path, capsys, line, message):
    assert main(arguments(tmp_path / "run", config=write_config(tmp_path, line))) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
