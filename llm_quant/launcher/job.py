"""One job on all its hosts, from the start of its ranks to one exit code."""

import contextlib
import math
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from llm_quant.errors import STOPPED
from llm_quant.launcher.hosts import Hosts, meeting_address
from llm_quant.launcher.node import POLL_SECONDS, Node, decisive_code
from llm_quant.launcher.ports import reserved_port
from llm_quant.launcher.supervisor import Order
from llm_quant.signals import SignalRelay

if TYPE_CHECKING:  # fabric is slow to import
    from llm_quant.launcher.ssh import RemoteNode

_AGREED_PORT = 29500  # torchrun's and ColossalAI's default
_CLOSING_SECONDS = 60.0  # for the other hosts, once one has failed


def run_job(
    arguments: list[str], hosts: Hosts, port: int | None, ssh_port: int | None, options: dict[str, str]
) -> int:
    """Run Python with `arguments` on every rank. `options` are torchrun's, with "" as a switch's value."""
    with contextlib.ExitStack() as held:
        # With these, launchers started elsewhere join in, and cannot learn of a port chosen here.
        is_joined = options.keys() & {"nnodes", "node_rank"}
        port = port or (_AGREED_PORT if is_joined else 0)
        nodes: list[Node | RemoteNode] = []
        for host, is_local in hosts.items():  # all are reached before any rank starts
            serves = not nodes and not is_joined
            if is_local:
                nodes.append(Node(stdin=None))
                port = held.enter_context(reserved_port(port)) if serves else port
            else:
                from llm_quant.launcher import ssh

                nodes.append(remote := ssh.RemoteNode(host, ssh_port, port if serves else 0))
                held.callback(remote.close)
                port = remote.port if serves else port

        signals = held.enter_context(SignalRelay())
        meeting = {"nnodes": len(hosts), "master_addr": meeting_address(hosts), "master_port": port}
        for index, node in enumerate(nodes):
            own = {**meeting, "node_rank": index, **options}
            flags = [f"--{name}" if value == "" else f"--{name}={value}" for name, value in own.items()]
            node.start(Order(arguments, dict(os.environ), str(Path.cwd()), flags))
        return _await_all(nodes, signals)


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
