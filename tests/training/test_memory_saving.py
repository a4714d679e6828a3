"""Whole runs with `SAVED_ACTIVATIONS`, low-bit moments and `STEP_IN_BACKWARD`."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from colossalai.booster import Booster
from colossalai.booster.plugin import TorchDDPPlugin

from llm_quant import QuantPlugin, launch
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.experiments.compare import compare
from llm_quant.run_setup.check.run import check_run
from tests.train import DROPOUT, TINY, Folder, assert_same_weights, train, with_hook

WIDE = {"model.hidden_size": 64, "model.dtype": "bf16", "LR_DECAY": "constant", "MAX_STEPS": 4, **DROPOUT}
SETTINGS = {
    "int8": {"SAVED_ACTIVATIONS": "int8"},
    "int4, checkpointed": {"SAVED_ACTIVATIONS": "int4", "model.checkpoint": True},
    "4-bit Adam": {"optimizer.type": "AdamW4bit"},
    "8 bits": {"SAVED_ACTIVATIONS": "fp8", "optimizer.type": "AdamW8bit", "quantization": "int8"},
    "4 bits": {"SAVED_ACTIVATIONS": "int4", "optimizer.type": "AdamW4bit", "model.layernorm_dtype": "fp32"},
}
LAYOUTS = {
    "alone": {"STEP_IN_BACKWARD": True},
    "ddp": {},
    **{f"zero{stage}": {"zero": dict(stage=stage)} for stage in (1, 2, 3)},
    "tensor": {"parallel.tensor": 2},
    "pipeline": {"parallel.pipeline": 2},
}
IN_BACKWARD = {"STEP_IN_BACKWARD": True}
UNCLIPPED = {"clip_grad_norm": 0}


def marks_of(name, layout):
    if layout == "alone":
        return []
    return [pytest.mark.slow] if name == "4 bits" else [pytest.mark.full]


@pytest.mark.parametrize(
    ("name", "layout"), [pytest.param(a, b, marks=marks_of(a, b)) for a in SETTINGS for b in LAYOUTS]
)
def test_each_setting_trains_as_the_plain_run_does_and_resumes_bit_for_bit(name, layout, tmp_path):
    settings, ranks = {**WIDE, **SETTINGS[name], **LAYOUTS[layout]}, 1 if layout == "alone" else 2
    plain = train(
        tmp_path / "plain", {**settings, "SAVED_ACTIVATIONS": None, "optimizer.type": "AdamW"}, ranks
    )
    whole = train(tmp_path / "whole", settings, ranks)
    train(tmp_path / "parts", {**settings, "MAX_STEPS": 2}, ranks)
    parts = train(tmp_path / "parts", settings, ranks)
    assert parts.results == whole.results != plain.results
    assert_same_weights(parts, whole)
    assert whole.column("loss")[0] == plain.column("loss")[0]
    assert whole.column("loss") == pytest.approx(plain.column("loss"), abs=0.1)
    for setting, measure in (("SAVED_ACTIVATIONS", "activation_bytes"), ("optimizer.type", "state_bytes")):
        assert (whole.summary[measure] < 0.9 * plain.summary[measure]) == (setting in settings)


def test_a_run_records_what_it_keeps_and_compare_shows_the_models_memory(tmp_path, capsys):
    plain = train(tmp_path / "plain", {**WIDE, "quantization_schedule": {2: "fp8"}})
    assert [row["step"] for row in plain.rows if "activation_bytes" in row] == [1, 3]
    assert plain.summary["activation_bytes"] == max(plain.column("activation_bytes"))
    packed = train(tmp_path / "packed", {**WIDE, **SETTINGS["4 bits"]})
    assert "saved by 4-bit Adam, activations in int4" in capsys.readouterr().out
    expected = packed.summary["state_bytes"] + packed.summary["activation_bytes"]
    assert compare(tmp_path, baseline="plain")["packed"].cost("model_memory_bytes") == expected


PEAKS = """
import sys
from llm_quant.cli.main import main
from logging_hooks.measure.memory import peak_resident_bytes
assert main(sys.argv[1:]) == 0
print(peak_resident_bytes())
"""


@pytest.mark.slow
def test_saving_and_the_closing_sample_do_not_raise_the_peak(tmp_path):
    """An fp32 copy of these weights would take 96 MiB."""
    lean = {**SETTINGS["4 bits"], **IN_BACKWARD, **UNCLIPPED, "model.dtype": "bf16", "MAX_STEPS": 2}
    sizes = {"model.hidden_size": 512, "model.depth": 8, "SEQ_LENGTH": 4, "EVAL_BATCHES": 1}
    flags = [f"--set={key}={value}" for key, value in {**lean, **sizes}.items()]
    command = [sys.executable, "-c", PEAKS, "train", f"--out={tmp_path}", *flags]
    variables = {**os.environ, "WANDB_MODE": "disabled"}  # its client imports pandas as it closes
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    assert "sample ─" in output and Folder(tmp_path).checkpoints
    assert int(output.split()[-1]) - Folder(tmp_path).summary["peak_memory_bytes"] < 24 * 2**20


def test_a_run_keeps_its_saved_activations_and_a_branch_may_change_them(tmp_path, capsys):
    trunk = train(tmp_path / "trunk", {**WIDE, "MAX_STEPS": 2})
    train(trunk.path, {**WIDE, **SETTINGS["int8"]}, code=2)
    assert "SAVED_ACTIVATIONS was not set, and is now int8" in capsys.readouterr().err
    branch = train(tmp_path / "branch", {**WIDE, **SETTINGS["int8"], "BRANCH_FROM": trunk.path})
    assert branch.summary["activation_bytes"] < 0.55 * trunk.summary["activation_bytes"]


@pytest.mark.parametrize(
    "settings",
    [
        UNCLIPPED,
        {**UNCLIPPED, "model.dtype": "fp32", "model.checkpoint": True, "optimizer.type": "AdamW4bit"},
        {**UNCLIPPED, "WEIGHT_UPDATE": "master", "quantization": "fp8_delayed", "SAVED_ACTIVATIONS": "int8"},
        {"clip_grad_norm": 0.1, "quantization": "mxfp4"},
        {**UNCLIPPED, "model.dtype": "fp16", "fp16": dict(initial_scale=2**20)},
        {**UNCLIPPED, "STORED_WEIGHTS": "int8", "optimizer.type": "AdamW4bit"},
        {"clip_grad_norm": 0.1, "STORED_WEIGHTS": "int8", "optimizer.type": "Muon4bit"},
    ],
    ids=["bf16", "fp32", "master", "clipped", "scaled", "stored", "stored, Muon"],
)
def test_the_step_in_backward_is_the_ordinary_step(settings, tmp_path, capsys):
    plain, early = (
        train(tmp_path / str(each), {**WIDE, **settings, "STEP_IN_BACKWARD": each}) for each in (False, True)
    )
    assert_same_weights(early, plain)
    assert early.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-6, nan_ok=True)
    assert early.column("skipped_steps") == plain.column("skipped_steps")
    assert ("fp16" in settings) == (plain.summary["skipped_steps"] > 0)
    assert ("goes backward twice" in capsys.readouterr().out) == (
        "fp16" in settings or settings["clip_grad_norm"] > 0
    )


@pytest.mark.slow
@pytest.mark.each_torch
def test_a_compiled_run_goes_backward_twice_on_what_a_plain_one_has_cached(tmp_path):
    settings = {**WIDE, "COMPILE": True, "MAX_STEPS": 2, "DIAGNOSTICS_STEPS": 0}
    plain, early = (
        train(tmp_path / str(each), {**settings, "STEP_IN_BACKWARD": each}) for each in (False, "checked")
    )
    assert_same_weights(early, plain)


def test_few_gradients_exist_at_once_and_frozen_weights_stay(tmp_path):
    body = """
