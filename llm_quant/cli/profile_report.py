"""The tables of `profile`, which also end a run that had `PhaseHook` or `TraceHook`."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from llm_quant.cli.output import new_table, printable

_LABELS = {"head": "head and loss", "all_reduce": "all-reduce"}
_NOTES = {"head": "with their gradients", "all_reduce": "all waiting for other ranks"}
_RANKS_SHOWN = 4


def show_profile(console: Console, summary: dict[str, Any], device_type: str) -> None:
    if "phases" in summary:
        console.print(_phase_table(summary["phases"]))
    if summary.get("operators"):
        kind = "kernel" if device_type == "cuda" else "operator"
        console.print(_operator_table(summary["operators"], kind))
    if "slowest_rank" in (phases := summary.get("phases", {})):
        waiting = phases["wait_for_slowest_s"]
        console.print(
            f"Rank {phases['slowest_rank']} is the slowest: it works {_ms(waiting)} ms a step longer than "
            f"the others, which is {waiting / phases['step_time_s']:.0%} of a step.",
            soft_wrap=True,
        )
    if "bottleneck" in summary:
        console.print(Text(printable(summary["bottleneck"]["sentence"]), "bold"), soft_wrap=True)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.2f}"


def _table(first: str, *numbers: str) -> Table:
    """A table of labels and numbers. On a narrow terminal, rich cuts these only if no column may wrap."""
    table = new_table()
    table.add_column(first, no_wrap=True, max_width=64)
    for name in numbers:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _phase_table(phases: dict[str, Any]) -> Table:
    """The time of each part of a step, for the slowest rank and then the ranks that wait longest."""
    step, by_rank, slowest = phases["step_time_s"], phases["seconds_by_rank"], phases.get("slowest_rank")
    others = sorted(set(range(len(by_rank))) - {slowest or 0}, key=lambda i: -by_rank[i].get("all_reduce", 0))
    others = sorted(others[: _RANKS_SHOWN - 1])
    own = "ms" if slowest is None else f"(slowest)\nrank {slowest}, ms"
    table = _table("phase", own, "share", *(f"rank {rank}, ms" for rank in others))
    table.add_column(style="dim")
    columns = [phases["seconds"], *(by_rank[rank] for rank in others)]

    def add(label: str, seconds: list[float | None], note: str = "", style: str = "") -> None:
        first, *rest = ("" if each is None else _ms(each) for each in seconds)
        share = "" if seconds[0] is None else f"{seconds[0] / step:.1%}"
        table.add_row(label, first, share, *rest, Text(note, no_wrap=True), style=style)

    for name in max(columns, key=len):  # only a pipeline's last stage has the head
        add(_LABELS.get(name, name), [column.get(name) for column in columns], _NOTES.get(name, ""))
    add("sum", [sum(column.values()) for column in columns], style="bold")
    blank = [None] * len(others)
    add("step", [step, *blank], f"mean of {phases['steps']:,}, by its own clock", "bold")
    for name in ("checkpoint", "validation"):
        if f"{name}_s" in phases:
            note = Text("each, between steps", no_wrap=True)
            table.add_row(name, _ms(phases[f"{name}_s"]), "", *blank, note)
    return table


def _operator_table(operators: list[dict[str, Any]], kind: str) -> Table:
    table = _table(kind, "ms a step", "share", "calls a step")
    table.columns[0].no_wrap = False
    for each in operators:
        name = Text(printable(each["name"]), no_wrap=True)
        table.add_row(name, _ms(each["seconds"]), f"{each['share']:.1%}", f"{round(each['calls'], 1):,g}")
    return table
