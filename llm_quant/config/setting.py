"""How a setting is declared: its key, what it affects, and how its value is checked."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from llm_quant.values import Check

# "precision" changes both the loss and the cost, by rounding. It is what a study over several scales varies.
Changes = Literal["nothing", "cost", "loss", "precision"]
ALWAYS_STORED = object()


@dataclass(frozen=True)
class Effect:
    """What a setting affects. Resuming, branches, sweeps and `compare` all follow from this."""

    changes: Changes
    may_change: Literal["never", "in a branch", "on resuming"]  # a branch may do all that resuming may
    # The JSON value that runs behaved as before the setting existed. Every new setting needs one, and it must
    # never change: a run that lacks the setting counts as having this value.
    before: Any = ALWAYS_STORED
    # A run records the value itself, unless this names what its set-up derives from it and records instead.
    recorded_as: str | None = None
    as_written: bool = False  # whether config.json has the value only in its copy of the file, `settings`
    parts: Mapping[str, "Effect"] = field(default_factory=dict)  # a dict's keys or patterns that differ

    @property
    def is_condition(self) -> bool:
        """Whether it may change on resuming and yet has an effect, so that each segment records it."""
        return self.may_change == "on resuming" and self.changes != "nothing"


@dataclass(frozen=True)
class Setting:
    field: str  # of `RunConfig`
    key: str
    effect: Effect
    check: Check | None
    also: tuple[str, ...]  # other keys that go into the same field

    @property
    def name(self) -> str:
        """The name under which an identity, a segment or a variant has it."""
        return self.effect.recorded_as or self.key

    @property
    def stored_key(self) -> str:
        """A condition's key in config.json, or in its `settings`, and in a sweep's signature."""
        return self.key if self.effect.as_written else self.field


def setting(
    key: str, effect: Effect, check: Check | None = None, default: Any = None, also: tuple[str, ...] = ()
) -> Any:
    """Declare a field that holds a setting. Without a `check`, `read_config` must give it its value."""
    declared = {"key": key, "effect": effect, "check": check, "also": also}
    return field(default=default if check else MISSING, metadata=declared)


def settings_of(config: type) -> dict[str, Setting]:
    """Return the settings that a dataclass declares, by key."""
    declared = (Setting(each.name, **each.metadata) for each in fields(config) if each.metadata)
    return {each.key: each for each in declared}
