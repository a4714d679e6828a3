"""What `STORED_WEIGHTS`, `SAVED_ACTIVATIONS` and `STEP_IN_BACKWARD` cannot be combined with."""

import logging

import torch

from llm_quant.colossal.parallel.rows import why_not_in_layout
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.models.protocol import Spec
from llm_quant.precision.activations.packing import name_of
from llm_quant.precision.recipes.choices import any_learns_scales
from llm_quant.precision.weights.names import as_recipe
from llm_quant.run_setup.check.layout import Layout

logger = logging.getLogger(__name__)


def check_memory_saving(config: RunConfig, layout: Layout) -> None:
    if config.stored_weights and (reason := why_not_stored(config, layout)):
        raise InputError(f"STORED_WEIGHTS {reason}.")
    if config.saved_activations and (reason := why_not_packed(layout.spec, layout.spec.checkpoint)):
        raise InputError(f"SAVED_ACTIVATIONS {reason}.")
    if config.step_in_backward and (reason := why_not_in_backward(config, layout)):
        raise InputError(f"STEP_IN_BACKWARD {reason}.")
    if config.step_in_backward is True and goes_backward_twice(config, layout.spec):
        needs = "clip_grad_norm" if config.clip_grad_norm else "the loss scale"
        logger.warning(
            f"STEP_IN_BACKWARD goes backward twice in each step, since {needs} needs every gradient before "
            "the first update."
        )


def describe_memory_saving(config: RunConfig) -> list[str]:
    """Name the config's memory-saving settings, as the start-up lines and `plan` show them."""
    names = ["the step in backward"] if config.step_in_backward else []
    if config.lora:
        names.append(f"adapters of rank {config.lora.rank}")
    if bits := config.optimizer.sample.moment_bits:
        names.append(f"{bits}-bit {config.optimizer.sample.name}")
    if config.stored_weights:
        names.append(f"weights in {as_recipe(config.stored_weights).name}")
    if config.saved_activations:
        names.append(f"activations in {name_of(config.saved_activations)}")
    return names


def why_not_stored(config: RunConfig, layout: Layout) -> str | None:
    parallel = layout.parallel
    if reason := why_not_in_layout(parallel.tensor, parallel.pipeline, parallel.zero, layout.communication):
        return reason
    if layout.spec.cuts_itself:
        return "needs a QuantGPT or a TransformersLM as model.type, and not titans' own layers"
    if any_learns_scales(config.quantization):
        return "keeps scales that follow from the weights, so a recipe cannot learn them. Drop learn_scales"
    return None if config.lora else config.optimizer.sample.why_not_stored(config.weight_update)


def why_not_packed(spec: Spec, is_checkpointed: bool) -> str | None:
    if spec.activation_offload:
        return "would have nothing to pack: model.activation_offload moves it all to the host. Keep one"
    if is_checkpointed and (spec.skips_layers or spec.has_experts):
        return (
            "rounds a checkpointed block's input, from which this model would choose other experts or layers "
            "than in the forward pass. Unset it or model.checkpoint"
        )
    return None


def why_not_in_backward(config: RunConfig, layout: Layout) -> str | None:
    if layout.world_size > 1:
        return (
            f"is for one process, and this run has {layout}. Use zero = dict(stage=2), which also frees "
            "gradients as they arrive"
        )
    if layout.accumulation > 1:
        return (
            "keeps no gradients, so gradient_accumulation has none to add up. Raise BATCH_SIZE in its place"
        )
    if not config.optimizer.sample.steps_in_parts:
        return f"needs Adam, AdamW or Muon. {config.optimizer.name} may need all gradients at once"
    return None


def goes_backward_twice(config: RunConfig, spec: Spec) -> bool:
    is_scaled = torch.float16 in spec.dtypes or bool(config.loss_scale)
    return config.step_in_backward == "checked" or bool(config.clip_grad_norm) or is_scaled
