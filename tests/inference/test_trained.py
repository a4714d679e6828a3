"""`eval`, `generate`, `export` and INIT_FROM, against transformers."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from llm_quant.cli.main import main
from llm_quant.data import load_tokenizer
from tests.train import TEXT, train

SAMPLE = TEXT.read_text()[300:393]  # five windows of 16, and a short one


@pytest.fixture
def sample(tmp_path):
    (tmp_path / "sample.txt").write_text(SAMPLE)
    return str(tmp_path / "sample.txt")


@pytest.fixture
def score(sample, capsys):
    def score(model, *options):
        capsys.readouterr()
        assert main(["eval", str(model), "--data", sample, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return score


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), {"MAX_STEPS": 120, "WARMUP_STEPS": 20})


@torch.no_grad()
def loss_in_transformers(folder, window=16):
    model = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)  # as `eval` computes
    windows = AutoTokenizer.from_pretrained(folder)(SAMPLE, return_tensors="pt").input_ids.split(
        window, dim=1
    )
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
    return total / (len(SAMPLE) - len(windows))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (
            1,
            {"model.dtype": "bf16", "model.bias": False, "model.vocab_size": 320, "model.activation": "relu"},
        ),
        (1, {"quantization": dict(decoder="int4_qat", head="ternary"), "model.max_position_embeddings": 64}),
        (1, {"model.type": "GPT", "model.mlp_ratio": 2.3}),
        pytest.param(2, {"parallel": dict(tensor=2)}, marks=pytest.mark.slow),
        pytest.param(2, {"parallel": dict(pipeline=2)}, marks=pytest.mark.slow),
        pytest.param(2, {"zero": dict(stage=3)}, marks=pytest.mark.slow),
    ],
)
def test_an_export_has_the_runs_loss_in_transformers(tmp_path, score, ranks, settings):
    run = train(tmp_path / "run", settings, ranks)
    assert main(["export", str(run.path), str(tmp_path / "hf")]) == 0
    ours = score(run.path)
    assert (ours["tokens"], ours["window"], ours["stride"], ours["windows"]) == (93 - 6, 16, 16, 6)
    assert ours["loss"] == pytest.approx(loss_in_transformers(tmp_path / "hf"), abs=1e-4)
    assert ours["perplexity"] == pytest.approx(math.exp(ours["loss"]))
    assert score(tmp_path / "hf")["loss"] == pytest.approx(ours["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "bits"), [("int8_qat", 8), ("int4_qat", 4), ("ternary", 2)])
def test_packed_weights_load_back_exactly(tmp_path, score, recipe, bits):
    quantization = dict.fromkeys(("embed", "decoder", "head"), recipe)
    run = train(tmp_path / "run", {"quantization": quantization, "model.hidden_size": 128, "MAX_STEPS": 3})
    assert main(["export", str(run.path), str(tmp_path / "packed"), "--packed"]) == 0
    assert score(tmp_path / "packed")["loss"] == score(run.path)["loss"]
    assert score(run.path, "--as-trained")["loss"] == pytest.approx(score(run.path)["loss"], abs=1e-5)
    size = (tmp_path / "packed" / "packed.safetensors").stat().st_size
    assert bits < 8 * size / run.summary["params"] < bits + 1.5


@pytest.mark.slow
def test_a_recipe_is_scored_on_trained_weights(run, score):
    exact = score(run.path)["loss"]
    gaps = [abs(score(run.path, "--quantization", name)["loss"] - exact) for name in ("int8", "ternary")]
    assert 0 < gaps[0] < 0.01 < gaps[1]
    assert (
        score(run.path, "--quantization", "head=nvfp4")["precision"]
        == "head nvfp4 (emulated), otherwise fp32"
    )


@pytest.mark.slow
def test_a_recipe_for_one_part_keeps_the_rounding_that_the_others_were_trained_with(tmp_path, score):
    run = train(tmp_path / "run", {"quantization": "ternary", "MAX_STEPS": 60, "optimizer.lr": 1e-2})
    main(["export", str(run.path), str(tmp_path / "hf")])
    expected = score(tmp_path / "hf", "--quantization", "head=int8")["loss"]
    for options in ([], ["--as-trained"], ["--quantization", "ternary"], ["--quantization", "embed=none"]):
        loss = score(run.path, "--quantization", "head=int8", *options)["loss"]
        assert loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stride", [1, 5, 15])
def test_overlapping_windows_predict_each_token_once(run, score, stride):
    assert score(run.path, "--stride", str(stride))["tokens"] == len(SAMPLE) - 1


def test_max_windows(run, score):
    assert score(run.path, "--max-windows", "2")["tokens"] == 30


@pytest.fixture
def foreign(tmp_path):
    """Saved by transformers, with logits far from 0 as OpenAI's are."""
    sizes = dict(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=4)
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2))
    model.transformer.wte.weight.data += 1
    model.transformer.ln_f.bias.data -= 2
    model.save_pretrained(tmp_path / "foreign")
    load_tokenizer("bytes").save(tmp_path / "foreign")
    return tmp_path / "foreign"


