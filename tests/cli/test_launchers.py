"""One entry point under every launcher."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llm_quant.colossal.placement import Placement, find_placement, first_host
from tests.processes import PATIENCE
from tests.ranks import Ranks, free_port
from tests.train import INHERITED, Folder, arguments, exit_with_main, train, with_hook

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)}
ENVIRONMENT.update(PATH=f"{BIN}:{os.environ['PATH']}", WANDB_MODE="disabled")


def run(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, env=ENVIRONMENT, timeout=PATIENCE, **options
    )


def assert_matches_one_process(tmp_path):
    two = Folder(tmp_path / "two")
    assert two.config["layout"]["world_size"] == 2
    assert two.column("loss") == pytest.approx(train(tmp_path / "one").column("loss"), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    "launcher", [["llm-quant", "run"], ["colossalai", "run"], ["torchrun"]], ids=" ".join
)
def test_launchers(tmp_path, launcher):
    options = ["--nproc_per_node", "2", "--master_port", str(free_port()), "-m", "llm_quant"]
    done = run(*launcher, *options, *arguments(tmp_path / "two", {"BATCH_SIZE": 2}))
    assert done.returncode == 0, done.stdout + done.stderr
    assert_matches_one_process(tmp_path)


@pytest.mark.slow
def test_a_script_started_once_per_rank(tmp_path):
    options = ["--host", "localhost", "--port", str(free_port()), "--world_size", "2"]
    script = [
        sys.executable,
        ROOT / "benchmarks/gpt/train.py",
        *arguments(tmp_path / "two", {"BATCH_SIZE": 2})[1:],
    ]
    ranks = [subprocess.Popen([*script, *options, "--rank", rank], env=ENVIRONMENT) for rank in "01"]
    assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    assert_matches_one_process(tmp_path)


@pytest.mark.slow
def test_bad_input_under_torchrun_gets_one_message(tmp_path):
    launcher = ["torchrun", "--nproc_per_node", "2", "--master_port", str(free_port()), "-m", "llm_quant"]
    done = run(*launcher, *arguments(tmp_path, {"MAX_STEP": 2}))
    assert done.stderr.count("Did you mean MAX_STEPS?") == 1


@pytest.mark.slow
@pytest.mark.full
def test_under_torchrun_nobody_waits_for_a_killed_rank_0_to_report(tmp_path):
    body = """
from llm_quant.run_setup import watchdog
watchdog._CLOSING_SECONDS = 600
if (step, rank) == (4, 0):
    os.kill(os.getpid(), signal.SIGKILL)"""
    launcher = ["torchrun", "--nproc_per_node", "2", "--master_port", str(free_port()), "-m", "llm_quant"]
    done = run(*launcher, *arguments(tmp_path / "run", config=with_hook(tmp_path, body)))
    assert done.returncode == 1 and done.stderr.count("Rank 1 lost") == 1, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "message"),
    [
        (0, r"at 127.0.0.1:\d+ for rank 1, 2 of 3, which never joined"),
        (1, r"waited 1 s for rank 0 at 127.0.0.1:\d+"),
    ],
)
def test_a_rank_that_never_joins_is_named(tmp_path, rank, message):
    words = arguments(tmp_path, {"TIMEOUT": 1 if rank else 5})  # rank 0 must also reach its own store in time
    job = Ranks(exit_with_main, 1, [*words, "--world_size=3", f"--rank={rank}"])
    assert job.wait() == [1]
    assert re.search(message, job.output) and "Traceback" not in job.output


def test_srun_gives_the_placement_and_flags_win(monkeypatch):
    step = dict(PROCID=5, STEP_NUM_TASKS=8, LOCALID=1, JOB_ID=123, STEP_ID=0, STEP_NODELIST="gpu[03-05,9],a1")
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_placement() == Placement(5, 8, "gpu03", 15123, 1)
    assert find_placement(rank=2, port=1234) == Placement(2, 8, "gpu03", 1234, 1)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")  # as in the batch script itself
    assert find_placement() == Placement()


@pytest.mark.parametrize(("nodes", "first"), [("a,b", "a"), ("n[7,9]", "n7"), ("r[1-2]n[08-11],x", "r1n08")])
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_help_imports_no_torch():
    done = run(sys.executable, "-X", "importtime", "-m", "llm_quant", "--help")
    assert done.returncode == 0 and "train" in done.stdout
    assert not re.search(r"\| +(torch|numpy|colossalai)$", done.stderr, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [pytest.param("1", marks=pytest.mark.full), "2"])
def test_kills_at_random_moments(ranks):
    done = run(sys.executable, ROOT / "benchmarks/kills.py", "--kills", "4", "--ranks", ranks)
    assert done.returncode == 0 and "are the same as with no kill" in done.stdout, done.stdout + done.stderr
