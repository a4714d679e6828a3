"""`quantization_schedule`, and every recipe through a whole run, a stop and a switch."""

import json

import pytest
import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.cli.main import main
from llm_quant.experiments.compare import compare
from llm_quant.experiments.compare.report import layer_maps
from llm_quant.inference.load import load_model
from llm_quant.precision import RECIPES, Quantizer
from llm_quant.run_setup import metadata
from tests.precision.tools import SERVING, for_any_model, record_calls
from tests.train import DROPOUT, TEXT, assert_same_weights, train, with_hook

LATE = {"quantization": "int8", "quantization_schedule": {6: None}}
STOP = "if step == int(os.environ.get('STOP_AT', 0)): trainer.ask_to_stop()"


def losses(run):
    return run.column("loss")


def test_a_switch_changes_the_steps_after_it_and_nothing_else(tmp_path, capsys):
    whole = train(tmp_path / "whole", {"quantization": "int8"})
    run = train(tmp_path / "run", {**LATE, "DIAGNOSTICS_STEPS": 1})
    printed = capsys.readouterr().out
    assert "Steps 1 to 6" in printed and "Steps 7 to 10" in printed and "changes after step 6" in printed
    assert losses(run)[:6] == losses(whole)[:6] and losses(run)[6] != losses(whole)[6]
    assert losses(run) == pytest.approx(losses(whole), abs=0.01) and run.column("lr") == whole.column("lr")
    assert run.column("stage") == [0] * 6 + [1] * 4
    assert len(run.column("diagnostics/decoder/weights_snr_db")) == 6
    share = train(tmp_path / "share", {**LATE, "quantization_schedule": {0.6: None}})
    assert share.results == run.results
    assert compare(run.path).baseline.variant.example.precision == "int8 on fp32, then fp32 after step 6"


def test_the_report_maps_each_stage_by_layer(tmp_path):
    schedule = {4: dict(type="fp8", forward=False), 8: None}
    run = train(tmp_path / "run", {"quantization": {"blocks.1": "nvfp4"}, "quantization_schedule": schedule})
    first, second = layer_maps(compare(run.path).baseline)
    assert (first["title"], second["title"]) == ("run, steps 1 to 4", "run, steps 5 to 8")
    assert [layer[:8] for layer, _ in first["rows"]] == ["blocks.1"] * 4 and len(second["rows"]) == 8
    measured = run.rows[3]["diagnostics/blocks.1.attn.dense/grad_input/weights_snr_db"]
    assert dict(first["rows"])["blocks.1.attn.dense"][3]["text"] == f"{measured:.1f}"
    assert [cell["detail"] == "not quantized" for cell in second["rows"][0][1]] == [True] * 2 + [False] * 4
    assert main(["compare", str(run.path), f"--html={tmp_path / 'report.html'}"]) == 0
    assert "<caption>run, steps 5 to 8</caption>" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_has_the_recipes_of_its_step(tmp_path, capsys):
    settings = {"quantization_schedule": "{6: dict(decoder='int4_qat')}", "SAVE_STEPS": 6}
    last, before = train(tmp_path, settings).checkpoints
    for checkpoint, is_rounded in (last, True), (before, False):
        capsys.readouterr()
        assert main(["eval", str(checkpoint), f"--data={TEXT}", "--max-windows=1", "--json"]) == 0
        assert ("int4_qat" in json.loads(capsys.readouterr().out)["precision"]) == is_rounded


def test_mfu_follows_the_stage(tmp_path, monkeypatch):
    peaks = iter([2.0, 1.0])
    monkeypatch.setattr(metadata, "peak_per_rank", lambda shares: next(peaks))
    run = train(tmp_path, {**LATE, "MAX_STEPS": 12})
    assert [100 * row["tflops"] / row["mfu"] for row in run.rows] == pytest.approx([2] * 6 + [1] * 6)
    timed = [row for row in run.rows if row["step"] in (4, 5, 6, 10, 11, 12)]  # each stage warms up
    offered = sum(row["step_time_s"] * (2 - row["stage"]) for row in timed)
    work = sum(row["step_time_s"] * row["tflops"] for row in timed)
    assert run.summary["mfu"] == pytest.approx(100 * work / offered)
    assert run.summary["mfu"] == pytest.approx(100 * run.summary["tflops"] / run.summary["peak_tflops"])


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ("int8", "expected a dict"),
        ({0: None}, "has the key 0"),
        ({1.0: None}, "has the key 1.0"),
        ({"5": None}, "has the key '5'"),
        ({5: "nvpf4"}, "quantization_schedule[5]['decoder']: There is no recipe 'nvpf4'"),
        ({5: {"blocks.7": "int8"}}, "quantization_schedule[5]['blocks.7'] matches no"),
    ],
    ids=str,
)
def test_a_bad_schedule_is_refused_before_the_first_step(tmp_path, capsys, schedule, said):
    assert not train(tmp_path / "run", {"quantization_schedule": schedule}, code=2).path.exists()
    assert said in capsys.readouterr().err


def test_an_entry_that_gets_no_step_is_named(tmp_path, capsys):
    run = train(tmp_path, {"quantization_schedule": {0.5: "fp8", 5: "int8", 10: "ternary"}})
    printed = capsys.readouterr().out
    assert all(f"quantization_schedule[{when}] is not used" in printed for when in (0.5, 10))
    assert [part["recipe"] for part in run.config["later_precision"][0]["precision"]] == [
        None,
        "int8",
        None,
        None,
    ]


