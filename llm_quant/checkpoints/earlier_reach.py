"""Before format 3, a recipe reached a mixture's routers, and no experts that share a tensor."""

from llm_quant.models.protocol import Spec
from llm_quant.precision.layers.apply import QuantizableLayers
from llm_quant.precision.layers.experts import Projection, stacks_in
from llm_quant.precision.patterns import matching
from llm_quant.precision.recipes.choices import Choice, choose_layers


def with_earlier_reach(quantization: dict[str, Choice], spec: Spec) -> dict[str, Choice]:
    """Return the setting that now rounds the very layers that such a run was trained with."""
    if not quantization or not spec.has_experts:
        return quantization
    found = QuantizableLayers(model := spec.skeleton())
    real = [layer for layer, module in found.modules.items() if not isinstance(module, Projection)]
    then, now = choose_layers(quantization, real, lambda key: matching(key, real)), found.keys(quantization)
    routers = {layer.path: quantization[key] for layer, key in then.items() if now.get(layer) != key}
    experts = (path for path, stacks in stacks_in(model).items() if not stacks[0].is_router)
    return quantization | routers | dict.fromkeys(experts)
