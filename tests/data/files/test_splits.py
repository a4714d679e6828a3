"""What validates: a corpus's own splits by their names, or VAL_DATA."""

import re

import datasets
import pytest

from llm_quant.data import open_corpus, prepare, read_tokens
from llm_quant.errors import InputError
from tests.data.conftest import documents, lay_out, read

ALL = (1, 0, 0)
# The files that train, those that validate, and those that are not read.
PUBLISHED = {
    "wikitext": ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
    "wikitext tokens": ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
    "ptb": ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
    "c4": ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""),
    "pile": ("train/00.jsonl.zst train/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
    "slimpajama": (
        "train/chunk1/example_train_0.jsonl.zst",
        "validation/chunk1/example_holdout_0.jsonl.zst",
        "test/chunk1/example_holdout_0.jsonl.zst",
    ),
    "tinystories": ("TinyStoriesV2-GPT4-train.txt", "TinyStories-valid.txt", ""),
    "one billion words": (
        "training-monolingual.tokenized.shuffled/news.en-00001-of-00100",
        "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050",
        "",
    ),
    "ultrachat": ("data/train_sft-00000-of-00003-a3ecf92756993583.parquet", "data/test_sft-0.parquet", ""),
    "hive": ("split=train/part-0.jsonl", "split=dev/part-0.jsonl", "split=test/part-0.jsonl"),
    "suffixes": ("news.train", "news.valid", "news.test"),
    "languages": ("train.cs train.en", "valid.cs valid.en", "test.cs test.en"),
    "capitals": ("Train1.TXT", "Validation Set.TXT", "TestSet.TXT"),
    "long words": ("training.jsonl", "evaluation.jsonl", "testing.jsonl"),
    "no training name": ("corpus.jsonl more.jsonl", "validation.jsonl", "test.jsonl"),
    "a name's last word": ("books.jsonl web.jsonl", "owt_held-out.jsonl", "wiki_test.jsonl"),
    "only a test split": ("train.jsonl", "test.jsonl test_hard.jsonl", ""),
    "both in one folder": ("train_test_split/train.txt web.txt", "train_test_split/test.txt", ""),
    "inside training data": ("training_data/train.txt web.txt", "training_data/val.txt", ""),
    "titles inside a split": ("train/a.txt train/unit_test.txt", "valid/a.txt", ""),
    "code in splits": ("train/test_a.py", "val/train.py", "test/b.py"),
    "many sources": (" ".join(f"{letter * 3}.jsonl" for letter in "abcdefghijkl"), "val.jsonl", ""),
}
NOT_SPLITS = {
    "parts of words": ["latest.txt", "contest.jsonl", "interval.txt", "devon.txt", "medieval/a.txt"],
    "titles": ["New Testament.txt", "The Great Train Robbery.txt", "Test Pilot.txt", "The Turing Test.txt"],
    "articles": ["Test_cricket.txt", "Cross-validation.txt", *(f"{x * 3}.txt" for x in "abcdefghijkl")],
    "topics": ["books.jsonl", "dev_blogs.jsonl", "testing.jsonl"],
    "a source tree": ["eval.py", "test/a.py", "test/data.txt", "test_foo.py", "train.py", "val/b.py"],
    "a manual": ["dev/setup.md", "index.md", "test.md", "training.md"],
    "one split": ["test-0.jsonl", "test-1.jsonl"],
}


def files(names):
    return re.split(r" (?!Set)", names) if names else []


def texts(names):
    return [re.sub(r"\.(gz|zst|xz)$", "", name) for name in names]


@pytest.mark.parametrize("extension", ["jsonl", "json", "txt", "jsonl.gz", "txt.xz", "parquet"])
@pytest.mark.parametrize("layout", ["{}", "data/{}-00000-of-00001", "{}/0000"])
def test_split_names_mean_the_same_in_every_format(layout, extension, as_bytes, tmp_path):
    names = [f"{layout.format(split)}.{extension}" for split in ("train", "validation", "test")]
    folder, expected = lay_out(tmp_path, names), texts(names)
    for data in (folder, f"{folder}/**/*.{extension}"):
        train, validation, notices = read(data)
        assert (train, validation) == (expected[:1], expected[1:2])
        assert notices.count("not read: test.") == 1
        assert documents(read_tokens(data, as_bytes)) == validation
        assert read(data, ALL)[0] == train
        with pytest.raises(InputError, match="an indexed corpus holds one"):
            prepare(data, as_bytes, tmp_path / "out")


@pytest.mark.parametrize("layout", PUBLISHED.values(), ids=PUBLISHED)
def test_splits_are_found_as_corpora_spell_them(layout, tmp_path):
    train, validation, unread = map(files, layout)
    found = read(lay_out(tmp_path, train + validation + unread))
    assert found[:2] == (texts(train), texts(validation))
    assert ("not read" in found[2]) == bool(unread)


@pytest.mark.parametrize("names", NOT_SPLITS.values(), ids=NOT_SPLITS)
def test_a_word_in_a_name_costs_no_training_text(names, tmp_path):
    assert sorted(read(lay_out(tmp_path / "test/validation", names), ALL)[0]) == sorted(names)


def test_a_doubtful_name_trains_and_is_pointed_out(tmp_path):
    notices = read(lay_out(tmp_path, NOT_SPLITS["topics"]))[2]
    assert re.search(r"Not taken for a held-out split.*dev_blogs\.jsonl.*VAL_DATA", notices)


