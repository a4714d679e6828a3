"""Whole runs with today's block, Muon, groups of parameters and `FREEZE`."""

import json

import pytest
import torch
import transformers

from llm_quant.checkpoints.stored import Checkpoint
from llm_quant.cli.main import main
from llm_quant.precision import RECIPES
from tests.checkpoints.test_resume import stopped
from tests.colossal.parallel.test_layouts import BASE, LAYOUTS
from tests.precision.tools import for_any_model
from tests.train import DROPOUT, TINY, arguments, assert_same_weights, train, with_hook, write_config

OPTIONS = dict(
    norm="rms", gated_mlp=True, activation="silu", num_kv_heads=2, qk_norm=True, rotary_pct=1.0, bias=False
)
BLOCK = {f"model.{key}": value for key, value in OPTIONS.items()}
MUON = {**BLOCK, "optimizer.type": "Muon"}
OURS = [name for name in LAYOUTS if not any(mode in name for mode in ("2D", "2.5D", "3D"))]
UNCUT = [name for name in OURS if "tensor" not in name]


def cases(names, *in_ci):
    return [
        pytest.param(name, marks=pytest.mark.slow if name in in_ci else pytest.mark.full) for name in names
    ]


def on_layout_and_alone(tmp_path, name, settings):
    ranks, layout = LAYOUTS[name]
    return train(tmp_path / "cut", {**layout, **settings}, ranks), train(
        tmp_path / "alone", {**BASE, **settings}
    )


@pytest.mark.parametrize("name", cases(OURS, "tensor 1D"))
def test_todays_block_in_each_layout(tmp_path, name):
    cut, alone = on_layout_and_alone(tmp_path, name, BLOCK)
    for metric in ("loss", "val_loss", "grad_norm"):
        assert cut.column(metric) == pytest.approx(alone.column(metric), abs=2e-4)


@pytest.mark.parametrize("name", cases(UNCUT, "ZeRO 2", "ZeRO 3"))
def test_muon_in_each_layout(tmp_path, name):
    cut, alone = on_layout_and_alone(tmp_path, name, MUON)
    assert cut.column("loss") == pytest.approx(alone.column("loss"), abs=2e-3)  # it iterates in bf16
    pieces = Checkpoint(cut.checkpoints[0]).manifest["parameters"]
    assert pieces["blocks.1.mlp.gate.weight"][0]["state_tensors"] == ["momentum"]
    assert "exp_avg_sq" in pieces["embed.word_embeddings.weight"][0]["state_tensors"]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, 1),
        pytest.param({"model.type": "GPT"}, 1, marks=pytest.mark.slow),
        pytest.param({"zero.stage": 2}, 2, marks=pytest.mark.slow),
    ],
)
def test_muon_moves_queries_keys_and_values_alike(tmp_path, settings, ranks):
    """Two first steps that differ only in their rate give the step at a rate of 1."""
    own = {
        "optimizer.type": "Muon",
        "optimizer.weight_decay": 0,
        "MAX_STEPS": 1,
        "WARMUP_STEPS": 0,
        **settings,
    }
    runs = [train(tmp_path / str(lr), {**own, "optimizer.lr": lr}, ranks) for lr in (1, 2)]
    first, second = (
        Checkpoint(run.checkpoints[0]).weight("blocks.0.attn.query_key_value.weight") for run in runs
    )
    by_head = (second - first).unflatten(0, (runs[0].config["model"]["num_heads"], 3, -1))
    sizes = by_head.square().mean((0, 2, 3)).sqrt()
    assert sizes.min() > 0.13 and sizes.max() < 0.21


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("Muon", "data parallel"), ("Muon4bit", "ZeRO 1")])
def test_muon_resumes_bit_for_bit_and_in_another_layout(tmp_path, kind, name):
    ranks, layout = LAYOUTS[name]
    own = {**MUON, **DROPOUT, "optimizer.type": kind, "model.dtype": "bf16", "LR_DECAY": "constant"}
    whole = train(tmp_path / "whole", {**layout, **own}, ranks)
    stopped(tmp_path, {**layout, **own}, ranks, 5)
    resumed = train(tmp_path / "run", {**layout, **own}, ranks)
    assert resumed.results == whole.results
    assert_same_weights(resumed, whole)
    longer = train(tmp_path / "run", {**BASE, **own, "MAX_STEPS": 14})
    assert longer.column("loss")[-1] < whole.column("loss")[-1]


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=[] if name == "int8" else pytest.mark.full) for name in RECIPES]
)
def test_both_learn_under_each_recipe(tmp_path, recipe):
    settings = {"model.dtype": "bf16", "quantization": for_any_model(recipe), "MAX_STEPS": 20}
    run = train(tmp_path, {**MUON, **settings})
    assert run.summary["val_loss"] < run.rows[0]["loss"] - 1


def test_muon_is_refused_where_matrices_are_cut(capsys):
    assert main(["plan", f"--config={TINY}", "--set=optimizer.type=Muon", "--set=parallel.tensor=2"]) == 2
    assert "Muon needs whole matrices" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"optimizer.type": "Muon8bit"}, {"FREEZE": ["embed", "blocks.0"]}])
