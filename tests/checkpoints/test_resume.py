"""Stopping, killing and continuing a run."""

import json
import shutil
import signal
import tracemalloc

import pytest
import torch

from llm_quant.checkpoints.stored import Checkpoint, manifest_digest
from llm_quant.runs.folder import RunFolder
from tests.train import DROPOUT, TEXT, Folder, assert_same_weights, start, train, with_hook
from tests.wandb_tools import read_offline_run, read_offline_runs

# Every random stream and every piece of state at once. An epoch is 5 steps, and the scale keeps moving.
NOISY = {
    **DROPOUT,
    "model.dtype": "bf16",
    "model.decoder_dtype": "fp16",
    "fp16": dict(initial_scale=2**19, growth_interval=2),
    "quantization": {"blocks.0.mlp": "mxfp4"},
    "SPLIT": (350, 11000, 0),
    "WARMUP_STEPS": 2,
    "EVAL_STEPS": 4,
}
TENSOR = {"parallel": dict(tensor=2)}
PIPELINE = {"parallel": dict(pipeline=2)}
HALF_BATCH = {"BATCH_SIZE": 2}


def zero(stage):
    return {**HALF_BATCH, "zero": dict(stage=stage)}


def slow(*values, name):
    return pytest.param(*values, marks=pytest.mark.slow, id=name)


def signal_at(folder, step, number=signal.SIGTERM):
    """The last rank signals itself before that step."""
    body = f"""
if step == {step} and rank == torch.distributed.get_world_size() - 1:
    os.kill(os.getpid(), {int(number)})
"""
    return with_hook(folder, body, "before_train_iter")


def stopped(tmp_path, settings, ranks, step, number=signal.SIGTERM, wandb="disabled"):
    job = start(tmp_path / "run", settings, ranks, signal_at(tmp_path, step, number), wandb)
    assert job.wait() == [75] * ranks, job.output
    run = Folder(tmp_path / "run")
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", step)
    assert run.checkpoints[0].name == f"step-{step:08}"
    return run


@pytest.mark.parametrize(
    ("ranks", "layout", "step", "number"),
    [
        (1, {}, 3, signal.SIGTERM),
        (1, {}, 5, signal.SIGINT),
        (2, HALF_BATCH, 7, signal.SIGUSR1),
        slow(2, HALF_BATCH, 5, signal.SIGINT, name="data-epoch-end"),
        slow(2, zero(1), 7, signal.SIGTERM, name="zero1"),
        slow(2, zero(2), 7, signal.SIGTERM, name="zero2"),
        slow(2, zero(3), 7, signal.SIGTERM, name="zero3"),
        slow(2, TENSOR, 7, signal.SIGTERM, name="tensor"),
        slow(2, PIPELINE, 7, signal.SIGTERM, name="pipeline"),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, ranks, layout, step, number):
    settings = {**NOISY, **layout}
    whole = train(tmp_path / "whole", settings, ranks)
    assert whole.config["steps_per_epoch"] == 5
    assert len(set(whole.column("loss_scale"))) > 1 and 0 < whole.rows[-1]["skipped_steps"] < 6
    stopped(tmp_path, settings, ranks, step, number)
    resumed = train(tmp_path / "run", settings, ranks)
    assert resumed.results == whole.results
    assert resumed.column("val_loss") == whole.column("val_loss")
    assert_same_weights(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.type": "AdamW8bit", "model.dtype": "bf16"},
        {"optimizer": dict(type="SGD", lr=0.1, momentum=0.9), "model.dtype": "bf16"},
        {"optimizer": dict(type="Adafactor", lr=0.01)},
        {"optimizer": dict(type="Adagrad", lr=0.01), "model.dtype": "fp16"},
        {"model.type": "GPT", "model.checkpoint": True, **DROPOUT},
    ],
    ids=["8-bit", "sgd", "adafactor", "adagrad", "titans"],
)
def test_other_optimizers_and_models_resume_exactly(tmp_path, settings):
    settings = {**settings, "LR_DECAY": "constant", "MAX_STEPS": 6}
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "run", {**settings, "MAX_STEPS": 3})
    assert_same_weights(train(tmp_path / "run", settings), whole)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((2, TENSOR), (1, {})),
        slow((2, PIPELINE), (1, {}), name="pipeline-to-one"),
        slow((2, zero(2)), (1, {}), name="zero2-to-one"),
        slow((2, zero(3)), (1, {}), name="zero3-to-one"),
        slow((1, {}), (2, zero(3)), name="one-to-zero3"),
        slow((2, zero(1)), (4, {"parallel": dict(tensor=2, pipeline=2)}), name="zero1-to-hybrid"),
        slow((4, {"parallel": dict(tensor=dict(size=4, mode="2d"))}), (2, TENSOR), name="2d-to-1d"),
    ],
)
def test_another_layout_continues_the_run(tmp_path, first, then):
    whole = train(tmp_path / "whole")
    stopped(tmp_path, first[1], first[0], 4)
    resumed = train(tmp_path / "run", then[1], then[0])
    assert resumed.column("loss") == pytest.approx(whole.column("loss"), abs=1e-4)


