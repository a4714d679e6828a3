"""Which hosts a job runs on, by the rules of `colossalai run`."""

import contextlib
import io
import socket
from pathlib import Path

from llm_quant.compat import import_colossalai_quietly
from llm_quant.errors import InputError, counted, did_you_mean, reading

LOOPBACK = "127.0.0.1"

Hosts = dict[str, bool]  # by name, whether each is this machine


def choose_hosts(
    listed: str | None, hostfile: Path | None, include: str | None, exclude: str | None, count: int
) -> Hosts:
    """Pick the job's hosts. The strings are names between commas, and a `count` below 1 takes them all."""
    if not listed and not hostfile:
        if include or exclude or count > 1:
            raise InputError("--include, --exclude and --num_nodes choose among hosts. Add --hostfile.")
        return {LOOPBACK: True}

    if hostfile:
        with reading(f"The hostfile {hostfile}"):
            names = [line.strip() for line in hostfile.read_text(errors="replace").splitlines()]
    else:
        names = str(listed).strip().split(",")
    source = str(hostfile or "--host")
    pool = _resolve(names, source)
    named = [name for name in dict.fromkeys((include or exclude or "").split(",")) if name]
    for name in named:
        if name not in pool:
            raise InputError(f"{name} is not in {source}.{did_you_mean(name, pool)}")
    chosen = named if include and named else [name for name in pool if name not in named]
    if len(chosen) < (needed := max(count, 1)):
        raise InputError(f"The job needs {counted(needed, 'host')}, and {source} leaves it {len(chosen)}.")
    return {name: pool[name] for name in (chosen[:count] if count > 0 else chosen)}


def meeting_address(hosts: Hosts) -> str:
    """The first host, by a name that the others can use."""
    first, *others = hosts
    if not others or all(hosts.values()):
        return LOOPBACK
    return socket.gethostname() if first in ("localhost", LOOPBACK, "0.0.0.0") else first


def _resolve(names: list[str], source: str) -> Hosts:
    import_colossalai_quietly()
    with contextlib.redirect_stderr(io.StringIO()):  # "No CUDA runtime is found", on a login node
        from colossalai.cli.launcher.hostinfo import HostInfo

    pool = {}
    for name in filter(None, names):
        if name in pool:
            raise InputError(f"{source} names {name} twice. --nproc_per_node gives a host several ranks.")
        try:
            pool[name] = HostInfo(name).is_local_host
        except (socket.gaierror, UnicodeError):
            raise InputError(
                f"{source}: no address is known for the host {name!r}. Give only host names or addresses."
            ) from None
    return pool
