"""The parent of one rank. It gets the rank's command and signals from a `Node`, and reports its exit code.

Its argument is the folder of the node's socket. The rank saves and stops when the node hangs up, or dies.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Client, Connection

from llm_quant.errors import STOPPED
from llm_quant.signals import stop_signals

SOCKET = "socket"
_FOR_THE_LAUNCHER = ("PYTHONPATH", "TORCH_CPP_LOG_LEVEL")
SAVE_SECONDS = 300.0
_PR_SET_PDEATHSIG = 1


def shell_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def main(folder: str) -> int:
    try:
        node = Client(f"{folder}/{SOCKET}", "AF_UNIX")
        node.send(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        order = node.recv()
    except (OSError, EOFError):
        return 0  # the job was stopped while it was starting
    rank = subprocess.Popen(
        order.command, env=_environment(order.environment), start_new_session=True, preexec_fn=prepare_rank
    )
    for number in stop_signals():  # from torchrun, or from a scheduler that signals every process
        signal.signal(number, lambda number, frame: rank.send_signal(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    threading.Thread(target=_obey, args=(node, rank), daemon=True).start()
    code = shell_code(rank.wait())
    if code:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)  # what it had no time to end itself
    with contextlib.suppress(OSError):
        node.send(code)
    return int(code not in (0, STOPPED))  # on a failure, torchrun ends the other ranks


def _environment(given: dict[str, str]) -> dict[str, str]:
    """The user's, with what torchrun gives its workers."""
    own = {name: value for name, value in os.environ.items() if name not in _FOR_THE_LAUNCHER}
    if int(own.get("LOCAL_WORLD_SIZE", 1)) > 1:
        own.setdefault("OMP_NUM_THREADS", "1")
    return {**given, **own}


def prepare_rank() -> None:
    """It hears the signals that the agent blocks, and cannot outlive this process."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _obey(node: Connection, rank: subprocess.Popen) -> None:
    with contextlib.suppress(OSError, EOFError):
        while True:
            rank.send_signal(node.recv())
    rank.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        rank.wait(SAVE_SECONDS)
    rank.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
