"""Runs stored under the first rules resume on the tokens and the split that they had."""

import pytest

from llm_quant.data import open_corpus
from llm_quant.notices import held_back
from tests.data.conftest import lay_out, read

MANY = [f"{index:02}{'x' * 60}.txt" for index in range(50)]
# Files, the pattern after their folder, SPLIT, whether today's rules agree, and what commit 54532e5 gave.
CASES = {
    "named text": (
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        "",
        None,
        False,
        "0bcd24192c6858f6 40 0",
    ),
    "held out only": (["valid.txt", "test.txt"], "", None, False, "8eeabe50615e1337 19 0"),
    "clutter": (
        ["LICENSE", "README.md", "c.jsonl", "c.jsonl.gz", "get.py"],
        "",
        None,
        False,
        "94baa235e1daefad 31 0",
    ),
    "glob": (["README.md", "a.md"], "/*", (2, 1, 1), False, "41939c32586cf84d 8 3"),
    "sorted": (MANY, "", None, False, "eef07e72bed7b6ab 3316 34"),
    "sorted, with SPLIT": (MANY, "", (949, 50, 1), True, "cb9f02b261e8f055 3179 168"),
    "tiny": (MANY[:5], "", None, True, "2928d925f339fa06 332 3"),
    "tables": (
        ["train.parquet", "val.parquet", "test.parquet", "_SUCCESS"],
        "",
        None,
        True,
        "06fe86bf8346ac9b 14 12",
    ),
    "tables, with SPLIT": (
        ["train/0.parquet", "test/0.parquet"],
        "",
        (3, 1, 0),
        True,
        "0e0dc7a9dcff3882 12 4",
    ),
    "tables' old names": (
        ["train.parquet", "heldout.parquet", "dev_x.parquet"],
        "",
        None,
        False,
        "33588d8cf826cafd 30 14",
    ),
    "tables held out only": (["val.parquet", "test.parquet"], "", None, False, "0529d4a0148d0999 25 0"),
}


@pytest.mark.parametrize(("names", "pattern", "split", "is_same_today", "stored"), CASES.values(), ids=CASES)
def test_the_fingerprint_is_the_stored_one(names, pattern, split, is_same_today, stored, as_bytes, tmp_path):
    data = lay_out(tmp_path, names) + pattern
    with held_back() as notices:
        corpus = open_corpus(data, as_bytes, split, rules=1)
    assert f"{corpus.fingerprint} {len(corpus.train)} {len(corpus.validation)}" == stored
    assert any("DATA_RULES = 1" in notice for notice in notices) == (not is_same_today and names != MANY)
    if not names[0].startswith("val"):  # today, held-out splits alone are refused
        assert (open_corpus(data, as_bytes, split).fingerprint == corpus.fingerprint) == is_same_today


def test_a_folder_is_one_stream_whose_end_validates(tmp_path):
    folder = lay_out(tmp_path, ["test.txt", "train.txt", "valid.txt"])
    train, validation, notices = read(folder, (19, 10, 0), rules=1)
    assert (train, validation) == (["test.txt", "train.txt"], ["valid.txt"])
    assert f"training text: {folder}/test.txt, {folder}/valid.txt." in notices
