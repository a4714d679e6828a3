"""One job on all its hosts, from the start of its ranks to one exit code."""

import contextlib
import math
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llm_quant.errors import STOPPED
from llm_quant.launcher.hosts import Host, meeting_address
from llm_quant.launcher.node import POLL_SECONDS, Node, decisive_code
from llm_quant.launcher.ports import reserved_port
from llm_quant.launcher.supervisor import Order
from llm_quant.signals import SignalRelay

if TYPE_CHECKING:  # fabric is slow to import
    from llm_quant.launcher.ssh import RemoteNode

_AGREED_PORT = 29500  # torchrun's and ColossalAI's default
_CLOSING_SECONDS = 60.0  # for the other hosts, once one has failed


@dataclass(frozen=True)
class Job:
    arguments: list[str]  # Python's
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
            nodes: list[Node | RemoteNode] = []
            for index, host in enumerate(self.hosts):  # all are reached before any rank starts
                serves = index == 0 and not is_joined
                if host.is_local:
                    nodes.append(Node(stdin=None))
                    port = held.enter_context(reserved_port(port)) if serves else port
                else:
                    from llm_quant.launcher import ssh

                    nodes.append(remote := ssh.RemoteNode(host.name, self.ssh_port, port if serves else 0))
                    held.callback(remote.close)
                    port = remote.port if serves else port

            signals = held.enter_context(SignalRelay())
            for index, node in enumerate(nodes):
                node.start(self._order(index, port))
            return _await_all(nodes, signals)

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
        return Order(self.arguments, dict(os.environ), str(Path.cwd()), flags)


def _await_all(nodes: "list[Node | RemoteNode]", signals: SignalRelay) -> int:
    """Pass signals on until every host has ended. A failure on one ends the others."""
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
