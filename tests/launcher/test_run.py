"""`llm-quant run` on this machine, with real ranks. tests/cli/test_two_hosts.py adds ssh."""

import json
import signal
import socket
import subprocess

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.cli.main import build_parser, main
from llm_quant.cli.run import _program
from llm_quant.launcher.hosts import choose_hosts
from llm_quant.launcher.node import decisive_code
from llm_quant.launcher.ports import reserved_port
from tests.cluster import wait_until
from tests.experiments.sweeps import AWKWARD, SECRET
from tests.processes import (
    PATIENCE,
    WAIT_FOR_A_STOP,
    Terminal,
    assert_all_end,
    command_lines,
    complete,
    family_of,
    started,
    take_terminal,
)
from tests.train import Folder, arguments, train, with_hook

TWO = ("run", "--nproc_per_node", "2")
# Each rank starts a child, writes its number when it is ready, and then the first signal that it hears.
WAITS = """
import os, signal, subprocess, sys, time
from pathlib import Path
def stop(number, frame):
    Path(f"heard{os.environ['RANK']}").write_text(signal.Signals(number).name)
    sys.exit(75)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, signal.SIG_IGN if "deaf" in sys.argv else stop)
subprocess.Popen(["sleep", "3600"])
Path(f"ready{os.environ['RANK']}").write_text(os.environ["MASTER_PORT"])
time.sleep(3600)
"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(text)
    return folder / "own.py"


def await_ranks(job, folder):
    wait_until(lambda: len(list(folder.glob("ready?"))) == 2 or job.poll() is not None)
    assert job.poll() is None
    return family_of(job)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from([["-m", "own"], ["own.py"]]),
    st.lists(st.sampled_from(["--", "-h", "--help", "-m", "-H", "--n", "--host", "--version", "", AWKWARD])),
)
def test_all_that_follows_the_program_is_its_own(program, words):
    assert _program(build_parser().parse_args([*TWO, *program, *words])) == [*program, *words]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [([0, 0], 0), ([143, 2], 2), ([75, 143], 75), ([3, 137], 3), ([137, 1], 137), ([0, 130], 130)],
)
def test_the_exit_code_is_that_of_the_cause(codes, expected):
    assert decisive_code(codes) == expected


def test_a_reserved_port_can_be_served_and_is_not_handed_out():
    from torch.distributed import TCPStore

    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        assert TCPStore("127.0.0.1", port, is_master=True).add("key", 1) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a script or a module"),
        ("missing.py", "There is no script missing.py"),
        ("-m llm_qaunt train", "There is no module llm_qaunt"),
        ("--include a own.py", "Add --hostfile"),
        ("--hostfile missing own.py", "hostfile missing cannot be read"),
        ("--hostfile twice own.py", "twice names localhost twice"),
        ("--hostfile spoilt own.py", "spoilt: no address is known for the host 'a..b'"),
        ("--hostfile hosts --exclude localhots own.py", "Did you mean localhost?"),
        ("--hostfile hosts --exclude localhost,127.0.0.1 own.py", "hosts leaves it 0"),
        ("--hostfile hosts --num_nodes 3 own.py", "needs 3 hosts"),
        ("--extra_launch_args no_python own.py", "cannot hold no_python"),
        ("--master_port {taken} own.py", "Leave out --master_port"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(tmp_path, capsys, words, message):
    files = dict(hosts="localhost\n127.0.0.1", twice="localhost\nlocalhost", spoilt="localhost\na..b")
    for name, text in {**files, "own.py": ""}.items():
        (tmp_path / name).write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert main([*TWO, *words.format(taken=server.getsockname()[1]).split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_hosts_are_chosen_as_colossalai_chooses_them(tmp_path):
    (tmp_path / "hosts").write_text("localhost\n\n127.0.0.1\n0.0.0.0\n")

    def chosen(include=None, exclude=None, count=-1):
        return list(choose_hosts(None, tmp_path / "hosts", include, exclude, count))

    assert chosen() == ["localhost", "127.0.0.1", "0.0.0.0"]
    assert chosen(include="0.0.0.0,localhost") == ["0.0.0.0", "localhost"]
    assert chosen(exclude="localhost", count=1) == ["127.0.0.1"]


@pytest.mark.slow
def test_a_script_gets_its_arguments_and_environment_and_gives_its_exit_code(tmp_path):
    text = """
import json, os, sys, torch.distributed as dist
dist.init_process_group("gloo")
with open(f"seen{dist.get_rank()}", "w") as file:
    json.dump([sys.argv[1:], os.environ["MY_NOTE"], os.environ["TORCHELASTIC_RESTART_COUNT"]], file)