def test_training_starts_from_a_transformers_folder(tmp_path, foreign, score):
    settings = {"INIT_FROM": str(foreign), "TOKENIZER": None, "model.vocab_size": 260}
    run = train(tmp_path / "run", {**settings, "MAX_STEPS": 1, "optimizer.lr": 1e-12})
    assert run.config["model"]["activation"] == "gelu_tanh"
    assert score(run.path)["loss"] == pytest.approx(loss_in_transformers(foreign), abs=0.02)
    assert score(foreign)["loss"] == pytest.approx(loss_in_transformers(foreign, window=32), abs=1e-4)


def test_weights_of_another_shape_are_refused(tmp_path, foreign, capsys):
    train(tmp_path / "run", {"INIT_FROM": str(foreign), "model.depth": 3}, code=2)
    assert "needs a model with depth 2" in capsys.readouterr().err


def test_greedy_text_is_that_of_transformers(run, tmp_path, capsys):
    main(["export", str(run.path), str(tmp_path / "hf")])
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").generate(
        torch.tensor([list(b"the L")]), max_new_tokens=8, do_sample=False
    )
    capsys.readouterr()
    assert (
        main(["generate", str(run.path), "--prompt", "the L", "--max-tokens", "8", "--temperature", "0"]) == 0
    )
    assert capsys.readouterr().out == bytes(ids[0].tolist()).decode() + "\n"


def test_samples_follow_the_seed_and_outrun_the_window(run, capsys):
    texts = []
    for seed in "001":
        main(["generate", str(run.path), "--max-tokens", "40", "--seed", seed])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and len(texts[0]) > 16


def test_bad_input(run, sample, tmp_path, foreign, capsys):
    (foreign / "model.safetensors").write_bytes((foreign / "model.safetensors").read_bytes()[:5000])
    for command, message in [
        (["eval", str(tmp_path / "none"), "--data", sample], "there is no such folder"),
        (["eval", str(tmp_path), "--data", sample], "no readable config.json"),
        (["eval", str(foreign), "--data", sample], f"MODEL {foreign}"),
        (["eval", str(run.path), "--data", sample, "--window", "17"], "only 16 positions"),
        (["eval", str(run.path), "--data", sample, "--quantization", "int9"], "Did you mean int8?"),
        (["export", str(run.path), str(foreign)], "is not an empty folder"),
        (["export", str(run.path), str(tmp_path / "packed"), "--packed"], "nothing to pack"),
    ]:
        assert main(command) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(n_inner=64), "has shape [128, 32], and its config.json says [64, 32]"),
        (dict(n_layer=1), "more layers"),
        (dict(n_embd="32"), "a positive whole number"),
        (dict(tie_word_embeddings=False), "lack lm_head.weight"),
        (dict(trained_seq_length=None), "sequence length of None"),
    ],
)
def test_a_config_that_is_not_its_weights_is_refused(foreign, tmp_path, capsys, change, message):
    config = json.loads((foreign / "config.json").read_text())
    (foreign / "config.json").write_text(json.dumps({**config, **change}))
    assert main(["export", str(foreign), str(tmp_path / "hf")]) == 2
    assert message in capsys.readouterr().err


def test_a_tokenizer_beyond_the_vocabulary_and_a_pointer_to_weights_are_refused(foreign, sample, capsys):
    GPT2LMHeadModel(
        GPT2Config(vocab_size=100, n_positions=32, n_embd=32, n_layer=1, n_head=4)
    ).save_pretrained(foreign)
    assert main(["eval", str(foreign), "--data", sample]) == 2
    assert "has 100 token ids" in capsys.readouterr().err
    (foreign / "model.safetensors").unlink()
    (foreign / "pytorch_model.bin").write_text("version 1\noid sha256:0\n")
    assert main(["eval", str(foreign), "--data", sample]) == 2
    assert "pytorch_model.bin is cut off" in capsys.readouterr().err
