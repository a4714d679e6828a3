"""A node and its supervisor, with ranks that import nothing."""

import signal
import subprocess
import sys

import pytest

from llm_quant.launcher.findings import Findings
from llm_quant.launcher.node import KILLED, Node
from llm_quant.launcher.supervisor import Order
from tests.cluster import wait_until
from tests.processes import PATIENCE, assert_all_end, environment, family_of

# It starts a child outside its group, says when it is ready, and saves on SIGTERM.
SAVES = f"""
import pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path("saved").touch(), sys.exit(75)))
if "child" in sys.argv:
    subprocess.Popen(["sleep", "{PATIENCE}"], start_new_session=True)
pathlib.Path("ready").touch()
time.sleep({PATIENCE})
"""
STARTS_IT = """
import os, sys, time
from llm_quant.launcher.node import Node, Order
node = Node()
node.start(Order(["-c", *sys.argv[1:]], dict(os.environ), is_disposable="child" in sys.argv))
while node.poll() is None:
    time.sleep(0.01)
"""


def exit_code(node):
    wait_until(lambda: node.poll() is not None)
    return node.poll()


def test_a_node_runs_one_order_after_another_outside_its_callers_placement(tmp_path):
    node, log = Node(), tmp_path / "log"
    for ending, code in (("exit(3)", 3), ("os.kill(os.getpid(), 9)", KILLED), ("", 0)):
        script = f"import os; print(os.getenv('NOTE'), os.getenv('RANK'), flush=True); {ending}"
        node.start(Order(["-c", script], environment(NOTE=str(code), RANK="1"), log=log))
        assert exit_code(node) == code
    assert log.read_text().splitlines() == ["3 None", "137 None", "0 None"]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_signal_before_the_rank_starts_is_its_exit_code(tmp_path, is_warm):
    node = Node(is_warm)
    node.start(Order(["-m", "this"], environment(), log=tmp_path / "log"))
    node.send(signal.SIGTERM)
    assert exit_code(node) == 128 + signal.SIGTERM and not (tmp_path / "log").read_text()


@pytest.mark.parametrize("is_disposable", [False, True])
def test_when_its_starter_is_killed_a_rank_saves_unless_it_is_disposable(tmp_path, is_disposable):
    command = [sys.executable, "-c", STARTS_IT, SAVES, *["child"] * is_disposable]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(TMPDIR=str(tmp_path))) as starter:
        wait_until(lambda: (tmp_path / "ready").exists() or starter.poll() is not None)
        family = family_of(starter)
        starter.kill()
    assert len(family) == 2 + is_disposable
    assert_all_end(family)
    assert (tmp_path / "saved").exists() != is_disposable


def test_findings_are_followed_past_lines_that_are_cut(tmp_path):
    findings = Findings(tmp_path / "findings")
    with findings.path.open("ab", buffering=0) as file:
        file.write(b'{"step": 1, "pid": 7}\n{"st')
        assert findings.read() == {"step": 1, "pid": 7}
        file.write(b'ep": 2}\n{"cut\n')
        assert findings.read() == {"step": 2, "pid": 7}
