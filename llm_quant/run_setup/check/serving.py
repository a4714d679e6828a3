"""Refuse a run that trains for a server which could not then take its model."""

import dataclasses
import logging

from llm_quant.checkpoints.codes import served_recipes
from llm_quant.config import RunConfig
from llm_quant.data import Tokenizer
from llm_quant.errors import InputError
from llm_quant.models.protocol import Spec
from llm_quant.precision import Recipe
from llm_quant.precision.recipes.choices import Choice
from llm_quant.precision.weights.grid import holds
from llm_quant.precision.weights.names import as_recipe
from llm_quant.run_setup.check.skeleton import training_skeleton
from llm_quant.serving.formats import COMPRESSED_TENSORS
from llm_quant.serving.refusals import refusal
from llm_quant.serving.tensors import to_served

logger = logging.getLogger(__name__)


def check_servable(quantization: dict[str, Choice], spec: Spec, tokenizer: Tokenizer, window: int) -> None:
    """Refuse the recipes of a run's last phase, unless a format that they name holds the whole model."""
    recipes = [each for each in quantization.values() if isinstance(each, Recipe)]
    names = {each.server: each.name.partition("(")[0] for each in recipes if each.server}
    reasons = []
    for server, name in names.items():
        if (reason := _refusal(quantization, spec, tokenizer, window, server)) is None:
            return
        reasons.append(
            f"quantization: {name} is for {server}, which cannot hold this model: {reason} "
            f'To train on its grid without serving, use dict(type="{name}", server=None).'
        )
    if reasons:
        raise InputError(reasons[0])


def warn_if_codes_cannot_be_served(config: RunConfig, spec: Spec, tokenizer: Tokenizer) -> None:
    """Warn if STORED_WEIGHTS names a server's grid that it could not take. It saves the memory even so."""
    if config.stored_weights is None or (server := as_recipe(config.stored_weights).server) is None:
        return
    recipes = served_recipes(training_skeleton(config, spec), config.quantizations[-1], config.stored_weights)
    if reason := _refusal(recipes, spec, tokenizer, config.seq_length, server):
        logger.warning(f"Warning: the codes of STORED_WEIGHTS cannot be exported as {server}: {reason}")


def warn_of_rounding_twice(config: RunConfig) -> None:
    """Warn of a serving recipe whose grid is not that of the stored codes."""
    if config.stored_weights is None:
        return
    recipes = (each for entry in config.quantizations for each in entry.values() if isinstance(each, Recipe))
    others = (each for each in recipes if each.server and not holds(config.stored_weights, each.weights))
    if (other := next(others, None)) is not None and config.lora is None:  # a merged weight is rounded anyway
        logger.warning(
            f"Warning: {other.name} rounds weights again that STORED_WEIGHTS has rounded to "
            f"{as_recipe(config.stored_weights).name}. To round them once, store them on the recipe's grid."
        )


def _refusal(
    quantization: dict[str, Choice], spec: Spec, tokenizer: Tokenizer, window: int, server: str
) -> str | None:
    try:
        served = to_served(spec, quantization, lambda _: None, tokenizer, window)
    except InputError as error:  # transformers has no such model
        return str(error)
    # GPT-2 is the default model, on which any grid can be studied. So its `Conv1D` only gets a warning.
    entries = served.tensors.items()
    linear = {name: each._replace(layer="linear") for name, each in entries if each.layer == "conv1d"}
    if server != COMPRESSED_TENSORS or not any(each.recipe for each in linear.values()):
        return refusal(served, server)
    if reason := refusal(dataclasses.replace(served, tensors=served.tensors | linear), server):
        return reason
    logger.warning(f"Warning: this run cannot be exported as {server}: {refusal(served, server)}")
    return None
