"""The validation tokens of a corpus that names none."""

import json
import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_quant.data import IGNORE_INDEX, TrainLoader, ValidationLoader, open_corpus, prepare
from llm_quant.data.holdout import spread
from llm_quant.data.tokens.view import Tokens

SOURCES = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}
LAYOUT = dict(batch_size=4, rank=0, world_size=1)


def validated(tokens, seq_length, max_windows=None, vocab_size=256):
    loader = ValidationLoader(
        tokens, seq_length=seq_length, max_windows=max_windows, vocab_size=vocab_size, **LAYOUT
    )
    return np.array([row for _, labels in loader for row in labels.tolist() if row[0] != IGNORE_INDEX])


def shares(ids):
    return {source: np.mean(ids[:] == ord(source)) for source in SOURCES}


def counting(path, count):
    """Tokens whose ids are their positions."""
    np.arange(count, dtype="<i4").tofile(path)
    return Tokens(path, np.dtype("<i4"), count)


@pytest.mark.parametrize("form", ["folder", "file", "prepared", "shards sorted alike"])
def test_a_sorted_corpus_validates_on_every_source_by_its_share(form, as_bytes, write, tmp_path):
    size = 2_000_000
    lines = {name: (json.dumps({"text": name * 624}) + "\n") for name in SOURCES}
    shards = 40 if form == "shards sorted alike" else 1
    texts = {name: lines[name] * round(share * size / 625 / shards) for name, share in SOURCES.items()}
    data = write("".join(texts.values()) * shards, "all.jsonl")
    if form == "folder":
        for name, text in texts.items():
            write(text, f"folder/{name}.jsonl")
        data = str(tmp_path / "folder")
    if form == "prepared":
        data = str(prepare(data, as_bytes, tmp_path / "ids").bin_path)
    corpus = open_corpus(data, as_bytes)
    assert shares(corpus.validation) == pytest.approx(SOURCES, abs=0.04)
    assert shares(validated(corpus.validation, 64, max_windows=20)) == pytest.approx(SOURCES, abs=0.08)
    assert len(corpus.validation) == pytest.approx(size / 100, rel=0.02)
    assert len(corpus.train) + len(corpus.validation) == size


@given(st.integers(1, 10**10) | st.integers(1, 10**5), st.sampled_from([1, 1, 8, 100, 2049]))
def test_every_token_is_on_one_side_and_blocks_stay_whole(count, block):
    held_out = spread(count, block)
    train = Tokens(Path(os.devnull), np.dtype("u1"), count).without(held_out)
    stretches = sorted(held_out + train.stretches, key=lambda each: each.start)
    assert (stretches[0].start, stretches[-1].stop) == (0, count)
    assert all(first.stop == second.start for first, second in pairwise(stretches))
    assert all(each.start % block == 0 for each in stretches)
    assert len({len(each) for each in held_out}) <= 1
    assert sum(map(len, held_out)) <= count / 14
    if count > 4000 * block:
        assert sum(map(len, held_out)) > count / 105


@given(st.lists(st.integers(0, 50), max_size=8), st.integers(-60, 60), st.integers(-60, 60))
def test_joined_stretches_read_as_one_array(tmp_path_factory, edges, start, stop):
    edges = sorted(edges)
    spans = [range(first, last) for first, last in zip(edges[::2], edges[1::2], strict=False)]
    joined = counting(tmp_path_factory.getbasetemp() / "ids", 50).joined(spans)
    expected = [position for span in spans for position in span]
    assert joined[start:stop].tolist() == joined.part(start, stop)[:].tolist() == expected[start:stop]


@pytest.mark.parametrize("seq_length", [64, 100, 256, 1000])
def test_no_validation_window_spans_a_seam_and_few_training_windows_do(seq_length, tmp_path):
    count = 400_000
    tokens, held_out = counting(tmp_path / "ids", count), spread(count, 1)
    validation = validated(tokens.joined(held_out), seq_length, vocab_size=count)
    assert (np.diff(validation) == 1).all() and validation.shape[1] == min(seq_length, 512)
    assert np.unique(validation).size == validation.size > 15_000
    shape = dict(seq_length=seq_length, accumulation=1, seed=0, vocab_size=count)
    loader = TrainLoader(tokens.without(held_out), **shape, **LAYOUT)
    train = np.concatenate([ids for ids, _ in loader])
    assert not np.isin(validation, train).any()
    assert (np.diff(train) != 1).any(axis=1).sum() <= (len(held_out) if 512 % seq_length else 0)


def test_rows_of_one_length_stay_samples(as_bytes, tmp_path):
    rows = np.random.default_rng(0).integers(1, 256, (1000, 24))
    pq.write_table(pa.table({"input_ids": rows.tolist()}), tmp_path / "rows.parquet")
    corpus = open_corpus(str(tmp_path / "rows.parquet"), as_bytes)
    found = np.concatenate([corpus.train[:].reshape(-1, 24), validated(corpus.validation, 24)])
    assert sorted(found.tolist()) == sorted(rows.tolist()) and len(corpus.validation.stretches) > 10


@pytest.mark.parametrize(
    ("size", "held_out"), [(300, 3), (10_000, 512), (100_000, 4992), (1_000_000, 16_384), (3_000_000, 30_208)]
)
def test_a_small_corpus_holds_out_more_unless_it_has_none_to_spare(size, held_out, as_bytes, write):
    assert len(open_corpus(write("x" * (size - 1)), as_bytes).validation) == held_out


def test_the_stretches_are_those_that_stored_runs_had():
    assert [each.start for each in spread(10_000, 1)] == [704, 1472, 3520, 4288, 5056, 7104, 7872, 9856]
