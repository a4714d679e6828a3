import json
import tracemalloc
from pathlib import Path

import pytest

from llm_quant.data import load_tokenizer, prepare, read_tokens
from llm_quant.data.tokens import encode
from llm_quant.errors import InputError
from logging_hooks import text
from tests.data.conftest import load_trained, prose


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 1000)
    monkeypatch.setattr(encode, "PIECE_CHARS", 300)
    monkeypatch.setattr(encode, "BATCH_CHARS", 5000)


@pytest.mark.parametrize("family", ["bytes", "gpt2", "prefix-space", "llama"])
def test_pieces_give_the_tokens_of_the_whole(family, tmp_path, write):
    tokenizer = load_tokenizer(family) if family == "bytes" else load_trained(family, tmp_path)
    no_spaces = "".join(prose(1500, seed=1).split())
    whole = prose(8000) + no_spaces + " " * 1001 + "the" * 700 + "\n" * 999 + "." * 1000 + prose(2000, seed=2)
    whole = whole.replace("<|endoftext|>", "<|endoftext")
    expected = tokenizer.encode(whole)
    assert len(list(encode.encode_files([Path(write(whole))], tokenizer))) > 100
    assert read_tokens(write(whole), tokenizer).tolist() == expected
    assert read_tokens(write(json.dumps({"text": whole})), tokenizer).tolist() == expected


def test_an_endless_word_is_refused(bpe, write, monkeypatch):
    monkeypatch.setattr(encode, "MAX_UNBROKEN_CHARS", 2000)
    with pytest.raises(InputError, match="corpus has over 2,000 characters with no break"):
        read_tokens(write("acgt" * 2000), bpe)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["some words on a line " * 5, json.dumps({"text": "some words " * 9})])
def test_memory_does_not_grow_with_the_corpus(line, as_bytes, write, tmp_path):
    def peak(lines):
        data = write(f"{line}\n" * lines)
        tracemalloc.start()
        try:
            prepare(data, as_bytes, tmp_path / f"out-{lines}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) * 1.3 > peak(10_000)
