"""Which hosts a job runs on, by the rules of `colossalai run`."""

import contextlib
import io
import socket
from dataclasses import dataclass
from pathlib import Path

from llm_quant.compat import import_colossalai_quietly
from llm_quant.errors import InputError, counted, did_you_mean

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Host:
    name: str
    is_local: bool


def choose_hosts(
    listed: str | None, hostfile: Path | None, include: str | None, exclude: str | None, count: int
) -> list[Host]:
    """Pick the job's hosts. The strings are names between commas, and a `count` below 1 takes them all."""
    if not listed and not hostfile:
        if include or exclude or count > 1:
            raise InputError("--include, --exclude and --num_nodes choose among hosts. Add --hostfile.")
        return [Host(LOOPBACK, True)]

    source = str(hostfile or "--host")
    pool = _resolve(_read_hostfile(hostfile) if hostfile else str(listed).strip().split(","), source)
    named = [name for name in dict.fromkeys((include or exclude or "").split(",")) if name]
    for name in named:
        if name not in pool:
            raise InputError(f"{name} is not in {source}.{did_you_mean(name, pool)}")
    chosen = named if include and named else [name for name in pool if name not in named]
    hosts = [pool[name] for name in chosen]
    if len(hosts) < (needed := max(count, 1)):
        raise InputError(f"The job needs {counted(needed, 'host')}, and {source} leaves it {len(hosts)}.")
    return hosts[:count] if count > 0 else hosts


def meeting_address(hosts: list[Host]) -> str:
    """The first host, by a name that the others can use."""
    if len(hosts) == 1 or all(host.is_local for host in hosts):
        return LOOPBACK
    return socket.gethostname() if hosts[0].name in ("localhost", LOOPBACK, "0.0.0.0") else hosts[0].name


def _read_hostfile(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(errors="replace").splitlines()]
    except OSError as error:
        raise InputError(f"The hostfile {path} cannot be read: {error.strerror}.") from None


def _resolve(names: list[str], source: str) -> dict[str, Host]:
    import_colossalai_quietly()
    with contextlib.redirect_stderr(io.StringIO()):  # "No CUDA runtime is found", on a login node
        from colossalai.cli.launcher.hostinfo import HostInfo

    pool = {}
    for name in filter(None, names):
        if name in pool:
            raise InputError(f"{source} names {name} twice. --nproc_per_node gives a host several ranks.")
        try:
            pool[name] = Host(name, HostInfo(name).is_local_host)
        except (socket.gaierror, UnicodeError):
            raise InputError(
                f"{source}: no address is known for the host {name!r}. Give only host names or addresses."
            ) from None
    return pool
