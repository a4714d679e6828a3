"""A later version has more settings. Their declarations alone make every command treat them rightly."""

import dataclasses
import shutil

import pytest

from llm_quant.config import RunConfig, read
from llm_quant.config.effects import defaults, effects
from llm_quant.config.schema import NO_EFFECT, SETTINGS
from llm_quant.config.setting import Effect, setting, settings_of
from llm_quant.experiments.compare import compare
from llm_quant.experiments.compare.variants import differences as described
from llm_quant.models import GPTSpec
from llm_quant.precision.optim.spec import OptimizerSpec
from llm_quant.run_setup.check import layout
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.identity import HISTORY, differences, variant_settings
from llm_quant.runs.segments import conditions
from llm_quant.values import whole
from tests.experiments.compare.folders import edit
from tests.experiments.compare.test_scales import write_point
from tests.experiments.sweeps import sweep
from tests.train import TINY, Folder, train

SHORT = {"MAX_STEPS": 1, "LR_DECAY": "constant", "SEED": 1}
LONGER = {**SHORT, "MAX_STEPS": 2}
WIDE = {"WINDOW": 64}
FIXED = Effect("loss", "never", before=0)
IN_A_BRANCH = Effect("precision", "in a branch", before=0)
OF_LOSS = Effect("loss", "on resuming", before=0)
OF_COST = Effect("cost", "on resuming", before=0)


def declare(patch, effect):
    """Give `RunConfig` one more line, as a later version would."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(RunConfig):
        window: int = setting("WINDOW", effect, whole(0), 0)

    patch.setattr(read, "RunConfig", Later)
    patch.setitem(SETTINGS, "WINDOW", settings_of(Later)["WINDOW"])


def signature(folder, **settings):
    flags = (f"--set={key}={value}" for key, value in settings.items())
    return sweep(TINY, folder, "--dry-run", *flags).points["tiny"].signature


def seeds_by_variant(folder):
    return sorted(sorted(run.seed for run in each.variant.runs) for each in compare(folder).results)


@pytest.fixture(scope="module")
def _stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    return train(root / "run", SHORT).path, signature(root / "plan")


@pytest.fixture
def stored(_stored, tmp_path):
    """A run and a sweep's signature from before the setting existed."""
    return Folder(shutil.copytree(_stored[0], tmp_path / "out/tiny-seed1")), _stored[1]


@pytest.mark.parametrize(
    "effect", [FIXED, IN_A_BRANCH, OF_LOSS, OF_COST, NO_EFFECT], ids=lambda e: f"{e.changes} {e.may_change}"
)
def test_a_setting_that_is_declared_once_is_treated_rightly_everywhere(
    stored, tmp_path, monkeypatch, capsys, effect
):
    (run, before), out, counts = stored, tmp_path / "out", effect is not NO_EFFECT
    declare(monkeypatch, effect)
    earlier = [{"last_step": 1, "WINDOW": 0}]

    assert signature(tmp_path / "plan") == before
    assert (signature(tmp_path / "plan", **WIDE) != before) == counts

    train(out / "tiny-seed2", {**SHORT, "SEED": 2})
    train(out / "tiny-seed3", {**SHORT, "SEED": 3, **WIDE})
    assert seeds_by_variant(out) == ([[1, 2], [3]] if counts else [[1, 2, 3]])
    if counts:
        plain, wide = (each.variant for each in compare(out).results)
        assert (described(wide, plain), described(plain, wide)) == (["WINDOW=64"], ["WINDOW=0"])
        assert ("WINDOW=64" in wide.example.precision) == (effect is IN_A_BRANCH)

    train(run.path, SHORT)
    assert "already finished" in capsys.readouterr().out
    train(run.path, {**SHORT, **WIDE}, code=2 if counts else 0)
    assert ("WINDOW" in capsys.readouterr().err) == counts

    branched = {**LONGER, **WIDE, "BRANCH_FROM": run.path}
    branch = train(tmp_path / "branch", branched, code=2 if effect is FIXED else 0)
    if effect is FIXED:
        assert "WINDOW was 0, and is now 64" in capsys.readouterr().err
    else:
        assert ("WINDOW" in branch.config["branch"]["before"]) == (effect is IN_A_BRANCH)
        assert variant_settings(branch.config)[HISTORY] == (earlier if effect is OF_LOSS else [])

    train(run.path, {**LONGER, **WIDE}, code=2 if effect in (FIXED, IN_A_BRANCH) else 0)
    assert run.config["earlier_stages"] == (earlier if effect in (OF_LOSS, OF_COST) else [])
    assert variant_settings(run.config)[HISTORY] == (earlier if effect is OF_LOSS else [])


