"""The ranks of one job on another host, reached as `colossalai run` reaches it: through fabric."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import fabric
from paramiko import SSHException
from paramiko.hostkeys import HostKeyEntry, HostKeys, InvalidHostKey

from llm_quant.errors import InputError, RunError, first_line
from llm_quant.launcher import remote
from llm_quant.launcher.node import KILLED, module_path
from llm_quant.launcher.supervisor import Order

_CONNECT_SECONDS = 60
_KEEPALIVE_SECONDS = 30
_TO_START_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE")
_BROKEN = (OSError, EOFError, SSHException)


class RemoteNode:
    """A `Node` on another host. Creating it logs in and reserves `port` there."""

    def __init__(self, host: str, ssh_port: int | None, port: int) -> None:
        logging.getLogger("paramiko").addHandler(logging.NullHandler())  # it raises what it logs
        self._host, self._is_killed = host, False
        self._connection = fabric.Connection(host, port=ssh_port, connect_timeout=_CONNECT_SECONDS)
        try:
            _add_known_hosts(self._connection.client.get_host_keys())
            self._channel = self._connection.create_session()
            self._connection.transport.set_keepalive(_KEEPALIVE_SECONDS)
            self._channel.exec_command(_remote_command(port))
            self.port = self._await_port()
        except _BROKEN as error:
            raise RunError(
                f"Could not log in to {host}: {first_line(error).rstrip('.')}. "
                f"Check that `ssh {host}` works without a password."
            ) from None

    def start(self, order: Order) -> None:
        self._relays = [
            threading.Thread(target=_relay, args=pair, daemon=True)
            for pair in ((self._channel.recv, sys.stdout), (self._channel.recv_stderr, sys.stderr))
        ]
        for relay in self._relays:
            relay.start()
        self._write(json.dumps(dataclasses.asdict(order)))

    def poll(self) -> int | None:
        if self._is_killed:
            return KILLED  # the host may be gone, and never answer
        if not self._channel.exit_status_ready() or any(relay.is_alive() for relay in self._relays):
            return None
        if (code := self._channel.recv_exit_status()) < 0:
            print(f"llm-quant: The connection to {self._host} was lost.", file=sys.stderr)
            return RunError.exit_code
        return code

    def send(self, number: int) -> None:
        self._write(str(int(number)))
        self._is_killed |= number == signal.SIGKILL

    def close(self) -> None:
        self._connection.close()

    def _write(self, line: str) -> None:
        with contextlib.suppress(*_BROKEN):  # `poll` reports it
            self._channel.sendall(f"{line}\n".encode())

    def _await_port(self) -> int:
        for line in self._channel.makefile("rb"):  # the login may print lines of its own
            _, is_ready, port = line.decode(errors="replace").partition(remote.READY)
            if is_ready:
                return int(port)
        said = self._channel.makefile_stderr("rb").read().decode(errors="replace").strip()
        last_line = said.rpartition("\n")[2]
        if self._channel.recv_exit_status() == InputError.exit_code:
            raise InputError(last_line.removeprefix("llm-quant: "))
        raise RunError(f"{self._host} cannot start llm-quant with {sys.executable}: {last_line}")


def _add_known_hosts(keys: HostKeys) -> None:
    """Load `known_hosts`: fabric trusts any host, and one whose key changed must not get the environment.

    paramiko's own reader gives up at a line that it does not know, such as `@cert-authority`.
    """
    file = Path("~/.ssh/known_hosts").expanduser()
    for line in file.read_text(errors="replace").splitlines() if file.is_file() else ():
        with contextlib.suppress(InvalidHostKey, SSHException, ValueError):
            if entry := HostKeyEntry.from_line(line):
                for name in entry.hostnames:
                    keys.add(name, entry.key.get_name(), entry.key)


def _remote_command(port: int) -> str:
    """The command that ssh runs. Every user of that host can read it, so it holds only paths."""
    paths = [f"{name}={os.environ[name]}" for name in _TO_START_PYTHON if name in os.environ]
    python = [sys.executable, "-m", remote.__name__, str(port)]
    return shlex.join(["exec", "env", f"PYTHONPATH={module_path()}", *paths, *python])


def _relay(receive: Callable[[int], bytes], stream: TextIO) -> None:
    while chunk := receive(1 << 16):
        stream.buffer.write(chunk)
        stream.buffer.flush()
