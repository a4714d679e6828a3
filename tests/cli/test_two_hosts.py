"""Two hosts, made of network namespaces joined by a virtual cable, each with an sshd of its own."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster import wait_until
from tests.experiments.sweeps import AWKWARD, SECRET
from tests.processes import PATIENCE, WAIT_FOR_A_STOP, assert_all_end, command_lines
from tests.train import Folder, arguments, train, with_hook

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples; the namespaces have no other route
SSHD = "/usr/sbin/sshd"


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.names = [f"llm-quant-{os.getpid()}-{index}" for index in range(2)]
        self.environment = {
            **{
                name: value for name, value in os.environ.items() if name.startswith(("WANDB_", "LLM_QUANT_"))
            },
            "PATH": f"{BIN}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(folder),
            "WANDB_MODE": "disabled",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "cable",
        }

    def ip(self, *words):
        return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout

    def create(self):
        for name in self.names:
            self.ip("netns", "add", name)
        first, second = self.names
        self.ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            self.ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            self.ip("-n", name, "link", "set", "cable", "up")
            self.ip("-n", name, "link", "set", "lo", "up")
        # torchrun tells the ranks to meet at the first host's name.
        names = "".join(f"{address} host{index}\n" for index, address in enumerate(ADDRESSES))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")

    def start(self, index, *command):
        """With a host name, an /etc/hosts and a /run of its own."""
        hosts = shlex.quote(str(self.folder / "hosts"))
        own = f"hostname host{index} && mount --bind {hosts} /etc/hosts && mount -t tmpfs none /run"
        inside = ["unshare", "--uts", "sh", "-c", f'{own} && mkdir /run/sshd && exec "$@"', "sh", *command]
        with (self.folder / f"host{index}.log").open("a") as log:
            return subprocess.Popen(
                ["ip", "netns", "exec", self.names[index], *inside],
                env=self.environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def torchrun(self, settings):
        options = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=host0", "--master_port=29500"]
        command = ["-m", "llm_quant", *arguments(self.folder / "run", {"BATCH_SIZE": 2, **settings})]
        return [
            self.start(index, "torchrun", *options, f"--node_rank={index}", *command) for index in range(2)
        ]

    def run(self, names, *program):
        self.environment["MY_API_KEY"] = SECRET  # which the sshds, started earlier, do not have
        return self.start(0, "llm-quant", "run", "--host", names, "--nproc_per_node", "1", *program)

    def processes(self):
        for name in self.names:
            for pid in self.ip("netns", "pids", name).split():
                with contextlib.suppress(psutil.NoSuchProcess):
                    yield psutil.Process(int(pid))

    def power_off(self, index):
        """Everything in the namespace was started by this test."""
        self.ip("-n", self.names[index], "link", "set", "cable", "down")
        for pid in self.ip("netns", "pids", self.names[index]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def remove(self):
        for index in range(2):
            with contextlib.suppress(subprocess.CalledProcessError):
                self.power_off(index)
        for name in self.names:
            with contextlib.suppress(subprocess.CalledProcessError):
                self.ip("netns", "delete", name)

    @property
    def logs(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("host?.log")))


@pytest.fixture
def hosts(tmp_path, require):
    require(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    hosts = Hosts(tmp_path)
    try:
        hosts.create()
    except subprocess.CalledProcessError as error:
        hosts.remove()
        require(False, f"network namespaces: {error.stderr}")
    yield hosts
    hosts.remove()


def assert_matches_one_process(folder):
    run = Folder(folder / "run")
    assert run.config["layout"]["summary"] == "data 2"
    assert run.column("loss") == pytest.approx(train(folder / "one").column("loss"), abs=1e-4)


@pytest.mark.full
def test_torchrun(hosts):
    assert [process.wait(PATIENCE) for process in hosts.torchrun({})] == [0, 0], hosts.logs
    assert_matches_one_process(hosts.folder)


@pytest.fixture
def over_ssh(hosts, require):
    """Both hosts take logins, and are in `hostfile`."""
    require(Path(SSHD).exists() and shutil.which("ssh-keygen"), "OpenSSH's server and client")
    keys = hosts.folder / ".ssh"
    keys.mkdir()
    for name in ("id_ed25519", "host_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    options = (
        f"AuthorizedKeysFile={keys}/id_ed25519.pub StrictModes=no PidFile=none PasswordAuthentication=no"
    )
    for index, address in enumerate(ADDRESSES):
        settings = [f"-o{each}" for each in (*options.split(), f"ListenAddress={address}")]
        hosts.start(index, SSHD, "-D", "-e", "-f", "/dev/null", "-h", keys / "host_key", *settings)
    (hosts.folder / "hostfile").write_text("host0\nhost1\n")
    wait_until(lambda: hosts.logs.count("Server listening") == 2, explain=lambda: hosts.logs)
    hosts.daemons = set(hosts.processes())
    return hosts


@pytest.mark.parametrize("program", ["llm-quant", pytest.param("colossalai", marks=pytest.mark.full)])
def test_run_over_ssh(over_ssh, program):
    hosts = over_ssh
    launcher = [program, "run", "--hostfile", "hostfile", "--master_addr", "host0", "--nproc_per_node", "1"]
    job = hosts.start(0, *launcher, "-m", "llm_quant", *arguments(hosts.folder / "run", {"BATCH_SIZE": 2}))
    assert job.wait(PATIENCE) == 0 and "Accepted publickey" in hosts.logs, hosts.logs
    assert_matches_one_process(hosts.folder)


@pytest.mark.full
def test_a_typo_on_two_hosts_gets_one_message(over_ssh):
    job = over_ssh.run("host0,host1", "-m", "llm_quant", *arguments("run", {"MAX_STEP": 2}))
    assert job.wait(PATIENCE) == 2
    assert over_ssh.logs.count("llm-quant: ") == over_ssh.logs.count("Did you mean MAX_STEPS?") == 1
    assert SECRET not in over_ssh.logs and "Traceback" not in over_ssh.logs


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_on_all_hosts_save_and_end_with_the_launcher(over_ssh, number):
    """Rank 0 is the one behind ssh."""
    hosts, run = over_ssh, Folder(over_ssh.folder / AWKWARD)
    config = with_hook(hosts.folder, f"assert os.environ['MY_API_KEY'] == {SECRET!r}\n{WAIT_FOR_A_STOP}")
    job = hosts.run("host1,host0", "-m", "llm_quant", *arguments(run.path, config=config))
    wait_until(lambda: len(run.rows) == 2 or job.poll() is not None)
    family = set(hosts.processes()) - hosts.daemons
    assert "launcher.remote" in command_lines(family) and SECRET not in command_lines(family), hosts.logs
    job.send_signal(number)
    assert job.wait(PATIENCE) == (-number if number == signal.SIGKILL else 75), hosts.logs
    assert_all_end(family)
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 4) and run.checkpoints
    assert "training tokens" in hosts.logs


@pytest.mark.full
def test_a_script_that_fails_on_one_host_is_ended_on_the_other(over_ssh):
    text = "import os, sys, time\nsys.exit(3) if os.environ['RANK'] == '0' else time.sleep(3600)"
    (over_ssh.folder / "own.py").write_text(text)
    assert over_ssh.run("host0,host1", "own.py").wait(PATIENCE) == 3, over_ssh.logs
    assert_all_end(set(over_ssh.processes()) - over_ssh.daemons)


@pytest.mark.full
def test_a_host_whose_key_has_changed_is_refused(over_ssh):
    other_key = (over_ssh.folder / ".ssh/id_ed25519.pub").read_text()
    (over_ssh.folder / ".ssh/known_hosts").write_text(
        f"@cert-authority *.example {other_key}host1 {other_key}"
    )
    assert over_ssh.run("host0,host1", "-m", "llm_quant", "train").wait(PATIENCE) == 1
    assert "does not match" in over_ssh.logs and "Accepted publickey" not in over_ssh.logs


@pytest.mark.full
def test_a_host_that_takes_no_login_is_named(hosts):
    assert hosts.run("host0,host1", "-m", "llm_quant", "train").wait(PATIENCE) == 1
    (line,) = hosts.logs.splitlines()
    assert line.startswith("llm-quant: Could not log in to host1")


@pytest.mark.full
@pytest.mark.parametrize("lost", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_host_that_vanishes_ends_the_other(hosts, lost):
    jobs = hosts.torchrun({"MAX_STEPS": 10**6, "TIMEOUT": 60})
    run = Folder(hosts.folder / "run")
    wait_until(lambda: len(run.rows) >= 3 or any(job.poll() is not None for job in jobs))
    assert all(job.poll() is None for job in jobs), hosts.logs
    hosts.power_off(lost)
    wait_until(lambda: f"Rank {1 - lost} lost" in hosts.logs or jobs[1 - lost].poll() is not None)
    assert f"Rank {1 - lost} lost" in hosts.logs
    if lost == 1:
        assert jobs[0].wait(PATIENCE) == 1 and Folder(hosts.folder / "run").summary["status"] == "failed"
