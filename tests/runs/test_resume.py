"""One run is not taken for another, and no result is taken for that of another step."""

import json
import shutil
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from llm_quant.cli.main import main
from llm_quant.runs.schedule import Schedule
from tests.checkpoints.test_resume import contents, signal_at, stopped
from tests.train import TEXT, TINY, Folder, start, train, with_hook


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished")).path


@pytest.fixture
def finished(_finished, tmp_path):
    return Folder(shutil.copytree(_finished, tmp_path / "run"))


def train_in_log_path(folder, name, text="", *flags):
    config = folder / name
    config.parent.mkdir(exist_ok=True)
    config.write_text(f"{TINY.read_text()}\nDATA = {str(TEXT)!r}\nLOG_PATH = {str(folder / 'run')!r}\n{text}")
    return main(["train", f"--config={config}", *flags])


@pytest.fixture
def no_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_a_second_config_with_the_same_log_path_is_refused(tmp_path, capsys, no_wandb):
    assert train_in_log_path(tmp_path, "a/config.py") == 0
    run = Folder(tmp_path / "run")
    before = contents(run)
    for text in ("WARMUP_STEPS = 5", "WARMUP_STEPS = 5\nMAX_STEPS = 20", "MAX_STEPS = 20"):
        capsys.readouterr()
        assert train_in_log_path(tmp_path, "b/config.py", text) == 2
        printed = capsys.readouterr()
        assert "a/config.py" in printed.err and "LOG_PATH of its own" in printed.err
        assert "loss" not in printed.out and contents(run) == before
    assert train_in_log_path(tmp_path, "a/config.py", "MAX_STEPS = 11") == 0
    assert train_in_log_path(tmp_path, "b/config.py", "MAX_STEPS = 12", f"--out={run.path}") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"WARMUP_STEPS": 5}, "warm-up steps 0 → 5"),
        ({"WARMUP_STEPS": 2, "MAX_STEPS": 20}, "a warm-up of 0 steps"),
        ({"LR_DECAY": "linear"}, "LR_DECAY cosine → linear"),
        ({"EVAL_BATCHES": 1}, "EVAL_BATCHES"),
        ({"BATCH_SIZE": 2, "gradient_accumulation": 2}, "layout"),
        ({"model.checkpoint": True}, "activation checkpointing"),
        ({"hooks": ["LossHook"]}, "hooks"),
    ],
)
def test_a_finished_run_is_not_given_as_the_result_of_other_settings(finished, capsys, settings, message):
    before = contents(finished)
    train(finished.path, settings, code=2)
    assert message in capsys.readouterr().err and contents(finished) == before


