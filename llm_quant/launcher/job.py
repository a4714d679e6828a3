"""One job on all its hosts, from the start of its ranks to one exit code."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llm_quant.errors import STOPPED
from llm_quant.launcher.hosts import Host, meeting_address
from llm_quant.launcher.node import POLL_SECONDS, Node, Order, decisive_code, without_placement
from llm_quant.launcher.ports import reserved_port
from llm_quant.signals import SignalRelay

_AGREED_PORT = 29500  # torchrun's and ColossalAI's default
_CLOSING_SECONDS = 60.0  # for the other hosts, once one has failed


class Ranks(Protocol):
    def poll(self) -> int | None: ...
    def send(self, number: int) -> None: ...


@dataclass(frozen=True)
class Job:
    command: list[str]
    hosts: list[Host]
    ranks_per_host: int
    address: str | None
    port: int | None
    ssh_port: int | None
    options: dict[str, str]  # more of torchrun's, by name. A switch has an empty value

    def run(self) -> int:
        with contextlib.ExitStack() as held:
            # With these, launchers started elsewhere join in, and cannot learn of a port chosen here.
            is_joined = self.options.keys() & {"nnodes", "node_rank"}
            port = self.port or (_AGREED_PORT if is_joined else 0)
            remotes = {}
            for index, host in enumerate(self.hosts):  # all are reached before any rank starts
                serves = index == 0 and not is_joined
                if not host.is_local:
                    from llm_quant.launcher.ssh import RemoteNode

                    remotes[index] = RemoteNode(host.name, self.ssh_port, port if serves else 0)
                    held.callback(remotes[index].close)
                if serves:
                    port = held.enter_context(reserved_port(port)) if host.is_local else remotes[index].port

            signals = held.enter_context(SignalRelay())
            for index, remote in remotes.items():
                remote.start(self._order(index, port))
            nodes = [remotes.get(index) or Node(self._order(index, port)) for index in range(len(self.hosts))]
            return _supervise(nodes, signals)

    def _order(self, index: int, port: int) -> Order:
        options = {
            "nproc_per_node": self.ranks_per_host,
            "nnodes": len(self.hosts),
            "node_rank": index,
            "master_addr": self.address or meeting_address(self.hosts),
            "master_port": port,
            **self.options,
        }
        flags = [f"--{name}" if value == "" else f"--{name}={value}" for name, value in options.items()]
        return Order(self.command, without_placement(os.environ), str(Path.cwd()), flags)


def _supervise(nodes: Sequence[Ranks], signals: SignalRelay) -> int:
    running, codes, deadline = list(nodes), [], math.inf
    while running:
        time.sleep(POLL_SECONDS)
        numbers = signals.take()
        for node in running.copy():
            if (code := node.poll()) is not None:
                running.remove(node)
                codes.append(code)
        if deadline == math.inf and set(codes) - {0, STOPPED}:
            numbers.append(signal.SIGTERM)
            deadline = time.monotonic() + _CLOSING_SECONDS
        if time.monotonic() > deadline:
            numbers.append(signal.SIGKILL)
        for number in numbers:
            for node in running:
                node.send(number)
    return decisive_code(codes)
