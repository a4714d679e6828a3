"""A `quantization_schedule` setting: the values that take the place of `quantization` as a run goes on."""

from collections.abc import Mapping
from typing import Any

from llm_quant.errors import InputError
from llm_quant.precision.recipes.choices import Choice, parse_quantization

# By the step after which each applies, or for a float, by that share of the run.
QuantizationSchedule = dict[float, dict[str, Choice]]

_EXAMPLE = "such as {0.85: dict(decoder=None)}"


def parse_schedule(schedule: Any) -> QuantizationSchedule:
    if schedule is None:
        return {}
    if not isinstance(schedule, Mapping):
        raise InputError(
            f"quantization_schedule = {schedule!r}: expected a dict, {_EXAMPLE}, with names in quotes."
        )
    parsed = {}
    for when, value in schedule.items():
        if not ((type(when) is int and when >= 1) or (type(when) is float and 0 < when < 1)):
            raise InputError(
                f"quantization_schedule has the key {when!r}. Use a whole step from 1 on, or a share of the "
                f"run between 0 and 1, {_EXAMPLE}."
            )
        try:
            parsed[when] = parse_quantization(value)
        except InputError as error:
            raise in_entry(when, error) from None
    return dict(sorted(parsed.items()))


def in_entry(when: float, error: InputError) -> InputError:
    """Reword an error about `quantization`, so that it names the schedule's entry instead."""
    return InputError(f"quantization_schedule[{when}]{str(error).removeprefix('quantization')}")
