import gzip
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from llm_quant import hub
from llm_quant.data import load_tokenizer, open_corpus
from llm_quant.notices import held_back

_WORDS = ["the", "then", "it's", "we'll", "naïve", "漢字", "🙂", "12345", "x=1;", "...", "<|endoftext|>", "Ā"]
_GAPS = [" ", " ", " ", "", "  ", "\n", "\n\n", " \n ", "\t", "\n    "]


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(_WORDS) + rng.choice(_GAPS) for _ in range(words))


def train_tokenizer(family):
    """A tiny tokenizer with the rules of a well-known one."""
    backend = tokenizers.Tokenizer(models.BPE())
    alphabet = []
    if family == "llama":  # marks the start of a text, and merges across spaces
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=family == "prefix-space")
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(20, seed) for seed in range(100)], trainer)
    return backend


def load_trained(family, folder):
    train_tokenizer(family).save(str(folder / "tokenizer.json"))
    return load_tokenizer(str(folder))


def lay_out(folder, names):
    """Files in the formats that their names say. Each is one document: its name, uncompressed."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        compress = {".gz": gzip.compress, ".zst": zstandard.compress, ".xz": lzma.compress}.get(path.suffix)
        text = name.removesuffix(path.suffix) if compress else name
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [text]}), path)
        else:
            content = json.dumps({"text": text}) if ".json" in name else text
            path.write_bytes((compress or bytes)(content.encode()))
    return str(folder)


def documents(tokens):
    return bytes(tokens[:].tolist()).decode().removesuffix("\0").split("\0") if len(tokens) else []


def read(data, split=None, **options):
    """The documents that train and those that validate, and the notices."""
    with held_back() as notices:
        corpus = open_corpus(str(data), load_tokenizer("bytes"), split, **options)
    return documents(corpus.train), documents(corpus.validation), "\n".join(notices)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LLM_QUANT_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    """For this process and its children. tests/test_hub.py has a hub of its own."""
    monkeypatch.setattr(hub, "download", lambda name, file: pytest.fail(f"asked the hub for {name}"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def as_bytes():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    return load_trained("gpt2", tmp_path_factory.mktemp("bpe"))


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, exactly, and returns its path as `DATA` takes it."""

    def write(content, name="corpus"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
