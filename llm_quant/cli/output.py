"""Messages and tables. They hold users' text, so none passes through rich's markup."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from llm_quant.errors import InputError
from logging_hooks.redaction import scrub

_WAIT_FOR_FIRST_RANK_SECONDS = 5.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters could move the cursor or retitle the terminal, and the locale may lack others."""
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_notice(text: str) -> None:
    print(printable(scrub(text)), file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    print_notice(f"llm-quant: {text}")


def new_console(log_width: int = 300, quiet: bool = False) -> Console:
    """`log_width` is its width where the output is no terminal."""
    console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = log_width
    return console


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count / 2**10:,.1f} KiB"


@contextlib.contextmanager
def one_message_a_node(local_rank: int | None) -> Iterator[None]:
    """Delays an `InputError`. If the node's first rank has it too, the launcher ends this one meanwhile."""
    try:
        yield
    except InputError:
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS if local_rank else 0)
        raise
