"""A run's model as it trains, with no weights allocated."""

import torch

from llm_quant.config import RunConfig
from llm_quant.models.protocol import Model, Spec
from llm_quant.precision import apply_quantization
from llm_quant.precision.layers.store import store_weights


def training_skeleton(config: RunConfig, spec: Spec, entry: int = 0) -> Model:
    """Build the model on the meta device, with its stored weights, its adapters and one entry's recipes."""
    model = spec.skeleton()
    store_weights(model, config.stored_weights)
    apply_quantization(model, config.quantizations[entry])
    if config.lora is not None:
        with torch.device("meta"):
            config.lora.add_to(model)
    return model
