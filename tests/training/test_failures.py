"""An error that leaves the weights whole costs no finished step."""

import pytest

from tests.train import DROPOUT, Folder, assert_same_weights, start, train, write_config

FAILS = """
import os
import torch
from colossalai.trainer.hooks import BaseHook

class Fails(BaseHook):
    def at(self, place, trainer, *_):
        where, step, ranks = os.environ.get("FAIL", "  ").split(" ")
        if (place, str(trainer.cur_step + 1)) == (where, step) and str(torch.distributed.get_rank()) in ranks:
            raise MemoryError

    def before_train(self, trainer):
        model, optimizer = trainer.engine.module, trainer.engine.optimizer
        places = {True: "forward", False: "validation"}
        model.norm.register_forward_hook(lambda *_: self.at(places[model.training], trainer))
        model.blocks[0].register_full_backward_hook(lambda *_: self.at("backward", trainer))
        end_step = optimizer.recipes.end_step
        optimizer.recipes.end_step = lambda: self.at("update", trainer) or end_step()

    def before_train_iter(self, trainer):
        trainer.engine.optimizer.param_groups[0]["lr"] *= 0.9
        self.at("before", trainer)

    def after_train_iter(self, trainer, *_):
        self.at("after", trainer)

hooks = [Fails(priority=30)]
"""
SETTINGS = {**DROPOUT, "MAX_STEPS": 6, "EVAL_STEPS": 3}


def fail(tmp_path, place, step, settings=SETTINGS, ranks=1, failing="01"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIL", f"{place} {step} {failing}")
        return train(tmp_path / "run", settings, ranks, write_config(tmp_path, FAILS), code=1)


def saved_steps(run):
    return [int(path.name[-2:]) for path in run.checkpoints]


def assert_goes_on_exactly(run, settings, ranks=1):
    config = run.path.with_name("own.py")
    whole = train(run.path.with_name("whole"), settings, ranks, config)
    assert train(run.path, settings, ranks, config).results == whole.results
    assert run.summary["val_loss"] == whole.summary["val_loss"]
    assert_same_weights(run, whole)


@pytest.mark.parametrize(
    ("place", "step", "saved"),
    [
        ("before", 5, 4),
        ("forward", 5, 4),
        ("backward", 5, 4),
        ("after", 5, 5),
        ("validation", 3, 3),
        ("validation", 6, 6),
    ],
)
def test_the_finished_steps_are_saved(tmp_path, capsys, place, step, saved):
    run = fail(tmp_path, place, step)
    printed = capsys.readouterr()
    assert f"its {saved} finished steps are saved" in printed.out and "out of memory" in printed.err
    assert saved_steps(run) == [saved] and len(run.rows) == saved
    assert (run.summary["status"], run.summary["steps"]) == ("failed", saved)
    assert_goes_on_exactly(run, SETTINGS)


@pytest.mark.parametrize(("place", "settings"), [("update", {}), ("backward", {"STEP_IN_BACKWARD": True})])
def test_weights_in_the_middle_of_an_update_are_not(tmp_path, place, settings):
    assert saved_steps(fail(tmp_path, place, 5, {**SETTINGS, **settings, "SAVE_STEPS": 3})) == [3]


def test_that_checkpoint_displaces_no_other(tmp_path):
    assert saved_steps(fail(tmp_path, "after", 5, {**SETTINGS, "SAVE_STEPS": 2, "KEEP_CHECKPOINTS": 1})) == [
        5,
        4,
    ]


def test_a_run_that_failed_in_its_last_step_may_go_on_without_the_hook(tmp_path):
    assert train(fail(tmp_path, "validation", 6).path, SETTINGS).summary["val_step"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "layout"),
    [
        ("after", {"parallel": dict(pipeline=2)}),
        ("forward", {"parallel": dict(tensor=2)}),
        ("backward", {"zero": dict(stage=2)}),
        ("backward", {"zero": dict(stage=3)}),
        ("validation", {"zero": dict(stage=3)}),
        ("validation", {"zero": dict(stage=1), "communication": dict(weights="int8")}),
    ],
    ids=str,
)
def test_ranks_that_fail_alike_save_together(tmp_path, place, layout):
    run = fail(tmp_path, place, 3, SETTINGS | layout, ranks=2)
    assert saved_steps(run) == [3 if place in ("after", "validation") else 2]
    assert_goes_on_exactly(run, SETTINGS | layout, ranks=2)


@pytest.mark.slow
def test_a_rank_that_fails_alone_ends_the_run_with_its_own_error(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "before 3 1")
    job = start(tmp_path / "run", SETTINGS, 2, write_config(tmp_path, FAILS))
    assert job.wait() == [1, 1] and "Rank 1 ran out of memory" in job.output
    assert not Folder(tmp_path / "run").checkpoints
