import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from llm_quant.experiments.compare import compare, table
from llm_quant.experiments.compare.formats import to_json
from llm_quant.experiments.compare.report import to_html
from logging_hooks import read_metrics
from tests.experiments.compare.folders import write_variant
from tests.logging_hooks.parsing.log_samples import (
    GIB,
    MEGATRON,
    MIB,
    colossalai_bar,
    megatron,
    nanogpt,
    torchtitan,
)
from tests.wandb_tools import read_offline_run

COMMAND = [sys.executable, "-m", "llm_quant", "parse-log"]
VALIDATION = " validation loss at iteration 50 | lm loss value: 4.250000E+00 |"
MEGATRON_LOG = [
    *(megatron(10 * index, 10 - index, ms, 9000) for index, ms in enumerate((900, 800, 700, 200, 300), 1)),
    "[Rank 1] (after 10 iterations) memory (MB) | allocated: 1.0 | max allocated: 700.0 | reserved: 900.0",
    "[Rank 0] (after 10 iterations) memory (MB) | allocated: 1.0 | max allocated: 600.0 | reserved: 900.0",
    "0/400, SamplesPerSec=64.0",
    VALIDATION,
    " validation loss at the end of training for test data | lm loss value: 1.000000E+00 |",
]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)


def command(lines, *options, log="job.log"):
    Path(log).write_text("\n".join(lines), encoding="utf-8")
    return main(["parse-log", log, *options])


def imported(lines, *options, out="old"):
    assert command(lines, "--out", out, *options) == 0
    return read_metrics(f"{out}/metrics.jsonl"), json.loads(Path(out, "summary.json").read_text())


def test_it_prints_strict_json_from_a_file_or_standard_input(capsys, monkeypatch):
    lines = [megatron(30, float("nan")), VALIDATION]
    assert command(lines) == 0
    assert json.loads(capsys.readouterr().out) == {**MEGATRON, "loss": "nan"}
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(VALIDATION.encode()))))
    assert main(["parse-log", "-", "--validation"]) == 0
    assert capsys.readouterr().out == '{"step": 50, "val_loss": 4.25}\n'


