import json
import math

import numpy as np
import pytest

from logging_hooks import JsonlHook, read_metrics, strict_json
from tests.logging_hooks.tools import EachStep, fit, make_trainer


def steps(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def test_each_row_is_on_disk_when_its_step_ends(tmp_path):
    path, seen = tmp_path / "new" / "metrics.jsonl", []
    fit(JsonlHook(path), EachStep(lambda *_: seen.append(steps(path)), priority=999))
    assert seen == [[1], [1, 2], [1, 2, 3]]


def test_non_finite_values_are_strings_in_the_file_and_numbers_when_read(tmp_path):
    path = tmp_path / "metrics.jsonl"
    fit(EachStep(lambda *_: {"loss": math.nan, "up": math.inf, "down": -math.inf}), JsonlHook(path), steps=1)
    assert json.loads(path.read_text()) == {"step": 1, "loss": "nan", "up": "inf", "down": "-inf", "lr": 0.1}
    (row,) = read_metrics(path)
    assert math.isnan(row["loss"]) and (row["up"], row["down"]) == (math.inf, -math.inf)


@pytest.mark.parametrize("start", [0, 2, 4])
def test_a_start_drops_later_and_torn_rows(tmp_path, start):
    path = tmp_path / "metrics.jsonl"
    fit(JsonlHook(path), steps=4)
    kept = path.read_text().splitlines()[:start]
    path.write_text(path.read_text() + '{"step": 5, "lo')
    assert len(read_metrics(path)) == 4
    fit(JsonlHook(path), steps=2, start=start)
    assert steps(path) == list(range(1, start + 3))
    assert path.read_text().splitlines()[:start] == kept
    assert list(tmp_path.iterdir()) == [path]


def test_the_stock_trainer_resumes_by_epoch(tmp_path):
    path = tmp_path / "metrics.jsonl"
    fit(JsonlHook(path), steps=2, epochs=2)
    trainer = make_trainer()
    trainer.cur_epoch = 1
    fit(JsonlHook(path), steps=2, epochs=3, trainer=trainer)
    assert steps(path) == [1, 2, 3, 4, 5, 6]


def test_a_missing_file_has_no_rows(tmp_path):
    assert read_metrics(tmp_path / "metrics.jsonl") == []


def test_strict_json_reaches_every_depth():
    value = {"a": [1, (math.inf, {"b": np.float32("nan")})], "c": "text"}
    assert strict_json(value) == {"a": [1, ["inf", {"b": "nan"}]], "c": "text"}