def test_held_out_splits_alone_are_scored_but_not_trained_on(as_bytes, tmp_path):
    folder = lay_out(tmp_path, ["wiki.valid.raw", "wiki.test.raw"])
    assert documents(read_tokens(folder, as_bytes)) == ["wiki.valid.raw"]
    with pytest.raises(InputError, match="none named train"):
        read(folder)


def test_prepared_splits_are_those_of_their_text(as_bytes, tmp_path):
    text = lay_out(tmp_path / "text", ["train.txt", "val.txt", "test.txt"])
    for name in ("train", "val", "test"):
        prepare(f"{text}/{name}.txt", as_bytes, tmp_path / f"ids/wiki_{name}_text_document")
    assert read(tmp_path / "ids")[:2] == (["train.txt"], ["val.txt"])
    assert open_corpus(f"{tmp_path}/ids", as_bytes).fingerprint == open_corpus(text, as_bytes).fingerprint


def test_a_saved_dataset_has_the_same_spellings(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train_sft", "test_sft")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path)[:2] == (["train_sft"], ["test_sft"])


def test_a_validation_split_that_copies_the_training_split_gets_a_warning(write, tmp_path):
    write("same", "train.txt"), write("same", "val.txt")
    assert "is a copy of its training split" in read(tmp_path)[2]


def test_val_data_validates_and_all_the_training_split_trains(as_bytes, tmp_path):
    data = lay_out(tmp_path / "data", ["train.txt", "val.txt"])
    other = lay_out(tmp_path / "other", ["a/train.jsonl", "a/valid.jsonl", "a/test.jsonl", "b.parquet"])
    prepare(f"{other}/b.parquet", as_bytes, tmp_path / "ids")
    for val_data, expected in [
        (f"{other}/a", "a/valid.jsonl"),
        (f"{other}/a/te*", "a/test.jsonl"),
        (f"{other}/b.parquet", "b.parquet"),
        (f"{tmp_path}/ids", "b.parquet"),
        (data, "val.txt"),
    ]:
        train, validation, notices = read(data, val_data=val_data)
        assert (train, validation) == (["train.txt"], [expected])
        assert ("not read: val." in notices) == (val_data != data)
    settings = [{}, dict(val_data=f"{data}/val.txt"), dict(val_data=f"{other}/a")]
    own, same, another = (open_corpus(data, as_bytes, **each).fingerprint for each in settings)
    assert own == same != another


def test_val_data_goes_with_a_test_share_and_with_the_built_in_corpus(as_bytes, write):
    data, val_data = write("x" * 99), write("held out", "b")
    whole, cut = (open_corpus(data, as_bytes, split, val_data=val_data) for split in (ALL, (3, 0, 1)))
    assert (len(whole.train), len(cut.train), len(cut.train.whole())) == (100, 75, 100)
    assert whole.fingerprint != cut.fingerprint
    built_in = open_corpus(None, as_bytes, val_data=val_data)
    assert documents(built_in.validation) == ["held out"]
    assert len(built_in.train) == len(open_corpus(None, as_bytes).train)


@pytest.mark.parametrize(
    "val_data", ["data/b.jsonl", "data/b.jsonl.gz", "data/b*", "link", "data/c/../b.jsonl"]
)
@pytest.mark.parametrize("data", ["data", "data/**/*.jsonl*"])
def test_val_data_inside_data_is_not_trained_on(data, val_data, tmp_path, monkeypatch):
    lay_out(tmp_path / "data", ["a.jsonl", "b.jsonl", "b.jsonl.gz", "c/d.jsonl"])
    (tmp_path / "link").symlink_to("data/b.jsonl")
    monkeypatch.chdir(tmp_path)
    train, validation, notices = read(tmp_path / data, val_data=val_data)
    assert (train, validation) == (["a.jsonl", "c/d.jsonl"], ["b.jsonl"]) and "part of VAL_DATA" in notices


def test_prepared_val_data_may_lie_among_the_text(as_bytes, write, tmp_path):
    data = lay_out(tmp_path / "data", ["a.txt"])
    prepare(write("held out"), as_bytes, tmp_path / "data/b")
    assert read(data, val_data=f"{data}/b.bin")[:2] == (["a.txt"], ["held out"])


def test_val_data_that_makes_no_sense_is_refused_by_name(write, tmp_path):
    data, other = write("text", "data/a.txt"), write("other", "other.txt")
    write("", "mixed/a.bin"), write("text", "mixed/a.txt")
    for options, message in [
        (dict(val_data=other, split=(9, 1, 0)), "VAL_DATA and SPLIT"),
        (dict(val_data=other, rules=1), "VAL_DATA cannot be used with DATA_RULES = 1"),
        (dict(val_data=data), "VAL_DATA holds all the training files"),
        (dict(val_data=f"{tmp_path}/data"), "VAL_DATA holds all the training files"),
        (dict(val_data=write('{"text": "text"}', "copy.jsonl")), "VAL_DATA .* holds the same tokens"),
        (dict(val_data=""), "VAL_DATA is empty"),
        (dict(val_data=f"{tmp_path}/othre.txt"), "VAL_DATA .* Did you mean other.txt"),
        (dict(val_data=f"{tmp_path}/mixed"), "VAL_DATA: .* among other files"),
        (dict(val_data=write("", "empty")), "VAL_DATA: .* holds no text"),
        (dict(val_data=write("{}", "bad.jsonl")), "VAL_DATA: .*bad.jsonl, line 1"),
        (dict(rules=4), "DATA_RULES is 4"),
    ]:
        with pytest.raises(InputError, match=f"^{message}"):
            read(data, **options)
