"""The logging interval: one row that stands for several steps."""

from collections import defaultdict

from logging_hooks.rates import WorkOverTime
from logging_hooks.record import Record


class Interval:
    """A row holds the mean loss and times since the last multiple of `steps`, and the latest of the rest.

    A validation gives a row at once, and does not restart the means.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._averaged: dict[str, list[float]] = defaultdict(list)
        self._rates = WorkOverTime()
        self._unwritten: Record = {}

    def add(self, record: Record) -> Record | None:
        """The row to write, if one is due."""
        if self.steps == 1:
            return record
        self._unwritten.update(record)
        self._rates.add(record)
        for name, value in record.items():
            if name == "loss" or (name.startswith("time/") and name.endswith("_s")):
                self._averaged[name].append(value)
        is_due = record["step"] % self.steps == 0
        row = self.flush() if is_due or "val_loss" in record else None
        if is_due:
            self._averaged.clear()
            self._rates = WorkOverTime()
        return row

    def flush(self) -> Record | None:
        """The row for the steps that no row has stood for yet."""
        row, self._unwritten = self._unwritten, {}
        means = {name: sum(values) / len(values) for name, values in self._averaged.items()}
        row.update({name: value for name, value in (means | self._rates.result()).items() if name in row})
        return row or None
