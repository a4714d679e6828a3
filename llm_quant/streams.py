"""Standard output and error that cannot fail a run.

A write raises once the terminal is closed, a reader such as `head` has gone, or the log's disk is full.
It may be ours, a library's or a user's hook's, so the error is caught below them all, at the file.
"""

import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any


class _ShieldedFile(io.FileIO):
    """A standard stream's file, which drops what cannot be written."""

    loss: OSError | None = None  # why text is missing that someone could have read
    raises_broken_pipe = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            is_hung_up = error.errno == errno.EIO and stat.S_ISCHR(os.fstat(self.fileno()).st_mode)
            if isinstance(error, ConnectionError) or is_hung_up:
                _to_null(self.fileno())  # for child processes and C code too
                if self.raises_broken_pipe and self.fileno() == 1:
                    raise BrokenPipeError from None
            elif self.loss is None:
                self.loss = error
                if self.fileno() == 1:
                    print(f"llm-quant: Standard output cannot be written: {error.strerror}.", file=sys.stderr)
            return len(data)


_files: dict[str, _ShieldedFile] = {}


def shield_streams() -> None:
    """Shield both streams for good, since Python also writes as it exits. Replaced streams are left alone."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if name in _files or stream is not getattr(sys, f"__{name}__"):
            continue
        if stream is None:  # closed from the start: the next file to be opened would get its number
            with contextlib.suppress(OSError):
                os.fstat(descriptor)
                continue
            _to_null(descriptor)
            stream = os.fdopen(descriptor, "w", closefd=False)
        with contextlib.suppress(OSError):
            stream.flush()
        _files[name] = file = _ShieldedFile(descriptor, "w", closefd=False)
        file.name = f"<{name}>"
        shielded = io.TextIOWrapper(
            file if isinstance(stream.buffer, io.FileIO) else io.BufferedWriter(file),  # as with -u
            stream.encoding,
            stream.errors,
            line_buffering=stream.line_buffering,
            write_through=stream.write_through,
        )
        setattr(sys, name, shielded)
        setattr(sys, f"__{name}__", shielded)


def is_output_lost() -> bool:
    """Whether text for standard output was dropped, other than because its reader had gone."""
    if "stdout" not in _files:
        return False
    sys.stdout.flush()
    return _files["stdout"].loss is not None


@contextlib.contextmanager
def until_pipe_closes() -> Iterator[None]:
    """End a block that only prints, quietly, once a reader such as `head` has had enough."""
    _ShieldedFile.raises_broken_pipe = True
    try:
        with contextlib.suppress(BrokenPipeError):
            yield
            sys.stdout.flush()
    finally:
        _ShieldedFile.raises_broken_pipe = False


def _to_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
