"""Whole runs with `STORED_WEIGHTS`: resuming, layouts, what they start from, and what they are served as."""

import json
import shutil

import pytest
import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import trained_value
from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.experiments.compare import compare
from llm_quant.inference.load import load_model
from llm_quant.precision.weights.tensor import dense, is_stored, parts_of
from llm_quant.run_setup.check.run import check_run
from logging_hooks.measure.memory import peak_resident_bytes
from tests.models.transformers.test_model import FAMILIES, SMALL
from tests.ranks import run_ranks
from tests.train import DROPOUT, TEXT, TINY, Folder, arguments, train, with_hook

slow, full = pytest.mark.slow, pytest.mark.full

BASE = {"STORED_WEIGHTS": "int8", "LR_DECAY": "constant", "MAX_STEPS": 4, "optimizer.lr": 3e-3}
LLAMA = {"model.norm": "rms", "model.gated_mlp": True, "model.rotary_pct": 1.0, "model.bias": False}
LLAMA["model.activation"] = "silu"
LEANEST = {"model.dtype": "bf16", "model.hidden_size": 64, "optimizer.type": "AdamW4bit"}
ZERO = {stage: {"zero": dict(stage=stage)} for stage in (1, 2, 3)}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
CONV_1D = {"model": {"type": "TransformersLM", "config": FAMILIES["gpt2"], **SMALL, **NO_DROPOUT}}
OVERFLOWING = {"model.dtype": "fp16", "fp16": dict(initial_scale=2**20), "MAX_STEPS": 8}
Q4_0 = {**BASE, "STORED_WEIGHTS": "q4_0"}


def assert_same_parts(ours, theirs):
    assert ours.keys() == theirs.keys() and any(map(is_stored, ours.values()))
    for name in ours:
        for first, second in zip(parts_of(ours[name]), parts_of(theirs[name]), strict=True):
            assert first.view(torch.uint8).equal(second.view(torch.uint8)), name


def score(source, capsys, *options):
    capsys.readouterr()
    assert main(["eval", str(source), "--data", str(TEXT), "--max-windows=4", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.fixture(scope="module")
def on_q4_0(tmp_path_factory):
    return train(tmp_path_factory.mktemp("q4_0") / "run", Q4_0)


@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        pytest.param({**LEANEST, **DROPOUT, "STEP_IN_BACKWARD": True}, 1, id="leanest"),
        pytest.param({**CONV_1D, "STORED_WEIGHTS": "int4"}, 1, id="Conv1D", marks=slow),
        pytest.param({**LEANEST, **DROPOUT}, 2, id="ddp", marks=slow),
        pytest.param({**LEANEST, **ZERO[3], "model.checkpoint": True}, 2, id="zero 3", marks=slow),
        pytest.param({**LEANEST, **ZERO[1], "gradient_accumulation": 6}, 2, id="zero 1", marks=full),
        pytest.param({**ZERO[3], "optimizer.type": "Muon"}, 2, id="Muon, zero 3", marks=full),
        pytest.param({"parallel.pipeline": 2, "STORED_WEIGHTS": "nvfp4a16"}, 2, id="pipeline", marks=full),
        pytest.param({"model.dtype": "fp16", "STORED_WEIGHTS": "fp8_dynamic"}, 1, id="fp16", marks=full),
        pytest.param({**OVERFLOWING, **ZERO[3]}, 2, id="skipped steps, zero 3", marks=full),
        pytest.param({"quantization_schedule": {2: "int8"}}, 1, id="schedule", marks=full),
        pytest.param({"model.mup_base_width": 16, "FREEZE": ["embed"]}, 1, id="muP, frozen", marks=full),
    ],
)
def test_a_run_resumes_bit_for_bit(changes, ranks, tmp_path):
    settings = {**BASE, **changes}
    whole = train(tmp_path / "whole", settings, ranks)
    train(tmp_path / "parts", {**settings, "MAX_STEPS": 3}, ranks)
    parts = train(tmp_path / "parts", settings, ranks)
    assert parts.results == whole.results and whole.column("loss")[-1] < whole.column("loss")[0]
    assert_same_parts(parts.weights, whole.weights)
    assert all(is_stored(value) == (value.dim() > 1) for value in whole.weights.values())


