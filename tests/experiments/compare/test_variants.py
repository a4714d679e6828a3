"""Which folders are runs, which runs are one variant, and what it is called."""

import json
import shutil

import pytest

from llm_quant.experiments.compare import compare
from llm_quant.experiments.sweep.manifest import Manifest, Point
from llm_quant.runs.folder import RunFolder
from tests.experiments.compare.folders import edit, write_run, write_variant


def seeds(*folders):
    results = compare(*folders).results
    found = {result.label: [run.seed for run in result.variant.runs] for result in results}
    assert len(found) == len(results)
    return found


def test_runs_are_found_at_any_depth_and_counted_once(tmp_path):
    first, *_ = write_variant(tmp_path / "a" / "b", "fp32")
    write_run(first / "checkpoints" / "inner", seed=9)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "config.json").write_text('{"model_type": "gpt2"}')
    comparison = compare(tmp_path, first, tmp_path / "link")
    assert [len(result.variant.runs) for result in comparison.results] == [3]
    assert comparison.warnings == []


def test_a_run_is_named_after_its_folder_when_given_as_a_dot(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "fp32-seed1")
    (folder / "checkpoints").mkdir()
    monkeypatch.chdir(folder)
    assert seeds(".") == seeds("checkpoints/..") == {"fp32": [1]}


def test_plain_train_folders_are_told_apart_by_what_differs(tmp_path):
    write_run(tmp_path / "demo-20260101-100000")
    write_run(tmp_path / "demo-20260101-100000-2", seed=2)
    write_run(tmp_path / "demo-20260101-110000", dtype="bf16", recipe="int8")
    write_run(tmp_path / "demo-20260101-120000", dtype="bf16")
    write_run(tmp_path / "demo-20260101-130000", dtype="bf16", lr=0.5)
    assert seeds(tmp_path) == {
        "demo (fp32)": [1, 2],
        "demo (int8 on bf16)": [1],
        "demo (bf16), optimizer.lr=0.01": [1],
        "demo (bf16), optimizer.lr=0.5": [1],
    }


def test_edited_code_and_a_corrected_optimizer_are_named(tmp_path):
    def change(run, identity, **changes):
        stored = json.loads((run / "config.json").read_text())["identity"]
        edit(run / "config.json", run_folder_format=3, identity=stored | identity, **changes)

    for run, digest in zip(write_variant(tmp_path, "own"), "aab", strict=True):
        change(run, {"loss": "smooth", "code": {"loss": 16 * digest}})
    for run, revision in zip(write_variant(tmp_path, "muon"), (1, 2, 2), strict=True):
        change(run, {"optimizer.type": "Muon"}, revisions={"optimizer.revision": revision})
    assert seeds(tmp_path) == {
        "own, loss with code aaaaaaaa": [1, 2],
        "own, loss with code bbbbbbbb": [3],
        "muon, optimizer before its correction": [1],
        "muon": [2, 3],
    }
    found = compare(tmp_path)
    assert found.baseline.label == "muon" and any("were corrected" in each for each in found.warnings)
    earlier = found["muon, optimizer before its correction"]
    assert earlier.verdict == "not comparable: another version of the optimizer"


def test_runs_of_the_earlier_packing_are_kept_apart(tmp_path):
    write_variant(tmp_path, "fp32")
    for run, revisions in zip(write_variant(tmp_path, "packed"), (None, {}, {}), strict=True):
        identity = json.loads((run / "config.json").read_text())["identity"] | {"SAVED_ACTIVATIONS": "int8"}
        edit(run / "config.json", identity=identity, revisions=revisions)
    earlier = "packed, SAVED_ACTIVATIONS before its correction"
    assert seeds(tmp_path) == {"fp32": [1, 2, 3], earlier: [1], "packed": [2, 3]}
    found = compare(tmp_path, baseline="packed")
    assert found[earlier].verdict == "not comparable: another version of SAVED_ACTIVATIONS"
    assert any("before SAVED_ACTIVATIONS was corrected" in each for each in found.warnings)


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({}, False),
        ({"compile": False, "earlier_stages": [{"last_step": 3, "COMPILE": True}]}, False),
        ({"compile": False}, True),
        ({"versions": {"torch": "2.5.1"}}, True),
        ({"run_folder_format": 3, "revisions": {}}, True),
    ],
)
def test_a_recipe_that_got_zero_gradients_gives_no_verdict(tmp_path, changes, is_valid):
    for run in (*write_variant(tmp_path, "fp32"), *write_variant(tmp_path, "int8", recipe="int8")):
        edit(run / "config.json", **{"compile": True, "versions": {"torch": "2.11.0+cu128"}, **changes})
    found = compare(tmp_path)
    assert found.baseline.label == "fp32" and found.baseline.val_loss is not None
    assert found["int8"].verdict == ("no measurable difference" if is_valid else "no result: invalid")
    assert any("zero gradients" in each for each in found.warnings) != is_valid


