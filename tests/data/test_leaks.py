"""No validation text is trained on, checked by a plain search for it."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.data import corpus as corpus_module
from llm_quant.data import leaks, open_corpus, prepare, progress
from llm_quant.errors import InputError
from llm_quant.notices import held_back
from llm_quant.run_setup.build.data import open_data
from llm_quant.run_setup.check.run import check_run
from tests.data.conftest import read
from tests.train import TINY


def letters(count, seed):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=count))


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def leaked(corpora, length=16):
    """How many passages of validation text occur in some training text."""

    def passages(parts):
        streams = [part[:].astype("u2").tobytes().decode("utf-16-le") for part in parts]
        return {each[at : at + length] for each in streams for at in range(len(each) - length + 1)}

    validation = passages(corpus.validation for corpus in corpora)
    assert validation
    return len(validation & passages(corpus.train for corpus in corpora))


def blend(*sources, **settings):
    given = {"DATA": dict.fromkeys(map(str, sources), 1), **settings}
    config = load_config(TINY, [f"{key}={value!r}" for key, value in given.items()])
    return open_data(check_run(config, 1))


@pytest.fixture(params=["one document", "long records", "short records"])
def folder(request, write, tmp_path):
    size = {"long records": 1000, "short records": 40}.get(request.param)
    for name in "abc":
        text = letters(8000, name)
        content = records(text[at : at + size] for at in range(0, 8000, size)) if size else text
        write(content, f"data/{name}")
    return tmp_path / "data"


@pytest.mark.parametrize("split", [None, (9, 1, 0)])
def test_a_blend_of_a_folder_and_one_of_its_files(folder, split):
    before, now = (blend(folder, folder / "c", SPLIT=split, DATA_RULES=rules) for rules in (2, None))
    assert leaked(before.corpora) > 100 and leaked(now.corpora) == 0
    assert now.validation_tokens == before.validation_tokens and now.fingerprint != before.fingerprint
    assert before.train_tokens - now.train_tokens <= now.validation_tokens  # and nothing else is lost


def test_a_blend_of_a_text_and_its_tokens(folder, as_bytes, tmp_path):
    prepare([str(folder / "b"), str(folder / "a")], as_bytes, tmp_path / "ids")
    assert leaked(blend(folder, tmp_path / "ids").corpora) == 0


def test_corpora_with_nothing_in_common_keep_their_tokens(folder, as_bytes):
    sources = folder / "a", folder / "b"
    assert blend(*sources).fingerprint == blend(*sources, DATA_RULES=2).fingerprint
    old, new = (
        open_corpus(str(sources[0]), as_bytes, val_data=str(sources[1]), rules=each) for each in (2, 3)
    )
    assert old.fingerprint == new.fingerprint


def test_a_blend_cannot_train_on_its_own_validation_split(write, tmp_path):
    write(letters(900, 0), "data/train.txt")
    with pytest.raises(InputError, match=r"val\.txt holds only text that another corpus .* validates on"):
        blend(tmp_path / "data", write(letters(900, 1), "data/val.txt"))


@pytest.mark.parametrize("form", ["copy", "compressed", "prepared", "split"])
def test_val_data_that_copies_a_training_file(form, folder, as_bytes, tmp_path):
    original, copy = folder / "b", folder / "val" if form == "split" else tmp_path / "other"
    if form == "prepared":
        prepare(str(original), as_bytes, copy)
    else:
        copy.write_bytes((gzip.compress if form == "compressed" else bytes)(original.read_bytes()))
    train, validation, notices = read(folder, val_data=None if form == "split" else str(copy))
    assert validation == read(original, (1, 0, 0))[0] and "also in the validation text" in notices
    assert train == [text for name in "ac" for text in read(folder / name, (1, 0, 0))[0]]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 3000), st.integers(300, 2000), st.booleans())
def test_val_data_that_was_cut_out_of_a_long_text(tmp_path_factory, as_bytes, bpe, start, length, is_bpe):
    folder, text = tmp_path_factory.mktemp("cut"), letters(5000, 0)
    (folder / "all").write_text(text)
    (folder / "part").write_text(text[start : start + length])
    corpus = open_corpus(str(folder / "all"), bpe if is_bpe else as_bytes, val_data=str(folder / "part"))
    assert leaked([corpus]) == 0 and len(corpus.train.whole()) - len(corpus.train) <= len(corpus.validation)


def test_a_shuffled_sample_of_the_documents_across_blocks_and_from_the_cache(write, monkeypatch):
    monkeypatch.setattr(leaks, "_BLOCK", 100)
    monkeypatch.setattr(leaks, "_powers", leaks._powers.__wrapped__)
    monkeypatch.setattr(leaks, "REMEMBER_ABOVE_TOKENS", 0)
    texts = [letters(size, size) for size in range(5, 600, 7)]
    sample = [texts[0], *random.Random(0).sample(texts, 30), texts[-1]]
    for is_first in (True, False):
        train, _, notices = read(write(records(texts)), val_data=write(records(sample), "sample"))
        assert (
            train == [text for text in texts if text not in sample] and ("Searching" in notices) == is_first
        )


def test_a_file_that_a_folder_holds_twice(folder, as_bytes):
    shutil.copy(folder / "b", folder / "b copy")
    assert leaked([open_corpus(str(folder), as_bytes)]) == 0


def chats(count, prompt, seed, footer=""):
    """Their questions often start alike, so that some share a little more than the prompt."""
    rng = random.Random(seed)
    return [
        f"{prompt}{letters(2, rng.randrange(40))}{letters(30, rng.random())}{footer}" for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("header", "footer"), [(254, 0), (330, 0), (514, 0), (3000, 0), (0, 600), (400, 400)]
)
def test_boilerplate_stays_and_a_copy_goes_whole(header, footer, write):
    train, val = (chats(count, letters(header, "h"), count, letters(footer, "f")) for count in (60, 20))
    data = write(records(train))
    for copies in ([], train[5:7]):
        kept, _, _ = read(data, val_data=write(records(val + copies), "val"))
        assert kept == [text for text in train if text not in copies]
    assert "Left out" not in read(data)[2]


def test_a_prompt_that_only_two_records_share_stays(write):
    first, second = chats(2, letters(600, "h"), 0)
    assert read(write(records([first])), val_data=write(records([second]), "val"))[0] == [first]


def test_a_licence_all_over_one_long_text_stays(write):
    train, val = ("".join(chats(count, letters(1500, "h"), count)) for count in (30, 1))
    assert read(write(train), val_data=write(val, "val"))[0] == [train]


def test_a_long_passage_of_an_otherwise_different_document_goes(write):
    passage = letters(1500, "p")
    train = read(
        write(f"{'A' * 50}{passage}{'B' * 50}"), val_data=write(f"{'C' * 90}{passage}{'D' * 90}", "val")
    )
    assert train[0] == ["A" * 50 + "B" * 50]


@pytest.mark.parametrize("split", [None, (99, 1, 0)])
@pytest.mark.parametrize(("size", "copies"), [(40, 2), (700, 2), (700, 6), (9000, 2)])
def test_documents_that_one_file_holds_several_times(size, copies, split, write, as_bytes):
    texts = [letters(size, seed) for seed in range(40_000 // size)] * copies
    random.Random(0).shuffle(texts)
    before, now = (open_corpus(write(records(texts)), as_bytes, split, rules=rules) for rules in (2, 3))

    def inside_documents(corpus):
        text = bytes(corpus.train[:].tolist())
        parts = [part for each in corpus.validation.stretches for part in stretch(corpus, each).split(b"\0")]
        return sum(part[at : at + 16] in text for part in parts for at in range(0, len(part) - 15, 8))

    def stretch(corpus, span):
        return bytes(corpus.validation.whole()[span.start : span.stop].tolist())

    assert inside_documents(before) > 10 and inside_documents(now) == 0
    assert before.train_tokens - now.train_tokens <= (copies - 1) * now.validation_tokens


@pytest.mark.parametrize("page", ["Not found", letters(700, "page")], ids=["short", "long"])
def test_a_document_that_is_there_over_a_hundred_times_is_boilerplate(page, write):
    text, val = letters(9000, 0), write(records([page, letters(50, 1)]), "val")
    assert read(write(records([page] * 100 + [text])), val_data=val)[0] == [text]
    assert read(write(records([page] * 101 + [text])), val_data=val)[0] == [page] * 101 + [text]


def test_the_built_in_corpus_keeps_its_samples_and_loses_copies_from_its_validation_text(
    as_bytes, write, monkeypatch
):
    copied, own, other = (letters(4000, seed) for seed in range(3))
    files = [Path(write(other + copied, "train.txt"))], [Path(write(copied + own, "validation.txt"))]
    monkeypatch.setattr(corpus_module, "standard_library", lambda: files)
    now, before = open_corpus(None, as_bytes), open_corpus(None, as_bytes, rules=2)
    assert leaked([before]) > 3000 and not leaked([now])
    assert np.array_equal(now.train[:], before.train[:]) and now.validation_tokens >= len(own)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """Token files that count as large: their digest samples one block, and a search of them is cached."""
    monkeypatch.setattr("llm_quant.data.tokens.indexed.SCAN_BLOCKS", 1)
    monkeypatch.setattr("llm_quant.data.tokens.indexed.SCAN_BLOCK_TOKENS", 100)
    monkeypatch.setattr(leaks, "REMEMBER_ABOVE_TOKENS", 0)
    for seed, name in enumerate(["train_0.npy", "train_1.npy", "val.npy"]):
        np.save(tmp_path / name, np.random.default_rng(seed).integers(1, 128, 3000))
    return tmp_path


def test_token_files_are_searched_once_and_again_after_an_edit(shards, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 0)
    assert "searched 0 of 6,000 tokens" in read(shards)[2] and "Searching" not in read(shards)[2]
    shutil.copy(shards / "val.npy", shards / "train_1.npy")
    os.utime(shards / "train_1.npy", (0, 0))  # whatever the resolution of the file system's clock
    train, _, notices = read(shards)
    assert "3,000 tokens that are also in" in notices and train == read(shards / "train_0.npy", (1, 0, 0))[0]


def test_a_plan_does_not_wait_for_the_search(shards, monkeypatch):
    monkeypatch.setattr(leaks, "_search", lambda *_: pytest.fail("searched"))
    assert main(["plan", f"--config={TINY}", f"--set=DATA={shards}"]) == 0


def test_token_files_are_searched_without_a_cache_too(shards, write, monkeypatch):
    shutil.copy(shards / "val.npy", shards / "train_1.npy")
    monkeypatch.setenv("LLM_QUANT_CACHE", write("", ".file") + "/cache")
    notices = read(shards)[2]
    assert "Set LLM_QUANT_CACHE" in notices and "3,000 tokens that are also in" in notices


@pytest.mark.parametrize("split", [None, (4, 1, 0)])
def test_a_very_large_validation_text_is_sampled_and_all_of_the_sample_is_searched(
    split, write, as_bytes, monkeypatch
):
    monkeypatch.setattr(corpus_module, "MOST_VALIDATION_TOKENS", 2048)
    texts = [letters(700, seed) for seed in range(60)]
    data = write(records(texts + texts[::-1]))
    with held_back() as notices:
        before, now = (open_corpus(data, as_bytes, split, rules=rules) for rules in (2, 3))
    assert len(before.validation) > 4000 and any("on 2,048 of the" in each for each in notices)
    assert {len(each) for each in now.validation.stretches} == {64}
    held_out = {at for each in before.validation.stretches for at in each}
    assert all(held_out.issuperset(each) for each in now.validation.stretches)
    assert leaked([before], 32) > 500 and leaked([now], 32) == 0


def test_a_split_that_copies_all_the_training_text_gives_way_to_the_default(write, as_bytes, tmp_path):
    write(letters(8000, 0), "data/train.txt"), write(letters(8000, 0), "data/val.txt")
    corpus = open_corpus(str(tmp_path / "data"), as_bytes)
    assert leaked([corpus]) == 0 and len(corpus.train) + len(corpus.validation) == 8001


def test_a_copied_shard_is_cut_and_rows_stay_whole(as_bytes, tmp_path):
    rows = np.random.default_rng(0).integers(1, 256, (3, 100, 24))
    for at, shard in enumerate(rows):
        np.save(tmp_path / f"shard{at}.npy", shard)
    shutil.copy(tmp_path / "shard1.npy", tmp_path / "copy.npy")
    corpus = open_corpus(f"{tmp_path}/shard*", as_bytes, val_data=f"{tmp_path}/copy.npy")
    assert corpus.train[:].tolist() == rows[::2].ravel().tolist()
    corpora = blend(f"{tmp_path}/shard*", tmp_path / "copy.npy").corpora
    assert leaked(corpora) == 0
    for each in corpora:
        assert {*map(tuple, each.train[:].reshape(-1, 24))} <= {*map(tuple, rows.reshape(-1, 24))}
