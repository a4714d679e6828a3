"""Where our log goes. A module tells the user something through its own `logging.getLogger(__name__)`."""

import contextlib
import logging
from collections.abc import Callable, Iterator


class _Handler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextlib.contextmanager
def sent_to(show: Callable[[str], None], package: str = "llm_quant") -> Iterator[None]:
    """Send the package's notices and progress lines to `show`, and nowhere else, within the block."""
    logger = logging.getLogger(package)
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Handler(show)], False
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