@pytest.mark.parametrize("effect", [FIXED, IN_A_BRANCH], ids=lambda effect: effect.changes)
def test_the_baseline_of_another_scale_may_differ_in_a_new_setting_unless_it_is_a_precision(
    tmp_path, monkeypatch, effect
):
    declare(monkeypatch, effect)
    write_point(tmp_path, "fp32", 1, 2)
    write_point(tmp_path, "large", 1, 2, size=2)
    write_point(tmp_path, "large-int8", 1, 2, size=2, recipe="int8")
    large = tmp_path / "large-seed1"
    edit(large / "config.json", identity=Folder(large).config["identity"] | WIDE)
    assert compare(tmp_path, baseline="fp32").has_scales == (effect is FIXED)


def test_a_run_records_all_that_is_declared_to_have_an_effect(stored):
    metadata = RunFolder(stored[0].path).read_metadata()
    recorded = {*metadata["identity"], *conditions(metadata), *defaults(), "validation", "hooks"}
    recorded |= {name.partition(".")[0] for name in metadata["identity"]}
    declared = {
        effect.recorded_as or name
        for name, effect in effects().items()
        if effect.changes != "nothing" and "*" not in name
    }
    assert declared <= recorded


def test_all_that_may_change_on_resuming_is_among_the_conditions(stored):
    """The identity leaves such a part of `model` out, so variants would merge if no condition had it."""
    recorded = {*conditions(RunFolder(stored[0].path).read_metadata()), "validation", "hooks"}
    declared = {
        effect.recorded_as or (name if name.startswith("model.") else name.partition(".")[0])
        for name, effect in effects().items()
        if effect.may_change == "on resuming" and effect.changes != "nothing"
    }
    assert declared <= recorded


def add_to_model(patch, value):
    arguments = GPTSpec.to_arguments
    patch.setattr(GPTSpec, "to_arguments", lambda spec: {**arguments(spec), "window": value})


def add_to_optimizer(patch, value):
    """Only what is stored has it: the optimizer itself could not be built with it."""
    patch.setattr(OptimizerSpec, "settings", property(lambda spec: {**spec.arguments, "window": value}))


def add_to_layout(patch, value):
    stored = layout.Layout.to_json
    patch.setattr(layout.Layout, "to_json", lambda own: {**stored(own), "window": value})


@pytest.mark.parametrize(
    ("key", "effect", "add"),
    [
        ("model", FIXED, add_to_model),
        ("model", OF_COST, add_to_model),
        ("optimizer", FIXED, add_to_optimizer),
        ("parallel", OF_COST, add_to_layout),
    ],
)
def test_a_new_part_of_a_dict_breaks_no_run_and_no_sweep_and_splits_no_variant(
    stored, tmp_path, monkeypatch, capsys, key, effect, add
):
    (run, before), out = stored, tmp_path / "out"
    monkeypatch.setitem(SETTINGS[key].effect.parts, "window", effect)
    with monkeypatch.context() as patch:
        add(patch, 0)
        assert signature(tmp_path / "plan") == before
        train(run.path, SHORT)
        assert "already finished" in capsys.readouterr().out
        train(out / "tiny-seed2", {**SHORT, "SEED": 2})
    assert seeds_by_variant(out) == [[1, 2]]

    add(monkeypatch, 64)
    assert signature(tmp_path / "plan") != before
    train(run.path, SHORT, code=2)
    condition = "(layout)" if add is add_to_layout else "(model.window)"
    said = condition if effect is OF_COST else f"{key}.window was 0, and is now 64"
    assert said in capsys.readouterr().err
    train(out / "tiny-seed3", {**SHORT, "SEED": 3})
    assert seeds_by_variant(out) == [[1, 2], [3]]


def test_a_refusal_names_the_default_of_a_setting_that_was_not_stored(stored, capsys):
    run, _ = stored
    assert "DECAY_VECTORS" not in run.config["identity"]
    train(run.path, {**SHORT, "DECAY_VECTORS": False}, code=2)
    assert "DECAY_VECTORS was True, and is now False" in capsys.readouterr().err


def test_a_value_that_was_stored_as_a_secret_keeps_no_run_from_resuming():
    stored = {"quantization": {"*.key": "<redacted>", "head": "int8"}}
    assert not differences(stored, {"quantization": {"*.key": "nvfp4", "head": "int8"}})
    assert differences(stored, {"quantization": {"*.key": "nvfp4", "head": "fp8"}})
