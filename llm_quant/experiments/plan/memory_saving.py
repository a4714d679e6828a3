"""The memory-saving settings that `plan` offers before it asks for more ranks."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from llm_quant.config import RunConfig
from llm_quant.experiments.plan.settings import Settings
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.run_setup.check.memory_saving import why_not_in_backward, why_not_packed

# The harm to the loss, by bits; STEP_IN_BACKWARD's is 1. Each is worse than all lower ones together.
_MOMENT_HARM = {None: 0, 8: 2, 4: 8}
_ACTIVATION_HARM = {None: 0, 8: 4, 4: 16}


class MemorySaving(NamedTuple):
    """Settings to add to a config. False and None leave the config's own."""

    step_in_backward: bool
    moment_bits: int | None
    activation_bits: int | None

    @property
    def harms(self) -> tuple[int, int, int]:
        return self.step_in_backward, _MOMENT_HARM[self.moment_bits], _ACTIVATION_HARM[self.activation_bits]

    def includes(self, other: "MemorySaving") -> bool:
        """Whether this has each of the other's settings, or a more harmful one in its place."""
        return all(ours >= theirs for ours, theirs in zip(self.harms, other.harms, strict=True))

    def apply(self, config: RunConfig) -> tuple[RunConfig, list[str]]:
        """Return the config with these settings, and the arguments of `--set` that make that change."""
        flags = []
        if self.step_in_backward:
            config = replace(config, step_in_backward=True)
            flags.append("STEP_IN_BACKWARD=True")
        if bits := self.moment_bits:
            name = f"{'Muon' if config.optimizer.sample.takes_matrices else 'AdamW'}{bits}bit"
            arguments = config.optimizer.arguments | {"eight_bit": bits == 8, "four_bit": bits == 4}
            config = replace(config, optimizer=replace(config.optimizer, name=name, arguments=arguments))
            flags.append(f"optimizer.type={name}")
        if bits := self.activation_bits:
            config = replace(config, saved_activations=BUILT_IN[f"int{bits}"])
            flags.append(f"SAVED_ACTIVATIONS=int{bits}")
        if self.moment_bits and config.optimizer.name.startswith("Adam"):  # undo AdamW's own defaults
            given = config.given & {"optimizer.weight_decay", "WEIGHT_DECAY"}
            if not given and arguments["weight_decay"] != 0.01:
                flags.append(f"optimizer.weight_decay={arguments['weight_decay']}")
            if not arguments["decoupled"]:
                flags.append("optimizer.adamw_mode=False")
        return config, flags


def combinations(config: RunConfig) -> list[MemorySaving]:
    """Return each combination that saves more than the config's own settings, the least harmful first."""
    arguments, saved = config.optimizer.arguments, config.saved_activations
    can_pack = "eight_bit" in arguments and not arguments["four_bit"]
    moments = [bits for bits in (8, 4) if can_pack and (bits == 4 or not arguments["eight_bit"])]
    activations = [bits for bits in (8, 4) if not saved or bits < saved.format.bits]
    every = itertools.product({False, not config.step_in_backward}, [None, *moments], [None, *activations])
    return sorted((MemorySaving(*each) for each in every if any(each)), key=lambda each: sum(each.harms))


def allows(config: RunConfig, settings: Settings) -> bool:
    """Whether the config's memory-saving settings work in this layout, with this checkpointing."""
    if config.step_in_backward and why_not_in_backward(config, settings.layout):
        return False
    return not (config.saved_activations and why_not_packed(settings.layout.spec, settings.checkpoint))
