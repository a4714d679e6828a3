"""What commit a36193d stored still opens, and goes on.

That commit wrote everything in format_2/ from the configs there and format_1's corpus. losses.json has its
whole runs. `stopped`, `smoothed`, `scheduled` and `muon` were stopped after step 4, and `branch`, of
`stopped`, after step 6. `sweep` is of smoothed.py and `muon_sweep` of config.py under Muon, each with seed 1.
"""

import json
import shutil
from pathlib import Path

import pytest

from llm_quant.experiments.compare import compare
from llm_quant.runs.folder import FORMAT, RunFolder
from llm_quant.runs.identity import HISTORY, variant_settings
from tests.experiments.sweeps import config_of, states, sweep
from tests.train import Folder, train

STORED = Path(__file__).with_name("format_2")
LOSSES = json.loads((STORED / "losses.json").read_text())
MUON = {"optimizer.type": "Muon"}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "study"))
    shutil.copytree(STORED.with_name("format_1") / "corpus", "corpus")


def go_on(out, config="config.py", code=0, **settings):
    return train(out, {"DATA": "corpus", "DATA_RULES": 2, **settings}, config=config, code=code)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_a_stopped_run_goes_on_as_it_would_have():
    run = go_on("stopped")
    assert run.column("loss") == pytest.approx(LOSSES["plain"], abs=1e-4)
    assert run.config["run_folder_format"] == FORMAT
    assert variant_settings(run.config) == variant_settings(go_on("new").config)


def test_a_stopped_run_keeps_its_amax_histories_and_switches_recipes_on_schedule():
    run, new = go_on("scheduled", "scheduled.py"), go_on("new", "scheduled.py")
    assert run.column("loss") == pytest.approx(LOSSES["scheduled"], abs=1e-5)
    assert run.column("stage") == [0] * 6 + [1] * 2
    assert run.column("grad_norm") == pytest.approx(new.column("grad_norm"), rel=1e-5)
    assert len(compare("scheduled", "stopped").results) == 2
    assert variant_settings(run.config) == variant_settings(new.config)


def test_a_branch_goes_on_from_a_renamed_trunk():
    Path("stopped").rename("renamed")
    assert go_on("branch", BRANCH_FROM="renamed").column("loss") == pytest.approx(LOSSES["plain"], abs=1e-4)


def test_a_val_loss_that_was_the_runs_own_loss_is_kept_under_another_name(capsys):
    (before,) = Folder(Path("smoothed")).column("val_loss")
    branch, run = go_on("other", "smoothed.py", BRANCH_FROM="smoothed"), go_on("smoothed", "smoothed.py")
    assert "kept as own_val_loss" in capsys.readouterr().out
    new = go_on("new", "smoothed.py")
    for each in (run, branch):
        assert each.column("loss") == pytest.approx(LOSSES["smoothed"], abs=1e-4)
        assert each.column("own_val_loss") == [before]
        assert each.column("val_loss") == pytest.approx(new.column("val_loss")[1:], abs=1e-4)
    edit("smoothed.py", "0.1", "0.2")
    go_on("smoothed", "smoothed.py", code=2)


def test_such_a_result_is_not_compared_until_its_sweep_has_validated_it_again():
    assert compare("sweep").baseline.val_loss is None
    manifest = sweep("smoothed.py", "sweep", "--dry-run", "--seeds", 1, data=None)
    point = config_of(manifest, "smoothed-seed1")
    run = train("sweep/smoothed-seed1", {"DATA": "corpus", "SEED": 1}, config=point.path)
    expected = go_on("new", "smoothed.py", SEED=1).summary["val_loss"]
    assert compare("sweep").baseline.val_loss == pytest.approx(expected, abs=1e-4)
    assert len(run.rows) == 8 and run.column("own_val_loss")[-1] > expected + 0.01


