"""A private SLURM cluster of two nodes, both on this machine, run from a temporary folder."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.ranks import free_port

TOOLS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
ARRAY_LIMIT = 4
_PATH = f"{os.environ['PATH']}:/usr/sbin"

# A job's ranks meet at its first node's name, so `localhost` is the one to give jobs of several ranks.
_CONFIG = """
ClusterName=test
SlurmctldHost={host}
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
KillWait=60
KillOnBadExit=1
MinJobAge=3600
MaxArraySize={array_limit}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=other NodeHostname={host} Port={ports[1]} CPUs=4 Gres=gpu:2
NodeName=localhost NodeHostname={host} Port={ports[2]} CPUs=4 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def can_start():
    return os.geteuid() == 0 and all(shutil.which(tool, path=_PATH) for tool in TOOLS)


def wait_until(condition, seconds=600, explain=str):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s.\n{explain()}"
        time.sleep(0.2)


class Cluster:
    """Use it in a `with` block, and set SLURM_CONF to `config`."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the sockets in it
        self.config = self.folder / "slurm.conf"
        self._daemons = []
        try:
            self._start()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *error):
        try:
            self.clear()
        finally:
            self._stop()

    def run(self, *command, cwd=None):
        environment = {**os.environ, "SLURM_CONF": str(self.config)}
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def jobs(self, fields="%i"):
        """One line for each job that is waiting, running or ending."""
        return self.run("squeue", "--noheader", "--array", f"--format={fields}").splitlines()

    def wait(self):
        wait_until(lambda: not self.jobs(), explain=lambda: self.jobs("%i %T %r"))

    def clear(self):
        self.run("scancel", "--user=root")
        self.wait()

    def _start(self):
        folder = self.folder
        folder.chmod(0o755)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        (folder / "key").chmod(0o600)
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (folder / f"gpu{index}").symlink_to(device)
        # Tasks get ROCR_VISIBLE_DEVICES. CUDA's variable would show them this machine's real GPUs.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=amd_gpu_env\n")
        version = subprocess.check_output([shutil.which("slurmd", path=_PATH), "-V"], text=True).split()[-1]
        if version >= "24.11":  # it would ask systemd for a cgroup. Older ones lack the setting
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        ports = [free_port() for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        self.config.write_text(_CONFIG.format(folder=folder, host=host, ports=ports, array_limit=ARRAY_LIMIT))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self._spawn("munged", "--foreground", *(f"--{key}={folder / name}" for key, name in files.items()))
        wait_until((folder / "munge.socket").exists, explain=self._log)
        self._spawn("slurmctld", "-D")
        for node in ("other", "localhost"):
            self._spawn("slurmd", "-D", "-N", node)
        states = ("sinfo", "--noheader", "--Node", "--partition=main", "--format=%t")
        wait_until(lambda: self.run(*states).split() == ["idle", "idle"], explain=self._log)

    def _spawn(self, *command):
        with (self.folder / "log").open("a") as log:
            environment = {"PATH": _PATH, "SLURM_CONF": str(self.config)}
            self._daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def _log(self):
        return (self.folder / "log").read_text()

    def _stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            try:
                daemon.wait(20)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
