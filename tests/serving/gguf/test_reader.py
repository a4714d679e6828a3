"""A GGUF file opens as the model that it holds, or gets one clear message."""

import json
import struct

import gguf
import pytest
import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import final_weights
from llm_quant.cli.main import main
from llm_quant.errors import InputError
from llm_quant.inference.load import load_model
from tests.serving.gguf.samples import (
    AWKWARD,
    MIXED,
    MODELS,
    TEMPLATE,
    TOKENIZERS,
    VARIANTS,
    exported,
    model,
    tokenizer_of,
)
from tests.train import TEXT, train

IDS = torch.arange(40, 104)[None]


def edited(path, old, new):
    contents = path.read_bytes()
    assert old in contents and len(old) == len(new)
    (changed := path.with_name("edited.gguf")).write_bytes(contents.replace(old, new))
    return changed


def as_foreign(path):
    """Leave only llama.cpp's own keys, as its converter would."""
    return edited(path, b"llm_quant.export", b"some_other.thing")


def assert_computes_alike(path, source):
    ours, read = load_model(source), load_model(open_pretrained(str(path)))
    torch.testing.assert_close(read(IDS), ours(IDS), atol=2e-3, rtol=0)  # GELU may become its approximation


@pytest.mark.parametrize("name", ["gpt2", "neox tied, in sequence"])
def test_an_export_opens_with_its_codes_and_is_written_again_as_it_was(name, tmp_path):
    source = model(name, MIXED)
    opened = open_pretrained(str(path := exported(source, tmp_path)))
    trained, read = final_weights(source), final_weights(opened)
    assert trained.keys() == read.keys() and all(read[key].equal(trained[key]) for key in trained)
    first, second = (gguf.GGUFReader(each).tensors for each in (path, exported(opened, tmp_path, "2.gguf")))
    assert [each.data.tobytes() for each in first] == [each.data.tobytes() for each in second]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, *VARIANTS])
def test_each_model_computes_as_before_even_from_llama_cpps_keys_alone(name, tmp_path):
    source = model(name, MIXED if name in MODELS else None, tokenizer_of("gpt2"))
    assert_computes_alike(path := exported(source, tmp_path), source)
    if name != "their llama 3":
        assert_computes_alike(as_foreign(path), source)


@pytest.mark.slow
def test_only_llama_3s_own_scaling_is_known_by_its_factors(tmp_path):
    scaling = VARIANTS["their llama 3"]["rope_scaling"] | dict(original_max_position_embeddings=8192)
    other = model("their llama 3", tokenizer=tokenizer_of("gpt2"))
    source = model(
        "their llama 3", None, other.tokenizer(), rope_scaling=scaling, max_position_embeddings=2**14
    )
    opened = open_pretrained(str(as_foreign(exported(source, tmp_path))))
    torch.testing.assert_close(load_model(opened)(IDS), load_model(source)(IDS))
    with pytest.raises(InputError, match="not those of Llama 3's scaling"):
        open_pretrained(str(as_foreign(exported(other, tmp_path, "other.gguf"))))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_tokenizer_comes_back_even_from_llama_cpps_keys_alone(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    path = exported(model("gpt2", tokenizer=tokenizer, width=32), tmp_path)
    own = open_pretrained(str(path)).tokenizer()
    assert (own.fingerprint, own.start_ids) == (tokenizer.fingerprint, tokenizer.start_ids)
    if kind != "bytes":
        rebuilt = open_pretrained(str(as_foreign(path))).tokenizer()
        assert rebuilt.encode(AWKWARD) == tokenizer.encode(AWKWARD)
        assert rebuilt.decode(rebuilt.encode(AWKWARD[:130])) == AWKWARD[:130]
        assert (rebuilt.start_ids, rebuilt.eos_id) == (tokenizer.start_ids, tokenizer.eos_id)
        assert own.settings["chat_template"] == rebuilt.settings["chat_template"] == TEMPLATE


@pytest.mark.slow
def test_a_run_is_scored_sampled_and_continued_from_its_file(tmp_path, capsys):
    def printed(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    settings = {"quantization": dict(type="iq4_nl", learn_scales=True), "MAX_STEPS": 3}
    run, path = train(tmp_path / "run", settings).path, tmp_path / "model.gguf"
    printed("export", run, path, "--format=gguf")
    next_run = train(tmp_path / "next", {**settings, "INIT_FROM": path, "optimizer.lr": 1e-12}).path
    scores = [
        json.loads(printed("eval", each, f"--data={TEXT}", "--max-windows=8", "--json"))["loss"]
        for each in (run, path, next_run)
    ]
    assert scores[0] == scores[1] == pytest.approx(scores[2], abs=1e-6)
    assert printed("generate", path, "--prompt=The") == printed("generate", run, "--prompt=The")


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    contents = (path := exported(model("gpt2"), tmp_path)).read_bytes()
    for length in (4, 20, *range(100, 14_000, 450), len(contents) // 2, len(contents) - 1):
        path.write_bytes(contents[:length])
        with pytest.raises(InputError, match="cut off or damaged"):
            open_pretrained(str(path))


def _with_type(kind):
    return b"token_embd.weight" + struct.pack("<IQQI", 2, 64, 256, kind)


def _with_count(blocks):
    return b"block_count" + struct.pack("<II", gguf.GGUFValueType.UINT32, blocks)


def _with_blocks(count):
    return b'"n_layer":%d' % count


@pytest.mark.parametrize(
    ("is_foreign", "old", "new", "message"),
    [
        (False, b"GGUF", b"<htm", "not a GGUF file"),
        (False, b"GGUF\x03", b"GGUF\x01", "version 1"),
        (False, b'"format":1', b'"format":9', "newer llm-quant"),
        (False, b'"config":', b'"config" ', "damaged"),
        (False, b'"n_embd":64', b'"n_embd":32', "its settings say"),
        (False, _with_blocks(2), _with_blocks(1), "has a tensor blk.1"),
        (False, _with_blocks(2), _with_blocks(3), "h.2"),
        (True, _with_count(2), _with_count(2**31), "too few tensors"),
        (False, _with_type(0), _with_type(99), "type 99"),
        (False, _with_type(0), _with_type(gguf.GGMLQuantizationType.I8), "I8, which the gguf package cannot"),
        (True, b"gpt2", b"phi2", "architecture is 'phi2'"),
        (True, b"gpt-2", b"jais2", "tokenizer (gpt2, jais2)"),
        (True, b"block_count", b"block_other", "lacks settings"),
    ],
)
def test_a_wrong_file_gets_one_message(is_foreign, old, new, message, tmp_path, capsys):
    path = exported(model("gpt2", activation="gelu_tanh"), tmp_path)
    path = edited(as_foreign(path) if is_foreign else path, old, new)
    assert main(["eval", str(path), f"--data={TEXT}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line and message in line
