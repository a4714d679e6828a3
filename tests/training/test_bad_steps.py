import contextlib
import sys

import pytest

from tests.train import train, with_hook

NAN_LOSS = """
if step in (2, 5):
    handle = trainer.engine.module.norm.register_forward_hook(
        lambda _, inputs, output: handle.remove() or output * float("nan")
    )
"""


def test_a_sound_run_counts_no_bad_steps_and_has_no_loss_scale(tmp_path):
    run = train(tmp_path, {"MAX_STEPS": 2})
    for values in (*run.rows, run.summary):
        assert (values["skipped_steps"], values["nan_steps"]) == (0, 0) and "loss_scale" not in values


def test_the_counts_go_on_after_a_resume(tmp_path, capsys):
    config = with_hook(tmp_path, NAN_LOSS, "before_train_iter")
    train(tmp_path / "run", {"MAX_STEPS": 3}, config=config)
    run = train(tmp_path / "run", {"MAX_STEPS": 6}, config=config)
    assert run.column("nan_steps") == run.column("skipped_steps") == [0, 1, 1, 1, 2, 2]
    assert run.summary["nan_steps"] == 2 and "NaN steps" in capsys.readouterr().out


EVERY_SECOND_OVERFLOWS = """
if step % 2 == 0:
    gain = trainer.engine.module.norm.weight
    handle = gain.register_hook(lambda grad: handle.remove() or grad * float("inf"))
print("begins step", step)
"""


@pytest.mark.parametrize(
    ("settings", "step", "why"),
    [
        ({"model.dtype": "fp16", "fp16.initial_scale": 4}, 11, "the loss scale is at its floor of 1"),
        ({"model.dtype": "bf16"}, 7, "their loss or gradients are not finite"),
    ],
)
def test_steps_that_keep_being_skipped_get_one_warning_at_the_time(tmp_path, capsys, settings, step, why):
    config = with_hook(tmp_path, EVERY_SECOND_OVERFLOWS, "before_train_iter")
    with contextlib.redirect_stdout(sys.stderr):  # for the order of the lines
        train(tmp_path / "run", {"MAX_STEPS": 15, **settings}, config=config)
    output = " ".join(capsys.readouterr().err.split())
    assert output.count("steps were skipped:") == 1 and why in output
    assert output.index(f"Warning: at step {step},") < output.index(f"begins step {step + 1}")


def test_a_scale_that_only_finds_its_level_gets_no_warning(tmp_path, capsys):
    run = train(tmp_path, {"model.dtype": "fp16", "fp16.initial_scale": 2**26, "MAX_STEPS": 14})
    assert 3 < run.summary["skipped_steps"] < 14 and "steps were skipped:" not in "".join(capsys.readouterr())


def test_a_checkpoint_that_falls_on_a_bad_step_is_made_up_for(tmp_path):
    config = with_hook(tmp_path, EVERY_SECOND_OVERFLOWS, "before_train_iter")
    run = train(tmp_path / "run", {"MAX_STEPS": 7, "SAVE_STEPS": 2, "KEEP_CHECKPOINTS": 9}, config=config)
    assert [int(path.name[-1]) for path in run.checkpoints] == [7, 5, 3]
