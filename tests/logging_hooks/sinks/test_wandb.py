"""WandBHook with the real client: offline, and online against a loopback server."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import wandb

from logging_hooks import SpeedHook, WandBHook, WeightNormHook
from logging_hooks.sinks import wandb_client
from tests.logging_hooks.tools import EachStep, fail_at, fit, make_trainer, report_error
from tests.ranks import Ranks
from tests.wandb_tools import API_KEY, Server, read_offline_run, read_offline_runs

SECRET = "s3cret-value"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EXPERIMENT_START_TIME", raising=False)
    yield
    wandb.teardown()


@pytest.fixture
def setenv(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.fixture
def server(setenv):
    with Server() as server:
        setenv(**server.environment)
        yield server


def steps(run):
    return [row["step"] for row in run.history]


def files_holding(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_run_has_the_names_that_dashboards_use(tmp_path, setenv, capfd):
    setenv(
        EXPERIMENT_START_TIME="Oct-04__16:23", SLURM_JOB_ID="77", CONDA_DEFAULT_ENV="lab", DATA="corpus.json"
    )
    (file := tmp_path / "gpt2[small].py").write_text("BATCH_SIZE = 4\n")
    parallel = dict(pipeline=2, tensor=dict(size=4, mode="2d"))
    config = dict(BATCH_SIZE=4, NUM_EPOCHS=2, parallel=parallel, model=dict(dtype=torch.bfloat16))
    hook = WandBHook(tags=["mine"], config=config, config_file=file, directory=tmp_path / "a run")
    fit(hook, SpeedHook(tokens_per_sample=1, flops_per_token=1e9), WeightNormHook())

    run = read_offline_run(tmp_path / "a run" / "wandb")
    assert (run.id, run.name, run.group, run.project) == (
        hook.run_id,
        file.stem,
        "Oct-04__16:23",
        "llm-quant",
    )
    assert " ".join(run.tags) == "Oct-04__16:23 SLURM=77 WORLD_SIZE=1 NUM_EPOCHS=2 BATCH_SIZE4 TP=4 PP=2 mine"
    facts = dict(conda_env_name="lab", data_dir="corpus.json", num_gpus_per_node=1, total_gpus=1)
    assert run.config == {**config, **facts, "model": {"dtype": "torch.bfloat16"}}
    assert run.files[file.name] == file.read_bytes()
    assert steps(run) == [1, 2, 3]
    for row in run.history:
        assert row["per_step_metrics.samples_per_sec"] == row["samples_per_sec"]
        assert row["per_step_metrics.Tflops"] == row["tflops"]
        assert {"loss", "embed_layer_norm", "head_layer_norm", "decoder_layer_norm_mean"} <= set(row)
    assert run.summary["after_train"] is True and run.summary["peak_memory_bytes"] > 0
    out, err = capfd.readouterr()
    assert re.fullmatch(
        r"W&B: recording offline. To upload the run: wandb sync 'a run/wandb/\S+'\n", out + err
    )


def test_variables_win_over_defaults(tmp_path, setenv):
    setenv(WANDB_PROJECT="p", WANDB_NAME="n", WANDB_RUN_GROUP="g", WANDB_RUN_ID="i", WANDB_TAGS="a,b")
    setenv(WANDB_DIR=str(tmp_path / "elsewhere"))
    (file := tmp_path / "config.py").touch()
    fit(WandBHook(config_file=file, config={"data_dir": "given"}))
    run = read_offline_run(tmp_path / "elsewhere")
    assert (run.project, run.name, run.group, run.id) == ("p", "n", "g", "i")
    assert run.tags == ["g", "WORLD_SIZE=1", "a", "b"]
    assert run.config["data_dir"] == "given"


def test_what_cannot_be_honoured_is_said(tmp_path, setenv, capsys):
    setenv(WANDB_PROJECT="theirs")
    fit(WandBHook(project="mine", tags=["x" * 70], config_file="missing.py"))
    run, notices = read_offline_run(tmp_path), capsys.readouterr().err
    assert (run.project, run.tags[-1]) == ("mine", "x" * 64)
    assert re.fullmatch(r"[A-Z][a-z]{2}-\d\d__\d\d:\d\d", run.group)
    assert all(
        text in notices for text in ("WANDB_PROJECT is not used", "cut to 64", "missing.py is not saved")
    )


def test_disabled_writes_and_says_nothing(tmp_path, setenv, capfd):
    setenv(WANDB_MODE="disabled")
    (file := tmp_path / "config.py").touch()
    assert fit(WandBHook(config_file=file, directory=tmp_path)).cur_step == 3
    assert list(tmp_path.iterdir()) == [file]
    assert capfd.readouterr() == ("", "")


def test_a_malformed_variable_does_not_stop_training(setenv, capsys):
    setenv(WANDB_MODE="of-line")
    assert fit(WandBHook()).cur_step == 3
    notices = capsys.readouterr().err
    assert "not recorded" in notices and "of-line" in notices


def test_without_a_key_it_records_offline(tmp_path, setenv, capfd):
    setenv(WANDB_MODE="online")
    fit(WandBHook())
    assert steps(read_offline_run(tmp_path)) == [1, 2, 3]
    assert re.fullmatch(r"W&B: no API key, .* wandb sync wandb/offline-run-\S+\n", capfd.readouterr().err)


def test_secrets_reach_neither_the_server_nor_the_folder(
    tmp_path, tmp_path_factory, server, monkeypatch, capfd
):
    monkeypatch.setattr(sys, "argv", ["train.py", "--set", f"HF_TOKEN={SECRET}"])
    (file := tmp_path_factory.mktemp("configs") / "config.py").write_text(f"HF_TOKEN = '{SECRET}'\n")
    fit(hook := WandBHook(config={"HF_TOKEN": SECRET, "TOKENIZER": "gpt2"}, config_file=file))
    run = server.runs[hook.run_id]
    assert (run.config["HF_TOKEN"], run.config["TOKENIZER"]) == ("<redacted>", "gpt2")
    assert run.files["config.py"] == b'HF_TOKEN = "<redacted>"\n'
    assert SECRET not in repr(run) + str(capfd.readouterr())
    assert files_holding(SECRET, tmp_path) + files_holding(API_KEY, tmp_path) == []


def test_a_token_in_the_git_remote_or_in_a_label_is_not_stored(
    tmp_path, tmp_path_factory, server, monkeypatch
):
    monkeypatch.chdir(tmp_path_factory.mktemp("clone"))
    remote = f"https://{SECRET}:x-oauth-basic@git.invalid/lab/study.git"
    for words in (["init"], ["remote", "add", "origin", remote], ["commit", "--allow-empty", "-m", "start"]):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b.invalid", *words], check=True)
    fit(hook := WandBHook(directory=tmp_path, name=f"token={SECRET}", tags=[f"api_key={SECRET}"]))
    assert SECRET not in repr(server.runs[hook.run_id]) and files_holding(SECRET, tmp_path) == []
    assert files_holding("git.invalid/lab/study.git", tmp_path)


def test_an_online_run_resumes_as_one_curve_in_one_group(tmp_path, server, setenv, capfd):
    fit(first := WandBHook(directory=tmp_path, config={"MAX_STEPS": 3}))
    assert capfd.readouterr().err == f"W&B: {server.url}/team/llm-quant/runs/{first.run_id}\n"
    group = server.runs[first.run_id].group
    setenv(EXPERIMENT_START_TIME="later")
    fit(WandBHook(directory=tmp_path, config={"MAX_STEPS": 6}, run_id=first.run_id), start=3)
    (run,) = server.runs.values()
    assert steps(run) == [1, 2, 3, 4, 5, 6]
    assert (run.group, run.config["MAX_STEPS"], run.exit_code) == (group, 6, 0)


@pytest.mark.slow
def test_offline_starts_sync_into_one_curve(tmp_path, server, setenv):
    setenv(WANDB_MODE="offline")
    fit(first := WandBHook())
    fit(WandBHook(run_id=first.run_id), start=3)
    for folder in sorted(tmp_path.glob("wandb/offline-run-*"), key=lambda path: path.stat().st_mtime_ns):
        command = [sys.executable, "-m", "wandb", "sync", folder]
        subprocess.run(command, env={**os.environ, **server.environment}, check=True, timeout=600)
    assert steps(server.runs[first.run_id]) == [1, 2, 3, 4, 5, 6]


def test_on_error_marks_the_run_failed(tmp_path):
    trainer = make_trainer()
    with pytest.raises(RuntimeError):
        fit(WandBHook(), fail_at(3), trainer=trainer)
    report_error(trainer)
    run = read_offline_run(tmp_path)
    assert (steps(run), run.exit_code) == ([1, 2], 1)
    assert run.summary.items() >= {"status": "failed", "after_train": False}.items()


def crash():
    fit(WandBHook(), fail_at(3))


def test_an_exception_in_the_stock_trainer_of_a_forked_process_fails_the_run(tmp_path):
    assert Ranks(crash, 1).wait() == [1]
    run = read_offline_run(tmp_path)
    assert (steps(run), run.exit_code, run.summary["status"]) == ([1, 2], 1, "failed")


@pytest.mark.slow
def test_an_exception_that_a_script_swallows_fails_the_run(tmp_path, pytestconfig):
    script = f"from {crash.__module__} import crash\ntry: crash()\nexcept RuntimeError: pass"
    environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=600)
    assert read_offline_run(tmp_path).exit_code == 1


def test_a_run_after_a_failed_one_is_its_own(tmp_path):
    with pytest.raises(RuntimeError):
        crash()
    fit(WandBHook())
    assert [(steps(run), run.exit_code) for run in read_offline_runs(tmp_path)] == [
        ([1, 2], 1),
        ([1, 2, 3], 0),
    ]


def test_a_run_that_the_script_started_is_used_and_left_open(tmp_path):
    with wandb.init(name="theirs") as theirs:
        fit(WandBHook())
        theirs.log({"step": 4})
    run = read_offline_run(tmp_path)
    assert (run.name, steps(run)) == ("theirs", [1, 2, 3, 4])


def kill_the_service():
    (service,) = (child for child in psutil.Process().children() if child.name() == "wandb-core")
    service.send_signal(signal.SIGKILL)
    service.wait()


def test_a_run_after_one_whose_service_died_is_recorded(tmp_path):
    fit(WandBHook(), EachStep(lambda trainer, step: step == 2 and kill_the_service()))
    fit(WandBHook(directory=tmp_path / "second"))
    assert steps(read_offline_run(tmp_path / "second")) == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "slow", "dies", "stalls", "service killed"])
def test_a_broken_server_neither_stops_nor_hangs_training(tmp_path, server, monkeypatch, capfd, fault):
    at_start = {"missing": server.stop, "slow": server.stall}
    at_step_two = {"dies": server.stop, "stalls": server.stall, "service killed": kill_the_service}
    at_start.get(fault, lambda: None)()
    breaker = EachStep(
        lambda trainer, step: at_step_two[fault]() if step == 2 and fault in at_step_two else None
    )

    # The server never recovers, so only our own limit on the broken stage can end the wait.
    limit = "init_timeout" if fault in at_start else "finish_timeout"
    monkeypatch.delenv(f"WANDB_{limit.upper()}")
    assert getattr(wandb_client.user_settings(), limit) == 8
    assert fit(WandBHook(), breaker).cur_step == 3

    notices = capfd.readouterr().err
    print(notices)
    folder = re.search(r"wandb sync (\S+)", notices)[1]
    assert all(line.startswith("W&B: ") for line in notices.splitlines())
    if fault != "service killed":
        assert steps(read_offline_run(tmp_path / folder)) == [1, 2, 3]
