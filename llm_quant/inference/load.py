"""A model with trained weights, ready to score and sample."""

import torch

from llm_quant.checkpoints.adapters import with_adapters
from llm_quant.checkpoints.loading import with_final_weights
from llm_quant.checkpoints.source import Pretrained
from llm_quant.errors import InputError
from llm_quant.models.protocol import Model
from llm_quant.precision import Recipe, apply_quantization
from llm_quant.precision.inspection.reach import warn_of_unreached_weights
from llm_quant.precision.layers.apply import QuantizableLayers, is_embedding, set_recipe
from llm_quant.precision.linear.history import load_histories
from llm_quant.precision.recipes.choices import Choice
from llm_quant.serving.compressed_tensors.schemes import served_activations


def _device() -> torch.device:
    if not torch.cuda.device_count():
        return torch.device("cpu")
    from llm_quant.colossal.devices import choose_device  # here, since ColossalAI takes seconds to import

    return choose_device()


def _round_activations_as_served(model: Model, quantization: dict[str, Choice]) -> None:
    layers = QuantizableLayers(model)
    for layer, recipe in layers.choose(quantization).items():
        if recipe and (inputs := served_activations(recipe)) and not is_embedding(layers.modules[layer]):
            only_inputs = Recipe(f"{recipe.name}'s activations", activations=inputs)
            set_recipe(layers.modules[layer], only_inputs, torch.device("cpu"))


def _merges_wide(source: Pretrained) -> bool:
    """Whether merging a run's adapters decodes its stored base, and no recipe rounds the result."""
    recipes = (each for each in source.trained_with.values() if isinstance(each, Recipe))
    return source.stored is not None and not any(each.straight_through for each in recipes)


def load_model(
    source: Pretrained,
    quantization: dict[str, Choice] | None = None,
    as_trained: bool = False,
    may_keep_adapters: bool = False,
) -> Model:
    """Load a model in fp32, as a server would run it, or as it was trained. Apply `quantization` on top.

    With `may_keep_adapters`, they stay beside a stored base if merging would only make that wide.
    """
    if as_trained and source.kind != "run":
        raise InputError(f"--as-trained needs a run folder: {source.name} does not say how it was trained.")
    if as_trained and quantization and source.adapted:
        raise InputError(
            f"--as-trained keeps the adapters of {source.name} beside their base, and --quantization is for "
            "the merged model. Give one of them."
        )
    model = (source.spec if as_trained else source.spec.in_fp32()).skeleton()
    if as_trained:
        apply_quantization(model, source.trained_with)
        load_histories(QuantizableLayers(model).histories(), source.histories)
    elif source.quantization:
        _round_activations_as_served(model, source.quantization)
    apply_quantization(model, quantization)
    warn_of_unreached_weights(model, quantization)
    if source.adapted and (as_trained or (may_keep_adapters and not quantization and _merges_wide(source))):
        return with_adapters(with_final_weights(model, source.adapted.base, _device(), True), source.adapted)
    return with_final_weights(model, source, _device(), keeps_codes=True)