model = trainer.engine.module
if step == 1:
    def count(_):
        held = sum(each.numel() for each in model.parameters() if each.grad is not None)
        assert held < 0.1 * sum(each.numel() for each in model.parameters())
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    self.frozen = model.norm.weight.requires_grad_(False).clone()
assert model.norm.weight.equal(self.frozen) and all(each.grad is None for each in model.parameters())
"""
    run = train(tmp_path / "run", {**WIDE, **IN_BACKWARD, "model.depth": 8}, config=with_hook(tmp_path, body))
    assert 6 < run.summary["state_bytes"] / run.summary["params"] < 6.2


def spoiling(tmp_path, weight):
    """Its gradient is NaN in step 3."""
    body = f"""
if step == 3:
    self.handle = trainer.engine.module.{weight}.register_hook(lambda grad: grad * float("nan"))
if step == 4:
    self.handle.remove()
"""
    return with_hook(tmp_path, body, "before_train_iter")


def test_a_late_gradient_that_is_not_finite_costs_no_step(tmp_path, capsys):
    """Each weight is as an ordinary step would leave it, had that been sound or had it been skipped."""
    config = spoiling(tmp_path, "blocks[0].norm1.weight")
    settings = {**WIDE, **UNCLIPPED, "MAX_STEPS": 3}
    sound, skipped = train(tmp_path / "sound", settings), train(tmp_path / "skipped", settings, config=config)
    run = train(tmp_path / "run", {**settings, **IN_BACKWARD}, config=config)
    assert 'STEP_IN_BACKWARD = "checked"' in capsys.readouterr().out
    weights, before, after = run.weights, skipped.weights, sound.weights
    moved = [name for name, weight in weights.items() if not weight.equal(before[name])]
    assert all(weights[name].equal(after[name]) for name in moved) and "blocks.0.norm1.weight" not in moved
    share = sum(weights[name].numel() for name in moved) / run.summary["params"]
    assert run.column("updated_share") == [pytest.approx(share, abs=0.02)] and share > 0.3
    assert run.column("skipped_steps") == [0, 0, 1]


def test_a_checked_step_is_skipped_whole(tmp_path):
    config = spoiling(tmp_path, "blocks[0].norm1.weight")
    plain, checked = (
        train(tmp_path / str(each), {**WIDE, **UNCLIPPED, "STEP_IN_BACKWARD": each}, config=config)
        for each in (False, "checked")
    )
    assert_same_weights(checked, plain)
    assert checked.summary["skipped_steps"] == 1


def test_a_step_that_is_not_finite_from_its_start_is_skipped(tmp_path):
    config = spoiling(tmp_path, "norm.weight")
    plain, early = (
        train(tmp_path / str(each), {**WIDE, **UNCLIPPED, "STEP_IN_BACKWARD": each}, config=config)
        for each in (False, True)
    )
    assert_same_weights(early, plain)
    assert early.summary["skipped_steps"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"STEP_IN_BACKWARD": "yes"}, '"checked"'),
        ({**IN_BACKWARD, "gradient_accumulation": 2}, "STEP_IN_BACKWARD keeps no gradients"),
        ({**IN_BACKWARD, "optimizer.type": "SGD"}, "STEP_IN_BACKWARD needs Adam"),
        ({"SAVED_ACTIVATIONS": "int2"}, "SAVED_ACTIVATIONS = 'int2'"),
        ({**SETTINGS["int4, checkpointed"], "model.activation_offload": True}, "nothing to pack"),
    ],
)
def test_what_cannot_be_right_is_refused(settings, message, tmp_path, capsys):
    train(tmp_path / "run", settings, code=2)
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "alone"])
def test_the_step_in_backward_is_refused_by_name_on_several_ranks(layout):
    overrides = [f"{key}={value}" for key, value in {**LAYOUTS[layout], **IN_BACKWARD}.items()]
    with pytest.raises(InputError, match="STEP_IN_BACKWARD is for one process"):
        check_run(load_config(TINY, overrides), 2)


def test_a_loop_of_ones_own_is_told_of_each_misuse():
    with contextlib.closing(launch()) as world:
        with pytest.raises(InputError, match="one process"):
            QuantPlugin(TorchDDPPlugin(), step_in_backward=True)
        model, x = torch.nn.Linear(4, 4), torch.ones(4, device=world.device)
        booster = Booster(plugin=QuantPlugin(step_in_backward=True))
        boosted, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
        before = model.weight.detach().clone()
        with pytest.raises(InputError, match="backward before step"):
            optimizer.step()
        booster.backward(boosted(x).sum(), optimizer)
        assert not model.weight.equal(before) and model.weight.grad is None
        with pytest.raises(InputError, match="before backward"):
            optimizer.clip_grad_by_norm(1.0)
        with pytest.raises(InputError, match="do not accumulate"):
            booster.backward(boosted(x).sum(), optimizer)
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(20**0.5)
