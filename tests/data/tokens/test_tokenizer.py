import json
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import tokenizers

from llm_quant.data import GPT2_TOKENIZER, load_tokenizer
from llm_quant.errors import InputError
from tests.data.conftest import load_trained, prose, train_tokenizer

TEXT = prose(200) + " \0 <0x80> \x7f , ."


def test_bytes_are_their_own_ids(as_bytes):
    assert (as_bytes.vocab_size, as_bytes.eos_id) == (256, 0)
    assert as_bytes.encode("aé") == [0x61, 0xC3, 0xA9]
    assert as_bytes.decode([0x61, 0xC3, 0xA9, 300, 0xC3]) == "aé\ufffd"


@pytest.mark.parametrize("family", ["bytes", "gpt2", "prefix-space", "llama"])
def test_a_saved_tokenizer_gives_the_same_ids_here_and_in_transformers(family, tmp_path):
    from transformers import AutoTokenizer

    original = load_tokenizer(family) if family == "bytes" else load_trained(family, tmp_path)
    original.save(tmp_path / "saved")
    ours, theirs = load_tokenizer(str(tmp_path / "saved")), AutoTokenizer.from_pretrained(tmp_path / "saved")
    ids = original.encode(TEXT)
    assert ours.encode(TEXT) == theirs(TEXT)["input_ids"] == ids
    assert ours.decode(ids) == theirs.decode(ids) == original.decode(ids)
    assert ours.fingerprint == original.fingerprint
    assert (theirs.eos_token_id, len(theirs)) == (original.eos_id, original.vocab_size)


@pytest.mark.parametrize(
    ("vocab", "merges", "newline"),
    [
        ("vocab.json", "merges.txt", "\n"),
        ("gpt2-vocab.json", "gpt2-merges.txt", "\r\n"),
        ("encoder.json", "vocab.bpe", "\n"),
    ],
)
def test_vocab_and_merges_equal_the_tokenizer_json(vocab, merges, newline, tmp_path, write):
    backend = train_tokenizer("gpt2")
    for saved, name in zip(backend.model.save(str(tmp_path)), (vocab, merges), strict=True):
        write(Path(saved).read_text("utf-8").replace("\n", newline), f"pair/{name}")
    for name in ("", vocab, merges):
        tokenizer = load_tokenizer(str(tmp_path / "pair" / name))
        assert tokenizer.encode(TEXT) == backend.encode(TEXT).ids
        assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_folders_one_tokenizer_is_found_by_the_end_of_its_name(bpe, tmp_path):
    bpe.save(tmp_path)
    (tmp_path / "tokenizer.json").rename(tmp_path / "20B_tokenizer.json")
    assert load_tokenizer(str(tmp_path)).fingerprint == bpe.fingerprint
    (tmp_path / "other_tokenizer.json").touch()
    with pytest.raises(InputError, match=r"holds 20B_tokenizer\.json and other_tokenizer\.json"):
        load_tokenizer(str(tmp_path))


def test_a_file_cannot_truncate_pad_or_add_tokens(tmp_path):
    backend = train_tokenizer("gpt2")
    expected = [backend.encode(text).ids for text in (TEXT, "the")]
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.post_processor = tokenizers.processors.TemplateProcessing("S $A", special_tokens=[("S", 0)])
    backend.save(str(tmp_path / "mine.json"))
    assert list(load_tokenizer(str(tmp_path / "mine.json")).encode_batch([TEXT, "the"])) == expected


def test_the_declared_end_token_wins_and_changes_the_fingerprint(tmp_path):
    usual = load_trained("gpt2", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "#"}}))
    declared = load_tokenizer(str(tmp_path))
    assert (usual.eos_id, [declared.eos_id]) == (0, usual.encode("#"))
    assert declared.fingerprint != usual.fingerprint


def test_unusable_paths_are_refused_by_name(tmp_path, write):
    no_end = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).to_str()
    write("#version: 0.2\na b c\n", "c/merges.txt")
    for spec, message in [
        (str(tmp_path / "missing"), "does not exist"),
        (str(tmp_path), "holds no tokenizer"),
        (write("{", "a/cut.json"), "cannot be read"),
        (write("{}", "a/config.json"), "not in the format"),
        (write(no_end, "a/no_end.json"), "eos_token"),
        (write("{}", "b/my-vocab.json"), r"needs .*my-merges\.txt too"),
        (write("{}", "c/vocab.json"), "cannot be read: .*[Mm]erges.* line"),
    ]:
        with pytest.raises(InputError, match=message) as error:
            load_tokenizer(spec)
        assert spec in str(error.value)


def test_the_hub_cache_is_used_without_asking_the_hub(bpe, tmp_path, write, monkeypatch):
    commit = "0" * 40
    write(commit, "models--openai-community--gpt2/refs/main")
    bpe.save(tmp_path / "models--openai-community--gpt2/snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    tokenizer = load_tokenizer("gpt2")
    assert (tokenizer.name, tokenizer.fingerprint) == (GPT2_TOKENIZER, bpe.fingerprint)


@pytest.mark.parametrize("offline", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_with_no_network_one_message_says_how_to_fetch_ahead(offline, tmp_path):
    command = [sys.executable, "-m", "llm_quant", "prepare", __file__, f"--out={tmp_path}/out"]
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env = {"HF_HUB_OFFLINE": offline, "HF_ENDPOINT": hub, "HF_HOME": str(tmp_path)}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2 and f"llm-quant prepare DATA --tokenizer {GPT2_TOKENIZER}" in message
