"""Where our log goes. A module tells the user something through its own `logging.getLogger(__name__)`."""

import contextlib
import logging
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def sent_to(show: Callable[[str], None], package: str = "llm_quant") -> Iterator[None]:
    """Send the package's notices and progress lines to `show`, and nowhere else, within the block."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    logger = logging.getLogger(package)
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Handler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@contextlib.contextmanager
def held_back() -> Iterator[list[str]]:
    """Collect the block's notices in a list, for work that may be refused or repeated."""
    held: list[str] = []
    with sent_to(held.append):
        yield held
