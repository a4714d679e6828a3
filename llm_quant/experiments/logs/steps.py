"""Merge a log's records into one row for each step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from logging_hooks.parsing.formats import DEEPSPEED, NANOGPT, TRANSFORMERS
from logging_hooks.parsing.records import Entry
from logging_hooks.rates import WARMUP_STEPS, RateSummary
from logging_hooks.record import Record

RATES = ("step_time_s", "samples_per_sec", "tokens_per_sec", "tflops", "mfu")
MEMORY = "peak_memory_bytes"


@dataclass
class Series:
    """One tool's records of one kind. A job prints several: DeepSpeed's lines come between Megatron's."""

    tool: str
    is_by_step: bool
    rows: dict[int, Record] = field(default_factory=dict)
    last_step: int = 0
    counted: int = 0  # the rows made of records that named no step
    replaced: int = 0  # the losses that a later record of the same step overwrote

    def add(self, values: Record, interval: int) -> None:
        # A rate of 0 is how ColossalAI's hook shows a step that it did not time.
        values = {name: value for name, value in values.items() if value or name not in RATES}
        if "step" in values:
            self.last_step = values["step"] + (self.tool == NANOGPT and self.is_by_step)  # it counts from 0
        elif not self.counted or self.rows[self.last_step].keys() & values.keys() - {MEMORY}:
            self.counted += 1
            self.last_step = self.counted * interval
        row = self.rows.setdefault(self.last_step, {})
        self.replaced += "loss" in row and "loss" in values and str(row["loss"]) != str(values["loss"])
        peak = {MEMORY: max(row[MEMORY], values[MEMORY])} if MEMORY in row and MEMORY in values else {}
        row.update(values, **peak, step=self.last_step)

    def column(self, metric: str) -> list[float]:
        return [row[metric] for _, row in sorted(self.rows.items()) if metric in row]

    def rates(self) -> Record:
        """Return the mean rates, as total work over total time. All rows count for equally many steps."""
        timed = [row for _, row in sorted(self.rows.items()) if row.keys() & RATES]
        if self.tool == TRANSFORMERS:  # each of its rates is already a mean since the start
            timed = timed[-1:]
        summary = RateSummary(WARMUP_STEPS if self.is_by_step else 0)
        for row in timed:
            summary.add(row)
        return summary.result()

    def priority(self) -> tuple[bool, bool, bool, int]:
        """The key that picks the main series. DeepSpeed's yields to the tool that it runs under."""
        losses = len(self.column("loss"))
        return losses > 0, self.is_by_step, self.tool != DEEPSPEED, losses or len(self.rows)


class Steps(NamedTuple):
    """A log's main series, and a summary whose gaps the other series fill."""

    main: Series
    summary: Record
    tools: dict[str, str]  # by cost in the summary, the tool that gave it


def collect_steps(entries: Iterable[Entry], interval: int = 1) -> Steps | None:
    """Merge the entries by step. Records that name no step are taken to come every `interval` steps."""
    found: dict[tuple[str, bool], Series] = {}
    validations = []
    for tool, kind, values in entries:
        if kind != "validation":
            key = (tool, kind != "overall")
            found.setdefault(key, Series(*key)).add(values, interval)
        elif "loss" in values:
            validations.append((values, {key: series.last_step for key, series in found.items()}))
    if not found:
        return None
    main, *others = sorted(found.values(), key=Series.priority, reverse=True)
    main.rows.pop(0, None)  # before any training

    for values, latest in validations:
        # nanoGPT names the step of a validation in the record before it.
        key = (NANOGPT, False) if main.tool == NANOGPT else (main.tool, main.is_by_step)
        if step := values.get("step", latest.get(key)):
            main.rows.setdefault(step, {"step": step})["val_loss"] = values["loss"]
    summary: Record = {"steps": max(main.rows, default=0)}
    summary |= {name: column[-1] for name in ("loss", "val_loss") if (column := main.column(name))}
    tools: dict[str, str] = {}
    for series in (main, *others):  # each adds the rates that are still lacking, and a higher memory peak
        costs = {name: value for name, value in series.rates().items() if name not in tools}
        peak = max((value for value in series.column(MEMORY) if value < math.inf), default=0)
        if peak > summary.get(MEMORY, 0):
            costs[MEMORY] = peak
        summary |= costs
        tools |= dict.fromkeys(costs, series.tool)
    return Steps(main, summary, tools)
