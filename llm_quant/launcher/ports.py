"""A port for the ranks to meet at."""

import contextlib
import socket
from collections.abc import Iterator

from llm_quant.errors import InputError


@contextlib.contextmanager
def reserved_port(wanted: int = 0) -> Iterator[int]:
    """An unused port, or the `wanted` one, which the kernel hands to nobody else while the block lasts.

    It is bound and not listened on, so a server that names it and sets SO_REUSEADDR, as PyTorch's does,
    can still take it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("", wanted))
        except OSError as error:
            raise InputError(
                f"Port {wanted} cannot be used on {socket.gethostname()}: {error.strerror}. "
                "Leave out --master_port, and a free one is chosen."
            ) from None
        yield holder.getsockname()[1]
