"""A model with trained weights, ready to score and sample."""

import torch

from llm_quant.checkpoints.loading import with_final_weights
from llm_quant.checkpoints.pretrained import Pretrained
from llm_quant.errors import InputError
from llm_quant.models.protocol import Model
from llm_quant.precision import apply_quantization
from llm_quant.precision.inspection.reach import warn_of_unreached_weights
from llm_quant.precision.layers.apply import QuantizableLayers
from llm_quant.precision.linear.history import load_histories
from llm_quant.precision.recipes.choices import Choice


def _device() -> torch.device:
    if not torch.cuda.device_count():
        return torch.device("cpu")
    from llm_quant.colossal.devices import choose_device  # here, since ColossalAI takes seconds to import

    return choose_device()


def load_model(
    source: Pretrained, quantization: dict[str, Choice] | None = None, as_trained: bool = False
) -> Model:
    """Load a model in fp32 with no recipe, or as it was trained. Then apply `quantization` on top."""
    if as_trained and source.kind != "run":
        raise InputError(f"--as-trained needs a run folder: {source.name} does not say how it was trained.")
    model = (source.spec if as_trained else source.spec.in_fp32()).skeleton()
    if as_trained:
        apply_quantization(model, source.quantization)
        load_histories(QuantizableLayers(model).histories(), source.histories)
    apply_quantization(model, quantization)
    warn_of_unreached_weights(model, quantization)
    return with_final_weights(model, source, _device())
