"""GPT models with a precision per component. Imports without ColossalAI."""

from llm_quant.models.gpt.model import QuantGPT
from llm_quant.models.gpt.mup import parameter_groups
from llm_quant.models.gpt.sizes import (
    quant_gpt2_2B,
    quant_gpt2_3B,
    quant_gpt2_4B,
    quant_gpt2_6B,
    quant_gpt2_8B,
    quant_gpt2_12B,
    quant_gpt2_15B,
    quant_gpt2_18B,
    quant_gpt2_20B,
    quant_gpt2_24B,
    quant_gpt2_28B,
    quant_gpt2_32B,
    quant_gpt2_36B,
    quant_gpt2_40B,
    quant_gpt2_large,
    quant_gpt2_medium,
    quant_gpt2_micro,
    quant_gpt2_small,
    quant_gpt2_xl,
    quant_gpt3,
)
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.transformers.model import TransformersLM
from llm_quant.models.transformers.spec import TransformersSpec

__all__ = [
    "GPTSpec",
    "QuantGPT",
    "TransformersLM",
    "TransformersSpec",
    "parameter_groups",
    "quant_gpt2_2B",
    "quant_gpt2_3B",
    "quant_gpt2_4B",
    "quant_gpt2_6B",
    "quant_gpt2_8B",
    "quant_gpt2_12B",
    "quant_gpt2_15B",
    "quant_gpt2_18B",
    "quant_gpt2_20B",
    "quant_gpt2_24B",
    "quant_gpt2_28B",
    "quant_gpt2_32B",
    "quant_gpt2_36B",
    "quant_gpt2_40B",
    "quant_gpt2_large",
    "quant_gpt2_medium",
    "quant_gpt2_micro",
    "quant_gpt2_small",
    "quant_gpt2_xl",
    "quant_gpt3",
]
