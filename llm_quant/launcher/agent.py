"""torchrun, without its reports: the ranks give their own messages, and their supervisors their exit codes.

Its arguments are a `Node`'s private folder, a socket that the node closes to end it, and torchrun's flags.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import time

import psutil

from llm_quant.errors import InputError, RunError, first_line
from llm_quant.signals import ENDINGS, WARNINGS
from llm_quant.streams import shield_streams


def main(private: str, lifeline: str, *flags: str) -> int:
    # On a signal, torchrun would leave the ranks 30 s to save, and then kill them.
    signal.pthread_sigmask(signal.SIG_BLOCK, [*ENDINGS, *WARNINGS])
    threading.Thread(target=_end_with_node, args=(private, int(lifeline)), daemon=True).start()
    shield_streams()
    logging.disable()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    parser = torchrun.get_args_parser()
    parser.exit_on_error = False
    try:
        arguments, unknown = parser.parse_known_args(flags)
        if unknown:
            raise ValueError(f"torchrun has no option {unknown[0]}")
    except Exception as error:
        print(f"llm-quant: --extra_launch_args: {first_line(error)}.", file=sys.stderr)
        return InputError.exit_code
    try:
        torchrun.run(arguments)
    except ChildFailedError:
        return RunError.exit_code
    except Exception as error:
        print(f"llm-quant: torchrun could not start the ranks: {first_line(error)}", file=sys.stderr)
        return RunError.exit_code
    return 0


def _end_with_node(private: str, lifeline: int) -> None:
    """Exit once the node has hung up and the ranks have ended. torchrun would wait on for the other hosts."""
    os.read(lifeline, 1)
    while psutil.Process().children():
        time.sleep(0.1)
    shutil.rmtree(private, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
