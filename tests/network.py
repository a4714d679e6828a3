"""Ranks that each have a network namespace of their own, joined by a switch that leads nowhere else."""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

from tests.ranks import Ranks

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_SUBNET = "192.0.2"  # reserved for examples
DEVICE = "cable"


@functools.cache
def can_make_networks():
    try:
        with _switch():
            return True
    except OSError:
        return False


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def _switch():
    """The id of a process that holds it. Everything goes when that process ends, as it does with ours."""
    script = "ip link add name switch type bridge && ip link set switch up && echo ready && read _"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with subprocess.Popen(["unshare", "--net", "sh", "-c", script], **pipes) as holder:
        if not holder.stdout.readline():
            raise OSError("A network namespace cannot be made here. It takes root, and iproute2.")
        yield holder.pid


def _plugged_in(switch, bits_per_second, function, *arguments):
    rank = int(os.environ["RANK"])
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "unshare")
    _run(f"ip link add name {DEVICE} type veth peer name port{rank} netns {switch}")
    _run(f"nsenter --target {switch} --net ip link set port{rank} master switch up")
    _run(f"ip address add {_SUBNET}.{rank + 1}/24 dev {DEVICE}")
    _run(f"ip link set {DEVICE} up")
    _run("ip link set lo up")
    if bits_per_second:
        _run(f"tc qdisc add dev {DEVICE} root tbf rate {bits_per_second:.0f}bit burst 128kb limit 8mb")
    os.environ.update(MASTER_ADDR=f"{_SUBNET}.1", GLOO_SOCKET_IFNAME=DEVICE)
    return function(*arguments)


def run_on_network(function, ranks, *arguments, bits_per_second=None):
    """As `run_ranks`. Each rank can send at that rate."""
    with _switch() as switch:
        job = Ranks(
            _plugged_in, ranks, switch, bits_per_second, function, *arguments, env={"WANDB_MODE": "disabled"}
        )
        assert not any(job.wait()), job.output
        with contextlib.redirect_stdout(None):
            return job.results()


def bytes_sent():
    """By this rank's network device so far, with all headers and acknowledgements."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{DEVICE}:")


def train_and_count(argv):
    """The device's bytes in each step of `llm-quant ARGV`. Its hooks are part of a step."""
    from unittest import mock

    from llm_quant.cli.main import main
    from llm_quant.colossal.trainer import Trainer

    counts, run_step = [], Trainer._run_step

    def counted(*arguments):
        before = bytes_sent()
        run_step(*arguments)
        counts.append(bytes_sent() - before)

    with mock.patch.object(Trainer, "_run_step", counted):
        assert main(argv) == 0
    return counts