def test_without_a_checkpoint_such_a_result_is_not_shown(capsys):
    shutil.rmtree("sweep/smoothed-seed1/checkpoints")
    go_on("sweep/smoothed-seed1", "smoothed.py", SEED=1)
    printed = capsys.readouterr().out
    assert "already finished" in printed and "validation loss" not in printed


def test_a_sweep_finds_an_edit_by_its_snapshot(capsys):
    sweep("smoothed.py", "sweep", "--dry-run", "--seeds", 1, 2, data=None)
    assert "2 of 2 runs to do" in capsys.readouterr().out
    shutil.rmtree("sweep")
    shutil.copytree(STORED / "sweep", "sweep")
    edit("smoothed.py", "0.1", "0.2")
    sweep("smoothed.py", "sweep", "--dry-run", "--seeds", 1, 2, data=None, code=2)
    assert "the code of loss" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_goes_on():
    sweep("smoothed.py", "sweep", "--seeds", 1, 2, data=None)
    assert set(states("sweep").values()) == {"finished"}
    (result,) = compare("sweep").results
    assert result.variant.losses.keys() == {1, 2}


def test_runs_before_across_and_after_the_correction_of_an_optimizer_are_three_variants(capsys):
    branch = go_on("other", BRANCH_FROM="muon", **MUON)
    mixed, new = go_on("muon", **MUON), go_on("new", **MUON)
    assert capsys.readouterr().out.count("Steps 1 to 4 were done by an earlier version of Muon") == 2
    stages = [{"last_step": 4, "optimizer.revision": 1}]
    assert variant_settings(mixed.config)[HISTORY] == variant_settings(branch.config)[HISTORY] == stages
    assert go_on("muon", **MUON).config["earlier_stages"] == stages
    assert "earlier version" not in capsys.readouterr().out
    assert variant_settings(new.config)["optimizer.revision"] == 2
    assert "optimizer.revision" not in variant_settings(
        RunFolder(Path("muon_sweep/config-seed1")).read_metadata()
    )
    assert len(compare("muon_sweep", "muon", "new").results) == 3


def restate(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_steps_under_the_earlier_packing_are_named_and_remembered(capsys):
    packed = {"SAVED_ACTIVATIONS": "int8"}
    assert not go_on("clean", BRANCH_FROM="stopped", **packed).config["earlier_stages"]
    restate("stopped", identity=Folder(Path("stopped")).config["identity"] | packed)
    for run in (go_on("other", BRANCH_FROM="stopped"), go_on("stopped", **packed)):
        assert variant_settings(run.config)[HISTORY] == [{"last_step": 4, "SAVED_ACTIVATIONS.revision": 0}]
    assert capsys.readouterr().out.count("1 to 4 were done by an earlier version of SAVED_ACTIVATIONS") == 2


@pytest.mark.parametrize(("first_step", "is_valid"), [(4, False), (5, True)])
def test_steps_with_zero_gradients_still_give_no_result_after_resuming(capsys, first_step, is_valid):
    parts = [part | {"recipe": "int8"} for part in Folder(Path("stopped")).config["precision"]]
    later = [{"first_step": first_step, "precision": parts}]
    restate("stopped", compile=True, versions={"torch": "2.11.0"}, later_precision=later)
    go_on("stopped")
    assert ("zero gradients" in capsys.readouterr().out) != is_valid
    assert (compare("stopped").baseline.val_loss is not None) == is_valid


def test_a_finished_run_of_the_earlier_optimizer_stays_and_is_named_as_that(capsys):
    file = Path("muon_sweep/config-seed1/config.json")
    before = file.read_bytes()
    go_on(file.parent, SEED=1, **MUON)
    assert "earlier version of Muon" in capsys.readouterr().out and file.read_bytes() == before
    sweep("config.py", "muon_sweep", "--dry-run", "--seeds", 1, 2, "--set=optimizer.type=Muon", data=None)
    printed = capsys.readouterr()
    assert "1 of 2 runs to do" in printed.out and "earlier version of Muon" in printed.err
