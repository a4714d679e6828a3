"""What commit 54532e5 stored still opens, and trains as it did.

That commit wrote everything in format_1/ from the config.py and corpus/ there. losses.json has its whole
runs. `stopped` is the `quantized` one, stopped after step 4, and `sharded` is `fp32`, stopped likewise under
ZeRO 1 on two ranks. `lengthened` went from 4 steps to 8, and `cut_short` was stopped after step 5 and then
given MAX_STEPS=5. `first_nvfp4` is `nvfp4`,
stopped after step 4. `packed` is the export of `ternary`, and `tokens` is corpus/train.jsonl, prepared.
"""

import json
import shutil
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from llm_quant.data import load_tokenizer, open_corpus
from llm_quant.experiments.compare import compare
from tests.experiments.sweeps import config_of, states, sweep
from tests.train import train

STORED = Path(__file__).with_name("format_1")
REFERENCE = json.loads((STORED / "losses.json").read_text())
# CPUs round a matmul's last bits differently, which a coarse format turns into whole steps.
TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "quantized": 2e-3, "fp8": 1e-2, "nvfp4": 5e-2, "ternary": 1e-2}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "study"))


def go_on(out, *overrides, **settings):
    given = dict(each.split("=", 1) for each in overrides)
    return train(out, {"DATA": "corpus", **given, **settings}, config="config.py")


def assert_trained_as(run, name):
    expected, tolerance = REFERENCE[name], TOLERANCE.get(name, 1e-4)
    assert run.column("loss") == pytest.approx(expected["losses"], abs=tolerance)
    assert run.summary["val_loss"] == pytest.approx(expected["val_loss"], abs=tolerance)


@pytest.mark.parametrize("name", [name for name in REFERENCE if name != "nvfp4"])
def test_a_new_run_has_the_losses_of_that_time(name):
    assert_trained_as(go_on("new", *REFERENCE[name]["settings"], DATA_RULES=1), name)


@pytest.mark.parametrize(("folder", "name"), [("stopped", "quantized"), ("sharded", "fp32")])
def test_a_stopped_run_resumes_on_the_split_that_it_had(folder, name, capsys):
    before = json.loads(Path(folder, "config.json").read_text())
    run = go_on(folder, *REFERENCE[name]["settings"])
    assert "Continuing after step 4" in capsys.readouterr().out
    assert_trained_as(run, name)
    assert (
        run.config["data"].items() >= before["data"].items() and run.config["wandb_id"] == before["wandb_id"]
    )
    assert go_on(folder, *REFERENCE[name]["settings"], MAX_STEPS=9).config["data"] == run.config["data"]
    assert go_on("new").config["data"]["fingerprint"] != before["data"]["fingerprint"]


def test_a_config_json_without_its_data_is_refused_as_damaged(capsys):
    file = Path("stopped/config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "data": None}))
    given = dict(each.split("=", 1) for each in REFERENCE["quantized"]["settings"])
    train("stopped", {"DATA": "corpus", **given}, config="config.py", code=2)
    assert "config.json is damaged" in capsys.readouterr().err


def test_a_run_keeps_the_definition_of_its_recipe_and_so_does_its_branch(capsys):
    before = json.loads(Path("first_nvfp4/config.json").read_text())["identity"]
    assert compare("first_nvfp4").baseline.variant.example.precision == "nvfp4 v1 on fp32"
    branch = go_on("branch", "quantization=nvfp4", BRANCH_FROM="first_nvfp4")
    run = go_on("first_nvfp4", "quantization=nvfp4")
    printed = capsys.readouterr().out
    assert printed.count("earlier definition of nvfp4, and keeps it") == 2 and "nvfp4 v1" in printed
    assert_trained_as(run, "nvfp4")
    assert run.config["identity"]["quantization"] == before["quantization"] and branch.results == run.results
    go_on("today", "quantization=nvfp4", DATA_RULES=1)
    comparison = compare("first_nvfp4", "today")
    assert {each.variant.example.precision for each in comparison.results} == {
        "nvfp4 on fp32",
        "nvfp4 v1 on fp32",
    }
    assert any("first definition" in each for each in comparison.warnings)


def test_a_finished_run_is_left_as_it_is(capsys):
    before = Path("sweep/config-seed1/config.json").read_bytes()
    go_on("sweep/config-seed1", SEED=1)
    assert "already finished" in capsys.readouterr().out
    assert Path("sweep/config-seed1/config.json").read_bytes() == before


def test_a_sweep_gives_its_new_points_the_split_of_its_old_ones(capsys):
    assert states("sweep") == {"config-seed1": "finished"}
    manifest = sweep("config.py", "sweep", "--dry-run", "--seeds", 1, 2, data=None)
    printed = capsys.readouterr()
    assert "1 of 2 runs to do" in printed.out and "earlier settings" not in printed.err
    go_on("sweep/config-seed2", SEED=2, DATA_RULES=config_of(manifest, "config-seed2").data_rules)
    (result,) = compare("sweep").results
    assert result.variant.losses.keys() == {1, 2}


def test_compare_gives_work_over_time_in_place_of_the_stored_medians():
    metrics = Path("sweep/config-seed1/metrics.jsonl")
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    for row, seconds in zip(rows, [9, 9, 9, 1, 1, 1, 1, 16], strict=True):
        row.update(step_time_s=seconds, samples_per_sec=4 / seconds, tokens_per_sec=64 / seconds)
    metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert compare("sweep").baseline.cost("tokens_per_sec") == pytest.approx(5 * 64 / 20)


def test_compare_tells_from_the_logged_rates_that_a_run_was_lengthened():
    comparison = compare("sweep", "lengthened", baseline="config")
    assert comparison["lengthened"].verdict == "not comparable: changed in mid-run"
    assert any("schedule changed after step 4" in each for each in comparison.warnings)


def test_a_stale_validation_loss_is_left_out_and_then_measured():
    assert compare("cut_short").baseline.val_loss is None
    stale = json.loads(Path("cut_short/summary.json").read_text())["val_loss"]
    summary = go_on("cut_short", MAX_STEPS=5).summary
    assert summary["val_step"] == 5 and summary["val_loss"] < stale
    assert compare("cut_short").baseline.val_loss == summary["val_loss"]


def test_a_packed_export_scores_as_it_did(capsys):
    assert main(["eval", "packed", "--data=corpus/validation.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(4.547547, abs=1e-4)


def test_a_token_file_holds_its_text():
    tokens = open_corpus("tokens", load_tokenizer("bytes"), (1, 0, 0)).train
    texts = [json.loads(line)["text"] for line in Path("corpus/train.jsonl").read_text().splitlines()]
    assert bytes(tokens[:].tolist()).decode() == "".join(f"{text}\0" for text in texts)
