"""The sink that writes TensorBoard's event files."""

import os
import socket
import time
from pathlib import Path
from typing import Any

from logging_hooks.ranks import get_logger
from logging_hooks.record import Record, steps_before_start
from logging_hooks.sinks.base import Sink

logger = get_logger(__name__)


class TensorBoardHook(Sink):
    """Writes every number of a row as a scalar. Resuming from step N hides the steps logged after N."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, log_steps: int | None = None) -> None:
        super().__init__(log_steps=log_steps)
        self.directory = directory

    def open(self, trainer: Any) -> None:
        # Here, so that a run without this sink does not wait for the imports.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = Path(self.directory or "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names. Its own writer would leave events
        # in a thread's queue, where a kill loses steps that a checkpoint holds.
        file = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._event, self._writer = Event, RecordWriter(file.open("xb"))
        self._left_out: set[str] = set()
        self._add(file_version="brain.Event:2")
        self._add(step=steps_before_start(trainer) + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Record) -> None:
        numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
        for name in record.keys() - numbers.keys() - self._left_out:
            logger.warning(f"TensorBoard: {name} is left out, since it is not a number.")
            self._left_out.add(name)
        step = numbers.pop("step")
        values = [dict(tag=name, simple_value=value) for name, value in numbers.items()]
        self._add(step=step, summary=dict(value=values))

    def close(self, summary: Record, failed: bool) -> None:
        self._writer.close()

    def _add(self, **content: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **content).SerializeToString())
        self._writer.flush()
