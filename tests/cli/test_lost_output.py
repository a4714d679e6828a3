"""A closed terminal, a closed pipe and a full disk cost no step."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from tests.cluster import wait_until
from tests.experiments.sweeps import logs, states, sweep, sweep_arguments
from tests.processes import PATIENCE, WAIT_FOR_A_STOP, Terminal, complete, hear_signals, take_terminal
from tests.ranks import Ranks
from tests.train import TINY, Folder, arguments, assert_same_weights, train, with_hook

pytestmark = pytest.mark.slow

CHATTERS = "print('out', flush=True); print('error', file=__import__('sys').stderr, flush=True)"


def exit_after(prepare, argument, argv):
    prepare(argument)
    sys.exit(main(argv))


def start(prepare, argument, argv, ranks=1, wandb="disabled"):
    return Ranks(exit_after, ranks, prepare, argument, argv, env={"WANDB_MODE": wandb, "TERM": "xterm"})


def on_terminal(path):
    """Only rank 0 hears of its end."""
    if os.environ["RANK"] == "0":
        take_terminal(path)


def under_nohup(path):
    take_terminal(path)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def into(target):
    if target == "closed pipe":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open(target, os.O_WRONLY)
    os.dup2(writer, 1)
    os.dup2(writer, 2)


def in_own_group(_):
    hear_signals()
    os.setsid()


def await_rows(job, run, count):
    wait_until(lambda: len(run.rows) == count or not job.processes[0].is_alive())


@pytest.mark.parametrize("ranks", [1, 2])
def test_closing_the_terminal_saves_and_stops(tmp_path, ranks):
    terminal, run = Terminal(), Folder(tmp_path / "run")
    config = with_hook(tmp_path, f"if rank == 0:\n    {WAIT_FOR_A_STOP}\n{CHATTERS}")
    job = start(on_terminal, terminal.path, arguments(run.path, config=config), ranks)
    await_rows(job, run, 2)
    terminal.close()
    assert job.wait() == [75] * ranks, terminal.shown.decode()
    assert run.summary["status"] == "stopped" and run.checkpoints[0].name.endswith(str(len(run.rows)))
    train(run.path, ranks=ranks, config=with_hook(tmp_path, "pass"))
    assert_same_weights(run, train(tmp_path / "whole", ranks=ranks))


def test_under_nohup_a_run_outlives_its_terminal(tmp_path):
    terminal, run = Terminal(), Folder(tmp_path / "run")
    config = with_hook(tmp_path, f"while step == 3 and os.isatty(1): time.sleep(0.05)\n{CHATTERS}")
    job = start(under_nohup, terminal.path, arguments(run.path, config=config))
    await_rows(job, run, 2)
    terminal.close()
    assert job.wait() == [0] and run.summary["steps"] == 10


@pytest.mark.parametrize("name", ["SIGUSR2", "SIGXCPU", "SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_process_group_saves_and_stops(tmp_path, name):
    config = with_hook(tmp_path, f"if step == 3: os.killpg(0, signal.{name})")
    wandb = "offline" if name == "SIGTERM" else "disabled"
    job = start(in_own_group, None, arguments(tmp_path / "run", config=config), wandb=wandb)
    assert job.wait() == [75], job.output
    run = Folder(tmp_path / "run")
    assert run.checkpoints[0].name.endswith(str(len(run.rows)))


@pytest.mark.parametrize(("target", "ranks"), [("closed pipe", 1), ("closed pipe", 2), ("/dev/full", 1)])
def test_a_run_whose_output_fails_goes_on_to_its_end(tmp_path, target, ranks):
    run = Folder(tmp_path / "run")
    job = start(into, target, arguments(run.path, config=with_hook(tmp_path, CHATTERS)), ranks)
    assert job.wait() == [0] * ranks
    assert (run.summary["status"], len(run.rows)) == ("finished", 10)


def test_a_sweep_whose_reader_has_gone_goes_on_to_its_end(tmp_path):
    assert start(into, "closed pipe", sweep_arguments(TINY, tmp_path / "out")).wait() == [0]
    assert states(tmp_path / "out") == {"tiny": "finished"}


@pytest.mark.full
def test_closing_a_sweeps_terminal_saves_and_stops(tmp_path):
    terminal, out = Terminal(), tmp_path / "out"
    words = sweep_arguments(with_hook(tmp_path, WAIT_FOR_A_STOP), out, "--seeds", 1, 2)
    job = start(on_terminal, terminal.path, words)
    await_rows(job, Folder(out / "own-seed1"), 2)
    terminal.close()
    assert job.wait() == [75]
    assert states(out) == {"own-seed1": "stopped", "own-seed2": "pending"}, logs(out)


@pytest.mark.full
@pytest.mark.parametrize("ending", ["| head -n 1", "2>&1 | head -n 1", ">&- 2>&-"])
def test_in_a_shell(tmp_path, ending):
    words = arguments(tmp_path / "run", config=with_hook(tmp_path, f"{CHATTERS}; os.write(1, b'raw')"))
    shell = ["bash", "-c", f'set -o pipefail; "$@" {ending}', "bash", sys.executable, "-m", "llm_quant"]
    assert subprocess.run([*shell, *words], timeout=PATIENCE).returncode == 0
    assert Folder(tmp_path / "run").column("step") == list(range(1, 11))


def test_a_result_that_cannot_be_printed_is_a_failure(tmp_path):
    run = train(tmp_path / "run")
    with Path("/dev/full").open("w") as full:
        done = complete("status", run.path, "--json", stdout=full)
    assert done.returncode == 1
    assert done.stderr == "llm-quant: Standard output cannot be written: No space left on device.\n"


def with_files_of_at_most(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("command", ["sweep", "sweep --slurm", "export", "compare"])
def test_a_file_that_cannot_be_written_gets_one_message(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PATH", str(tmp_path))  # without SLURM's commands
    run, out = tmp_path / "run", tmp_path / "out"
    words = {
        "sweep": sweep_arguments(TINY, out, "--dry-run"),
        "sweep --slurm": sweep_arguments(TINY, out, "--dry-run", "--slurm", "--array-limit=9"),
        "export": ["export", str(run), str(out)],
        "compare": ["compare", str(run), f"--html={out}.html"],
    }[command]
    if not command.startswith("sweep"):
        train(run)
    job = start(with_files_of_at_most, 400, words)  # which the message fits
    assert job.wait() in ([1], [2]) and "Traceback" not in job.output, job.output
    assert job.output.count("File too large") == 1
    assert main(words) == 0


@pytest.fixture
def small_disk(tmp_path, require):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], capture_output=True)
    require(mounted.returncode == 0, "the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.full
def test_a_sweep_on_a_disk_that_fills_goes_on_once_there_is_room(tmp_path, small_disk, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    filler, out = small_disk / "filler", small_disk / "out"
    fill = f"if step == 5: os.system('cat /dev/zero > {filler} 2> /dev/null')"
    sweep(with_hook(tmp_path, fill), out, "--seeds", 1, 2, "--set=SAVE_STEPS=4", code=1)
    assert capsys.readouterr().err.count("No space left on device. Make room") == 1
    filler.unlink()
    sweep(with_hook(tmp_path, "pass"), out, "--seeds", 1, 2, "--set=SAVE_STEPS=4")
    assert "Continuing after step 4" in logs(out)
    assert_same_weights(Folder(out / "own-seed1"), train(tmp_path / "alone", {"SEED": 1}))
