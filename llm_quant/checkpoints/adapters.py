"""Read a run that trained adapters: as one merged model, or as its base and its adapters."""

import dataclasses
from typing import Any

import torch

from llm_quant.checkpoints.base import Base
from llm_quant.checkpoints.source import Adapted, Pretrained
from llm_quant.checkpoints.stored import Checkpoint
from llm_quant.models.protocol import Model
from llm_quant.precision.anatomy import as_matrix
from llm_quant.precision.layers.adapters import (
    Adapter,
    keeps_scales,
    merged_codes,
    merged_weight,
    rounds_merged,
)
from llm_quant.precision.layers.apply import QuantizableLayers
from llm_quant.precision.layers.lora import Lora, load_adapters, noise_of, parse_lora
from llm_quant.serving.tensors import Coded


def with_adapters_merged(frozen: Pretrained, checkpoint: Checkpoint, base: Base) -> Pretrained:
    """Return the model that was trained. `frozen` is the run without its adapters."""
    lora = parse_lora("lora", {key: checkpoint.manifest["lora"][key] for key in Lora().to_json()})
    model = frozen.spec.skeleton()
    trained = QuantizableLayers(model).choose(frozen.trained_with)
    recipes = {layer.path: each for layer, each in trained.items() if each}
    layers = {f"{layer.path}.weight": (layer, module) for layer, module in lora.choose(model).items()}

    def parts(name: str) -> tuple[torch.Tensor, Adapter, Any]:
        layer, module = layers[name]
        a, b = (checkpoint.weight(f"{layer.path}.lora_{each}") for each in "AB")
        adapter = Adapter(a, b, lora.scale, noise_of(layer.name, len(b) + a.shape[1]))
        return as_matrix(module, base.held(name)), adapter, recipes.get(layer.path)

    def read(name: str) -> torch.Tensor:
        if name not in layers:
            return frozen.read(name)
        return as_matrix(layers[name][1], merged_weight(*parts(name))).contiguous()

    def rounded(name: str) -> Coded | None:
        if name not in layers:
            return frozen.rounded(name)
        if not rounds_merged(recipes.get(layers[name][0].path)) or base.stored is None:
            return None
        weight, adapter, recipe = parts(name)
        if recipe.weights is None or not keeps_scales(weight, recipe.weights):
            return None
        return Coded(recipe.weights, merged_codes(weight, adapter, recipe.weights))

    adapted = Adapted(lora, checkpoint.weight, frozen, base.start, base.stored)
    merged = dataclasses.replace(frozen, read=read, rounded=rounded, adapted=adapted)
    if base.stored is None:
        return merged
    # Stored codes are served as such only beside merged ones for the same server. Others are decoded.
    servers = {recipe.server for recipe in recipes.values()} - {None}
    served = {
        path: recipe
        for path, recipe in frozen.quantization.items()
        if recipe == recipes.get(path)
        or (f"{path}.weight" not in layers and getattr(recipe, "server", None) in servers)
    }
    return dataclasses.replace(
        merged, quantization=served, stored=lambda name: None if name in layers else base.codes(name)
    )


def with_adapters(model: Model, adapted: Adapted) -> Model:
    """Give a model that holds the base its trained adapters."""
    adapted.lora.add_to(model)
    load_adapters(model, adapted.read)
    return model