@pytest.mark.parametrize(
    ("changes", "layout", "ranks"),
    [
        pytest.param({"SAVED_ACTIVATIONS": "int8"}, ZERO[3], 2, id="zero 3", marks=slow),
        pytest.param({"gradient_accumulation": 2}, ZERO[1], 2, id="zero 1", marks=full),
        pytest.param({"STORED_WEIGHTS": "q8_0"}, ZERO[2], 3, id="zero 2, uneven rows", marks=full),
        pytest.param(CONV_1D, ZERO[3], 3, id="Conv1D, zero 3", marks=full),
        pytest.param({"optimizer.type": "Muon", **CONV_1D}, ZERO[2], 2, id="Muon", marks=full),
        pytest.param({"FREEZE": ["blocks.0"], "quantization": "int8"}, ZERO[3], 2, id="frozen", marks=full),
        pytest.param({}, {**ZERO[3], "communication": dict(gradients="int8")}, 2, id="sent", marks=full),
        pytest.param({}, {**ZERO[3], "COMPILE": True}, 2, id="compiled", marks=full),
        pytest.param({}, {"parallel.pipeline": 2, "BATCH_SIZE": 6}, 2, id="pipeline", marks=full),
    ],
)
def test_a_layout_trains_as_one_process_and_each_resumes_the_other(changes, layout, ranks, tmp_path):
    alone = {**BASE, **changes, "BATCH_SIZE": 6, "MAX_STEPS": 6, "clip_grad_norm": 0.5}
    divided = {**alone, "BATCH_SIZE": 6 // ranks, **layout}
    expected = train(tmp_path / "alone", alone)
    train(tmp_path / "mixed", {**alone, "MAX_STEPS": 2})
    middle = train(tmp_path / "mixed", {**divided, "MAX_STEPS": 4}, ranks).summary
    mixed = train(tmp_path / "mixed", alone)
    assert middle["state_bytes"] < 0.85 * expected.summary["state_bytes"]
    assert not middle.get("dropped_fast_paths")
    # The third step starts from the same codes. Later ones were rounded with other noise.
    for name, close in (("loss", 2e-3), ("grad_norm", 0.03), ("decoder_layer_norm_mean", 2e-3)):
        assert mixed.column(name)[2] == pytest.approx(expected.column(name)[2], rel=close), name
    assert mixed.column("loss") == pytest.approx(expected.column("loss"), abs=0.02)
    for name, value in expected.weights.items():
        if is_stored(value):
            assert torch.dist(dense(mixed.weights[name]), dense(value)) < 0.06 * dense(value).norm(), name


@slow
def test_under_zero_3_a_rank_holds_the_codes_of_one_block_at_a_time(tmp_path):
    watch = """
blocks = trainer.engine.module.blocks
held = lambda: [not block.mlp.linear_1.weight.codes.is_meta for block in blocks]
def check(*_):
    assert held() == [False, True], held()
if step == 1:
    blocks[1].mlp.register_forward_hook(check)
    blocks[1].mlp.linear_1.weight.register_hook(check)
else:
    assert held() == [False, False] and all(each.grad is None for each in blocks.parameters())
"""
    config = with_hook(tmp_path, watch, "before_train_iter")
    assert train(tmp_path / "run", {**BASE, **ZERO[3]}, 2, config).summary["steps"] == 4


@pytest.mark.parametrize(
    ("changes", "ranks", "message"),
    [
        ({"parallel.tensor": 2}, 2, "STORED_WEIGHTS .* tensor parallelism"),
        ({"parallel.tensor": dict(size=4, mode="2d")}, 4, "STORED_WEIGHTS .* tensor parallelism"),
        ({"parallel.pipeline": 2, **ZERO[1]}, 4, "STORED_WEIGHTS takes a pipeline or ZeRO"),
        ({**ZERO[3], "communication": dict(weights="int8")}, 2, "STORED_WEIGHTS .* communication.weights"),
        ({"quantization": dict(decoder=dict(type="q4_0", learn_scales=True))}, 1, "STORED_.* learn_scales"),
        ({"optimizer.type": "SGD"}, 1, "STORED_WEIGHTS"),
        ({"WEIGHT_UPDATE": "master", "model.dtype": "bf16"}, 1, "STORED_WEIGHTS"),
        ({"STORED_WEIGHTS": "int9"}, 1, "STORED_WEIGHTS = 'int9'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, ranks, message):
    with pytest.raises(InputError, match=message):
        check_run(load_config(TINY, [f"{key}={value}" for key, value in {**BASE, **changes}.items()]), ranks)


def test_the_run_is_described_as_it_is_and_resumes_only_as_itself(on_q4_0, tmp_path, capsys):
    plain = train(tmp_path / "plain", {**Q4_0, "STORED_WEIGHTS": None})
    matrices = sum(value.numel() for value in plain.weights.values() if value.dim() > 1)
    assert plain.summary["state_bytes"] - on_q4_0.summary["state_bytes"] == matrices * (4 - 18 / 32)
    assert {part.get("codes") for part in on_q4_0.config["precision"]} == {"q4_0", None}
    assert on_q4_0.config["savers"] == ["weights in q4_0"]
    described = {each.variant.example.precision for each in compare(plain.path, on_q4_0.path).results}
    assert described == {"fp32", "fp32, with weights stored in q4_0"}
    train(on_q4_0.path, {**Q4_0, "STORED_WEIGHTS": "int8", "MAX_STEPS": 6}, code=2)
    assert "STORED_WEIGHTS was q4_0, and is now int8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "export"),
    [
        ({"STORED_WEIGHTS": "q4_0"}, ["model.gguf", "--format=gguf"]),
        pytest.param({"STORED_WEIGHTS": "w4a16"}, ["model", "--format=compressed-tensors"], marks=slow),
        pytest.param({"STORED_WEIGHTS": "iq4_nl"}, ["model.gguf", "--format=gguf"], marks=full),
        pytest.param({"STORED_WEIGHTS": "w8a8"}, ["model", "--format=compressed-tensors"], marks=full),
        pytest.param({"STORED_WEIGHTS": "nvfp4a16"}, ["model", "--format=compressed-tensors"], marks=full),
    ],
)
def test_an_export_holds_the_very_codes_and_a_run_starts_from_them(changes, export, tmp_path, capsys):
    settings = {**BASE, **LLAMA, "model.hidden_size": 128, "model.tie_embeddings": False, **changes}
    run, path = train(tmp_path / "run", settings), tmp_path / export[0]
    assert main(["export", str(run.path), str(path), export[1]]) == 0
    assert score(path, capsys) == pytest.approx(score(run.path, capsys), abs=1e-6)
    frozen = {**settings, "INIT_FROM": path, "FREEZE": ["matrices"], "MAX_STEPS": 1}
    again = train(tmp_path / "again", frozen).weights
    # compressed-tensors has the embedding only decoded.
    coded = [name for name in again if is_stored(again[name]) and (path.is_file() or "embed" not in name)]
    assert_same_parts(*({name: each[name] for name in coded} for each in (again, run.weights)))


def test_eval_scores_the_codes_without_decoding_the_model(on_q4_0, tmp_path, capsys):
    for as_trained in (False, True):
        model = load_model(open_pretrained(str(on_q4_0.path)), as_trained=as_trained)
        assert_same_parts({name: param.detach() for name, param in model.named_parameters()}, on_q4_0.weights)
    for name, options in {"plain": [], "packed": ["--packed"]}.items():
        assert main(["export", str(on_q4_0.path), str(tmp_path / name), *options]) == 0
        assert score(tmp_path / name, capsys) == pytest.approx(score(on_q4_0.path, capsys), abs=1e-6)
    assert main(["generate", str(on_q4_0.path), "--prompt=The", "--max-tokens=3"]) == 0
    assert (
        main(["sensitivity", str(on_q4_0.path), f"--data={TEXT}", "--max-windows=1", "--quantization=int8"])
        == 0
    )


@slow
def test_training_for_another_grid_is_served_on_that(tmp_path):
    run = train(
        tmp_path / "run",
        {**BASE, "STORED_WEIGHTS": "q8_0", "quantization": "q4_0", "model.head_dtype": "bf16"},
    )
    source = open_pretrained(str(run.path))
    read, model = trained_value(source), load_model(source)
    for name, bits in {"blocks.0.mlp.linear_1.weight": 4, "embed.word_embeddings.weight": 8}.items():
        quantizer, rounded = read(name)
        assert quantizer.format.bits == bits and is_stored(model.get_parameter(name))
        assert dense(model.get_parameter(name)).equal(rounded.dequantize())


@slow
@pytest.mark.parametrize(("before", "after"), [("q4_0", None), (None, "int8"), ("q8_0", "q8_0")])
def test_a_branch_may_store_its_weights_otherwise(before, after, tmp_path):
    settings = {**BASE, **CONV_1D, "STORED_WEIGHTS": before, "SAVE_STEPS": 2}
    trunk = train(tmp_path / "trunk", settings)
    branch = train(
        tmp_path / "branch", {**settings, "STORED_WEIGHTS": after, "BRANCH_FROM": trunk.checkpoints[1]}
    )
    assert any(map(is_stored, branch.weights.values())) == bool(after)
    assert branch.column("loss")[2] == pytest.approx(
        trunk.column("loss")[2], abs=2e-3 if not before else 1e-6
    )
    assert branch.column("loss")[3] == pytest.approx(trunk.column("loss")[3], abs=0.02)


@slow
def test_a_stored_run_is_a_start_and_a_teacher(on_q4_0, tmp_path):
    settings = {**Q4_0, "INIT_FROM": on_q4_0.path, "TEACHER": on_q4_0.path, "MAX_STEPS": 1}
    for stored in ("q4_0", None):
        run = train(tmp_path / str(stored), {**settings, "STORED_WEIGHTS": stored})
        assert run.column("loss") == pytest.approx([0], abs=1e-6)


def peak_of(argv):
    assert main(argv) == 0
    return peak_resident_bytes()


def peaks(folder, sizes):
    """The peak resident size of each command, in a process of its own."""
    run, wide = folder / "run", folder / "wide"
    settings = {**BASE, **LEANEST, **sizes, "STEP_IN_BACKWARD": True, "clip_grad_norm": 0, "MAX_STEPS": 1}
    settings |= {"BATCH_SIZE": 1, "EVAL_BATCHES": 1, "DIAGNOSTICS_STEPS": 0}
    commands = {
        "train": arguments(run, settings),
        "resume": arguments(run, {**settings, "MAX_STEPS": 2}),
        "eval": ["eval", str(run), f"--data={TEXT}", "--max-windows=1"],
        "export": ["export", str(run), str(wide), "--dtype=bf16"],
        "INIT_FROM": arguments(folder / "again", {**settings, "INIT_FROM": wide, "FREEZE": ["matrices"]}),
    }
    quiet = {"WANDB_MODE": "disabled"}
    return {name: run_ranks(peak_of, 1, argv, env=quiet)[0] for name, argv in commands.items()}


@full
def test_no_command_holds_a_wide_copy_of_200_million_weights(tmp_path):
    """A copy in bf16 would add 2 bytes for each, and a file that stayed mapped at least 1."""
    small = peaks(tmp_path / "small", {})
    large = peaks(tmp_path / "large", {"model.hidden_size": 2048, "model.depth": 8, "model.mlp_ratio": 1})
    params = Folder(tmp_path / "large/run").config["params"]
    shutil.rmtree(tmp_path / "large")
    added = {name: round((large[name] - small[name]) / params, 2) for name in large}
    print(f"Bytes for each of {params:,} parameters, beyond a tiny model's peak: {added}")
    most = {"train": 2.9, "resume": 2.9, "eval": 2.5, "export": 1.8, "INIT_FROM": 2}
    assert params > 2e8 and all(added[name] < most[name] for name in added), added
