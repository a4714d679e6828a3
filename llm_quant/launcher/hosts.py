"""Which hosts a job runs on, by the rules of `colossalai run`."""

import contextlib
import io
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError, counted, did_you_mean

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Host:
    name: str
    is_local: bool


def choose_hosts(
    listed: str | None, hostfile: Path | None, include: str | None, exclude: str | None, count: int
) -> list[Host]:
    """`listed`, `include` and `exclude` are names between commas. A `count` below 1 takes them all."""
    if not listed and not hostfile:
        if include or exclude or count > 1:
            raise InputError("--include, --exclude and --num_nodes choose among hosts. Add --hostfile.")
        return [Host(LOOPBACK, True)]

    from llm_quant.compat import import_colossalai_quietly

    import_colossalai_quietly()
    with contextlib.redirect_stderr(io.StringIO()):  # "No CUDA runtime is found", on a login node
        from colossalai.cli.launcher.run import parse_device_filter

    pool = _read_hostfile(hostfile) if hostfile else _pool(str(listed).strip().split(","), "--host")
    source, names = hostfile or "--host", [host.hostname for host in pool]
    for name in filter(None, (include or exclude or "").split(",")):
        if name not in names:
            raise InputError(f"{name} is not in {source}.{did_you_mean(name, names)}")
    include, exclude = (_without_repeats(each) for each in (include, exclude))
    hosts = [Host(host.hostname, host.is_local_host) for host in parse_device_filter(pool, include, exclude)]
    if len(hosts) < max(count, 1):
        raise InputError(
            f"The job needs {counted(max(count, 1), 'host')}, and {source} leaves it {len(hosts)}."
        )
    return hosts[:count] if count > 0 else hosts


def meeting_address(hosts: list[Host]) -> str:
    """The first host, by a name that the others can use."""
    if len(hosts) == 1 or all(host.is_local for host in hosts):
        return LOOPBACK
    return socket.gethostname() if hosts[0].name in ("localhost", LOOPBACK, "0.0.0.0") else hosts[0].name


def _without_repeats(names: str | None) -> str | None:
    return ",".join(dict.fromkeys(filter(None, (names or "").split(",")))) or None


def _read_hostfile(path: Path) -> Any:
    from colossalai.cli.launcher.run import fetch_hostfile

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return fetch_hostfile(str(path), None)
        except SystemExit:  # how it refuses a file, after printing why
            raise InputError(f"{path}: {printed.getvalue().removeprefix('Error: ').strip()}.") from None
        except (socket.gaierror, UnicodeError):  # which does not say of what host
            _pool([line.strip() for line in path.read_text(errors="replace").splitlines()], str(path))
            raise
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _pool(names: list[str], source: str) -> Any:
    from colossalai.cli.launcher.hostinfo import HostInfo, HostInfoList

    pool = HostInfoList()
    for name in filter(None, names):
        if pool.has(name):
            raise InputError(f"{source} names {name} twice. --nproc_per_node gives a host several ranks.")
        try:
            pool.append(HostInfo(name))
        except (socket.gaierror, UnicodeError):
            raise InputError(
                f"{source}: no address is known for the host {name!r}. Give only host names or addresses."
            ) from None
    return pool
