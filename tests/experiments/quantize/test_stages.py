"""Whole runs: what they report and serve, and how they resume."""

import importlib.util
import json
import os
import re
import shutil
import signal
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.experiments.quantize import stages
from llm_quant.experiments.quantize.job import Job
from llm_quant.experiments.quantize.task import Request, Task
from llm_quant.inference.load import load_model
from logging_hooks.measure.memory import peak_resident_bytes
from tests.experiments.quantize.commands import arguments, digest, quantize, report_in, tiny
from tests.ranks import Ranks
from tests.train import TEXT, Folder, exit_with_main, train
from tests.wandb_tools import read_offline_run, read_offline_runs

TOKENS = "--tokens=8192"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    quantize(tiny(), out := tmp_path_factory.mktemp("whole"), TOKENS)
    return out


@torch.no_grad()
def scores(original, served, model):
    """Return the KL divergence and the agreement on the held-out windows, from whole logits."""
    batches = Task(Request(str(model), str(TEXT), ["q4_0"], model / "none", 0, None, []), 1).text.held_out
    windows = torch.cat([ids for ids, _ in batches])[: batches.windows]
    theirs, ours = (each(windows)[:, :-1].log_softmax(-1) for each in (original, served))
    agrees = theirs.argmax(-1) == ours.argmax(-1)
    return {"kl": (theirs.exp() * (theirs - ours)).sum(-1).mean(), "top1_agreement": agrees.float().mean()}


def load(path):
    return load_model(open_pretrained(str(path)))


def test_each_stage_helps_and_the_report_is_of_the_file_that_is_served(whole):
    report = report_in(whole)
    rounded, calibrated, distilled = report["stages"].values()
    assert rounded["kl"] > calibrated["kl"] > distilled["kl"] > 0
    assert report["served"] == "distilled" and report["training_paid"]
    assert report["distillation_tokens"] == 8192 and Folder(whole).summary["status"] == "finished"
    assert rounded["bytes"] == distilled["bytes"] == (whole / "model.gguf").stat().st_size
    for key, value in scores(load(tiny()), load(whole / "model.gguf"), tiny()).items():
        assert distilled[key] == pytest.approx(float(value), rel=1e-3)
    text = (whole / "report.md").read_text()
    assert report["verdict"] in text and f"| {distilled['kl']:.3g} |" in text


def test_a_finished_folder_is_left_alone_and_refuses_other_settings(whole, tmp_path, capsys):
    shutil.copytree(whole, out := tmp_path / "moved")
    (out / "model.gguf").unlink()
    assert quantize(tiny(), out, TOKENS) == report_in(whole)
    assert digest(out / "model.gguf") == digest(whole / "model.gguf")
    shutil.rmtree(out / "stages")
    shutil.rmtree(out / "checkpoints")
    assert quantize(tiny(), out, TOKENS) == report_in(whole)
    assert not re.search("Scoring|Writing|Sampling", capsys.readouterr().out)
    (tmp_path / "other.txt").write_text(TEXT.read_text()[100:])
    for key, flags, options in [
        ("--tokens", ["--tokens=0"], {}),
        ("--size", [TOKENS, "--size=45kB"], {}),
        ("--set", [TOKENS, "--set=LEARNING_RATE=0.1"], {}),
        ("--quantization", [TOKENS], dict(recipe="iq4_nl")),
        ("--data", [TOKENS], dict(data=tmp_path / "other.txt")),
    ]:
        quantize(tiny(), out, *flags, code=2, **options)
        assert f"another {key}." in capsys.readouterr().err
    quantize(tiny("neox"), out, TOKENS, code=2)
    assert "another MODEL." in capsys.readouterr().err
    config = shutil.copytree(tiny(), tmp_path / "same weights") / "config.json"
    assert quantize(config.parent, out, TOKENS)["stages"] == report_in(whole)["stages"]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_head": 2}))
    quantize(config.parent, out, TOKENS, code=2)
    assert "another MODEL." in capsys.readouterr().err


