"""A user's first hour on a GPU: train, stop, continue, score, sample and export."""

import json
import signal

import pytest
import torch

from llm_quant.cli.main import main
from tests.checkpoints.test_resume import stopped
from tests.inference.test_trained import SAMPLE, loss_in_transformers
from tests.train import DROPOUT, Folder, assert_same_weights, start, train, with_hook

pytestmark = pytest.mark.gpu

MIXED = {**DROPOUT, "model.dtype": "bf16", "model.decoder_dtype": "fp16", "EVAL_STEPS": 4}


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), {"MAX_STEPS": 120, "WARMUP_STEPS": 20}, fresh=True)


def test_a_run_learns_and_reports_the_gpu(run):
    assert run.summary["val_loss"] < run.rows[0]["loss"] - 1
    assert run.config["devices"] == [{"type": "cuda", "name": torch.cuda.get_device_name(0)}]
    last = run.rows[-1]
    assert run.summary["state_bytes"] <= last["peak_memory_bytes"] <= last["memory/peak_reserved_bytes"]
    assert ("mfu" in last) == bool(run.config["peak_tflops"]) and last.get("mfu", 0) < 100


def test_the_step_time_holds_the_work_that_the_step_queued(tmp_path):
    config = with_hook(
        tmp_path,
        "trainer.engine.optimizer.optim.register_step_post_hook("
        "lambda *_: torch.cuda._sleep(10**9 * (trainer.cur_step == 5)))",
        "before_train",
    )
    seconds = train(tmp_path / "run", {"EVAL_STEPS": 6}, config=config).column("step_time_s")
    assert seconds[5] > 0.25  # a billion cycles, at 4 GHz


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (1, {"optimizer": dict(type="SGD", lr=0.1, momentum=0.9)}),
        (1, {"optimizer.type": "AdamW8bit"}),
        (2, {}),
        (2, {"zero": dict(stage=2)}),
        (2, {"zero": dict(stage=3)}),
    ],
    ids=["adam", "sgd", "8-bit", "ddp", "zero2", "zero3"],
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, ranks, settings):
    need_gpus(ranks)
    settings = {**MIXED, **settings, "DETERMINISTIC": True}
    whole = train(tmp_path / "whole", settings, ranks, fresh=True)
    stopped(tmp_path, settings, ranks, 5)
    resumed = train(tmp_path / "run", settings, ranks, fresh=True)
    assert resumed.results == whole.results
    assert_same_weights(resumed, whole)


def test_eval_generate_and_export_agree_with_transformers_on_the_cpu(run, tmp_path, capsys):
    (sample := tmp_path / "sample.txt").write_text(SAMPLE)
    assert main(["export", str(run.path), str(tmp_path / "hf")]) == 0
    expected = loss_in_transformers(tmp_path / "hf")
    for model, flags, tolerance in (
        (run.path, [], 1e-4),
        (tmp_path / "hf", [], 1e-4),
        (run.path, ["--quantization=int8"], 0.05),
    ):
        capsys.readouterr()
        assert main(["eval", str(model), f"--data={sample}", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=tolerance)
    assert main(["generate", str(run.path), "--prompt=the ", "--max-tokens=30"]) == 0
    assert len(capsys.readouterr().out) > 20


def test_running_out_of_memory_gets_one_message(tmp_path):
    job = start(tmp_path / "run", config=with_hook(tmp_path, "torch.empty(2**42, device='cuda')"))
    assert job.wait() == [1] and "ran out of memory" in job.output and "Traceback" not in job.output


def test_a_killed_rank_does_not_leave_the_other_in_nccl(tmp_path):
    need_gpus(2)
    body = "if (step, rank) == (4, 1):\n    os.kill(os.getpid(), signal.SIGKILL)"
    job = start(tmp_path / "run", {}, 2, with_hook(tmp_path, body, "before_train_iter"))
    assert job.wait() == [1, -signal.SIGKILL] and "Rank 0 lost" in job.output
    assert Folder(tmp_path / "run").summary["status"] == "failed"