@pytest.mark.slow
def test_eight_bit_moments_are_cut_anew_for_another_layout(tmp_path):
    settings = {"optimizer.type": "AdamW8bit", "model.hidden_size": 64, "optimizer.lr": 3e-3}
    whole = train(tmp_path / "whole", settings)
    stopped(tmp_path, {**settings, **zero(1)}, 2, 4)
    assert train(tmp_path / "run", settings).column("loss") == pytest.approx(whole.column("loss"), abs=0.02)


def test_an_optimizer_may_hold_numbers_that_are_not_finite(tmp_path):
    config = with_hook(tmp_path, "trainer.engine.optimizer.param_groups[0].setdefault('bound', float('inf'))")
    train(tmp_path / "run", {"MAX_STEPS": 2}, config=config)
    run = train(tmp_path / "run", {"MAX_STEPS": 3})
    assert Checkpoint(run.checkpoints[0]).manifest["optimizer"]["param_groups"][0]["bound"] == float("inf")


def test_a_kill_costs_only_the_steps_since_the_last_checkpoint(tmp_path, capsys):
    settings = {**NOISY, "SAVE_STEPS": 3}
    job = start(tmp_path / "run", settings, config=signal_at(tmp_path, 9, signal.SIGKILL))
    assert job.wait() == [-signal.SIGKILL]
    assert Folder(tmp_path / "run").column("step") == list(range(1, 9))
    resumed = train(tmp_path / "run", settings)
    assert "Continuing after step 6" in capsys.readouterr().out
    assert resumed.results == train(tmp_path / "whole", settings).results


def test_wandb_shows_one_run_with_one_curve(tmp_path):
    stopped(tmp_path, {}, 1, 4, wandb="offline")
    run = train(tmp_path / "run", wandb="offline")
    starts = read_offline_runs(run.path)
    assert [each.id for each in starts] == [run.config["wandb_id"]] * 2
    assert [row["step"] for each in starts for row in each.history] == list(range(1, 11))


@pytest.mark.slow
def test_steps_that_a_kill_makes_it_do_again_reach_wandb_once(tmp_path):
    for step in (9, 8):
        job = start(
            tmp_path / "run", {"SAVE_STEPS": 3}, 1, signal_at(tmp_path, step, signal.SIGKILL), "offline"
        )
        assert job.wait() == [-signal.SIGKILL]
    run = train(tmp_path / "run", wandb="offline")
    last_start = read_offline_run((run.path / "wandb" / "latest-run").resolve())
    assert [row["step"] for row in last_start.history] == [9, 10]


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), {"SAVE_STEPS": 3}).path


@pytest.fixture
def finished(_finished, tmp_path):
    return Folder(shutil.copytree(_finished, tmp_path / "run"))


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file() and path.name != ".lock"
    }


def test_a_finished_run_is_left_as_it_is(finished, capsys):
    before = contents(finished)
    train(finished.path)
    assert "already finished" in capsys.readouterr().out
    assert contents(finished) == before


def test_a_kill_after_the_last_checkpoint_loses_no_summary(finished):
    before = finished.summary
    (finished.path / "summary.json").unlink()
    after = train(finished.path).summary
    for key in ("status", "steps", "loss", "val_loss", "samples_per_sec"):
        assert after[key] == before[key]


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(finished, capsys):
    shutil.rmtree(finished.path / "checkpoints")
    before = contents(finished)
    train(finished.path)
    train(finished.path, {"MAX_STEPS": 12}, code=2)
    assert "its checkpoints are gone" in capsys.readouterr().err and contents(finished) == before


def test_metrics_that_cannot_be_read_are_kept_aside(finished, capsys):
    (finished.path / "metrics.jsonl").write_text(text := json.dumps(finished.rows))
    assert train(finished.path, {"MAX_STEPS": 11}).column("step") == [11]
    assert "metrics.jsonl has 0 of 10 steps" in capsys.readouterr().out
    assert (finished.path / "metrics.jsonl.damaged").read_text() == text


def test_a_run_outlives_the_weights_that_it_started_from(finished, tmp_path):
    settings = {"INIT_FROM": finished.path, "TOKENIZER": None}
    train(tmp_path / "tuned", settings)
    shutil.rmtree(finished.path)
    assert train(tmp_path / "tuned", {**settings, "MAX_STEPS": 11}).summary["steps"] == 11


