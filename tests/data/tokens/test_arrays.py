"""Token shards named .npy."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from llm_quant.data import open_corpus, prepare, read_tokens
from llm_quant.errors import InputError

IDS = np.random.default_rng(0).integers(0, 320, 4096)


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i4", "<i8", ">u2"])
def test_an_array_is_read_in_the_type_that_its_header_names(dtype, bpe, tmp_path):
    for name, part in {
        "train_000001": IDS[:1000],
        "train_000002": IDS[1000:3000],
        "val_0": IDS[3000:],
    }.items():
        np.save(tmp_path / f"edu_{name}.npy", part.astype(dtype))
    (tmp_path / "input.txt").write_text("what they were made from")
    corpus = open_corpus(str(tmp_path), bpe)
    assert (corpus.train[:].tolist(), corpus.validation[:].tolist()) == (
        IDS[:3000].tolist(),
        IDS[3000:].tolist(),
    )


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_dolmas_shards_have_no_header_and_lie_beside_their_lists(dtype, bpe, tmp_path):
    IDS.astype(dtype).tofile(tmp_path / "part-0-00000.npy")
    (tmp_path / "part-0-00000.csv.gz").write_bytes(gzip.compress(b"0,4096,id,source,1\n"))
    assert read_tokens(str(tmp_path), bpe)[:].tolist() == IDS.tolist()


def test_prepare_copies_the_ids_and_indexes_their_documents(bpe, tmp_path, monkeypatch):
    monkeypatch.setattr("llm_quant.data.convert.SCAN_BLOCK_TOKENS", 1000)
    np.save(tmp_path / "ids.npy", IDS)
    done = prepare(str(tmp_path / "ids.npy"), bpe, tmp_path / "out")
    assert np.fromfile(done.bin_path, "<u2").tolist() == IDS.tolist()
    assert done.documents == (IDS[:-1] == bpe.eos_id).sum() + 1


def test_rows_stay_whole(bpe, tmp_path):
    np.save(tmp_path / "rows.npy", IDS[:4080].reshape(-1, 24))
    corpus = open_corpus(str(tmp_path / "rows.npy"), bpe)
    rows = np.concatenate([corpus.train[:], corpus.validation[:]]).reshape(-1, 24)
    assert sorted(rows.tolist()) == sorted(IDS[:4080].reshape(-1, 24).tolist())


@pytest.mark.parametrize(
    ("array", "size", "message"),
    [
        (IDS.astype("f4"), None, "holds float32"),
        (IDS.reshape(64, 64).T, None, "C order"),
        (np.array([[1], [1, 2]], object), None, "not a plain array"),
        (IDS[:0], None, "no tokens"),
        (IDS + 1000, None, "outside the vocabulary"),
        (IDS, 1000, "is truncated"),
        (IDS, 20, "is truncated"),
        (IDS, 40_000, "several arrays"),
    ],
)
def test_an_array_that_is_no_corpus_is_refused(array, size, message, bpe, tmp_path):
    np.save(path := Path(tmp_path, "ids.npy"), array)
    path.write_bytes((path.read_bytes() * (2 if size else 1))[:size])
    with pytest.raises(InputError, match=rf"ids\.npy.*{message}"):
        read_tokens(str(path), bpe)