@pytest.mark.slow
def test_the_run_s_peak_memory_leaves_out_what_came_before(tmp_path):
    torch.ones(2**28)
    earlier = peak_resident_bytes()
    report = quantize(tiny(), tmp_path, "--tokens=512", "--calibration-tokens=1024")
    assert report["calibration_tokens"] == 1024
    assert Folder(tmp_path).summary["peak_memory_bytes"] < earlier - 2**29


@pytest.mark.slow
def test_the_calibration_is_kept_when_distilling_runs_out_of_memory(whole, tmp_path, capsys, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("llm_quant.colossal.engine.Engine.step", step)
    quantize(tiny(), tmp_path, TOKENS, code=1)
    assert "--tokens 0" in "".join(capsys.readouterr())
    report = quantize(tiny(), tmp_path, "--tokens=0")
    assert "Calibrating" not in capsys.readouterr().out and report["distillation_tokens"] == 0
    assert digest(tmp_path / "model.gguf") == digest(whole / "stages/calibrated.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.5, pytest.param(1e30, marks=pytest.mark.full)])
def test_training_that_does_harm_is_told_and_not_served(tmp_path, capsys, rate):
    flags = "--tokens=2048", f"--set=LEARNING_RATE={rate}", "--set=FREEZE=['matrices']"
    report = quantize(tiny(), tmp_path, *flags)
    assert quantize(tiny(), tmp_path, *flags) == report
    assert "Training did not pay" in capsys.readouterr().out
    assert ("diverged" in report["verdict"]) == (rate > 1) == ("distilled" not in report["stages"])
    assert report["served"] == "calibrated" and report["training_paid"] is False
    assert digest(tmp_path / "model.gguf") == digest(tmp_path / "stages/calibrated.gguf")


def end_at(moment, number, argv):
    """Run the command, and send it a signal at the `moment`-th export, score or optimizer step."""
    from llm_quant.colossal.engine import Engine

    owner, name = (Engine, "step") if moment[0] == "step" else (stages, moment[0])
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def signalling(*given, **options):
        if next(calls) == moment[1] and os.environ["RANK"] == "0":
            os.kill(os.getpid(), number)
        return original(*given, **options)

    setattr(owner, name, signalling)
    exit_with_main(argv)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGKILL, -signal.SIGKILL), pytest.param(signal.SIGUSR1, 75, marks=pytest.mark.full)],
)
def test_it_resumes_from_any_stage_to_the_same_file(whole, tmp_path, number, code):
    argv = arguments(tiny(), tmp_path, TOKENS, "--set=SAVE_STEPS=4")
    for moment in [("evaluate_batches", 1), ("calibrate", 1), ("export", 1), ("step", 6), ("export", 1)]:
        job = Ranks(end_at, 1, moment, number, argv, env={"WANDB_MODE": "disabled"})
        assert job.wait() == [code], job.output
        assert not (tmp_path / "model.gguf").exists()
    assert "Continuing after step" in job.output
    assert quantize(tiny(), tmp_path, TOKENS, "--set=SAVE_STEPS=4") == report_in(whole)
    assert digest(tmp_path / "model.gguf") == digest(whole / "model.gguf")


def end_while_rank_1_is_slow(argv):
    """Rank 1 first looks for rank 0 once that has left."""
    wait_for = Job._wait_for

    def late(job, is_done):
        while not job._task.read_state().get("rounded") or job._workspace.is_running():
            time.sleep(0.05)
        return wait_for(job, is_done)

    Job._wait_for = late
    end_at(("export", 2), signal.SIGTERM, argv)


@pytest.mark.slow
def test_two_ranks_distil_together_and_leave_with_rank_0(whole, tmp_path):
    argv, quiet = arguments(tiny(), tmp_path, TOKENS), {"WANDB_MODE": "disabled"}
    job = Ranks(end_while_rank_1_is_slow, 2, argv, env=quiet)
    assert job.wait() == [75, 0], job.output
    job = Ranks(exit_with_main, 2, argv, env=quiet)
    assert job.wait() == [0, 0] and job.output.count("To serve it") == 1, job.output
    assert Folder(tmp_path).config["layout"]["world_size"] == 2
    ours, alone = (report_in(each)["stages"] for each in (tmp_path, whole))
    assert ours["calibrated"] == alone["calibrated"]
    assert ours["distilled"]["kl"] == pytest.approx(alone["distilled"]["kl"], rel=0.05)


