"""Whole runs of transformers' models, against transformers itself."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, OPTConfig

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.data import load_tokenizer, open_corpus
from llm_quant.run_setup.build.data import build_loaders
from llm_quant.run_setup.check.run import check_run
from tests.models.transformers.test_model import FAMILIES, SLOW, SMALL
from tests.train import TEXT, TINY, assert_same_weights, train

OPT_125M = Path(__file__).parents[2] / "configs/opt_125m.py"
MIXED = dict(decoder_dtype="bf16", head_dtype="bf16")


def model(family, **arguments):
    return {"model": dict(type="TransformersLM", config=FAMILIES[family], **{**SMALL, **arguments})}


def score(source, capsys, *options):
    capsys.readouterr()
    assert main(["eval", str(source), "--data", str(TEXT), "--max-windows=4", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.fixture
def opt_folder(tmp_path):
    sizes = dict(vocab_size=256, hidden_size=32, num_hidden_layers=2, ffn_dim=48, num_attention_heads=4)
    config = OPTConfig(**sizes, max_position_embeddings=32, dropout=0.0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "opt")
    load_tokenizer("bytes").save(tmp_path / "opt")
    return tmp_path / "opt"


def losses_in_transformers(folder, settings, rates):
    """One process, torch's AdamW, and transformers' own model and loss, on each whole global batch."""
    overrides = {**settings, "DATA": TEXT, "zero": None, "BATCH_SIZE": 8, "gradient_accumulation": 1}
    setup = check_run(load_config(TINY, [f"{key}={value}" for key, value in overrides.items()]), 1)
    batches, _ = build_loaders(setup, open_corpus(str(TEXT), setup.tokenizer, None), 0)
    reference = AutoModelForCausalLM.from_pretrained(folder).train()
    groups = {True: [], False: []}  # the Trainer's rule for what decays
    for name, param in reference.named_parameters():
        groups["bias" not in name and "layer_norm" not in name].append(param)
    optimizer = torch.optim.AdamW([dict(params=groups[key], weight_decay=0.5 * key) for key in groups])
    losses = []
    for rate, (ids, labels) in zip(rates, batches, strict=False):
        for group in optimizer.param_groups:
            group["lr"] = rate
        losses.append(reference(ids, labels=labels).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [3, *(pytest.param(stage, marks=pytest.mark.full) for stage in (0, 1, 2))])
def test_opt_on_two_ranks_has_the_losses_of_transformers(tmp_path, opt_folder, stage):
    settings = {
        "model": dict(type="TransformersLM", pretrained=str(opt_folder), checkpoint=True),
        **dict(TOKENIZER=None, BATCH_SIZE=2, gradient_accumulation=2, clip_grad_norm=1.0, MAX_STEPS=20),
        **{"zero": dict(stage=stage), "optimizer.weight_decay": 0.5, "DECAY_VECTORS": False},
    }
    run = train(tmp_path / "run", settings, ranks=2)
    expected = losses_in_transformers(opt_folder, settings, run.column("lr"))
    print("largest difference:", np.abs(np.subtract(run.column("loss"), expected)).max())
    assert run.column("loss") == pytest.approx(expected, abs=1e-4) and expected[-1] < expected[0] - 1
    assert run.summary["state_bytes"] / run.summary["params"] == pytest.approx(
        [16, 12, 10, 8][stage], rel=0.02
    )


@pytest.mark.slow
def test_the_opt_config_trains_scaled_down_on_arrow_data_and_repeats_bit_for_bit(tmp_path):
    from datasets import Dataset

    rows = np.frombuffer(TEXT.read_bytes()[: 600 * 16], np.uint8).reshape(-1, 16)
    Dataset.from_dict({"input_ids": rows.tolist()}).save_to_disk(tmp_path / "data")
    settings = {f"model.{key}": value for key, value in {**SMALL, "ffn_dim": 64}.items()}
    settings.update(DATA=tmp_path / "data", TOKENIZER="bytes", BATCH_SIZE=2, SEQ_LENGTH=16, MAX_STEPS=8)
    settings["optimizer.lr"] = 0.01
    first, second = (train(tmp_path / name, settings, ranks=2, config=OPT_125M) for name in "ab")
    assert first.results == second.results and first.column("loss")[-1] < first.column("loss")[0] - 1
    assert_same_weights(first, second)
    assert first.config["layout"]["summary"] == "data 2 (ZeRO 3)" and first.config["deterministic"]


def test_the_opt_config_has_its_full_size():
    setup = check_run(load_config(OPT_125M, ["TOKENIZER=bytes"]), 8)
    assert (setup.spec.params, setup.layout.global_batch) == (125_239_296, 2048)
    assert setup.spec.flops_per_token(1024) == 6 * (125_239_296 - 2050 * 768) + 12 * 12 * 768 * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stage"),
    [
        ({**model("llama", **MIXED), "quantization": "int8"}, 3),
        pytest.param(model("opt-350m", dropout=0.0, **MIXED), 3, marks=pytest.mark.full),
        pytest.param({**model("gemma2", dtype="fp16"), "fp16.initial_scale": 256}, 3, marks=pytest.mark.full),
        pytest.param(model("mixtral", **MIXED), 2, marks=pytest.mark.full),
        pytest.param(model("opt", layerdrop=0.999), 0, marks=pytest.mark.full),
    ],
)
def test_two_ranks_train_as_one_does(tmp_path, settings, stage):
    settings = {**settings, "MAX_STEPS": 4, "optimizer.lr": 1e-3}
    one = train(tmp_path / "one", settings)
    two = train(tmp_path / "two", {**settings, "BATCH_SIZE": 2, "zero": dict(stage=stage)}, ranks=2)
    for name in ("loss", "val_loss", "embed_layer_norm", "head_layer_norm", "decoder_layer_norm_mean"):
        assert len(one.column(name)) and two.column(name) == pytest.approx(one.column(name), abs=0.03), name
    if "quantization" in settings:
        name = "diagnostics/decoder/weights_snr_db"
        assert len(one.column(name)) and two.column(name) == pytest.approx(one.column(name), abs=1)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_without_its_source(tmp_path, opt_folder, capsys):
    settings = dict(LR_DECAY="constant", MAX_STEPS=4, TOKENIZER=None)
    settings["model"] = dict(type="TransformersLM", pretrained=str(opt_folder), dropout=0.1, **MIXED)
    whole = train(tmp_path / "whole", settings)
    assert "differs from" in capsys.readouterr().out
    train(tmp_path / "parts", {**settings, "MAX_STEPS": 2})
    (opt_folder / "config.json").unlink()
    parts = train(tmp_path / "parts", settings)
    assert parts.results == whole.results
    assert_same_weights(parts, whole)
    train(tmp_path / "parts", {**settings, "model.dropout": 0.2}, code=2)
    assert "model.dropout was 0.1, and is now 0.2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        model("llama"),
        pytest.param(
            {**model("opt", **MIXED), "quantization": dict(head="int4_qat")}, marks=pytest.mark.slow
        ),
        pytest.param(model("gemma2"), marks=pytest.mark.slow),
        pytest.param(model("gemma3"), marks=SLOW),
        pytest.param(model("mixtral", output_router_logits=False), marks=SLOW),
    ],
)
def test_an_export_scores_and_samples_in_transformers_as_the_run_does(tmp_path, capsys, settings):
    run = train(tmp_path / "run", settings)
    assert main(["export", str(run.path), str(tmp_path / "hf")]) == 0
    reference, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    ids = torch.tensor(list(TEXT.read_bytes()[:64])).view(4, 16)
    expected = pytest.approx(reference(ids, labels=ids).loss.item(), abs=1e-4)
    assert not any(report.values())
    assert score(run.path, capsys) == expected and score(tmp_path / "hf", capsys) == expected
    text = reference.generate(torch.tensor([list(b"the L")]), max_new_tokens=8, do_sample=False)
    assert main(["generate", str(run.path), "--prompt=the L", "--max-tokens=8", "--temperature=0"]) == 0
    assert capsys.readouterr().out == bytes(text[0].tolist()).decode() + "\n"


@pytest.mark.slow
def test_packed_weights_load_back_exactly(tmp_path, capsys):
    run = train(
        tmp_path / "run", {**model("gpt2"), "quantization": dict(decoder="int4_qat", head="int8_qat")}
    )
    assert main(["export", str(run.path), str(tmp_path / "packed"), "--packed"]) == 0
    assert score(tmp_path / "packed", capsys) == score(run.path, capsys)
    assert score(run.path, capsys) == pytest.approx(score(run.path, capsys, "--as-trained"), abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_layers_give_the_same_losses(tmp_path, capsys, ranks):
    settings = {**model("opt"), "MAX_STEPS": 4, "zero": dict(stage=3)}
    plain = train(tmp_path / "plain", settings, ranks)
    compiled = train(tmp_path / "compiled", {**settings, "COMPILE": True}, ranks)
    assert "COMPILE is not used" not in capsys.readouterr().out
    assert compiled.column("loss") == pytest.approx(plain.column("loss"), abs=1e-4)


@pytest.mark.slow
def test_a_start_may_have_a_larger_vocabulary_and_fewer_positions(tmp_path, opt_folder):
    arguments = dict(type="TransformersLM", vocab_size=260, max_position_embeddings=16)
    run = train(tmp_path / "run", dict(model=arguments, INIT_FROM=opt_folder, MAX_STEPS=1))
    assert run.column("loss")[0] == pytest.approx(math.log(260), abs=0.1)
    assert run.weights["model.decoder.embed_positions.weight"].shape == (18, 32)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.tensor=2"], "and not transformers' OPTForCausalLM"),
        (["parallel.pipeline=2"], "set zero = dict.stage=3"),
        (["model.layerdrop=0.1", "zero.stage=1"], "may leave layers out"),
        (["model.ffn_dim=64"], "needs a model with mlp_size 48"),
        (["model.enable_bias=False"], "needs a model with model.decoder.layers.0.self_attn.k_proj.bias"),
        (["model.max_position_embeddings=64"], "max_position_embeddings at most 32"),
        (["model.config=dict(model_type='gpt2', n_layer=1)"], "and model.config a GPT2LMHeadModel"),
        (["INIT_FROM=other"], "both name the weights to start from"),
        (["model.type=QuantGPT"], 'set model = dict.type="TransformersLM"'),
        (["SEQ_LENGTH=64"], "more than model.max_position_embeddings = 32"),
    ],
)
def test_what_it_cannot_do_is_refused(opt_folder, overrides, message):
    start = f"model=dict(type='TransformersLM', pretrained={str(opt_folder)!r})"
    with pytest.raises(ValueError, match=message):
        check_run(load_config(TINY, [start, *overrides]), 2)
