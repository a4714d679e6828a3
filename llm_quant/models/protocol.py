"""What training and inference do alike with our GPT and with a transformers model."""

import dataclasses
from typing import Any

import torch

from llm_quant.models.gpt.model import QuantGPT
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.transformers.model import TransformersLM
from llm_quant.models.transformers.spec import TransformersSpec

Spec = GPTSpec | TransformersSpec
Model = QuantGPT | TransformersLM


def skeleton(spec: Spec) -> Model:
    """The model with its parameters on the meta device."""
    with torch.device("meta"):
        return QuantGPT(**vars(spec)) if isinstance(spec, GPTSpec) else TransformersLM(spec)


def head_names(model: Model) -> tuple[str, str]:
    """The name of the head's weight, and the one it is stored under: the embedding's, if they are tied."""
    names = [
        name for name, param in model.named_parameters(remove_duplicate=False) if param is model.head.weight
    ]
    return names[-1], names[0]


def untied(spec: Any) -> Spec:
    if isinstance(spec, GPTSpec):
        return dataclasses.replace(spec, tie_embeddings=False)
    return dataclasses.replace(spec, config={**spec.config, "tie_word_embeddings": False})
