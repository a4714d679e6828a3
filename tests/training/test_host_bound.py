"""The hook on a simulated GPU, which runs the kernels that the host has queued one after the other."""

from types import SimpleNamespace

import pytest
import torch

from llm_quant.run_setup.hooks import host_bound
from logging_hooks import run_summary, step_record

LAUNCH_MS, KERNELS, QUEUE_LENGTH = 0.01, 500, 1024
FAST, SLOW = LAUNCH_MS / 2, LAUNCH_MS * 3  # a kernel's milliseconds


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def elapsed_time(self, later):
        return later.ms - self.ms


class SimulatedGPU:
    def __init__(self):
        self.host_ms, self._ends = 1000.0, [0.0] * QUEUE_LENGTH

    def launch(self, ms):
        """The host waits if the queue is full."""
        self.host_ms = max(self.host_ms + LAUNCH_MS, self._ends[-QUEUE_LENGTH])
        self._ends.append(max(self.host_ms, self._ends[-1]) + ms)

    def record_event(self, event):
        event.ms = max(self.host_ms, self._ends[-1])
        return event

    def synchronize(self):
        self.host_ms = max(self.host_ms, self._ends[-1])


@pytest.fixture
def train(monkeypatch, caplog):
    """`train(kernel_times)` runs a step for each, and returns their flags, the summary's, and who warned."""
    gpu = SimulatedGPU()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(host_bound, "perf_counter", lambda: gpu.host_ms / 1000)

    def train(kernel_times, accumulation=1, earlier=()):
        engine = SimpleNamespace(after_passes=[], schedule=SimpleNamespace(accumulation=accumulation))
        trainer = SimpleNamespace(engine=engine, states={}, max_steps=len(earlier) + len(kernel_times))
        hook, flags, warned_at = host_bound.HostBoundHook(), [], []
        for flag in earlier:
            hook.recall({"host_bound": flag})
        hook.before_train(trainer)
        for trainer.cur_step, ms in enumerate(kernel_times, len(earlier)):
            caplog.clear()
            hook.before_train_iter(trainer)
            for _ in range(accumulation * KERNELS):
                gpu.launch(ms)
            for callback in engine.after_passes:
                callback()
            gpu.launch(100)  # the update, which is not judged
            gpu.synchronize()
            hook.after_train_iter(trainer)
            flags.append(step_record(trainer)["host_bound"])
            warned_at += [trainer.cur_step + 1] * ("waits for Python" in caplog.text)
        return flags, run_summary(trainer)["host_bound"], warned_at

    return train


@pytest.mark.parametrize("accumulation", [1, 64], ids=["short", "so long that the queue fills"])
def test_a_step_is_bound_by_the_host_if_kernels_take_less_time_than_their_launches(train, accumulation):
    assert train([FAST, SLOW, FAST], accumulation)[0] == [1, 0, 1]


@pytest.mark.parametrize(
    ("kernel_times", "earlier", "is_bound", "warned_at"),
    [
        ([FAST] * 25, [], True, [20]),
        ([FAST] * 3, [], True, [3]),
        ([FAST] * 9 + [SLOW] * 16, [], False, []),
        ([FAST, SLOW], [], False, []),
        ([SLOW], [1, 1], True, [3]),
    ],
    ids=["once", "at the end of a short run", "not for a slow start", "not for half", "after a resume"],
)
def test_a_run_warns_if_most_steps_are_bound(train, kernel_times, earlier, is_bound, warned_at):
    assert train(kernel_times, earlier=earlier)[1:] == (is_bound, warned_at)
