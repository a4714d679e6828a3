"""Fills in the record from what ColossalAI's stock Trainer and hooks know."""

from statistics import fmean
from typing import Any

from logging_hooks import compat, ranks
from logging_hooks.parsing.logs import parse_throughput
from logging_hooks.record import MEASURE, Record, run_summary, step_record
from logging_hooks.reduce import PerRankHook


def scheduled_samples(trainer: Any) -> int | None:
    """Return the size of the latest global batch, as the stock schedule saw it."""
    batch_size = getattr(trainer.engine.schedule, "batch_size", None)
    return batch_size * ranks.data_parallel_size() if batch_size else None


class StockMetricsHook(PerRankHook):
    """Records `loss`, `lr` and the stock throughput, unless the trainer or another hook already has.

    Under a pipeline only the last stage knows these, so they reach rank 0 with the other per-rank values.
    """

    # The rates travel as their inverses, so that the mean over ranks is a mean of times, as ColossalAI's is.
    names = ("loss", "seconds_per_sample", "seconds_per_tflop")

    def __init__(self) -> None:
        super().__init__(priority=MEASURE)
        self._lr: float | None = None
        self._latest: Record = {}
        self._test_losses: list[float] = []

    def before_train_iter(self, trainer: Any) -> None:
        # By the end of the step, LRSchedulerHook has moved on to the next step's rate.
        groups = getattr(trainer.engine.optimizer, "param_groups", None)
        self._lr = float(groups[0]["lr"]) if groups else None

    def measure(self, trainer: Any, loss: Any) -> dict[str, float]:
        values = _stock_times(trainer) or _reported_times(trainer)
        if loss is not None and "loss" not in step_record(trainer):
            values["loss"] = _number(loss)
        return values

    def combine(self, trainer: Any, values: dict[str, list[float]]) -> None:
        record = self._latest = step_record(trainer)
        if values["loss"]:
            record.setdefault("loss", sum(values["loss"]) / len(values["loss"]))
        if self._lr is not None:
            record.setdefault("lr", self._lr)
        for rate, inverse in (("samples_per_sec", "seconds_per_sample"), ("tflops", "seconds_per_tflop")):
            if any(values[inverse]):
                record.setdefault(rate, 1 / fmean(values[inverse]))

    def after_test_iter(self, trainer: Any, output: Any = None, label: Any = None, loss: Any = None) -> None:
        if loss is not None and _between_steps(trainer):
            self._test_losses.append(_number(loss))

    def after_test(self, trainer: Any) -> None:
        if not _between_steps(trainer):
            return
        own, self._test_losses = self._test_losses, []
        (losses,) = ranks.gather_numbers([sum(own) / len(own) if own else None])
        if losses:
            run_summary(trainer)["val_loss"] = sum(losses) / len(losses)

    def after_train(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        summary.setdefault("status", "finished")
        summary.setdefault("steps", trainer.cur_step)
        if "loss" in self._latest:
            summary.setdefault("loss", self._latest["loss"])


def _number(loss: Any) -> float:
    return loss.item() if hasattr(loss, "item") else float(loss)  # newer torch warns of float(tensor)


def _between_steps(trainer: Any) -> bool:
    """Tell whether this validation is between steps, as the stock Trainer's is, and so has no record."""
    return "loss" not in step_record(trainer)


def _stock_times(trainer: Any) -> dict[str, float]:
    inputs, samples = compat.throughput_inputs(trainer), scheduled_samples(trainer)
    if not (inputs and samples):
        return {}
    seconds, tflop = inputs
    work = {"seconds_per_sample": samples, "seconds_per_tflop": tflop}
    return {name: seconds / amount for name, amount in work.items() if amount > 0}


def _reported_times(trainer: Any) -> dict[str, float]:
    """Parse the throughput from the progress bar's text, for hooks that offer nothing else."""
    text = trainer.states.get("step_metrics", {}).get("throughput", "")
    rates = zip(("seconds_per_sample", "seconds_per_tflop"), parse_throughput(str(text)), strict=True)
    return {name: 1 / rate for name, rate in rates if rate}
