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
    return [each for each in SETTINGS.values() if each.effect.is_condition and not each.effect.recorded_as]


def model_conditions(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the conditions among a model's arguments, as `model.KEY`. A flag that it lacks is off."""
    names = {key: f"model.{key}" for key, part in SETTINGS["model"].effect.parts.items() if part.is_condition}
    return {name: arguments.get(key, defaults().get(name, False)) for key, name in names.items()}


def by_recorded_name(values: dict[str, Any]) -> dict[str, Any]:
    """Gather the values that are recorded under a shared name into a list, in their declared order."""
    recorded: dict[str, Any] = {}
    for name, value in values.items():
        if shared := effect_of(name).recorded_as:
            recorded.setdefault(shared, []).append(value)
        else:
            recorded[name] = value
    return recorded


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