@pytest.mark.full
def test_continuing_a_long_run_does_not_hold_its_metrics(finished):
    steps, last, saved = 20_000, finished.rows[-1], finished.checkpoints[0]
    rows = (json.dumps({**last, "step": step}) + "\n" for step in range(1, steps + 1))
    (finished.path / "metrics.jsonl").write_text("".join(rows))
    manifest = {**json.loads((saved / "checkpoint.json").read_text()), "step": steps}
    del manifest["sha256"]
    (saved / "checkpoint.json").write_text(json.dumps({"sha256": manifest_digest(manifest), **manifest}))
    saved.rename(saved.with_name(f"step-{steps:08}"))
    train(finished.path, {"MAX_STEPS": steps + 1})  # imports all that a run needs
    tracemalloc.start()
    try:
        train(finished.path, {"MAX_STEPS": steps + 2, "LOG_STEPS": 7})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (finished.path / "metrics.jsonl").stat().st_size
    assert finished.column("step") == list(range(1, steps + 3))
    assert finished.summary["step_time_s"] == pytest.approx(last["step_time_s"], rel=1e-3)


def test_more_steps_are_allowed(finished, capsys):
    assert train(finished.path, {"MAX_STEPS": 12}).column("step") == list(range(1, 13))
    assert "steps 10 → 12" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SEED": 1, "model.depth": 1}, "model.depth was 2, and is now 1; SEED was 1024, and is now 1"),
        ({"DATA": __file__}, "DATA or SPLIT gives other tokens"),
        ({"BATCH_SIZE": 2}, "the global batch was 4, and is now 2"),
        ({"quantization": "int8"}, "quantization differs"),
        ({"model.head_dtype": "bf16"}, "model.head_dtype was fp32"),
        ({"optimizer.lr": 0.5}, "optimizer.lr was 0.01"),
        ({"MAX_STEPS": 5}, "has already done 10 steps"),
    ],
)
def test_another_run_is_refused_by_key(finished, capsys, settings, message):
    before = contents(finished)
    train(finished.path, settings, code=2)
    assert message in capsys.readouterr().err
    assert contents(finished) == before


def test_a_moved_corpus_is_the_same_corpus(finished, tmp_path):
    moved = shutil.copy(TEXT, tmp_path / "moved.txt")
    assert train(finished.path, {"DATA": str(moved), "MAX_STEPS": 11}).summary["steps"] == 11


def test_two_jobs_cannot_write_one_folder(finished, capsys):
    with RunFolder(finished.path).locked():
        assert RunFolder(finished.path).is_running()
        train(finished.path, {"MAX_STEPS": 12}, code=2)
    assert "is in use by process" in capsys.readouterr().err
    assert not RunFolder(finished.path).is_running()


def test_only_the_newest_checkpoints_are_kept(finished):
    assert sorted(path.name for path in (finished.path / "checkpoints").iterdir()) == [
        "step-00000009",
        "step-00000010",
    ]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["weights-00000.safetensors", "optimizer-00000.safetensors", "checkpoint.json"]
)
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, capsys, file, damage):
    results, weights = finished.results, finished.weights
    damage(finished.checkpoints[0] / file)
    train(finished.path)
    assert f"step-00000010 is damaged: {file}" in capsys.readouterr().out
    assert finished.results == results
    assert all(map(torch.equal, finished.weights.values(), weights.values()))
    assert (finished.path / "checkpoints" / "step-00000010.damaged").is_dir()


def test_with_no_whole_checkpoint_nothing_is_overwritten(finished, capsys):
    for checkpoint in finished.checkpoints:
        flip_a_bit(checkpoint / "weights-00000.safetensors")
    before = contents(finished)
    train(finished.path, code=2)
    assert "There is no earlier one" in capsys.readouterr().err
    assert contents(finished) == before


def test_a_folder_from_a_newer_release_is_refused(finished, capsys):
    (finished.path / "config.json").write_text(json.dumps({**finished.config, "run_folder_format": 99}))
    train(finished.path, code=2)
    assert "from a newer llm-quant" in capsys.readouterr().err


def test_a_foreign_config_json_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    train(tmp_path, code=2)
    assert "is not a run's" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [1, slow(2, name="2")])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, ranks):
    limit_file_size = """
if step == 4 and rank == torch.distributed.get_world_size() - 1:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
"""
    settings = {"SAVE_STEPS": 3, "KEEP_CHECKPOINTS": 1, **(zero(1) if ranks > 1 else {})}
    job = start(tmp_path / "run", settings, ranks, with_hook(tmp_path, limit_file_size))
    assert job.wait() == [1] * ranks
    assert job.output.count("The checkpoint of step 6 could not be written") == 1
    assert "step-00000003 is whole" in job.output and "Traceback" not in job.output
    run = Folder(tmp_path / "run")
    assert run.summary["status"] == "failed"
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-00000003"]
    assert train(run.path, settings, ranks).column("step") == list(range(1, 11))


def test_a_disk_that_fills_between_checkpoints_gets_one_message(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    job = start(tmp_path / "run", {"MAX_STEPS": 100}, config=with_hook(tmp_path, limit))
    assert job.wait() == [1] and "Make room" in job.output and "Traceback" not in job.output
