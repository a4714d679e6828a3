"""A rate that a hook writes is the rate that is used and logged."""

import itertools
import math

import pytest

from tests.train import assert_same_weights, train, with_hook, write_config

RATE, STEPS = 1e-2, 6
COSINE = [RATE * (1 + math.cos(math.pi * done / STEPS)) / 2 for done in range(STEPS)]
GROUPS = "for index, group in enumerate(trainer.engine.optimizer.param_groups):\n    "
SCHEDULER = """
import torch
from colossalai.legacy.trainer.hooks import LRSchedulerHook

class Halving(LRSchedulerHook):
    def after_hook_is_attached(self, trainer):
        self.lr_scheduler = torch.optim.lr_scheduler.StepLR({optimizer}, 2, 0.5)
        super().after_hook_is_attached(trainer)

hooks = [Halving(None, by_epoch=False)]
"""
CASES = {
    "at each step": ("before_train_iter", "group['lr'] = 1e-2 if step < 4 else 0.0", [RATE] * 3 + [0] * 3),
    "to what it is": ("after_train_iter", "group['lr'] = 1e-2", [RATE] * 6),
    "at the start": ("before_train", "group['lr'] *= 0.5", [RATE / 2] * 6),
    "once": ("after_train_iter", "if step == 2: group['lr'] = 1e-4", COSINE[:2] + [1e-4] * 4),
    "multiplied": ("after_train_iter", "group['lr'] *= 0.5", [RATE * 0.5**done for done in range(6)]),
    "from the schedule": (
        "before_train_iter",
        "group['lr'] = trainer.scheduled_rates[index] / 2",
        [rate / 2 for rate in COSINE],
    ),
    "and handed back": (
        "before_train_iter",
        "if step in (2, 5): group['lr'] = 0.0 if step == 2 else trainer.scheduled_rates[index]",
        [COSINE[0], 0, 0, 0, *COSINE[4:]],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_hooks_rate_is_used_and_survives_a_resume(tmp_path, capsys, case):
    method, body, rates = CASES[case]
    config = with_hook(tmp_path, GROUPS + body, method)
    settings = {"MAX_STEPS": STEPS, "SAVE_STEPS": 3}
    run = train(tmp_path / "run", settings, config=config)
    assert run.column("lr") == pytest.approx(rates)
    assert "".join(capsys.readouterr()).count("A hook sets the learning rate") == 1
    norms = run.column("embed_layer_norm")
    assert [after != before for before, after in itertools.pairwise(norms)] == [
        rate > 0 for rate in rates[1:]
    ]

    run.checkpoints[0].rename(tmp_path / "last")  # as if it had been killed before the end
    (run.path / "summary.json").unlink()
    results = run.results
    assert train(tmp_path / "run", settings, config=config).results == results


@pytest.mark.parametrize(("method", "stop"), [("after_train_epoch", 2), ("before_train_epoch", 3)])
def test_a_rate_by_epoch_is_changed_once_across_a_resume(tmp_path, method, stop):
    config = with_hook(tmp_path, f"{GROUPS}group['lr'] *= 0.5", method)
    two_steps_an_epoch = {"BATCH_SIZE": 256, "LR_DECAY": "constant"}
    train(tmp_path / "run", {**two_steps_an_epoch, "MAX_STEPS": stop}, config=config)
    run = train(tmp_path / "run", {**two_steps_an_epoch, "MAX_STEPS": 4}, config=config)
    first = RATE / 2 if method == "before_train_epoch" else RATE
    assert run.column("lr") == [first, first, first / 2, first / 2]


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_it_trains_as_the_same_rate_in_the_config_does(tmp_path, optimizer):
    settings = {"MAX_STEPS": 3, "optimizer.type": optimizer, "model.dtype": "bf16"}
    config = with_hook(tmp_path, f"{GROUPS}group['lr'] = 0.25", "before_train")
    plain = train(tmp_path / "plain", {**settings, "optimizer.lr": 0.25, "LR_DECAY": "constant"})
    assert_same_weights(train(tmp_path / "run", settings, config=config), plain)


def test_a_hook_that_only_reads_leaves_the_schedule(tmp_path, capsys):
    config = with_hook(tmp_path, f"{GROUPS}print('saw', group['lr'])", "before_train_iter")
    run = train(tmp_path / "run", {"MAX_STEPS": STEPS}, config=config)
    output = "".join(capsys.readouterr())
    seen = [float(line.split()[1]) for line in output.splitlines() if line.startswith("saw")]
    assert seen == run.column("lr") == pytest.approx(COSINE) and "A hook sets" not in output


def test_one_rate_for_the_groups_of_mup_is_pointed_out(tmp_path, capsys):
    config = with_hook(tmp_path, f"{GROUPS}group['lr'] = 1e-3", "before_train")
    train(tmp_path / "run", {"MAX_STEPS": 1, "model.mup_base_width": 16}, config=config)
    assert "all groups of parameters one rate" in " ".join("".join(capsys.readouterr()).split())


def test_colossalais_scheduler_hook_replaces_the_schedule(tmp_path):
    config = write_config(tmp_path, SCHEDULER.format(optimizer="trainer.engine.optimizer.optim"))
    run = train(tmp_path / "run", {"MAX_STEPS": STEPS}, config=config)
    assert run.column("lr") == [RATE, RATE, RATE / 2, RATE / 2, RATE / 4, RATE / 4]


def test_a_scheduler_of_another_optimizer_is_refused(tmp_path, capsys):
    config = write_config(tmp_path, SCHEDULER.format(optimizer="torch.optim.SGD([torch.ones(1)])"))
    train(tmp_path / "run", config=config, code=2)
    assert "belongs to another optimizer" in capsys.readouterr().err
