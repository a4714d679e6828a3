"""nanoGPT's, llm.c's and modded-nanogpt's token files."""

import gzip
from types import SimpleNamespace

import numpy as np
import pytest

from llm_quant.cli.main import main
from llm_quant.data import open_corpus, read_tokens
from llm_quant.errors import InputError
from tests.train import TINY, arguments, train

GPT2 = SimpleNamespace(name="GPT-2's", vocab_size=50257, eos_id=50256)
IDS = np.random.default_rng(0).integers(0, GPT2.vocab_size, 9001)


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_nanogpts_folder_reads_id_for_id(tmp_path, dtype, caplog):
    IDS[:8000].astype(dtype).tofile(tmp_path / "train.bin")
    IDS[8000:].astype(dtype).tofile(tmp_path / "val.bin")
    for name in ("input.txt", "prepare.py", "readme.md"):
        (tmp_path / name).write_text("not tokens")
    corpus = open_corpus(str(tmp_path), GPT2)
    assert np.array_equal(corpus.train[:], IDS[:8000]) and np.array_equal(corpus.validation[:], IDS[8000:])
    assert np.array_equal(read_tokens(str(tmp_path), GPT2)[:], IDS[8000:])
    assert f"It is read as {dtype}" in caplog.text


@pytest.mark.parametrize("kind", [{}, dict(magic=20240801, version=7, dtype="<u4")])
def test_shards_read_as_one_stream(tmp_path, kind):
    for name, ids in zip(
        ("val_000000", "train_000001", "train_000002"), np.split(IDS, [1000, 4321]), strict=True
    ):
        (tmp_path / f"fineweb_{name}.bin").write_bytes(shard(ids, **kind))
    corpus = open_corpus(str(tmp_path), GPT2)
    assert np.array_equal(corpus.train[:], IDS[1000:]) and np.array_equal(corpus.validation[:], IDS[:1000])
    assert np.array_equal(corpus.train[3300:3350], IDS[4300:4350])
    assert (
        open_corpus(f"{tmp_path}/*train*", GPT2, val_data=f"{tmp_path}/*val*").fingerprint
        == corpus.fingerprint
    )


BYTES = (IDS % 256).astype("<u2")
BAD = {
    "cut shard": ("train.bin", shard(BYTES)[:-2], "is truncated"),
    "cut header": ("train.bin", shard(BYTES)[:500], "is truncated"),
    "long shard": ("train.bin", shard(BYTES) + b"\0\0", "does not match its header"),
    "new shard": ("train.bin", shard(BYTES, version=2), "version 2"),
    "cut id": ("train.bin", BYTES.tobytes()[:-1], "is truncated"),
    "cut wide id": ("train.bin", BYTES.astype("<u4").tobytes()[:-2], "is truncated"),
    "empty": ("train.bin", b"", "no tokens"),
    "gzipped": ("train.bin.gz", gzip.compress(BYTES.tobytes(), mtime=0), "is compressed"),
    "gzipped in disguise": ("train.bin", gzip.compress(BYTES.tobytes(), mtime=0), "is compressed"),
    "text": ("train.bin", b"Some words.\n" * 100, "holds text"),
    "another tokenizer": ("train.bin", IDS.astype("<u2").tobytes(), "its type is unclear"),
    "too short": ("train.bin", BYTES[:40].tobytes(), "one step takes"),
    "no index": ("web_text_document.bin", BYTES.tobytes(), ".idx cannot be read"),
    "no field": ("corpus.jsonl", b'{"words": "a"}\n' * 3, "text"),
}


@pytest.mark.parametrize("case", BAD)
def test_train_and_plan_refuse_alike(tmp_path, capsys, case):
    name, content, message = BAD[case]
    (data := tmp_path / name).write_bytes(content)
    assert main(arguments(tmp_path / "run", {"DATA": data})) == 2
    assert message in (refusal := capsys.readouterr().err.splitlines()[-1])
    assert main(["plan", f"--config={TINY}", f"--set=DATA={data}"]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith(refusal)


def test_a_first_id_that_looks_like_gzip(tmp_path):
    np.concatenate([[35615], IDS]).astype("<u2").tofile(tmp_path / "val.bin")
    assert read_tokens(str(tmp_path), GPT2)[:2].tolist() == [35615, IDS[0]]


def test_shards_of_two_kinds_are_refused(tmp_path):
    (tmp_path / "train_1.bin").write_bytes(shard(IDS))
    IDS.astype("<u2").tofile(tmp_path / "train_2.bin")
    with pytest.raises(InputError, match="two kinds"):
        open_corpus(str(tmp_path), GPT2)


def test_a_run_trains_on_them_and_leaves_them_as_they_are(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "train.bin").write_bytes(shard(np.arange(5000) % 7))
    assert train(tmp_path / "run", {"DATA": data, "MAX_STEPS": 40}).summary["val_loss"] < 2
    assert [path.name for path in data.iterdir()] == ["train.bin"]
