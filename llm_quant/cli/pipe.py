"""Standard output as a pipe."""

import contextlib
import sys
from collections.abc import Iterator

from llm_quant.streams import raising_broken_pipe


@contextlib.contextmanager
def until_pipe_closes() -> Iterator[None]:
    """Ends the block quietly once a reader such as `head` has had enough."""
    with contextlib.suppress(BrokenPipeError), raising_broken_pipe():
        yield
        sys.stdout.flush()