@given(st.integers(1, 10**5), st.integers(1, 10**5), st.integers(1, 100))
def test_a_warm_up_that_follows_the_length_is_the_same_warm_up(first, second, parts):
    for rounded in (lambda steps: steps // parts, lambda steps: -(-steps // parts)):
        before, after = (Schedule(steps, rounded(steps), "cosine", 0) for steps in (first, second))
        assert after.warms_up_like(before)
    assert not Schedule(first, parts + 1, "cosine", 0).warms_up_like(Schedule(first, parts, "cosine", 0))


def test_lengthening_keeps_the_finished_checkpoint_and_says_how_each_step_was_done(finished):
    train(finished.path, {"MAX_STEPS": 14, "SAVE_STEPS": 1})
    assert [path.name[-2:] for path in finished.checkpoints] == ["14", "13", "10"]
    train(finished.path, {"MAX_STEPS": 16, "SAVE_STEPS": 1, "KEEP_CHECKPOINTS": 1})
    assert [path.name[-2:] for path in finished.checkpoints] == ["16", "14", "10"]
    stages = finished.config["earlier_stages"]
    assert [(each["last_step"], each["schedule"]["steps"]) for each in stages] == [(10, 10), (14, 14)]


def test_a_constant_rate_is_lengthened_without_a_trace(tmp_path):
    train(tmp_path, {"LR_DECAY": "constant", "MAX_STEPS": 2})
    assert train(tmp_path, {"LR_DECAY": "constant", "MAX_STEPS": 4}).config["earlier_stages"] == []


def test_the_speed_of_another_layout_is_not_counted(finished):
    rows = [{**row, "step_time_s": 1e6, "tokens_per_sec": 64e-6} for row in finished.rows]
    (finished.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(finished.path, {"MAX_STEPS": 11, "BATCH_SIZE": 2, "gradient_accumulation": 2})
    assert finished.summary["tokens_per_sec"] == pytest.approx(finished.rows[-1]["tokens_per_sec"])


def test_starting_weights_count_by_their_content(finished, tmp_path, capsys):
    settings = {"INIT_FROM": finished.path, "MAX_STEPS": 2}
    tuned = train(tmp_path / "tuned", settings)
    moved = shutil.copytree(finished.path, tmp_path / "moved")
    train(finished.path, {"MAX_STEPS": 11})
    train(tuned.path, settings, code=2)
    assert "the weights behind INIT_FROM" in capsys.readouterr().err
    assert train(tuned.path, {"INIT_FROM": moved, "MAX_STEPS": 3}).summary["steps"] == 3


def test_an_unfinished_run_goes_on_although_its_starting_weights_changed(finished, tmp_path, capsys):
    (tmp_path / "tuned").mkdir()
    run = stopped(tmp_path / "tuned", {"INIT_FROM": finished.path}, 1, 4)
    identity = run.config["identity"]
    train(finished.path, {"MAX_STEPS": 11})
    assert train(run.path, {"INIT_FROM": finished.path}).config["identity"] == identity
    assert "The weights behind INIT_FROM have changed" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_that_is_ended_where_it_stopped_is_validated_there(tmp_path, capsys, ranks):
    settings = {"EVAL_STEPS": 4, "LR_DECAY": "constant"}
    run = stopped(tmp_path, settings, ranks, 7)
    assert (run.summary["val_loss"], run.summary.get("val_step", 4)) == (run.rows[3]["val_loss"], 4)
    train(run.path, {**settings, "MAX_STEPS": 7}, ranks)
    whole = train(tmp_path / "whole", {**settings, "MAX_STEPS": 7}, ranks)
    assert (run.summary["status"], run.summary["val_loss"]) == ("finished", whole.summary["val_loss"])
    assert run.summary["val_step"] == 7


def test_a_stopped_run_says_of_which_step_its_validation_loss_is(tmp_path, capsys):
    job = start(tmp_path / "run", {"EVAL_STEPS": 4}, config=signal_at(tmp_path, 7))
    assert job.wait() == [75] and "validation loss at step 4" in job.output
    assert main(["status", str(tmp_path / "run"), "--json"]) == 0
    (point,) = json.loads(capsys.readouterr().out)["points"]
    assert (point["step"], point["val_step"]) == (7, 4)


def uses(run, folder):
    return [
        ["eval", str(run), f"--data={TEXT}", "--max-windows=1"],
        ["generate", str(run), "--max-tokens=2"],
        ["export", str(run), str(folder / "exported")],
        [
            "train",
            f"--config={TINY}",
            f"--out={folder / 'tuned'}",
            f"--set=INIT_FROM={run}",
            f"--set=DATA={TEXT}",
        ],
    ]


def test_an_old_checkpoint_is_named_with_its_step_and_the_runs_state(tmp_path, capsys, no_wandb):
    job = start(tmp_path / "run", {"SAVE_STEPS": 3}, config=signal_at(tmp_path, 9, signal.SIGKILL))
    assert job.wait() == [-signal.SIGKILL]
    for command in uses(tmp_path / "run", tmp_path):
        assert main(command) == 0
        assert "step 6 of 10: its run was killed after step 8" in "".join(capsys.readouterr())


def test_the_weights_of_a_finished_run_need_no_notice(finished, tmp_path, capsys):
    assert main([*uses(finished.path, tmp_path)[0], "--json"]) == 0
    printed = capsys.readouterr()
    assert "The weights of" not in printed.err
    assert json.loads(printed.out).items() >= {"step": 10, "run_status": "finished"}.items()


def test_a_diverged_run_gets_a_message_from_generate_and_export(tmp_path, capsys):
    ruin = "if step == 3: trainer.engine.module.norm.weight.data[0] = float('nan')"
    run = train(tmp_path / "run", {"SAVE_STEPS": 3}, config=with_hook(tmp_path, ruin), code=3)
    for command in uses(run.path, tmp_path)[1:3]:
        capsys.readouterr()
        assert main(command) == 3
        error = capsys.readouterr().err
        assert "step 3 of 10: its run diverged at step 10" in error and "not finite" in error
    assert not (tmp_path / "exported").exists()


def test_eval_says_that_weights_were_rounded(tmp_path, capsys):
    run = train(tmp_path / "run", {"quantization": "int4_qat", "MAX_STEPS": 1})
    assert main(["export", str(run.path), str(tmp_path / "packed"), "--packed"]) == 0
    for model, said in ((run.path, "weights rounded by int4_qat"), (tmp_path / "packed", "weights rounded")):
        capsys.readouterr()
        assert main([*uses(model, tmp_path)[0], "--json"]) == 0
        assert said in json.loads(capsys.readouterr().out)["precision"]


def test_transformers_samples_no_id_that_only_pads_the_vocabulary(tmp_path):
    run = train(tmp_path / "run", {"model.vocab_size": 1024, "MAX_STEPS": 1})
    assert main(["export", str(run.path), str(tmp_path / "exported")]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    sampled = model.generate(torch.full((20, 1), 65), do_sample=True, top_k=0, max_new_tokens=10)
    assert sampled.max() < 256 and len(sampled.unique()) > 50
