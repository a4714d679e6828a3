"""An export is the model that was trained, with all that came with its source."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers as hf

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import Rounding, final_weights
from llm_quant.cli.main import main
from llm_quant.inference.generate import generate
from llm_quant.inference.load import load_model
from llm_quant.precision import Hadamard, Quantizer
from llm_quant.precision.recipes.built_in import RECIPES
from tests.data.tokens.test_ends import WORDS, records, save_words
from tests.train import TEXT, train, write_config

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }} <turn> {% endfor %}"
CHAT = [{"role": "user", "content": "the river"}]
SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    save_words(folder, tokenizer_class="PreTrainedTokenizerFast", pad_token="<pad>", padding_side="left")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    ids = dict(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8, max_position_embeddings=16, **SIZES, **ids))
    sampling = dict(do_sample=True, temperature=0.6, top_p=0.9)
    model.generation_config = hf.GenerationConfig(**ids | dict(eos_token_id=[2, 3]), **sampling)
    model.save_pretrained(folder)
    return folder


def tune(tmp_path, source, kind="TransformersLM", **settings):
    (data := tmp_path / "data.jsonl").write_text(records(*["the river rose"] * 100))
    config = write_config(tmp_path, f"model = dict(type={kind!r})\nTOKENIZER = None\nMAX_STEPS = 1")
    sizes = {"model.hidden_size": 32, "model.depth": 2, "model.num_heads": 4, "model.vocab_size": 8}
    sizes = sizes | {"model.max_position_embeddings": 16} if kind == "QuantGPT" else {}
    return train(tmp_path / "run", {"DATA": data, "INIT_FROM": source, **sizes, **settings}, config=config)


def export(model, folder, *options):
    assert main(["export", str(model), str(folder), *options]) == 0
    return folder


def as_transformers_sees(folder):
    tokenizer, config = hf.AutoTokenizer.from_pretrained(folder), hf.AutoConfig.from_pretrained(folder)
    generation = hf.GenerationConfig.from_pretrained(folder).to_diff_dict()
    return {
        "ids": tokenizer(["the", "the river"], padding=bool(tokenizer.pad_token)).input_ids,
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
        "special": (tokenizer.special_tokens_map, tokenizer.model_max_length),
        "config": (config.bos_token_id, config.eos_token_id, config.pad_token_id),
        "generation": {
            key: value for key, value in generation.items() if not key.startswith(("_", "transf"))
        },
    }


@pytest.mark.parametrize("kind", ["QuantGPT", "TransformersLM"])
def test_an_export_keeps_what_came_with_a_source_that_has_gone(kind, source, tmp_path):
    expected = as_transformers_sees(source)
    assert expected["ids"] == [[0, 1, 5], [1, 5, 6]] and expected["chat"] == "<s>the river <turn> "
    named = {"TOKENIZER": source} if kind == "QuantGPT" else {}
    run = tune(tmp_path, source, kind, quantization="int8_qat", **named)
    assert run.config["data"]["train_tokens"] + run.config["data"]["validation_tokens"] == 100 * (1 + 3 + 1)
    shutil.rmtree(source)
    assert as_transformers_sees(export(run.path, tmp_path / "plain")) == expected
    packed = export(run.path, tmp_path / "packed", "--packed")
    assert as_transformers_sees(export(packed, tmp_path / "unpacked")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_an_export_of_a_published_model_is_used_as_the_original(name, tmp_path):
    assert as_transformers_sees(export(name, tmp_path / "hf")) == as_transformers_sees(name)


def test_another_tokenizer_gets_the_sampling_settings_but_not_the_ids(source, tmp_path):
    run = tune(tmp_path, source, TOKENIZER="bytes", **{"model.vocab_size": 258})
    settings = json.loads((export(run.path, tmp_path / "hf") / "generation_config.json").read_text())
    assert (settings["temperature"], settings["eos_token_id"], settings["bos_token_id"]) == (0.6, 0, 0)
    assert settings["suppress_tokens"] == [256, 257] and "pad_token_id" not in settings


def test_a_model_from_scratch_keeps_the_stop_ids_of_its_config(source, tmp_path):
    run = tune(tmp_path, None, **{"model.config": source, "model.eos_token_id": [2, 3]})
    seen = as_transformers_sees(export(run.path, tmp_path / "hf"))
    assert seen["generation"] == dict(bos_token_id=1, eos_token_id=[2, 3], pad_token_id=0) and seen["chat"]


def test_a_prompt_gets_one_start_and_any_stop_id_ends_the_sample(source):
    pretrained = open_pretrained(str(source))
    model, prompts = load_model(pretrained), []
    model.embed[0].register_forward_pre_hook(lambda _, inputs: prompts.append(inputs[0][0].tolist()))
    model.head.register_forward_hook(lambda *call: call[2] + 100 * (torch.arange(8) == WORDS.index("<turn>")))
    for prompt in ("the river", "<s>the river", ""):
        assert generate(model, pretrained.tokenizer(), prompt, window=16, max_tokens=5) == ""
    assert prompts == [[1, 5, 6], [1, 5, 6], [1]]


def test_a_text_is_scored_after_its_start(source, tmp_path, capsys):
    (tmp_path / "text").write_text("the river rose")
    assert main(["eval", str(source), f"--data={tmp_path}/text", "--json"]) == 0
    ids = hf.AutoTokenizer.from_pretrained(source)("the river rose", return_tensors="pt").input_ids
    expected = hf.AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss.item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("ternary", []),
        ("bitnet", ["--packed"]),
        *(pytest.param(name, [], marks=pytest.mark.slow) for name in ("bitnet", "int8_qat", "int4_qat")),
    ],
)
def test_training_on_from_an_export_starts_as_that_model(recipe, options, tmp_path, capsys):
    settings = {"quantization": dict(decoder=recipe, head=recipe)}
    first = train(tmp_path / "first", settings)
    folder = export(first.path, tmp_path / "export", *options)
    settings |= {"INIT_FROM": folder, "MAX_STEPS": 1, "optimizer.lr": 1e-12}
    second = train(tmp_path / "second", settings)
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-4)
    before, after = (final_weights(open_pretrained(str(run.path))) for run in (first, second))
    torch.testing.assert_close(after, before)

    def score(model, *more):
        capsys.readouterr()
        main(["eval", str(model), f"--data={TEXT}", "--max-windows=8", "--json", *more])
        return json.loads(capsys.readouterr().out)["loss"]

    again = score(folder, f"--quantization={recipe}", f"--quantization=head={recipe}")
    assert again == pytest.approx(score(first.path, "--as-trained"), abs=1e-4)


ROUNDINGS = {
    **{name: Rounding(each.weights, False) for name, each in RECIPES.items() if each.straight_through},
    "transposed groups": Rounding(Quantizer("ternary", 16, "absmean"), True),
    "rotated": Rounding(RECIPES["ternary"].weights, False, Hadamard(16)),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounded_weights_round_to_themselves_and_others_are_left_alone(name):
    rounding, weight = ROUNDINGS[name], torch.randn(64, 96)
    rounded = rounding.round(weight)
    torch.testing.assert_close(rounding.round(rounding.latent(rounded)), rounded)
    assert rounding.latent(weight) is weight


KILLED = """
import os, signal, sys
from llm_quant.cli.main import main
from llm_quant.serving import folder
folder.save = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_the_next_export_removes_what_a_killed_one_left(source, tmp_path):
    folder = tmp_path / "exports/model"
    assert (
        subprocess.run([sys.executable, "-c", KILLED, "export", source, folder]).returncode == -signal.SIGKILL
    )
    assert any(folder.parent.iterdir()) and not folder.exists()
    assert list(export(source, folder).parent.iterdir()) == [folder]
