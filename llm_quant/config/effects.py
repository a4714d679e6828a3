"""What follows from the settings' declared effects. Runs, sweeps and `compare` ask here."""

from fnmatch import fnmatchcase
from typing import Any

from llm_quant.config.schema import NO_EFFECT, SETTINGS
from llm_quant.config.setting import ALWAYS_STORED, Changes, Effect, Setting


def effects() -> dict[str, Effect]:
    """Return every effect by its recorded name, and those of a dict's parts by dotted patterns."""
    whole = {each.name: each.effect for each in SETTINGS.values()}
    return whole | {f"{name}.{key}": part for name in whole for key, part in whole[name].parts.items()}


def effect_of(name: str) -> Effect:
    """Return the effect of a recorded name such as `model.depth`. By default a part has that of its dict."""
    known = effects()
    matching = (effect for pattern, effect in known.items() if fnmatchcase(name, pattern))
    return next(matching, known.get(name.partition(".")[0], NO_EFFECT))


def identity_settings() -> list[Setting]:
    """Return the settings that make up a run's identity, since they may not change on resuming."""
    return [each for each in SETTINGS.values() if each.effect.may_change != "on resuming"]


def condition_settings() -> list[Setting]:
    """Return the settings that may change on resuming, and that a run records by their own values."""
    changeable = (each for each in SETTINGS.values() if each.effect.may_change == "on resuming")
    return [each for each in changeable if each.effect.changes != "nothing" and not each.effect.recorded_as]


def names_changing(what: Changes) -> list[str]:
    """Return the recorded names of all that changes the "loss", or of all that changes the "cost"."""
    kinds = (what, "precision")
    return [effect.recorded_as or name for name, effect in effects().items() if effect.changes in kinds]


def defaults() -> dict[str, Any]:
    """Return, by recorded name, the value to assume for a run that was stored without it."""
    return {name: effect.before for name, effect in effects().items() if effect.before is not ALWAYS_STORED}


def without_defaults(recorded: Any, prefix: str = "") -> dict[str, Any]:
    """Drop a dict's `defaults`. That compares as filling them in does, and keeps stored hashes valid."""
    assumed = defaults().items()
    return {
        key: without_defaults(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in recorded.items()
        if (prefix + key, value) not in assumed
    }
