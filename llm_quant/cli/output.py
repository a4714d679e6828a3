"""Messages and tables. They hold users' text, so none passes through rich's markup."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from llm_quant.errors import InputError
from logging_hooks.redaction import scrub

_WAIT_FOR_FIRST_RANK_SECONDS = 5.0
_PROGRESS_SECONDS = 30.0
_WAIT_FOR_STORE = timedelta(seconds=20)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, which could move the cursor, and characters that the locale lacks."""
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(printable(text), flush=True)


def print_notice(text: str) -> None:
    print(printable(scrub(text)), file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    print_notice(f"llm-quant: {text}")


def new_console(log_width: int = 300, quiet: bool = False) -> Console:
    """A console without markup. `log_width` is its width where the output is no terminal."""
    console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = log_width
    return console


def new_table(columns: Sequence[str] = (), numeric: Collection[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    return table


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal. Yields a function to call with the amount just done."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        yield functools.partial(progress.advance, progress.add_task(label, total=total))


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Like `progress_bar`, for work that may take hours: a log gets a line now and then."""
    say(label)
    done, said_at, is_log = 0, time.monotonic(), not Console(stderr=True).is_terminal

    def advance(amount: int) -> None:
        nonlocal done, said_at
        done += amount
        advance_bar(amount)
        if is_log and time.monotonic() - said_at >= _PROGRESS_SECONDS:
            say(f"{label}: {done:,} of {total:,}")
            said_at = time.monotonic()

    with progress_bar("", total) as advance_bar:
        yield advance


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count / 2**10:,.1f} KiB"


def print_error_once(text: str) -> None:
    """Print an error unless torchrun's store shows that another rank has: every rank meets the same typo."""
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.getenv("WORLD_SIZE", "1") == "1":
        return print_error(text)

    from torch.distributed import TCPStore

    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    key = f"llm-quant/said/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{digest}"
    try:
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_WAIT_FOR_STORE)
        if store.add(key, 1) > 1:
            return store.wait([f"{key}/done"])  # or this rank's exit would end the speaker first
    except (RuntimeError, KeyError, ValueError):
        return print_error(text)
    print_error(text)
    with contextlib.suppress(RuntimeError):
        store.set(f"{key}/done", "")


@contextlib.contextmanager
def one_message_a_node(local_rank: int | None) -> Iterator[None]:
    """Delay an `InputError`. If the node's first rank has it too, the launcher ends this one meanwhile."""
    try:
        yield
    except InputError:
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS if local_rank else 0)
        raise
