"""`BRANCH_FROM`."""

import shutil

import pytest
import torch

from llm_quant.experiments.compare import compare
from llm_quant.experiments.compare.variants import differences
from tests.experiments.sweeps import sweep
from tests.train import DROPOUT, TINY, assert_same_weights, train, with_hook

TRUNK = {
    **DROPOUT,
    "quantization": "fp8_delayed",
    "model.dtype": "bf16",
    "SAVE_STEPS": 4,
    "KEEP_CHECKPOINTS": 9,
}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    return train(tmp_path_factory.mktemp("study") / "trunk", TRUNK)


def branch(trunk, out, code=0, **settings):
    return train(out, {**TRUNK, "BRANCH_FROM": trunk.checkpoints[-1], **settings}, code=code)


def test_a_branch_with_unchanged_settings_equals_its_trunk(trunk, tmp_path, capsys):
    before = {path: path.read_bytes() for path in trunk.path.rglob("*.json*")}
    run = branch(trunk, tmp_path)
    assert "after step 4" in capsys.readouterr().out
    assert run.results == trunk.results and run.summary["val_loss"] == trunk.summary["val_loss"]
    assert_same_weights(run, trunk)
    assert len(run.column("step_time_s")) == 6 and run.config["wandb_id"] != trunk.config["wandb_id"]
    assert before == {path: path.read_bytes() for path in trunk.path.rglob("*.json*")}


@pytest.mark.parametrize("then", [None, "nvfp4", {"blocks.0": "fp8_delayed", "head": "fp8_delayed"}], ids=str)
def test_a_branch_with_another_recipe_equals_the_scheduled_switch(trunk, tmp_path, then):
    run = branch(trunk, tmp_path / "branch", quantization=then)
    scheduled = train(tmp_path / "scheduled", {**TRUNK, "quantization_schedule": {4: then}})
    assert run.results == scheduled.results != trunk.results
    assert_same_weights(run, scheduled)


def test_what_the_config_says_of_the_trunks_steps_is_not_reported_as_done(trunk, tmp_path, capsys):
    run = branch(trunk, tmp_path, quantization="ternary", quantization_schedule={2: "int8", 7: None})
    printed = capsys.readouterr().out
    assert "quantization is not used" in printed and "ternary" not in printed and "Steps 5 to 7" in printed
    assert run.column("stage") == [0] * 3 + [1] * 3
    said = "fp8_delayed on bf16, then int8 on bf16 after step 4, then bf16 after step 7"
    assert compare(run.path).baseline.variant.example.precision == said


@pytest.mark.parametrize(("first", "then"), [("fp16", "bf16"), ("bf16", "fp16")])
def test_the_gradients_amaxes_follow_the_loss_scale(tmp_path, first, then):
    settings = {"quantization": "fp8_delayed", "DIAGNOSTICS_STEPS": 1}
    growing = {"fp16": dict(fp16=dict(initial_scale=64, growth_interval=1, max_scale=2**14)), "bf16": {}}
    trunk = train(tmp_path / "trunk", {**settings, **growing[first], "model.dtype": first})
    run = train(
        tmp_path / "run",
        {**settings, **growing[then], "model.dtype": then, "BRANCH_FROM": trunk.path, "MAX_STEPS": 14},
    )
    for each in (trunk, run):
        assert max(each.column("diagnostics/decoder/gradients_underflow")) < 0.005
        assert max(each.column("diagnostics/decoder/gradients_saturated")) < 0.005


