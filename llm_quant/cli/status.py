"""Show each run of a sweep: its state, step and loss, and why it failed."""

import argparse
import contextlib
import dataclasses
import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from llm_quant.cli.output import new_console, new_table, printable
from llm_quant.errors import counted
from llm_quant.experiments.sweep.status import Status, read_status

_STYLES = {  # in the order in which the states are counted
    **dict(finished="green", imported="green", diverged="magenta", failed="red", stopped="yellow"),
    **dict(running="cyan", queued="blue", pending="dim"),
}
_REDRAW_SECONDS = 0.5
_REPRINT_SECONDS = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep, a run, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    points = read_status(arguments.folder)
    if arguments.json:
        rows = [{key: v for key, v in dataclasses.asdict(each).items() if v is not None} for each in points]
        new_console().out(json.dumps({"counts": _count_states(points), "points": rows}, indent=1))
    else:
        print_status(new_console(), points)
    return 0


def _count_states(points: Collection[Status]) -> dict[str, int]:
    counts = Counter(point.state for point in points)
    return {state: counts[state] for state in _STYLES if counts[state]}


def print_status(console: Console, points: Collection[Status]) -> None:
    console.print(_table(points))
    for point in points:
        if point.state != "queued" and (point.cause or point.state == "failed"):
            log = f"\n  log: {point.log}" if point.log else ""
            cause = printable(f": {point.cause or point.state}{log}")
            console.print(Text.assemble((printable(point.name), _STYLES[point.state]), cause), soft_wrap=True)
    console.print(_totals(points))


@contextlib.contextmanager
def progress(
    console: Console, points: Collection[Status], read: Callable[[str], Status]
) -> Iterator[Callable[[list[str]], None]]:
    """Yield a function to call with the runs under way. It redraws a table, or in a log prints lines."""
    latest = {point.name: point for point in points}
    before: list[str] = []
    drawn_at = 0.0
    live = Live(console=console, auto_refresh=False, transient=True)
    is_live = console.is_terminal and not console.is_dumb_terminal
    interval = _REDRAW_SECONDS if is_live else _REPRINT_SECONDS

    def watch(running: list[str]) -> None:
        nonlocal before, drawn_at
        if running == before and time.monotonic() - drawn_at < interval:
            return
        for name in dict.fromkeys([*before, *running]):
            latest[name] = point = read(name)
            if not is_live and (running == before or (name in before) != (name in running)):
                console.print(printable(f"{name}: {point.state} at step {_step(point)}"), soft_wrap=True)
        before, drawn_at = running, time.monotonic()
        if is_live:
            room = max(console.height - 7, 1)
            first = list(latest).index(running[0]) - room // 2 if running else 0
            first = max(0, min(first, len(latest) - room))
            shown = list(latest.values())[first : first + room]
            live.update(Group(_table(shown), _totals(latest.values())), refresh=True)

    with live if is_live else contextlib.nullcontext():
        yield watch


def _table(points: Collection[Status]) -> Table:
    columns = ["run", "state", "step", "loss", "val loss"]
    if any(point.job for point in points):
        columns.append("job")
    table = new_table(columns, numeric=columns[2:])
    for point in points:
        reason = f" ({point.cause})" if point.state == "queued" and point.cause else ""
        state = Text(printable(point.state + reason), _STYLES[point.state])
        cells = (printable(point.name), state, _step(point), _loss(point.loss), _val_loss(point), point.job)
        table.add_row(*cells[: len(columns)])
    return table


def _step(point: Status) -> str:
    return f"{point.step:,}/{point.steps:,}"


def _loss(loss: float | str | None) -> str:
    return "" if loss is None else f"{float(loss):.5g}"


def _val_loss(point: Status) -> str:
    if point.val_loss is None or point.val_step in (None, point.step):
        return _loss(point.val_loss)
    return f"{_loss(point.val_loss)} (step {point.val_step:,})"


def _totals(points: Collection[Status]) -> Text:
    parts = [Text(f"{count:,} {state}", _STYLES[state]) for state, count in _count_states(points).items()]
    return Text(f"{counted(len(points), 'run')}: ") + Text(", ").join(parts)
