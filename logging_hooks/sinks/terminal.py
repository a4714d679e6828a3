"""The sink that shows progress: a live display on a terminal, plain lines in a log."""

from time import monotonic
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from logging_hooks.record import SINK, Record
from logging_hooks.sinks.base import Sink

REDRAW_SECONDS = 0.2
LINE_SECONDS = 5.0


class TerminalHook(Sink):
    """Shows step, loss, validation loss, rate, TFLOP/s, peak memory and time left on a rich `console`.

    With `log_steps` it prints a line for each interval: above the live display, or as the log's only lines.
    """

    def __init__(self, console: Console | None = None, log_steps: int | None = None) -> None:
        # After the other sinks, which print their notices before the display appears.
        super().__init__(SINK + 1, log_steps)
        self.console: Any = console

    def open(self, trainer: Any) -> None:
        self.console = self.console or Console()
        self._total: int | None = trainer.max_steps or trainer.max_epochs * trainer.steps_per_epoch or None
        self._first: tuple[int, float] | None = None  # a step, and when it ended
        self._validated: Record = {}  # the latest record with a validation
        self._unshown: Record | None = None
        self._shown_at = -float("inf")
        self._live = None
        if self.console.is_terminal and not self.console.is_dumb_terminal:
            # Redrawn from `see_step`: a refresh thread would compete with training for the interpreter.
            self._live = Live(Text("starting", "dim"), console=self.console, auto_refresh=False)
            self._live.start(refresh=True)

    def see_step(self, record: Record) -> None:
        self._first = self._first or (record["step"], monotonic())
        if self.log_steps and not self._live:
            return
        self._validated = record if "val_loss" in record else self._validated
        self._unshown = record
        due = monotonic() - self._shown_at >= (REDRAW_SECONDS if self._live else LINE_SECONDS)
        if due or "val_loss" in record or record["step"] == self._total:
            self._show(record)

    def write(self, record: Record) -> None:
        if self.log_steps:
            self._print(record)

    def close(self, summary: Record, failed: bool) -> None:
        if self._unshown:
            self._show(self._unshown)
        if self._live:
            self._live.stop()

    def _show(self, record: Record) -> None:
        self._unshown, self._shown_at = None, monotonic()
        if self._live:
            self._live.update(self._display(record), refresh=True)
        else:
            self._print(record)

    def _display(self, record: Record) -> RenderableType:
        bar = Table.grid(padding=(0, 2), expand=True)
        bar.add_column(no_wrap=True, style="bold")
        bar.add_column(ratio=1)
        bar.add_column(no_wrap=True, style="cyan")
        bar.add_row(self._position(record), ProgressBar(self._total, record["step"]), self._time_left(record))
        return Group(bar, Text("   ".join(_figures(record, self._validated))))

    def _print(self, record: Record) -> None:
        # A validation's loss takes the place of the time left, which keeps the line near 80 columns.
        left = "" if "val_loss" in record else self._time_left(record)
        parts = [self._position(record), *_figures(record, record), left]
        self.console.print(Text("  ".join(filter(None, parts))), soft_wrap=True)

    def _position(self, record: Record) -> str:
        if self._total is None:
            return f"step {record['step']}"
        return f"step {record['step']:>{len(str(self._total))}}/{self._total}"

    def _time_left(self, record: Record) -> str:
        """Estimate the time left from the wall-clock pace so far, which includes validation and saving."""
        if self._first is None or self._total is None or not self._first[0] < record["step"] < self._total:
            return ""
        step, time = self._first
        seconds = (monotonic() - time) / (record["step"] - step) * (self._total - record["step"])
        return f"{_duration(seconds)} left"


def _figures(record: Record, validated: Record) -> list[str]:
    figures = []
    if "loss" in record:
        figures.append(f"loss {record['loss']:#.4g}")
    for name, label in (("val_loss", "val"), ("val_kl", "val KL")):
        if name in validated:
            figures.append(f"{label} {validated[name]:#.4g}")
    if "tokens_per_sec" in record:
        figures.append(f"{_rate(record['tokens_per_sec'])} tok/s")
    elif "samples_per_sec" in record:
        figures.append(f"{_rate(record['samples_per_sec'])} samples/s")
    if "tflops" in record:
        tflops = record["tflops"]
        figures.append(f"{tflops:.3f} TFLOP/s" if tflops < 1 else f"{_rate(tflops)} TFLOP/s")
    if "peak_memory_bytes" in record:
        figures.append(f"{record['peak_memory_bytes'] / 2**30:.2f} GiB")
    return figures


def _rate(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