def test_a_branch_takes_its_own_rate(trunk, tmp_path):
    run = branch(trunk, tmp_path, **{"optimizer.lr": 1e-3, "LR_DECAY": "constant"})
    assert run.column("lr") == trunk.column("lr")[:4] + [1e-3] * 6
    assert run.column("loss")[:5] == trunk.column("loss")[:5]


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
@pytest.mark.parametrize(("first", "then"), [("fp32", "bf16"), ("fp16", "fp32"), ("bf16", "fp16")])
def test_a_branch_may_change_the_dtype(tmp_path, first, then, optimizer):
    settings = {"optimizer.type": optimizer, "SAVE_STEPS": 6, "fp16": dict(initial_scale=8)}
    settings |= {"optimizer.momentum": 0.9} if optimizer == "SGD" else {}
    trunk = train(tmp_path / "trunk", {**settings, "model.dtype": first})
    run = train(tmp_path / "run", {**settings, "model.dtype": then, "BRANCH_FROM": trunk.checkpoints[-1]})
    assert run.column("loss") == pytest.approx(trunk.column("loss"), abs=0.02)
    assert {each.dtype for each in run.weights.values()} == {
        {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[then]
    }


@pytest.mark.slow
def test_a_branch_may_change_the_layout(trunk, tmp_path):
    settings = {**TRUNK, "BRANCH_FROM": trunk.checkpoints[-1], "zero": dict(stage=1), "BATCH_SIZE": 2}
    run = train(tmp_path, {**settings, "WEIGHT_UPDATE": "master"}, ranks=2)
    assert run.column("loss") == pytest.approx(trunk.column("loss"), abs=0.15)  # other dropout


def test_a_branch_resumes_without_its_trunk_but_not_beside_another(tmp_path, capsys):
    trunk = train(tmp_path / "trunk", {"MAX_STEPS": 4, "LR_DECAY": "constant"})
    settings = {"BRANCH_FROM": trunk.path, "quantization": "int8", "LR_DECAY": "constant"}
    whole = train(tmp_path / "whole", settings)
    stopping = with_hook(tmp_path, "if step == 6: trainer.ask_to_stop()", "before_train_iter")
    train(tmp_path / "run", settings, config=stopping, code=75)
    shutil.rmtree(trunk.path)
    run = train(tmp_path / "run", settings, config=stopping)
    assert run.results == whole.results and run.config["branch"] == whole.config["branch"]
    assert not run.config["earlier_stages"]
    train(trunk.path, {"MAX_STEPS": 5})
    train(tmp_path / "run", settings, config=stopping, code=2)
    assert "now holds another run" in capsys.readouterr().err


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize("within", ["", "checkpoints/step-00000004"])
def test_a_branch_goes_on_when_its_trunk_has_moved(tmp_path, capsys, within, has_checkpoint):
    settings = {"LR_DECAY": "constant", "SAVE_STEPS": 2}
    trunk = train(tmp_path / "trunk", {**settings, "MAX_STEPS": 4})
    train(tmp_path / "other", {**settings, "MAX_STEPS": 4})

    def go_on(source, steps, code=0):
        given = {**settings, "BRANCH_FROM": tmp_path / source, "MAX_STEPS": steps}
        return train(tmp_path / "run", given, code=code)

    run = go_on(f"trunk/{within}", 5)
    if not has_checkpoint:
        shutil.rmtree(run.path / "checkpoints")
        (run.path / "summary.json").unlink()
    trunk.path.rename(tmp_path / "renamed")
    go_on(f"other/{within}", 6, code=2)
    go_on("renamed/checkpoints/step-00000002", 6, code=2)
    assert "BRANCH_FROM was" in capsys.readouterr().err
    go_on(f"renamed/{within}", 6)
    shutil.rmtree(tmp_path / "renamed")
    assert go_on(f"renamed/{within}", 10).results == train(tmp_path / "whole", settings).results


def test_a_sweep_keeps_its_branches_when_their_trunk_has_moved(trunk, tmp_path, capsys):
    settings = [f"--set={key}={value}" for key, value in TRUNK.items()]
    for place in ("first", "second"):
        start = shutil.copytree(trunk.path, tmp_path / place) / "checkpoints/step-00000004"
        sweep(TINY, tmp_path / "out", "--dry-run", *settings, f"--set=BRANCH_FROM={start}")
        branch(trunk, tmp_path / "out/tiny", BRANCH_FROM=start)
    printed = capsys.readouterr()
    assert "already finished" in printed.out and "earlier settings" not in printed.err


def test_a_branch_that_fails_before_its_first_checkpoint_branches_again(trunk, tmp_path):
    failing = with_hook(tmp_path, "if step == 6 and 'FAIL' in os.environ: raise KeyError")
    settings = {**TRUNK, "BRANCH_FROM": trunk.checkpoints[-1], "SAVE_STEPS": 0}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError):
        patch.setenv("FAIL", "1")
        train(tmp_path / "run", settings, config=failing)
    assert train(tmp_path / "run", settings, config=failing).results == trunk.results


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"SEED": 7}, "SEED was 1024, and is now 7"),
        ({"BATCH_SIZE": 8}, "the global batch was 4"),
        ({"model.depth": 1}, "model.depth was 2"),
        ({"optimizer.weight_decay": 0.3}, "optimizer.weight_decay"),
        ({"SPLIT": "1,1"}, "gives other tokens"),
        ({"MAX_STEPS": 4}, "Raise MAX_STEPS"),
        ({"BRANCH_FROM": "nowhere"}, "there is no checkpoint"),
    ],
    ids=str,
)
def test_what_a_branch_cannot_change_is_refused(trunk, tmp_path, capsys, settings, said):
    assert not branch(trunk, tmp_path / "run", code=2, **settings).path.exists()
    error = capsys.readouterr().err
    assert said in error and "BRANCH_FROM" in error


