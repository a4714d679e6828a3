"""The hooks in a real transformers Trainer, against a clock that only the test moves."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from logging_hooks import JsonlHook, Sink, SpeedHook, TransformersCallback, read_metrics, record
from tests.ranks import run_ranks

LENGTHS = [3, 8, 5, 2, 8, 7, 4, 6, 1, 8]  # so the last batch of an epoch is short


class Summary(Sink):
    def write(self, record):
        pass

    def close(self, summary, failed):
        self.summary = summary


class Time(TrainerCallback):
    """Loading a sample takes 1 s and a pass 10 s. Evaluating and saving take far longer."""

    now = 0.0

    def collate(self, lengths):
        self.now += len(lengths)
        mask = (torch.arange(8) < torch.tensor(lengths)[:, None]).long()
        return dict(input_ids=mask * 3, attention_mask=mask, labels=torch.full_like(mask, 3))

    def see_pass(self, *_):
        self.now += 10

    def on_save(self, *_, **parts):
        self.now += 1000

    on_prediction_step = on_save


def trainer_with(hooks, folder, time, **options):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    model.register_forward_hook(time.see_pass)
    defaults = dict(num_train_epochs=2, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    quiet = dict(report_to="none", use_cpu=True, disable_tqdm=True, remove_unused_columns=False)
    arguments = TrainingArguments(str(folder), **{**defaults, **quiet, "save_strategy": "no", **options})
    callbacks = [time, TransformersCallback(hooks)]
    return Trainer(model, arguments, time.collate, LENGTHS, LENGTHS[:2], callbacks=callbacks)


@pytest.fixture
def time(monkeypatch):
    time = Time()
    monkeypatch.setattr(record, "perf_counter", lambda: time.now)
    return time


def total(rows, rate):
    return sum(row[rate] * row["step_time_s"] for row in rows)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_rates_count_real_tokens_over_the_time_of_training_alone(tmp_path, time, strategy):
    hooks = [SpeedHook(flops_per_token=1e12), JsonlHook(tmp_path / "rows.jsonl"), sink := Summary()]
    pauses = dict(eval_strategy=strategy, save_strategy=strategy, eval_steps=2, save_steps=2)
    trainer = trainer_with(hooks, tmp_path, time, gradient_accumulation_steps=1, logging_steps=2, **pauses)
    trainer.train()
    trainer.evaluate()

    rows, logged = read_metrics(tmp_path / "rows.jsonl"), trainer.state.log_history[:-1]
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert sum(row["step_time_s"] for row in rows) == 2 * (10 + 5 * 10)
    assert total(rows, "samples_per_sec") == pytest.approx(2 * 10)
    assert total(rows, "tokens_per_sec") == total(rows, "tflops") == pytest.approx(2 * sum(LENGTHS))
    for ours, theirs in (("loss", "loss"), ("val_loss", "eval_loss")):
        assert {row["step"]: row[ours] for row in rows if ours in row} == {
            row["step"]: row[theirs] for row in logged if theirs in row
        }
    assert [row["lr"] for row in rows] == pytest.approx([5e-6 * left for left in range(10, 0, -1)])
    assert sink.summary["status"] == "finished" and sink.summary["val_loss"] == rows[-1]["val_loss"]
    assert sink.summary["peak_memory_bytes"] >= rows[-1]["peak_memory_bytes"] > 2**26


def test_a_failed_run_is_closed_and_its_resumption_counts_on(tmp_path, time):
    class Failure(TrainerCallback):
        def on_step_begin(self, args, state, control, **parts):
            if state.global_step == 2:
                raise KeyError

    options = dict(save_strategy="steps", save_steps=2, num_train_epochs=1, gradient_accumulation_steps=1)
    hooks = [JsonlHook(tmp_path / "rows.jsonl"), sink := Summary()]
    trainer = trainer_with(hooks, tmp_path, time, save_only_model=True, **options)
    trainer.add_callback(Failure)
    with pytest.raises(KeyError):
        trainer.train()
    trainer.remove_callback(Failure)
    trainer.train(resume_from_checkpoint=True)
    rows = read_metrics(tmp_path / "rows.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5] and rows[2]["resumed_from"] == 2
    assert total(rows, "samples_per_sec") == pytest.approx(10) and sink.summary["status"] == "finished"
    assert not trainer.model._forward_pre_hooks


def train_on_a_rank(folder):
    options = dict(per_device_train_batch_size=1, num_train_epochs=1, max_steps=5)
    trainer_with([JsonlHook(folder / "rows.jsonl")], folder, Time(), **options).train()


@pytest.mark.slow
def test_the_work_of_all_ranks_and_micro_batches_adds_up(tmp_path):
    run_ranks(train_on_a_rank, 2, tmp_path)
    rows = read_metrics(tmp_path / "rows.jsonl")
    assert [round(total([row], "samples_per_sec")) for row in rows] == [4, 4, 2, 4, 4]
    assert total(rows[:3], "tokens_per_sec") == pytest.approx(sum(LENGTHS))
