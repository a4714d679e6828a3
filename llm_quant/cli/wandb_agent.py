"""`train` under `wandb agent`: the sweep's values are overrides, and each trial has a folder of its own."""

import argparse
import os
import re
from pathlib import Path

from llm_quant.errors import InputError
from logging_hooks.sinks import wandb_sweep

_OPTIONS = ("config", "out")  # of `train` itself, which a sweep may give as parameters
_SETTING = re.compile(r"--([^\W\d]\w*(?:\.[^=]+)?=.*)", re.DOTALL)


def take_settings(arguments: argparse.Namespace, unknown: list[str]) -> list[str]:
    """Adds each `--KEY=VALUE` and the sweep's values to `arguments.overrides`. Returns the other words."""
    unknown = _take_sweep_values(arguments, unknown)
    flags = [word[2:] for word in unknown if _SETTING.fullmatch(word)]
    by_key = {each.partition("=")[0]: each for each in arguments.overrides}
    for flag in flags:
        if by_key.get(key := flag.partition("=")[0], flag) != flag:
            raise InputError(f"{key} is set by both --set and --{key}. Keep one.")
    arguments.overrides = [*arguments.overrides, *flags]
    return [word for word in unknown if not _SETTING.fullmatch(word)]


def _take_sweep_values(arguments: argparse.Namespace, unknown: list[str]) -> list[str]:
    """Add the sweep's values to `arguments`. Returns the `unknown` words but for the agent's `${args}`."""
    try:
        values = wandb_sweep.sweep_values()
    except (OSError, ValueError) as error:
        raise InputError(
            f"The W&B sweep's values in {os.environ[wandb_sweep.VARIABLE]} cannot be read: "
            f"{getattr(error, 'strerror', error)}. Every host must see that file. "
            f"Outside `wandb agent`, unset {wandb_sweep.VARIABLE}."
        ) from None
    if not values:
        return unknown
    from llm_quant.config.overrides import Override

    for option in values.keys() & _OPTIONS:
        chosen = Path(str(values.pop(option)))
        if Path(getattr(arguments, option) or chosen) != chosen:
            raise InputError(f"--{option} is set by both the command and the W&B sweep. Keep one.")
        setattr(arguments, option, chosen)
    repeats = {f"--{key}={value}" for key, value in values.items()}
    own = [word[2:] for word in unknown if word not in repeats and _SETTING.fullmatch(word)]
    given = {each.key: each.value for each in map(Override.parse, [*arguments.overrides, *own])}
    swept = [f"{key}={value}" for key, value in wandb_sweep.flattened(values)]
    for override in map(Override.parse, swept):
        if given.get(override.key, override.value) != override.value:
            raise InputError(f"{override.key} is set by both --set and the W&B sweep. Keep one.")
    arguments.overrides = [*arguments.overrides, *swept]
    wandb_sweep.mark_applied()
    return [word for word in unknown if word not in repeats]


def trial_folder(out: Path | None) -> Path | None:
    """A W&B trial's own folder in `out`. An agent gives all the same one, and none may continue another."""
    if out is None or not os.environ.get(wandb_sweep.VARIABLE):
        return out
    return out / os.environ.get("WANDB_RUN_ID", "")