def test_a_log_without_records_prints_none_and_says_so(capsys):
    assert command(["hello"]) == 0
    printed = capsys.readouterr()
    assert not printed.out
    assert "no training metrics" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.log"], "missing.log cannot be read: No such file"),
        (["."], "Is a directory"),
        (["cut.gz", "--out", "old"], "cut off"),
        (["empty.log", "--out", "old"], "no training steps"),
        (["empty.log", "--out", "."], "holds other files"),
        (["empty.log", "--out", "cut.gz"], "is a file"),
        (["empty.log", "--wandb"], "Add --out"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(arguments, message, capsys):
    Path("cut.gz").write_bytes(gzip.compress("\n".join(MEGATRON_LOG).encode())[:-9])
    Path("empty.log").touch()
    assert main(["parse-log", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["cut.gz", "empty.log"]


def test_it_follows_a_live_log_and_ends_quietly_when_its_reader_leaves():
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([*COMMAND, "-"], **pipes) as process:
        print(nanogpt(1, 2), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["step"] == 1
        process.stdout.close()
        print(nanogpt(2, 2), file=process.stdin, flush=True)
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_an_import_has_the_main_tools_steps_and_rates_after_the_warm_up():
    rows, summary = imported(MEGATRON_LOG)
    assert [(row["step"], row["loss"]) for row in rows] == [(10, 9), (20, 8), (30, 7), (40, 6), (50, 5)]
    about = summary.pop("imported")
    assert summary == dict(status="imported", steps=50, loss=5, val_loss=4.25, step_time_s=0.25) | dict(
        median_step_time_s=0.25, tflops=9000, samples_per_sec=64, peak_memory_bytes=700 * MIB
    )
    assert (about["tool"], about["scope"]) == ("Megatron-LM", {"samples_per_sec": "whole job"})
    assert "Megatron-LM's own definition" in about["definitions"]["tflops"]


def test_an_imports_rates_are_work_over_time():
    milliseconds = [9000, 9000, 9000, 100, 100, 1000]
    _, summary = imported([megatron(i, 5, ms, tflops=8000 / ms) for i, ms in enumerate(milliseconds, 1)])
    assert (summary["step_time_s"], summary["tflops"]) == pytest.approx((0.4, 3 * 8 / 1.2))
    assert summary["median_step_time_s"] == 0.1


def test_the_last_of_transformers_running_means_is_the_runs_rate():
    _, summary = imported(
        [f"{{'loss': 2.5, 'train_tokens_per_second': {rate}}}" for rate in range(10, 70, 10)]
    )
    assert summary["tokens_per_sec"] == pytest.approx(60)


def test_lines_that_name_no_step_add_no_rows_to_those_that_do():
    bridge = "Step Time : 0.25s GPU utilization: 410.5MODEL_TFLOP/s/GPU"
    rows, _ = imported([bridge, megatron(10, 7), bridge, megatron(20, 6)])
    assert [row["step"] for row in rows] == [10, 20]


def test_deepspeeds_losses_make_rows_only_if_they_are_alone():
    pipeline = [f"steps: {step} loss: 7.0000 iter time (s): 0.500 samples/sec: 8.000" for step in (5, 10)]
    rows, summary = imported([*pipeline, megatron(10, 6.5)])
    assert ([row["loss"] for row in rows], summary["imported"]["tool"]) == ([6.5], "Megatron-LM")
    assert [row["step"] for row in imported(pipeline)[0]] == [5, 10]


def test_ranks_merge_into_one_row_and_a_restart_replaces_its_steps(capsys):
    lines = [torchtitan(1, 9), torchtitan(1, -1), torchtitan(2, 8), torchtitan(2, 7.5), torchtitan(2, -1)]
    rows, summary = imported(lines)
    assert [row["loss"] for row in rows] == [9, 7.5]
    assert summary["imported"]["scope"] == {"tokens_per_sec": "per device"}
    assert "repeats 1 step with another loss" in capsys.readouterr().err


def test_nanogpts_steps_count_from_one_and_its_estimates_are_not_steps():
    estimate = "step {}: train loss 1.0000, val loss {}".format
    rows, _ = imported([estimate(0, 9.5), nanogpt(0, 9), nanogpt(1, 8), estimate(2, 7.5), nanogpt(2, 7)])
    assert [(row["step"], row["loss"], row.get("val_loss")) for row in rows] == [
        (1, 9, None),
        (2, 8, 7.5),
        (3, 7, None),
    ]


def test_a_log_that_names_no_steps_is_numbered_by_the_interval(capsys):
    lines = [
        "{'loss': 9.0}",
        "{'loss': 9.0}",
        "{'eval_loss': 8.5}",
        "{'train_runtime': 1.0, 'train_loss': 1.0}",
    ]
    assert [row["step"] for row in imported(lines)[0]] == [1, 2]
    assert "--log-interval N" in capsys.readouterr().err
    assert "count of the log's records" in compare("old").warnings[-1]
    assert imported(lines, "--log-interval", "32")[0] == [
        dict(step=32, loss=9),
        dict(step=64, loss=9, val_loss=8.5),
    ]


def test_a_progress_bar_gives_the_steps_and_epoch_lines_stand_in_for_it():
    epoch = ["[Epoch 3 / Train]: Loss = 5", "Rank 1: peak memory usage = 2 GB.", "[Epoch 3 / Test]: Loss = 6"]
    rows, summary = imported([colossalai_bar(1, 9), colossalai_bar(2, 9), colossalai_bar(2, "nan"), *epoch])
    assert [row["step"] for row in rows] == [1, 2]
    assert (summary["status"], summary["val_loss"], summary["peak_memory_bytes"]) == ("diverged", 6, 2 * GIB)
    assert imported(epoch * 2)[0] == [
        dict(step=step, loss=5, val_loss=6, peak_memory_bytes=2 * GIB) for step in (1, 2)
    ]


def test_only_the_same_log_replaces_an_import(capsys):
    rows, _ = imported(MEGATRON_LOG)
    (run,) = write_variant("ours", "fp32", gaps=[0])
    for out in ("old", str(run)):
        assert command([nanogpt(1, 2)], "--out", out, log="other.log") == 2
    assert "another log's import" in capsys.readouterr().err
    assert read_metrics("old/metrics.jsonl") == rows


def test_compare_shows_an_import_beside_our_runs_and_never_ranks_it():
    write_variant("runs", "bf16", dtype="bf16")
    imported(MEGATRON_LOG, out="runs/megatron")
    imported([torchtitan(1, 0.5, tps=10**6)], out="runs/fp32-seed1")
    comparison = compare("runs")
    chosen = comparison.recommendation
    assert [comparison.baseline, chosen.fastest, chosen.smallest, *chosen.within] == [comparison["bf16"]] * 4
    ours, old, titan = table.cells(comparison)
    assert (old["val. loss"], old["last loss"], old["gap"], old["s/step"]) == (
        "4.2500",
        "5.0000",
        "–",
        "0.250",
    )
    assert (ours["TFLOP/s"], old["TFLOP/s"], titan["tokens/s"]) == ("0.100", "9,000*", "1,000,000/device*")
    assert old["verdict"] == titan["verdict"] == "not comparable: imported log"
    assert "TFLOP/s is by Megatron-LM's own definition, per GPU: megatron." in comparison.warnings
    rows = json.loads(to_json(comparison))["variants"]
    assert [row.get("imported_from") for row in rows] == [None, "Megatron-LM", "torchtitan"]
    assert "torchtitan's own" in rows[2]["tflops_definition"]
    assert rows[2]["tokens_per_sec_scope"] == "per device"


@pytest.mark.slow
def test_an_import_can_be_the_baseline_or_alone_and_then_nothing_is_recommended():
    write_variant("runs", "fp32")
    imported(MEGATRON_LOG, out="runs/old")
    against = compare("runs", baseline="old")
    assert against["fp32"].verdict == "not comparable: imported baseline"
    assert against.recommendation.within == compare("runs/old").recommendation.within == []
    assert "own definition" in to_html(against)


@pytest.mark.slow
def test_wandb_gets_every_row_with_foreign_figures_under_their_own_names():
    Path("job.log").write_text("\n".join(torchtitan(step, 10 - step) for step in (1, 2, 3)))
    subprocess.run([*COMMAND, "job.log", "--out", "old", "--wandb"], check=True)
    run = read_offline_run("old")
    assert (run.name, set(run.tags), run.exit_code) == ("old", {"imported", "torchtitan"}, 0)
    assert [(row["step"], row["loss"], row["imported/tflops"]) for row in run.history] == [
        (step, 10 - step, 1203.25) for step in (1, 2, 3)
    ]
    assert not {"tflops", "mfu", "tokens_per_sec"} & {*run.history[0], *run.summary}
    assert run.summary["imported/tokens_per_sec_per_device"] == 6543
