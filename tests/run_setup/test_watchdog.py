import threading
from types import SimpleNamespace

from llm_quant.run_setup import watchdog


def test_a_failed_rank_does_not_wait_for_a_store_that_never_answers(monkeypatch):
    monkeypatch.setattr(watchdog, "_AGREEING_SECONDS", 0.1)
    released = threading.Event()

    def add_once_released(key, amount):
        released.wait(30)
        return 2

    world = SimpleNamespace(size=2, store=SimpleNamespace(add=add_once_released))
    assert not watchdog.Watchdog(world, 60, print, False).is_shared(RuntimeError(), 1)
    released.set()
