import os
import subprocess
import sys
from pathlib import Path

import pytest

from llm_quant.data import cache as cache_module
from llm_quant.data import open_corpus, read_tokens, scratch
from llm_quant.errors import InputError
from llm_quant.notices import held_back

START_TOGETHER = """
import sys
from llm_quant.data import load_tokenizer, open_corpus
tokenizer = load_tokenizer("bytes")
print("ready", flush=True)
sys.stdin.read()
from llm_quant.notices import sent_to
with sent_to(print):
    corpus = open_corpus(sys.argv[1], tokenizer)
print(corpus.fingerprint, len(corpus.train), "torch" in sys.modules)
"""


def tokenizes(data, tokenizer):
    with held_back() as notices:
        open_corpus(data, tokenizer)
    return bool(notices)


def test_the_key_is_content_tokenizer_and_version(as_bytes, bpe, write, monkeypatch):
    assert tokenizes(write("one"), as_bytes)
    assert not tokenizes(write("one", "copy"), as_bytes)
    assert tokenizes(write("two"), as_bytes)
    assert tokenizes(write("two"), bpe)
    monkeypatch.setattr(cache_module, "FORMAT_VERSION", -1)
    assert tokenizes(write("two"), bpe)


def test_a_large_corpus_is_hashed_again_only_when_touched(as_bytes, write, monkeypatch):
    monkeypatch.setattr(cache_module, "REMEMBER_ABOVE_BYTES", 0)
    data = write("one")
    assert tokenizes(data, as_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_stored_bytes", lambda files: map(pytest.fail, ["read again"]))
        assert not tokenizes(data, as_bytes)
    os.utime(write("two"), (0, 0))
    assert as_bytes.decode(read_tokens(data, as_bytes)) == "two"


def test_a_damaged_entry_is_made_again_and_leftovers_go(as_bytes, write, cache):
    data = write("text")
    read_tokens(data, as_bytes)
    (entry,) = cache.glob("*.bin")
    entry.write_bytes(b"t")
    leftover = cache / f"{scratch.PREFIX}killed"
    leftover.mkdir()
    os.utime(leftover, (0, 0))
    assert as_bytes.decode(read_tokens(data, as_bytes)) == "text"
    assert not leftover.exists()


def test_where_the_cache_is(monkeypatch, cache):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache_module.cache_folder() == cache
    monkeypatch.delenv("LLM_QUANT_CACHE")
    assert cache_module.cache_folder() == Path("/xdg/llm-quant")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_module.cache_folder() == Path("/home/me/.cache/llm-quant")


def test_an_unwritable_cache_names_the_variable(as_bytes, write, monkeypatch):
    data = write("text")
    monkeypatch.setenv("LLM_QUANT_CACHE", f"{data}/under-a-file")
    with pytest.raises(InputError, match="Set LLM_QUANT_CACHE"):
        open_corpus(data, as_bytes)


def test_processes_that_start_together_tokenize_once(write, tmp_path):
    data = write('{"text": "123456789"}\n' * 10_000)
    command = [sys.executable, "-c", START_TOGETHER, data]
    ranks = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in "abc"
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        rank.stdin.close()
    outputs = []
    for rank in ranks:
        with rank:
            outputs.append(rank.stdout.read())
    assert "".join(outputs).count("Tokenizing") == 1
    (result,) = {output.splitlines()[-1] for output in outputs}
    assert result.endswith(" 95008 False")
    assert list(tmp_path.iterdir()) == [Path(data)]
