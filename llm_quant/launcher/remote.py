"""What ssh starts on another host: a `Node` that takes its order, then its signals, from standard input.

Its argument is the port to reserve, 0 for any. The ranks save and stop when the connection ends.
"""

import dataclasses
import json
import os
import select
import socket
import sys
from pathlib import Path

from llm_quant.errors import STOPPED, InputError
from llm_quant.launcher.node import POLL_SECONDS, Node
from llm_quant.launcher.ports import reserved_port
from llm_quant.launcher.supervisor import Order
from llm_quant.streams import shield_streams

READY = "llm-quant is ready, with port "


def main(wanted_port: str) -> int:
    shield_streams()
    try:
        with reserved_port(int(wanted_port)) as port:
            print(f"{READY}{port}", flush=True)
            return _serve()
    except InputError as error:
        print(f"llm-quant: {error}", file=sys.stderr)
        return error.exit_code


def _serve() -> int:
    with os.fdopen(0, "rb", buffering=0) as launcher:  # unbuffered, so that `select` tells the truth
        if not (line := launcher.readline()):
            return STOPPED
        order = Order(**json.loads(line))
        if not Path(order.folder).is_dir():
            raise InputError(
                f"{socket.gethostname()} has no folder {order.folder}. Start in one that all hosts share."
            )
        node = Node()
        node.start(dataclasses.replace(order, environment={**os.environ, **order.environment}))
        while (code := node.poll()) is None:
            if select.select([launcher], [], [], POLL_SECONDS)[0]:
                if not (line := launcher.readline()):
                    return STOPPED  # the supervisors see this process end, and stop their ranks
                node.send(int(line))
        return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