def test_another_schedule_is_another_run_and_a_moved_switch_is_on_record(tmp_path, capsys):
    settings = {"quantization": "int8", "quantization_schedule": {0.5: None}, "LR_DECAY": "constant"}
    train(tmp_path, settings)
    train(tmp_path, {**settings, "quantization_schedule": {0.6: None}}, code=2)
    assert "quantization_schedule differs" in capsys.readouterr().err
    (stage,) = train(tmp_path, {**settings, "MAX_STEPS": 30}).config["earlier_stages"]
    assert stage["last_step"] == 10 and stage["schedule"]["switches"] == [5]


def test_a_step_quantizes_each_weight_once_for_each_product(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Quantizer, "scale")
    settings = {"quantization": "nvfp4", "gradient_accumulation": 4, "MAX_STEPS": 2, "SPLIT": "1,0"}
    train(tmp_path, settings)
    assert sum(quantizer.block == (16, 16) for quantizer, *_ in calls) == 2 * 8 * 2  # steps, layers, products


def histories(run):
    return json.loads((run.checkpoints[0] / "checkpoint.json").read_text())["optimizer"]["counters"][
        "histories"
    ]


def test_a_history_has_one_entry_a_step_whatever_else_the_run_does(tmp_path, capsys):
    settings = {"quantization": dict(decoder="fp8_delayed", head="fp8_delayed"), "gradient_accumulation": 2}
    plain = train(tmp_path / "plain", settings)
    busy = train(
        tmp_path / "busy", {**settings, "EVAL_STEPS": 1, "model.checkpoint": True, "DIAGNOSTICS_STEPS": 2}
    )
    assert histories(plain) == histories(busy) and plain.results == busy.results
    assert {len(row) for each in histories(plain).values() for row in each["past"]} == {10}
    model = load_model(open_pretrained(str(plain.path)), as_trained=True)
    assert model.head.quant_state.history.to_json() == histories(plain)["head"]


LAYOUTS = {
    "alone": (1, {}),
    "ZeRO 2": (2, {"zero": dict(stage=2), "BATCH_SIZE": 2}),
    "ZeRO 3": (2, {"zero": dict(stage=3), "BATCH_SIZE": 2}),
    "tensor": (2, {"parallel": dict(tensor=dict(size=2, mode="1d"))}),
    "pipeline": (2, {"parallel": dict(pipeline=2), "NUM_MICRO_BATCHES": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ZeRO 2", "tensor", "pipeline"])
def test_the_ranks_agree_on_the_amaxes_of_the_whole_batch_and_model(tmp_path, layout):
    ranks, settings = LAYOUTS[layout]
    one_step = {"quantization": "fp8_delayed", "MAX_STEPS": 1}
    check = (
        "own = {name: each.to_json() for name, each in trainer.engine.optimizer.recipes.histories.items()}\n"
    )
    check += "from llm_quant.colossal.world import gather\nassert gather(own) == [own, own]"
    split = histories(train(tmp_path / "split", {**one_step, **settings}, ranks, with_hook(tmp_path, check)))
    alone = histories(train(tmp_path / "alone", one_step))
    assert split.keys() == alone.keys()
    for name, history in alone.items():
        weights, activations, _ = history["in_use"]
        assert split[name]["in_use"][0] == weights
        assert split[name]["in_use"][1] == pytest.approx(activations, rel=0.1)


def in_fours(shift):
    """Compiling takes long, so each of a block's four layers gets another recipe."""
    names = [*RECIPES][shift:] + [*RECIPES][:shift]
    layers = ("*.query_key_value", "*.dense", "*.linear_1", "*.linear_2")
    return [dict(zip(layers, names[start : start + 4], strict=False)) for start in range(0, len(names), 4)]


def matrix():
    for name in RECIPES:
        mark = pytest.mark.full if name in SERVING and name != "w8a8" else pytest.mark.slow
        yield pytest.param(name, "alone", False, marks=() if name in ("fp8_delayed", "quartet") else mark)
        for layout in [*LAYOUTS][1:]:
            is_in_ci = (name, layout) in [
                ("fp8_delayed", "pipeline"),
                ("nvfp4", "tensor"),
                ("quartet", "ZeRO 3"),
            ]
            yield pytest.param(name, layout, False, marks=pytest.mark.slow if is_in_ci else pytest.mark.full)
    for shift, layout in enumerate(["ZeRO 2", "tensor", "pipeline"]):
        for recipes in in_fours(shift):
            yield pytest.param(
                recipes,
                layout,
                True,
                marks=pytest.mark.full,
                id=f"{'+'.join(recipes.values())}-{layout}-compiled",
            )


@pytest.mark.parametrize(("name", "layout", "compiled"), list(matrix()))
def test_every_recipe_trains_and_resumes_bit_for_bit_across_a_switch(
    tmp_path, monkeypatch, name, layout, compiled
):
    """The run that stops does so within the recipe's stage, and again just at its end."""
    ranks, settings = LAYOUTS[layout]
    by_layer = name if compiled else {"decoder": name}
    settings = {
        **settings,
        **DROPOUT,
        "model.dtype": "bf16",
        "quantization": {key: for_any_model(each) for key, each in by_layer.items()},
        "quantization_schedule": {4: None},
        "MAX_STEPS": 6,
        "COMPILE": compiled,
        "DIAGNOSTICS_STEPS": 0,
        "PEAK_TFLOPS": 1,
    }
    config = with_hook(tmp_path, STOP, "before_train_iter")
    whole = train(tmp_path / "whole", settings, ranks, config)
    for step, code in (2, 75), (4, 75), (0, 0):
        monkeypatch.setenv("STOP_AT", str(step))
        resumed = train(tmp_path / "resumed", settings, ranks, config, code)
    assert resumed.results == whole.results and whole.config["compile"] == compiled
    assert_same_weights(resumed, whole)
    assert torch.tensor(losses(whole)).isfinite().all() and losses(whole)[3] < losses(whole)[0] - 0.2