@pytest.mark.slow
def test_wandb_gets_the_steps_and_the_report_as_one_run(tmp_path):
    report = quantize(tiny(), tmp_path / "trained", "--tokens=2048", wandb="offline")
    steps, ending = read_offline_runs(tmp_path / "trained")
    assert steps.id == ending.id and [row["loss"] for row in steps.history] == Folder(
        tmp_path / "trained"
    ).column("loss")
    assert ending.summary["distilled/kl"] == report["stages"]["distilled"]["kl"]
    for _ in range(2):
        report = quantize(tiny(), tmp_path / "not", "--tokens=0", wandb="offline")
    assert read_offline_run(tmp_path / "not").summary["verdict"] == report["verdict"]
    assert list(report["stages"]) == ["rounded", "calibrated"] and report["training_paid"] is None


@pytest.mark.slow
def test_transformers_loads_compressed_tensors_at_the_reported_divergence(tmp_path, require):
    require(importlib.util.find_spec("compressed_tensors"), "compressed-tensors")
    folder = tiny("llama", dtype=torch.bfloat16)
    report = quantize(folder, tmp_path / "out", TOKENS, recipe="w4a16(group_size=32)")
    assert report["served"] == "distilled"
    assert json.loads((tmp_path / "out/model/config.json").read_text())["torch_dtype"] == "bfloat16"
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model", torch_dtype=torch.float32)
    found = scores(load(folder), lambda ids: served(ids).logits, folder)
    assert report["stages"]["distilled"]["kl"] == pytest.approx(float(found["kl"]), rel=0.02)


@pytest.mark.slow
def test_a_run_that_was_trained_on_the_grid_loses_nothing(tmp_path):
    run = train(tmp_path / "run", {"quantization": "q4_0"})
    report = quantize(run.path, tmp_path / "out", "--tokens=1024", "--quantization=head=none")
    assert report["served"] == "rounded" and abs(report["stages"]["rounded"]["kl"]) < 1e-9


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "width", "recipe"),
    [
        *(("gpt2", 32, recipe) for recipe in ("iq4_nl", "q8_0")),
        ("llama", 256, "tq2_0"),
        *(("neox", 32, recipe) for recipe in ("q5_0", "w8a8", "fp8_dynamic", "nvfp4a16")),
    ],
)
def test_families_and_recipes(tmp_path, family, width, recipe):
    report = quantize(tiny(family, width), tmp_path, "--tokens=4096", recipe=recipe)
    rounded, calibrated, distilled = (stage["kl"] for stage in report["stages"].values())
    assert max(calibrated, distilled) < max(rounded, 1e-3)  # in 8 bits, little is left to gain


@pytest.mark.full
@pytest.mark.parametrize(
    "model",
    [
        dict(type="QuantGPT", norm="rms", gated_mlp=True, rotary_pct=1, activation="silu", bias=False),
        dict(type="QuantGPT", mup_base_width=16, mup_embedding_multiplier=2),
        dict(type="TransformersLM", config=dict(model_type="gpt2", n_embd=32, n_layer=2, n_head=4)),
    ],
)
def test_every_stage_of_a_run_has_the_same_size_and_trains_without_dropout(tmp_path, model):
    sizes = dict(hidden_size=32, depth=2, num_heads=4) if model["type"] == "QuantGPT" else {}
    model = dict(model, **sizes, vocab_size=256, max_position_embeddings=16)
    run = train(tmp_path / "run", {"model": model})
    report = quantize(run.path, tmp_path / "out", "--tokens=1024", "--size=50kB")
    (size,) = {stage["bytes"] for stage in report["stages"].values()}
    assert 40_000 < size <= 50_000
    assert Folder(tmp_path / "out").column("loss")[0] < 1e-3
