"""Rates over several steps. Each is total work over total time, so a stall counts in full."""

import math
from collections import Counter
from statistics import median

from logging_hooks.record import RATES, Record

WARMUP_STEPS = 3  # after each start or change of precision: they compile, allocate and fill caches
_EXACT_STEPS = 1000  # later times are kept to four digits, so that a long run holds no more than a short one


class WorkOverTime:
    """Accumulates steps into their overall rates and their mean `step_time_s`."""

    def __init__(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        # Work is counted in samples. `_time` is how long they took, in each rate's own unit.
        self._work = dict.fromkeys(RATES, 0.0)
        self._time = dict.fromkeys(RATES, 0.0)

    def add(self, record: Record) -> None:
        seconds, per_second = _measured(record, "step_time_s"), _measured(record, "samples_per_sec")
        if seconds:
            self._steps += 1
            self._seconds += seconds
        samples = seconds * per_second if seconds and per_second else 1  # if unknown, steps count alike
        for name in RATES:
            if rate := _measured(record, name):
                self._work[name] += samples
                self._time[name] += samples / rate

    def result(self) -> Record:
        mean = {"step_time_s": self._seconds / self._steps} if self._steps else {}
        return mean | {name: self._work[name] / time for name, time in self._time.items() if time}


class RateSummary:
    """Summarizes a run's records, given in order, as rates, `step_time_s` and `median_step_time_s`.

    It leaves out the warm-up steps of each segment and precision phase, if the run can spare them.
    """

    def __init__(self, warmup_steps: int = WARMUP_STEPS) -> None:
        # By a step's position in its segment or phase. The last entry takes all steps after the warm-up.
        self._rates = [WorkOverTime() for _ in range(warmup_steps + 1)]
        self._times = [Counter[float]() for _ in range(warmup_steps + 1)]
        self._position = self._steps = 0
        self._phase = None

    def add(self, record: Record) -> None:
        if "resumed_from" in record or record.get("stage") != self._phase:
            self._position, self._phase = 0, record.get("stage")
        self._steps += 1
        self._rates[self._position].add(record)
        if seconds := _measured(record, "step_time_s"):
            kept = seconds if self._steps <= _EXACT_STEPS else float(f"{seconds:.4g}")
            self._times[self._position][kept] += 1
        self._position = min(self._position + 1, len(self._rates) - 1)

    def result(self) -> Record:
        result: Record = {}
        for rates, times in zip(self._rates, self._times, strict=True):  # later positions replace earlier
            result |= rates.result()
            if times:
                result["median_step_time_s"] = median(times.elements())
        return result


def _measured(record: Record, name: str) -> float | None:
    value = record.get(name)
    return value if isinstance(value, int | float) and 0 < value < math.inf else None
