"""GPT models with a precision per component. Imports without ColossalAI."""

from llm_quant.models.gpt.model import QuantGPT
from llm_quant.models.gpt.mup import parameter_groups
from llm_quant.models.gpt.sizes import *  # noqa: F403
from llm_quant.models.gpt.sizes import NAMED
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.peft_files import save_adapters
from llm_quant.models.transformers.model import TransformersLM
from llm_quant.models.transformers.spec import TransformersSpec

__all__ = [
    "GPTSpec",
    "QuantGPT",
    "TransformersLM",
    "TransformersSpec",
    "parameter_groups",
    "save_adapters",
]
__all__ += list(NAMED)
