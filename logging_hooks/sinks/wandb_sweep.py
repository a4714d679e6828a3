"""The values that `wandb agent` chose for this process.

The agent names their file in WANDB_SWEEP_PARAM_PATH, and `wandb.init` shows them over any config that it is
given, whether or not the program has read them.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

VARIABLE = "WANDB_SWEEP_PARAM_PATH"
_applied_file: str | None = None


def sweep_values() -> dict[str, Any]:
    """Return the agent's values, or {} outside an agent. A bad file raises OSError or ValueError."""
    if not (path := os.environ.get(VARIABLE)):
        return {}
    import yaml  # here, since every command imports this module

    try:
        entries = yaml.safe_load(Path(path).read_bytes())
        return {key: entry["value"] for key, entry in entries.items() if key != "wandb_version"}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise ValueError("it is not what `wandb agent` writes") from None


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values by dotted key, since W&B merges a nested parameter into the config's dict."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def mark_applied() -> None:
    """Note that the program has applied the values itself, perhaps under other spellings."""
    global _applied_file
    _applied_file = os.environ.get(VARIABLE)


def check_applied(config: Mapping[str, Any]) -> None:
    """Raise ValueError if W&B would show a value that `config` does not have."""
    if os.environ.get(VARIABLE) == _applied_file:
        return
    own = dict(flattened(config))
    swept = flattened(sweep_values())
    if missed := [key for key, value in swept if key not in own or not _agree(own[key], value)]:
        raise ValueError(
            f"The W&B sweep sets {', '.join(missed)}, and this run's config has other values or none. Apply "
            "the sweep's values and pass them in WandBHook(config=...), or call wandb.init() first and read "
            "them from wandb.config."
        )


def _agree(own: Any, swept: Any) -> bool:
    """Compare a config's value with the sweep's. YAML has no tuples or dtypes, and reads 1e-3 as text."""
    if isinstance(own, list | tuple) and isinstance(swept, list):
        return len(own) == len(swept) and all(map(_agree, own, swept))
    try:
        return float(own) == float(swept)
    except (TypeError, ValueError):
        return str(getattr(own, "__name__", own)).removeprefix("torch.") == str(swept).removeprefix("torch.")
