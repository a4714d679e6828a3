import struct
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from llm_quant.data import TrainLoader, open_corpus, prepare, read_tokens
from llm_quant.data.tokens import encode, indexed
from llm_quant.errors import InputError
from llm_quant.notices import held_back


def index(lengths, document_starts, code=8, width=2):
    """An .idx file, spelt out field by field as Megatron defines it."""
    offsets = [width * start for start in accumulate([0, *lengths])][:-1]
    return (
        b"MMIDIDX\x00\x00"
        + (1).to_bytes(8, "little")
        + bytes([code])
        + b"".join(n.to_bytes(8, "little") for n in (len(lengths), len(document_starts)))
        + b"".join(n.to_bytes(4, "little") for n in lengths)
        + b"".join(n.to_bytes(8, "little") for n in offsets + document_starts)
    )


def lazy_index(lengths, document_starts, code=4, width=4):
    """What `--dataset-impl lazy` and `cached` write. fairseq has no documents."""
    counts = [len(lengths), len(lengths), *([len(document_starts)] if document_starts else [])]
    columns = [*range(len(lengths) + 1), *accumulate([0, *lengths]), *lengths, *document_starts]
    return b"TNTIDX\x00\x00" + b"".join(n.to_bytes(8, "little") for n in [1, code, width, *counts, *columns])


def multimodal_index(lengths, *fields):
    return index(lengths, *fields) + bytes(len(lengths))


@pytest.mark.parametrize(("vocab_size", "code", "kind"), [(65499, 8, "H"), (65500, 4, "i")])
def test_we_write_megatrons_bytes(vocab_size, code, kind, as_bytes, write, tmp_path, monkeypatch):
    monkeypatch.setattr(as_bytes, "vocab_size", vocab_size)
    done = prepare(write('{"text": "ab"}\n{"text": ""}\n{"text": "c"}\n'), as_bytes, tmp_path / "new/v1.0")
    assert (done.documents, done.tokens, done.bin_path.name) == (2, 5, "v1.0.bin")
    assert done.bin_path.read_bytes() == struct.pack(f"<5{kind}", 97, 98, 0, 99, 0)
    assert done.idx_path.read_bytes() == index([3, 2], [0, 1, 1, 2], code, struct.calcsize(kind))


