"""Give a model the weights that `eval` scores."""

import torch
from torch import nn

from llm_quant.checkpoints.rounding import final_weights, take_scales
from llm_quant.checkpoints.source import Pretrained
from llm_quant.models.protocol import Model
from llm_quant.precision.layers.learnt_scales import learning_layers


def with_final_weights(
    model: Model, source: Pretrained, device: torch.device, keeps_codes: bool = False
) -> Model:
    """Fill a skeleton, whose recipes are applied already, and put it in eval mode. See `final_weights`."""
    weights = final_weights(source, model, keeps_codes)
    if model.head_names()[0] in weights:
        model.head.weight = nn.Parameter(torch.empty_like(model.head.weight))
    model.fill(lambda name, _: weights.pop(name), device)
    if learning_layers(model):
        take_scales(model, source)
    return model.eval()