def test_plan_knows_the_state(tmp_path, capsys, settings):
    settings = {**MUON, "model.dtype": "bf16", "MAX_STEPS": 1, **settings}
    run = train(tmp_path, settings)
    capsys.readouterr()
    assert main(["plan", f"--config={TINY}", *arguments(tmp_path, settings)[3:], "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["state_bytes"], plan["flops_per_token"]) == (
        run.summary["state_bytes"],
        run.config["flops_per_token"],
    )


@pytest.mark.slow
def test_the_shipped_config_trains_exports_and_goes_on_from_its_export(tmp_path):
    config, short = (
        TINY.parents[1] / "configs/llama_muon.py",
        {"MAX_STEPS": 12, "COMPILE": False, "SEQ_LENGTH": 32},
    )
    run = train(tmp_path / "run", short, config=config)
    assert main(["export", str(run.path), str(tmp_path / "exported")]) == 0
    assert (
        type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")).__name__
        == "Qwen3ForCausalLM"
    )
    unmoved = {**short, "INIT_FROM": tmp_path / "exported", "MAX_STEPS": 1, "LEARNING_RATE": 1e-30}
    assert train(tmp_path / "again", unmoved, config=config).summary["val_loss"] == run.summary["val_loss"]


NO_GRADIENT = """
for shard in trainer.engine.optimizer.partition.shards:
    if not shard.name.startswith(("blocks.1.", "norm.")):
        assert shard.values.grad is None and not trainer.engine.optimizer.optim.export_state(shard.values)
"""


@pytest.mark.parametrize("name", [None, *cases(LAYOUTS, "ZeRO 2", "ZeRO 3", "pipeline")])
def test_frozen_weights_get_no_gradient_and_no_state(tmp_path, name):
    ranks, layout = LAYOUTS[name] if name else (1, BASE)
    frozen = {"FREEZE": ["embed", "blocks.0"], "MAX_STEPS": 3}
    run = train(tmp_path / "run", {**layout, **frozen}, ranks, with_hook(tmp_path, NO_GRADIENT))
    first = train(tmp_path / "first", {"MAX_STEPS": 1, "optimizer.lr": 1e-30}).weights
    moved = {
        name for name, value in run.weights.items() if not torch.allclose(value, first[name], atol=1e-20)
    }
    assert moved == {name for name in first if name.startswith(("blocks.1.", "norm."))}
    alone = train(tmp_path / "alone", {**BASE, **frozen})
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), abs=1e-4)


def test_a_frozen_weights_products_are_not_counted_as_work(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    from llm_quant.config import load_config
    from llm_quant.run_setup.check.run import check_run

    def counted(patterns):
        setup = check_run(load_config(TINY, [f"FREEZE={patterns}"]), 1)
        model, ids = setup.spec.skeleton(), torch.zeros(1, 16, dtype=torch.long)
        model.initialize(0)
        for name in setup.frozen:
            model.get_parameter(name).requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            model(ids, ids).backward()
        return counter.get_total_flops() / 16, setup.flops_per_token

    for patterns in (["blocks.1.mlp"], ["embed", "blocks.1"]):
        (real, ours), (whole_real, whole) = counted(patterns), counted([])
        assert whole - ours == whole_real - real > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("FREEZE=blocks.7", "matches no parameter"),
        ("FREEZE=*", "nothing to train"),
        ("FREEZE=3", "a string, or a list"),
        ("optimizer.groups={'embeds': dict(lr=1)}", "Did you mean embed"),
        ("optimizer.groups={'embed': dict(rate=1)}", "rate is not a setting"),
        ("optimizer.groups={'embed': dict(lr=-1)}", "lr = -1"),
        ("optimizer.groups={'blocks.0': {}, 'blocks': {}}", "has no effect"),
        ("optimizer=dict(type='Muon', groups={'embed': dict(momentum=0.9)})", "momentum has no effect"),
    ],
)
def test_a_bad_pattern_is_refused(capsys, setting, message):
    assert main(["plan", f"--config={TINY}", f"--set={setting}"]) == 2
    assert message in capsys.readouterr().err


def test_a_group_has_its_own_rate_under_the_runs_schedule(tmp_path):
    check = """
groups = {tuple(group["param_names"]): group for group in trainer.engine.optimizer.param_groups}
own, rest = groups["embed.word_embeddings.weight", "embed.position_embeddings.weight"], [*groups.values()][0]
assert abs(own["lr"] / rest["lr"] - 5) < 1e-9 and (own["momentum"], rest["momentum"]) == (0.5, 0)
"""
    optimizer = dict(type="SGD", lr=0.01, groups={"embed": dict(lr=0.05, momentum=0.5)})
    run = train(tmp_path / "run", {"optimizer": optimizer}, config=with_hook(tmp_path, check))
    assert run.column("lr")[0] == 0.01 > run.column("lr")[-1]
    train(tmp_path / "run", {"optimizer": dict(type="SGD", lr=0.01), "MAX_STEPS": 11}, code=2)


def test_a_users_optimizer_gets_the_names(tmp_path):
    own = """
import torch

def only_the_blocks(named_parameters, lr):
    return torch.optim.SGD([param for name, param in named_parameters if name.startswith("blocks.")], lr)

optimizer = dict(type=only_the_blocks, lr=0.1)
"""
    run = train(tmp_path / "run", config=write_config(tmp_path, own))
    assert len(set(run.column("embed_layer_norm"))) == 1 < len(set(run.column("decoder_layer_norm_mean")))
