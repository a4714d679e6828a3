"""A sink is one file: a config adds this one, and nothing else knows of it."""

import json
import shutil
from statistics import fmean

import pytest

from tests.train import train, write_config

JOURNAL = """
import json
from colossalai.legacy.trainer.hooks import BaseHook
from logging_hooks import Sink, step_record

class FinalGain(BaseHook):
    def after_train_iter(self, trainer, output, label, loss):
        step_record(trainer)["final_gain"] = trainer.engine.module.norm.weight.float().mean()

class Journal(Sink):
    def open(self, trainer):
        self.file = open("journal.jsonl", "a")

    def write(self, record):
        print(json.dumps(record), file=self.file)

    def close(self, summary, failed):
        print(json.dumps({"end": [summary["status"], summary["steps"], failed]}), file=self.file)
        self.file.close()
"""


def journal(folder):
    """Its records, and how each start ended."""
    lines = [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]
    return [each for each in lines if "step" in each], [each["end"] for each in lines if "end" in each]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "ranks"), [("Journal(log_steps=4)", 1), ("dict(type=Journal, log_steps=4)", 2)]
)
def test_a_configs_sink_gets_each_interval_once_and_across_a_resume(tmp_path, monkeypatch, entry, ranks):
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path, f"{JOURNAL}\nhooks = [FinalGain(priority=30), {entry}]")
    run = train("run", {"SAVE_STEPS": 6}, ranks, config)
    shutil.rmtree(run.checkpoints[0])  # as if killed after step 10, with step 6 saved
    (run.path / "summary.json").unlink()
    train("run", {"SAVE_STEPS": 6}, ranks, config)

    records, ends = journal(tmp_path)
    losses = run.column("loss")
    means = {4: fmean(losses[:4]), 8: fmean(losses[4:8]), 10: fmean(losses[8:])}
    assert [each["step"] for each in records] == [4, 8, 10, 8, 10]
    assert all(each["loss"] == pytest.approx(means[each["step"]]) for each in records)
    assert records[-1]["final_gain"] == run.weights["norm.weight"].float().mean().item()
    assert ends == [["finished", 10, False]] * 2


def test_a_configs_sink_is_closed_when_the_run_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault = """
class Fault(BaseHook):
    def before_train_iter(self, trainer):
        if trainer.cur_step == 3:
            raise MemoryError

hooks = [Fault(priority=0), Journal(log_steps=2)]
"""
    train("run", config=write_config(tmp_path, JOURNAL + fault), code=1)
    records, ends = journal(tmp_path)
    assert ([each["step"] for each in records], ends) == ([2, 3], [["failed", 3, True]])