def test_a_stored_validation_loss_that_is_the_users_own_gives_no_verdict(tmp_path):
    write_variant(tmp_path, "fp32")
    for file in (run / "config.json" for run in write_variant(tmp_path, "smooth", (0.29, 0.29, 0.29))):
        edit(file, identity=json.loads(file.read_text())["identity"] | {"loss": "smooth"})
    smooth = compare(tmp_path)["smooth"]
    assert (smooth.verdict, smooth.gap) == ("no result: val_loss is not the cross-entropy", None)
    assert smooth.variant.example.history.loss and not smooth.variant.example.history.val_loss


def test_the_settings_group_runs_whatever_their_folders_are_called(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / f"try{seed}", seed=seed)
        write_run(tmp_path / "half" / f"seed{seed}", seed=seed, dtype="bf16")
    assert seeds(tmp_path) == {"try": [1, 2], "half": [1, 2]}


@pytest.mark.parametrize(
    "change",
    [
        dict(compile=True),
        dict(model={"checkpoint": True}),
        dict(layout={"summary": "data 2", "world_size": 2}),
        dict(schedule={"steps": 10, "warmup_steps": 5}),
        dict(validation={"windows": 200, "length": 16}),
    ],
)
def test_settings_outside_the_identity_make_a_variant_too(tmp_path, change):
    edit(write_variant(tmp_path, "fp32")[2] / "config.json", **change)
    assert sorted(seeds(tmp_path).values()) == [[1, 2], [3]]


def test_two_sweeps_with_the_same_names_keep_their_variants(tmp_path):
    write_variant(tmp_path / "monday", "fp32")
    write_variant(tmp_path / "friday", "fp32", device="Other chip")
    assert seeds(tmp_path) == {"monday/fp32": [1, 2, 3], "friday/fp32": [1, 2, 3]}


def test_a_repeated_seed_counts_once_and_hides_no_divergence(tmp_path):
    write_run(tmp_path / "a-20260101-100000", loss=2.5)
    write_run(tmp_path / "a-20260101-110000", status="failed")
    write_run(tmp_path / "b-20260101-100000", dtype="fp16", status="diverged")
    write_run(tmp_path / "b-20260101-110000", dtype="fp16")
    comparison = compare(tmp_path)
    assert (comparison["a"].val_loss, comparison["a"].val_loss_sd) == (2.5, None)
    assert comparison["b"].verdict == "diverged"
    assert "a-20260101-110000 (failed)" in comparison.warnings[-1]


def _empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


DAMAGE = {
    "Interrupted": lambda run: (run / "summary.json").unlink(),
    "Stopped": lambda run: edit(run / "summary.json", status="stopped"),
    "Failed": lambda run: edit(run / "summary.json", status="failed"),
    "Stopped, so": lambda run: edit(run / "summary.json", steps=4),
    "Not started": _empty,
    "Finished (no validation loss)": lambda run: edit(run / "summary.json", val_loss=None),
    "Damaged (val_loss": lambda run: edit(run / "summary.json", val_loss=[1]),
    "Damaged (summary.json": lambda run: (run / "summary.json").write_text('{"status": "fini'),
    "Damaged (summary.json cannot": lambda run: (run / "summary.json").write_text("[]"),
    "Damaged (config.json cannot": lambda run: (run / "config.json").write_bytes(b"\0\xff"),
    "Damaged (config.json lacks": lambda run: edit(run / "config.json", identity=None),
    "Damaged (no config.json": lambda run: (run / "config.json").unlink(),
    "Damaged (written by a newer": lambda run: edit(run / "config.json", run_folder_format=99),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_run_without_a_result_stays_in_its_variant_and_is_named(tmp_path, said):
    DAMAGE[said](write_variant(tmp_path, "fp32")[1])
    comparison = compare(tmp_path)
    (result,), (warning,) = comparison.results, comparison.warnings
    assert (len(result.variant.runs), result.val_loss) == (3, pytest.approx(1.95))
    assert warning.startswith(said) and "fp32 seed 2" in warning


def test_the_points_of_a_sweep_that_have_no_folder_yet_are_listed(tmp_path):
    write_variant(tmp_path, "fp32", gaps=[0])
    names = ("fp32-seed1", "fp32-seed2", "int8-seed1")
    Manifest(tmp_path, points={name: Point(name, "a.py", [], 1, 10, name) for name in names}).write()
    assert seeds(tmp_path) == {"fp32": [1, 2], "int8": [1]}
    assert compare(tmp_path)["int8"].verdict == "no result: not started"
    (tmp_path / "sweep.json").write_text("{")
    assert "list of runs cannot be read" in compare(tmp_path).warnings[0]


def test_a_run_in_progress_is_said_to_be_running(tmp_path):
    with RunFolder(write_run(tmp_path / "fp32", status=None)).locked():
        assert compare(tmp_path).baseline.verdict == "no result: running"


def test_files_saved_again_on_windows_read_the_same(tmp_path):
    for run, encoding in zip(write_variant(tmp_path, "fp32"), ("utf-8-sig", "utf-16", "utf-8"), strict=True):
        for file in run.glob("*.json"):
            text = json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True)
            file.write_text(text, encoding=encoding, newline="\r\n")
    assert compare(tmp_path).baseline.variant.losses == {1: 2.0, 2: 2.1, 3: 1.9}
