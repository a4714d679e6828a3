from types import SimpleNamespace

import pytest
import torch

from llm_quant.run_setup.hooks import host_bound
from logging_hooks import run_summary, step_record


@pytest.mark.parametrize(
    ("accumulation", "host_ms", "gpu_ms", "expected"),
    [(1, 20, 20.3, True), (1, 20, 60, False), (64, 1280, 1280.3, True), (64, 3800, 3840, False)],
    ids=["idle", "busy", "idle and long", "so busy that the queue is full"],
)
def test_a_step_is_bound_by_the_host_if_the_gpu_keeps_up(
    accumulation, host_ms, gpu_ms, expected, monkeypatch, caplog
):
    stream = SimpleNamespace(record_event=lambda event: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: SimpleNamespace(elapsed_time=lambda later: gpu_ms))
    monkeypatch.setattr(host_bound, "perf_counter", iter([0, host_ms / 1000]).__next__)
    engine = SimpleNamespace(after_passes=[], schedule=SimpleNamespace(accumulation=accumulation))
    trainer = SimpleNamespace(engine=engine, states={}, cur_step=0, max_steps=1)

    hook = host_bound.HostBoundHook()
    hook.before_train(trainer)
    hook.before_train_iter(trainer)
    engine.after_passes[0]()
    hook.after_train_iter(trainer)
    assert step_record(trainer)["host_bound"] == run_summary(trainer)["host_bound"] == expected
    assert ("waits for Python" in caplog.text) == expected
