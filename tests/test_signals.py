"""Only a second Ctrl-C cuts a save short."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1
from types import SimpleNamespace

import pytest

from llm_quant import signals
from llm_quant.signals import SignalRelay, Stopped, StopSignals
from tests.processes import PATIENCE

# Each signal by the second at which it comes, and whether the last one ends the run at once.
CASES = {
    "W&B's stop": ({0: SIGTERM, 15: SIGINT}, False),
    "a warning, then Ctrl-C": ({0: SIGUSR1, 60: SIGINT}, False),
    "one Ctrl-C, passed on": ({0: SIGTERM, 15: SIGINT, 16: SIGINT}, False),
    "Ctrl-C, then a scheduler": ({0: SIGINT, 15: SIGTERM, 30: SIGTERM}, False),
    "two Ctrl-C": ({0: SIGINT, 3: SIGINT}, True),
    "two Ctrl-C after a SIGTERM": ({0: SIGTERM, 15: SIGINT, 18: SIGINT}, True),
}


@pytest.fixture
def send(monkeypatch):
    clock = SimpleNamespace()
    monkeypatch.setattr(signals, "time", clock)

    def send(events):
        for second, number in events.items():
            clock.monotonic = lambda second=second: second
            signal.raise_signal(number)

    handlers = {number: signal.getsignal(number) for number in signals.stop_signals()}
    yield send
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(("events", "is_cut_short"), CASES.values(), ids=CASES)
def test_in_a_rank(send, events, is_cut_short):
    stops = []
    with StopSignals() as caught:
        caught.connect(lambda: stops.append(True))
        try:
            send(events)
        except KeyboardInterrupt:
            stops.append(False)
    assert stops == [True] * (len(events) - 1) + [not is_cut_short]


@pytest.mark.parametrize(("events", "is_cut_short"), CASES.values(), ids=CASES)
def test_in_a_launcher_or_a_sweep(send, events, is_cut_short):
    with SignalRelay() as relay:
        send(events)
    *earlier, last = events.values()
    assert relay.take() == [*earlier, SIGKILL if is_cut_short else last]


def test_work_with_nothing_to_save_is_interrupted_once(send):
    before = signal.getsignal(SIGTERM)
    with StopSignals() as caught:
        with caught.interrupting():
            pass
        assert signal.getsignal(SIGTERM) == before
        with pytest.raises(Stopped), caught.interrupting():
            send({0: SIGTERM})
        send({1: SIGTERM})


def test_a_warning_that_came_earlier_interrupts_at_once(send):
    with StopSignals() as caught:
        send({0: SIGUSR1})
        with pytest.raises(Stopped), caught.interrupting():
            pytest.fail("the work began")


@pytest.mark.full
def test_the_tests_of_a_hang_up_pass_under_nohup():
    chosen = ["tests/cli/test_lost_output.py", "-m", "slow", "-k", "closing_the_terminal or SIGHUP"]
    command = ["nohup", sys.executable, "-m", "pytest", *chosen]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout.decode()
