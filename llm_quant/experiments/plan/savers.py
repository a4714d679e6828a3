"""The settings that save memory on the ranks that a run has, from the least harmful to the most."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from llm_quant.config import RunConfig
from llm_quant.experiments.plan.settings import Settings
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.run_setup.check.memory_saving import why_not_in_backward, why_not_packed
from llm_quant.run_setup.check.run import Setup


class Saver(NamedTuple):
    key: str
    value: Any
    harm: int  # to the loss. Each is worse than all that are lower together

    def value_for(self, config: RunConfig) -> Any:
        is_muon = self.key == "optimizer.type" and config.optimizer.sample.takes_matrices
        return self.value.replace("AdamW", "Muon") if is_muon else self.value

    def applied_to(self, config: RunConfig) -> RunConfig:
        if self.key == "STEP_IN_BACKWARD":
            return replace(config, step_in_backward=True)
        if self.key == "SAVED_ACTIVATIONS":
            return replace(config, saved_activations=BUILT_IN[self.value])
        bits = {"eight_bit": "8" in self.value, "four_bit": "4" in self.value}
        optimizer = replace(
            config.optimizer, name=self.value_for(config), arguments=config.optimizer.arguments | bits
        )
        return replace(config, optimizer=optimizer)


# In each ladder, a rung saves more than the one before.
_IN_BACKWARD = [Saver("STEP_IN_BACKWARD", True, 1)]
_MOMENTS = [
    Saver("optimizer.type", "AdamW8bit", 2),
    Saver("optimizer.type", "AdamW4bit", 8),
]
_ACTIVATIONS = [
    Saver("SAVED_ACTIVATIONS", "int8", 4),
    Saver("SAVED_ACTIVATIONS", "int4", 16),
]


def combinations(config: RunConfig) -> list[tuple[Saver, ...]]:
    """Of those that would save more than the config's own."""
    arguments, saved = config.optimizer.arguments, config.saved_activations
    is_ours = "eight_bit" in arguments and not arguments["four_bit"]
    ladders = [
        [] if config.step_in_backward else _IN_BACKWARD,
        _MOMENTS[arguments["eight_bit"] :] if is_ours else [],
        [each for each in _ACTIVATIONS if not saved or BUILT_IN[each.value].format.bits < saved.format.bits],
    ]
    every = (tuple(filter(None, each)) for each in itertools.product(*([None, *each] for each in ladders)))
    return sorted(filter(None, every), key=lambda savers: sum(each.harm for each in savers))


def includes(savers: tuple[Saver, ...], others: tuple[Saver, ...]) -> bool:
    """Whether these have each of the others, or a more harmful one in its place."""
    return all(any(ours.key == each.key and ours.harm >= each.harm for ours in savers) for each in others)


def with_savers(setup: Setup, savers: tuple[Saver, ...]) -> Setup:
    config = setup.config
    for saver in savers:
        config = saver.applied_to(config)
    return replace(setup, config=config)


def allows(setup: Setup, settings: Settings) -> bool:
    config = setup.config
    return not (config.step_in_backward and why_not_in_backward(config, settings.layout)) and not (
        config.saved_activations and why_not_packed(settings.layout.spec, settings.checkpoint)
    )


def overrides(config: RunConfig, savers: tuple[Saver, ...]) -> list[str]:
    """Another type of Adam has other defaults, which must not come with it."""
    flags = [f"{each.key}={each.value_for(config)}" for each in savers]
    if any(flag.startswith("optimizer.type=Adam") for flag in flags):
        arguments = config.optimizer.arguments
        given = config.given & {"optimizer.weight_decay", "WEIGHT_DECAY"}
        if not given and arguments["weight_decay"] != 0.01:
            flags.append(f"optimizer.weight_decay={arguments['weight_decay']}")
        if not arguments["decoupled"]:
            flags.append("optimizer.adamw_mode=False")
    return flags