def test_a_document_too_long_for_the_index_becomes_several_sequences(as_bytes, write, tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_SEQUENCE_TOKENS", 25)
    monkeypatch.setattr(encode, "PIECE_CHARS", 10)
    done = prepare(write("x" * 50), as_bytes, tmp_path / "out")
    assert done.idx_path.read_bytes() == index([20, 20, 11], [0, 3])


@pytest.mark.parametrize(("code", "kind"), [(1, "B"), (2, "b"), (3, "h"), (4, "i"), (5, "q"), (8, "H")])
@pytest.mark.parametrize("make_index", [index, lazy_index, multimodal_index])
def test_we_read_megatrons_bytes(make_index, code, kind, as_bytes, write, tmp_path):
    write(struct.pack(f"<6{kind}", 5, 6, 7, 0, 8, 0), "web_text_document.bin")
    write(make_index([1, 3, 0, 2], [0, 2, 2, 4], code, struct.calcsize(kind)), "web_text_document.idx")
    for name in ("web_text_document", "web_text_document.bin", "web_text_document.idx", "web*", ""):
        assert read_tokens(str(tmp_path / name), as_bytes).tolist() == [5, 6, 7, 0, 8]
    with pytest.raises(InputError, match="Did you mean web_text_document"):
        read_tokens(str(tmp_path / "web"), as_bytes)


def test_the_folder_that_megatron_leaves_at_the_prefix_does_not_hide_the_corpus(as_bytes, write, tmp_path):
    prefix = tmp_path / "web_text_document"
    prepare(write("ab"), as_bytes, prefix)
    write("{}", "web_text_document/cache/GPTDataset_indices/0f-GPTDataset-train-description.txt")
    assert read_tokens(str(prefix), as_bytes).tolist() == [97, 98]
    write("c", "web_text_document/own.txt")  # now it is a folder of the user's
    assert read_tokens(str(prefix), as_bytes).tolist() == [*b"{}\0c"]


@pytest.mark.parametrize(
    ("ids", "idx", "message"),
    [
        ([1, 2], index([3], [0, 1]), r"c\.bin is truncated: it has 4 bytes, and c\.idx describes 6"),
        ([1, 2, 3, 4], index([3], [0, 1]), r"c\.bin does not belong"),
        ([1, 256, 0], index([3], [0, 1]), r"c\.bin: token 1 has id 256, outside .* bytes"),
        ([1, -1, 0], index([3], [0, 1], code=3), "token 1 has id -1"),
        ([1, 2, 3], index([3], [0, 1])[:-1], r"c\.idx is truncated"),
        ([1, 2, 3], index([3], [0, 1], code=6), "dtype code 6"),
        ([1, 2, 3], index([1, 2], [0, 2]) + bytes([0, 1]), "not text"),
        ([1, 2], lazy_index([3], [0, 1], 3, 2), r"c\.bin is truncated"),
        ([1, 2, 3], lazy_index([3], [0, 1], 3, 2)[:-1], r"c\.idx is truncated"),
        ([1, 2, 3], lazy_index([3], [], 3, 2), r"c\.idx is not an index"),
        ([1, 2, 3], b"", r"c\.idx is not an index"),
        ([], index([], [0]), "holds no tokens"),
    ],
    ids=lambda value: None if isinstance(value, str) else "",
)
def test_a_damaged_pair_is_refused_by_name(ids, idx, message, as_bytes, write):
    write(idx, "c.idx")
    with pytest.raises(InputError, match=message):
        open_corpus(write(struct.pack(f"<{len(ids)}h", *ids), "c.bin"), as_bytes)


def test_another_tokenizers_corpus_gets_a_notice(as_bytes, write):
    write(index([2], [0, 1]), "c.idx")
    with held_back() as notices:
        open_corpus(write(struct.pack("<2H", 1, 2), "c.bin"), as_bytes)
    assert len(notices) == 1 and "does not end with id 0" in notices[0]


def test_a_corpus_may_be_replaced_under_a_run_but_not_cut(as_bytes, write, tmp_path):
    prefix = tmp_path / "out"
    prepare(write("first"), as_bytes, prefix)
    first = open_corpus(str(prefix), as_bytes).train
    for file in indexed.pair(prefix):
        file.unlink()
    done = prepare(write("second"), as_bytes, prefix)
    second = open_corpus(str(prefix), as_bytes).train
    done.bin_path.write_bytes(b"s\0")
    assert as_bytes.decode(first[1:4]) == "irs"
    with pytest.raises(InputError, match=r"out\.bin was truncated while in use"):
        second[0:4]


def test_ten_billion_tokens_are_sampled_to_the_last_and_not_read(as_bytes, write, monkeypatch):
    monkeypatch.setattr(indexed, "SCAN_BLOCKS", 4)
    write(index([10**9] * 10, list(range(11))), "c.idx")
    path = Path(write(b"", "c.bin"))
    with path.open("r+b") as file:
        file.truncate(2 * 10**10)  # sparse
    corpus = open_corpus(str(path), as_bytes, rules=2)  # with no search for validation text, which reads all
    train = corpus.train
    assert len(train) + len(corpus.validation) == 10**10
    assert len(corpus.validation) == pytest.approx(10**8, rel=1e-3) and len(train.stretches) < 2000
    shape = dict(seq_length=8, batch_size=2, accumulation=1, rank=0, world_size=1)
    loader = TrainLoader(train, **shape, seed=0, vocab_size=256)
    loader.seek(10**9)
    batches, before = iter(loader), psutil.Process().memory_info().rss
    assert all(next(batches)[0].shape == (2, 8) for _ in range(1000))
    assert psutil.Process().memory_info().rss - before < 4 << 20  # mapped, a window would keep 4 to 64 KiB

    with path.open("r+b") as file:
        file.seek(-2, 2)
        file.write(struct.pack("<H", 999))
    with pytest.raises(InputError, match="token 9,999,999,999 has id 999"):
        open_corpus(str(path), as_bytes)
