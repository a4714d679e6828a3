"""What the hooks have to say goes through standard logging, once a job and without secrets."""

import logging

import pytest
from colossalai.logging import disable_existing_loggers

from logging_hooks import TraceHook
from tests.logging_hooks.tools import fit, launch
from tests.ranks import run_ranks
from tests.train import train, write_config

SECRET = "s3cret-value"


def trace_on_every_rank(folder):
    disable_existing_loggers()  # as ColossalAI's examples begin
    launch()
    fit(TraceHook(folder, skip=1, steps=1))
    return len(logging.root.handlers)


@pytest.mark.slow
def test_a_script_with_no_logging_set_up_prints_a_notice_once(tmp_path, capsys):
    assert run_ranks(trace_on_every_rank, 2, tmp_path / f"token={SECRET}") == [0, 0]
    lines = [line for line in capsys.readouterr().out.splitlines() if "trace" in line]
    assert lines == [f"To see the trace, open {tmp_path}/token=<redacted> at https://ui.perfetto.dev"]


def test_a_scripts_own_handler_gets_no_secret(tmp_path, caplog):
    fit(TraceHook(tmp_path / f"100%s token={SECRET}", skip=1, steps=1))
    assert "100%s token=<redacted>" in caplog.text and SECRET not in caplog.text


def test_train_prints_a_notice_once_on_stderr(tmp_path, capsys, caplog):
    train(tmp_path / "run", {"MAX_STEPS": 1}, config=write_config(tmp_path, "hooks = ['TraceHook']"))
    printed = capsys.readouterr()
    assert printed.err.count("No step was traced") == 1
    assert "No step was traced" not in printed.out + caplog.text  # nor by a handler that a config sets up