dist.barrier()
sys.exit(3 * dist.get_rank())
"""
    words = [AWKWARD, 'quantization=dict(decoder="int8")', "$$ ${local_rank}", "", "--help", "two\nlines"]
    done = complete(*TWO, script(tmp_path / AWKWARD, text), *words, variables={"MY_NOTE": f"{AWKWARD}\n"})
    assert (done.returncode, done.stdout, done.stderr) == (3, "", "")
    for rank in range(2):
        assert json.loads((tmp_path / f"seen{rank}").read_text()) == [words, f"{AWKWARD}\n", "0"]


@pytest.mark.slow
def test_a_typo_gets_one_message_and_no_key_is_printed(tmp_path):
    words = arguments(tmp_path / "run", {"MAX_STEP": 2})
    done = complete(*TWO, "-m", "llm_quant", *words, variables={"WANDB_API_KEY": SECRET})
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 2 and line.endswith("Did you mean MAX_STEPS?")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "heard"),
    [
        (signal.SIGKILL, "SIGTERM"),
        (signal.SIGUSR1, "SIGUSR1"),
        pytest.param(signal.SIGINT, "SIGINT", marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, "SIGTERM", marks=pytest.mark.full),
        pytest.param(signal.SIGHUP, "SIGTERM", marks=pytest.mark.full),
    ],
)
def test_ranks_hear_a_signal_and_none_is_left(tmp_path, number, heard):
    with started(*TWO, script(tmp_path, WAITS), variables={"MY_API_KEY": SECRET}) as job:
        family = await_ranks(job, tmp_path)
        assert SECRET not in command_lines(family)
        job.send_signal(number)
        assert job.wait(PATIENCE) == (-number if number == signal.SIGKILL else 75)
    assert_all_end(family)
    assert [path.read_text() for path in tmp_path.glob("heard?")] == [heard, heard]


@pytest.mark.slow
def test_closing_the_terminal_saves_and_the_run_goes_on_from_there(tmp_path):
    quantized = {"quantization": 'dict(decoder="int8")'}
    words = arguments(tmp_path / "run", {"BATCH_SIZE": 2, **quantized}, with_hook(tmp_path, WAIT_FOR_A_STOP))
    terminal, run = Terminal(), Folder(tmp_path / "run")
    options = dict(variables={"TERM": "xterm"}, preexec_fn=lambda: take_terminal(terminal.path))
    with started(*TWO, "-m", "llm_quant", *words, **options) as job:
        wait_until(lambda: len(run.rows) == 2 or job.poll() is not None)
        wait_until(lambda: b"\x1b[?25l" in terminal.shown or job.poll() is not None)  # the live display
        family = family_of(job)
        terminal.close()
        assert job.wait(PATIENCE) == 75, terminal.shown.decode()
    assert_all_end(family)
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 4)
    train(run.path, {"BATCH_SIZE": 2, **quantized}, ranks=2, config=with_hook(tmp_path, "pass"))
    assert run.column("step") == list(range(1, 11))


@pytest.mark.full
def test_a_second_ctrl_c_kills_ranks_that_do_not_stop(tmp_path):
    terminal = Terminal()
    with started(
        *TWO, script(tmp_path, WAITS), "deaf", preexec_fn=lambda: take_terminal(terminal.path)
    ) as job:
        family = await_ranks(job, tmp_path)
        wait_until(lambda: terminal.type(b"\x03") or job.poll() is not None)
    assert_all_end(family)
    assert job.returncode in (1, -signal.SIGINT)  # one more Ctrl-C may meet it as it exits


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_before_the_ranks_start_leaves_nothing(tmp_path, number):
    waits_for_a_host = "--extra_launch_args=nnodes=2"
    with (
        reserved_port() as port,
        started(*TWO, f"--master_port={port}", waits_for_a_host, script(tmp_path, WAITS)) as job,
    ):
        wait_until(lambda: any(each.net_connections() for each in family_of(job)))
        family = family_of(job)
        job.send_signal(number)
        assert job.wait(PATIENCE) == (-number if number == signal.SIGKILL else 143)
    assert_all_end(family)


@pytest.mark.full
def test_a_signal_to_every_process_still_stops_in_order(tmp_path):
    """As SLURM and systemd send it."""
    with started(
        *TWO, script(tmp_path, WAITS.replace("subprocess.Popen", "")), stderr=subprocess.PIPE
    ) as job:
        for process in [psutil.Process(job.pid), *await_ranks(job, tmp_path)[:3]]:
            process.terminate()
        assert job.wait(PATIENCE) == 75 and not job.stderr.read()


@pytest.mark.full
def test_two_jobs_meet_at_ports_of_their_own(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    first, second = (started(*TWO, script(folder, WAITS), cwd=folder) for folder in folders)
    with first as one, second as other:
        family = await_ranks(one, folders[0]) + await_ranks(other, folders[1])
        wait_until(lambda: all((folder / "ready0").read_text() for folder in folders))
        assert len({(folder / "ready0").read_text() for folder in folders}) == 2
    assert_all_end(family)


@pytest.mark.full
@pytest.mark.parametrize(
    ("extra", "text", "code", "said"),
    [
        ("max_restarts=1", "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')", 0, ""),
        ("max_restarts=1", "sys.exit(75 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))", 75, ""),
        ("standalone", "", 0, ""),
        ("", "os.kill(os.getpid(), 9)", 1, "A rank was killed by SIGKILL."),
        ("max_restart_s=1", "", 2, "--extra_launch_args: torchrun has no option --max_restart_s=1."),
    ],
)
def test_how_ranks_end_under_torchruns_options(tmp_path, extra, text, code, said):
    done = complete(*TWO, f"--extra_launch_args={extra}", script(tmp_path, f"import os, sys\n{text}"))
    assert (done.returncode, done.stderr.strip().removeprefix("llm-quant: ")) == (code, said)


@pytest.mark.full
def test_the_ranks_share_out_the_cores_unless_told_otherwise(tmp_path, monkeypatch):
    text = """
import os
from llm_quant.colossal.devices import thread_count
print(os.environ["OMP_NUM_THREADS"], thread_count(list(range(64)), 2) > 1)
"""
    assert complete(*TWO, script(tmp_path, text)).stdout.count("False") == 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert complete(*TWO, script(tmp_path, text)).stdout.count("True") == 2