def test_a_damaged_checkpoint_is_refused_and_left_as_it_is(trunk, tmp_path, capsys):
    copy = shutil.copytree(trunk.path, tmp_path / "copy")
    file = copy / "checkpoints/step-00000010/optimizer-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    branch(trunk, tmp_path / "run", code=2, BRANCH_FROM=copy, MAX_STEPS=12)
    assert "does not match its checksum" in capsys.readouterr().err and file.exists()


def test_compare_counts_the_trunks_tokens_and_pairs_seeds_across_trunks(tmp_path):
    for seed in (1, 2):
        settings = {"SEED": seed, "SAVE_STEPS": 4, "KEEP_CHECKPOINTS": 9, "EVAL_BATCHES": 20, "SPLIT": "1,1"}
        start = train(tmp_path / f"trunk-seed{seed}", settings).checkpoints[-1]
        train(tmp_path / f"qat-seed{seed}", {**settings, "BRANCH_FROM": start, "quantization": "ternary"})
        train(tmp_path / f"slow-seed{seed}", {**settings, "BRANCH_FROM": start, "LR_DECAY": "linear"})
    train(tmp_path / "long-seed2", {**settings, "BRANCH_FROM": start, "MAX_STEPS": 20})
    comparison = compare(tmp_path, baseline="trunk")
    for name in ("qat", "slow"):
        assert comparison[name].gap.pairs == 2 and not comparison[name].unlike
        assert comparison[name].variant.example.tokens == 10 * 4 * 16
    assert set(comparison["long"].unlike) == {"history", "tokens"}
    assert comparison["qat"].variant.example.precision == "fp32, then ternary on fp32 after step 4"
    assert comparison["slow"].variant.example.precision == "fp32"
    assert "branched after step 4 (until then: no quantization)" in differences(
        comparison["qat"].variant, comparison.baseline.variant
    )


def test_a_sweep_checks_its_branches_before_any_runs(trunk, tmp_path, capsys):
    settings = [
        f"--set={key}={value}" for key, value in {**TRUNK, "BRANCH_FROM": trunk.checkpoints[-1]}.items()
    ]
    assert len(sweep(TINY, tmp_path / "one", "--dry-run", *settings).points) == 1
    sweep(TINY, tmp_path / "two", "--dry-run", "--seeds", 1, 2, *settings, code=2)
    assert "SEED was 1024" in capsys.readouterr().err


def test_a_sweep_that_must_branch_again_needs_its_trunk_before_it_moves_anything(tmp_path, capsys):
    trunk = train(tmp_path / "trunk", {"MAX_STEPS": 4})
    flags = ["--dry-run", "--seeds", 1024, f"--set=BRANCH_FROM={trunk.path}"]
    (name,) = sweep(TINY, tmp_path / "sweep", *flags).points
    train(tmp_path / "sweep" / name, {"BRANCH_FROM": trunk.path})
    shutil.rmtree(trunk.path)
    sweep(TINY, tmp_path / "sweep", *flags, "--set=MAX_STEPS=20", code=2)
    assert "there is no checkpoint" in capsys.readouterr().err
